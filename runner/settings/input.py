"""The `input` section of the config."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ...ops import SetupError
from ..quoting import shown
from ..redaction import redacted
from .keys import Affects, Section, key, not_a_key
from .templates import Pieces, read_template, system_pieces, template_pieces

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
Format = Literal["auto", "jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "text", "files", "images"]


def _share_of(shard: str) -> tuple[int, int] | None:
    """None if the text is no value for `input.shard`."""
    parts = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
    return (int(parts[1]), int(parts[2])) if parts and int(parts[1]) < int(parts[2]) else None


@dataclass
class InputSettings(Section):
    """Where the rows come from, and how each becomes a prompt."""

    NAME = "input"

    path: str | None = key(None, Affects.ROWS)
    prompt: str | None = key(None, Affects.ROWS)
    format: Format = key("auto", Affects.ROWS)
    header_line: int | None = key(None, Affects.ROWS, low=1, null="to find the header")
    column: str | None = key(None, Affects.ANSWERS)
    template: str | None = key(None, Affects.ANSWERS)
    id_column: str | None = key(None, Affects.ANSWERS)  # a row's id decides its sampling noise
    system: str | None = key(None, Affects.ANSWERS)
    chat: bool = key(True, Affects.ANSWERS)
    template_args: dict[str, Any] = key({}, Affects.ANSWERS)
    encoding: str = key("utf-8", Affects.ROWS)
    limit: int | None = key(None, Affects.ROWS, low=1, null="for every row")
    sample: int | None = key(None, Affects.ROWS, low=1, null="for every row")
    overlong: Literal["error", "truncate"] = key("error", Affects.ANSWERS)
    gold: str | None = key(None, Affects.DERIVED, absent_means=None)
    template_file: str | None = key(None, Affects.ANSWERS, stored_as="template", absent_means=None)
    prompt_name: str | None = key(None, Affects.ANSWERS, absent_means=None)
    sql: str | None = key(None, Affects.ROWS, absent_means=None)
    chunk_tokens: int | None = key(
        None, Affects.ANSWERS, low=1, null="to cut nothing", reusable=True, absent_means=None
    )
    chunk_overlap: int = key(0, Affects.ANSWERS, low=0, reusable=True, absent_means=0)
    shard: str | None = key(
        None, Affects.ROWS, valid=_share_of, use="INDEX/COUNT, counted from 0, as in 0/16 to 15/16", absent_means=None
    )
    ask: str | None = key(None, Affects.ANSWERS, valid=str.strip, use="the text of a question", absent_means=None)
    sheet: str | None = key(None, Affects.ROWS, absent_means=None)
    query_column: str | None = key(None, Affects.ANSWERS, absent_means=None)
    document_column: str | None = key(None, Affects.ANSWERS, absent_means=None)
    history: str | None = key(None, Affects.ANSWERS, valid=str.strip, use="the name of a field", absent_means=None)
    image: str | None = key(None, Affects.ANSWERS, valid=str.strip, use="the name of a field", absent_means=None)
    fetch_images: bool = key(False, Affects.ROWS, absent_means=False)
    pdf_dpi: int | None = key(None, Affects.ANSWERS, low=1, high=1200, null="for the model's", absent_means=None)
    image_folder: str | None = key(None, Affects.ROWS, valid=bool, use="a folder", absent_means=None)
    tables: Mapping[str, Any] | None = not_a_key(default=None)  # what `sql` reads in a step, in place of `path`
    spill: Path | None = not_a_key(default=None)  # the folder in which `sql` keeps its temporary files
    stash: Any = not_a_key(default=None)  # the `Stash` for the images that come within rows, which steps share

    def __post_init__(self) -> None:
        self.check_keys()
        template_pieces(self.ask or "", "input.ask")  # refuses a stray brace
        if self.template_file is not None:
            if self.template not in (None, text := read_template(self.template_file)):
                raise SetupError("input.template and input.template_file are both set. Keep one.")
            self.template = text
        if self.path is not None and self.prompt is not None:
            raise SetupError("input.path and input.prompt are both set. Keep one, or put the text in input.template.")
        if self.image is not None and self.prompt is not None:
            raise SetupError(
                "input.image names a field of the rows, and input.prompt has none. To ask about one picture, "
                "give its file as input.path, and the text as input.template."
            )
        if self.column is not None and self.template is not None:
            raise SetupError(
                f"input.column and input.template{'_file' * bool(self.template_file)} are both set. "
                f"Keep the template, with {{{self.column}}} in it."
            )
        if self.system is not None and not self.chat:
            raise SetupError("input.system needs input.chat=true. Without chat, put that text in input.template.")
        if self.history is not None and not self.chat:
            raise SetupError("input.history needs input.chat=true, as it holds the turns of a conversation.")
        if self.template is not None and not self.pieces:  # which refuses a stray brace too
            self.require_a_field()
        if self.chunk_overlap:
            self.require(self.chunk_tokens, "chunk_overlap", "0, or set input.chunk_tokens")
            self.require(self.chunk_overlap < (self.chunk_tokens or 0), "chunk_overlap", "less than input.chunk_tokens")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise SetupError(
                f"input.encoding is {self.encoding!r}, which is no text encoding. Try utf-8, utf-16 or cp1252."
            ) from None

    def require_a_field(self) -> None:
        """Refuse a template that gives all rows one prompt. Only the input tells whether each has an image."""
        if self.template is not None and not self.prompt_columns:
            raise SetupError(
                f"{self.prompt_setting} is {shown(self.template)}, which names no field. Add one, such as {{text}}, "
                "or name the rows' images in input.image. For pictures beside other files, set input.format=images."
            )

    @cached_property
    def pieces(self) -> Pieces:
        """The prompt as literal text and fields, from `template` or `column`. Empty if rows bring their own."""
        if self.template is None:
            return [] if self.column is None else [("", self.column)]
        return template_pieces(self.template, self.prompt_setting)

    @cached_property
    def ask_pieces(self) -> Pieces:
        return template_pieces(self.ask or "", "input.ask")

    @cached_property
    def ask_fields(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.ask_pieces if name is not None))

    @cached_property
    def system_pieces(self) -> Pieces:
        return system_pieces(self.system or "")

    @cached_property
    def system_fields(self) -> list[str]:
        """The names in single braces in `system`. Each is filled in for the rows that have such a field."""
        return list(dict.fromkeys(name for _, name in self.system_pieces if name and name[0] != "{"))

    @cached_property
    def system_escapes(self) -> list[str]:
        """The names in double braces in `system`. `{{name}}` becomes `{name}` for the rows that have such a field."""
        return [name[1:-1] for _, name in self.system_pieces if name and name[0] == "{"]

    @property
    def share(self) -> tuple[int, int] | None:
        """`shard` as its index and the count of shards."""
        return None if self.shard is None else _share_of(self.shard)

    @property
    def file_name(self) -> str:
        """The input, as a message names it."""
        return "the input" if self.path in (None, "-") else redacted(str(self.path))

    @property
    def prompt_setting(self) -> str:
        """The key that names the prompt's fields, as a message names it."""
        if self.template_file is not None:
            return f"input.template_file ({self.template_file})"
        key = "input.template" if self.column is None else "input.column"
        return key + " or input.history" * bool(self.history) + " or input.image" * bool(self.image)

    @cached_property
    def prompt_columns(self) -> list[str]:
        """The fields that `column`, `template` and `history` make a prompt of. With any, no field is a setting."""
        names = [*(name for _, name in self.pieces), self.history]
        names += [self.image] if self.pieces or self.history else []
        return list(dict.fromkeys(name for name in names if name is not None))

    @cached_property
    def prompt_fields(self) -> tuple[str, ...]:
        """Without `prompt_columns`, a row brings one of these. An image alone is a prompt too."""
        return PROMPT_FIELDS if self.image is None else (self.image, *PROMPT_FIELDS)

    @cached_property
    def query_words(self) -> list[str]:
        """The names in `sql`, bare or in double quotes. Among them are those of the file's columns that it uses."""
        found = re.findall(r"""'[^']*'|--.*|"([^"]+)"|([^\W\d]\w*)""", self.sql or "")
        return [quoted or bare for quoted, bare in found if quoted or bare]

    @cached_property
    def text_field(self) -> str:
        """The name of the one field of a row that is plain text, so that `column` or `template` finds it."""
        return next(iter(self.prompt_columns), self.image or "prompt")

    @cached_property
    def id_field(self) -> str:
        return self.id_column or "id"


class PairSettings(InputSettings):
    """The input settings of a cross-encoder, whose prompt is always two fields: a query and a document."""

    @cached_property
    def pieces(self) -> Pieces:
        return [("", self.query_column or "query"), ("\n", self.document_column or "document")]

    @property
    def prompt_setting(self) -> str:
        return "This cross-encoder, by input.query_column and input.document_column,"
