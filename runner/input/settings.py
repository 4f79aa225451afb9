"""The `input` section of the config."""

import io
from dataclasses import dataclass, field, fields
from functools import cached_property
from string import Formatter
from typing import Any, Literal

from ...ops import SetupError
from ..engine.request import SamplingParams

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
SAMPLING_KEYS = frozenset(key.name for key in fields(SamplingParams))
# The keys that shape a prompt. The others say only where the rows come from.
SHAPING_KEYS = ("column", "template", "id_column", "system", "chat", "template_args", "overlong")


@dataclass
class InputSettings:
    """Where the rows come from, and how each becomes a prompt."""

    path: str | None = None
    prompt: str | None = None
    format: Literal["auto", "jsonl", "json", "csv", "tsv", "parquet", "text"] = "auto"
    header_line: int | None = None
    column: str | None = None
    template: str | None = None
    id_column: str | None = None
    system: str | None = None
    chat: bool = True
    template_args: dict[str, Any] = field(default_factory=dict)
    encoding: str = "utf-8"
    limit: int | None = None
    sample: int | None = None
    overlong: Literal["error", "truncate"] = "error"
    gold: str | None = None

    def __post_init__(self) -> None:
        if self.path is not None and self.prompt is not None:
            raise SetupError("input.path and input.prompt are both set. Keep one.")
        if self.column is not None and self.template is not None:
            raise SetupError(
                f"input.column and input.template are both set. Keep the template, with {{{self.column}}} in it."
            )
        if self.system is not None and not self.chat:
            raise SetupError("input.system needs input.chat=true. Without chat, put that text in input.template.")
        for key, count in (("limit", self.limit), ("sample", self.sample)):
            if count is not None and count < 1:
                raise SetupError(f"input.{key} is {count}. Use 1 or more, or null for every row.")
        if self.header_line is not None and self.header_line < 1:
            raise SetupError(f"input.header_line is {self.header_line}. Lines count from 1; null finds the header.")
        if self.template is not None and not self.prompt_columns:
            raise SetupError(f"input.template is {self.template!r}, which names no field. Add one, such as {{text}}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise SetupError(
                f"input.encoding is {self.encoding!r}, which is no text encoding. Try utf-8, utf-16 or cp1252."
            ) from None

    @cached_property
    def pieces(self) -> list[tuple[str, str | None]]:
        """The prompt as (literal text, then a field's name or None). Empty where rows bring their own prompts."""
        if self.template is None:
            return [] if self.column is None else [("", self.column)]
        cure = "Write a field as {name}, and a brace that should stay as {{ or }}."
        try:
            parsed = list(Formatter().parse(self.template))
        except ValueError as error:
            raise SetupError(f"input.template cannot be read: {error}. {cure}") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
            raise SetupError(f"input.template is {self.template!r}, where some braces hold no plain name. {cure}")
        return [(literal, name) for literal, name, _, _ in parsed]

    @cached_property
    def prompt_columns(self) -> list[str]:
        """The fields that `column` or `template` names. Where there are any, every field but the id is data."""
        return list(dict.fromkeys(name for _, name in self.pieces if name is not None))

    @cached_property
    def text_field(self) -> str:
        """A row that is nothing but text has one field, called whatever the settings look for."""
        return next(iter(self.prompt_columns), "prompt")

    @cached_property
    def id_field(self) -> str:
        return self.id_column or "id"
