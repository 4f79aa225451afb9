"""Makes several rows of one: a row for each item of a list, and a row for each chunk of a long text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..quoting import listed, shown
from ..settings.input import InputSettings, PairSettings
from ..settings.templates import as_prompt_text
from ..text.chunks import Chunker
from ..text.tokenizer import Tokenizer
from .field_names import is_batch_line
from .field_paths import ABSENT, field_at
from .records import Record, RowError, serialized
from .rows import is_text, make_row, own_id
from .share import PASS_OVER

EMBEDDINGS_URL = "/v1/embeddings"
SOURCE_ID, LIST_INDEX, CHUNK = "source_id", "list_index", "chunk"  # the fields that the new rows gain
_SPELLS_LIST = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)  # as JSON, or as Python prints one

Fields = dict[str, Any]


def split_rows(
    records: Iterable[Record], settings: InputSettings, checkpoint: Checkpoint, tokenizer: Callable[[], Tokenizer]
) -> Iterable[Record]:
    """The rows that a job answers, from those of its input."""
    split = RowSplitter(settings, checkpoint, tokenizer)
    return (part for record in records for part in split(record)) if split.is_needed else records


class RowSplitter:
    """Splits one job's rows, in order. The parts of the row `ID` are `ID#0`, `ID#1`, …, and their parts `ID#0#0`, …."""

    def __init__(self, settings: InputSettings, checkpoint: Checkpoint, tokenizer: Callable[[], Tokenizer]) -> None:
        size, lower_case = settings.chunk_tokens, bool(checkpoint.pipeline and checkpoint.pipeline.lower_case)
        self.is_needed = size is not None or checkpoint.pipeline is not None
        self._settings = settings
        self._chunker = None if size is None else Chunker(tokenizer(), size, settings.chunk_overlap, lower_case)
        self._number = -1
        self._shifted = size is not None  # whether a row's place in the job may differ from its number in the input

    def __call__(self, record: Record) -> list[Record]:
        """The rows that the input's next row becomes. One that cannot be split fails whole."""
        self._number += 1
        if not self.is_needed:
            return [record]
        if record.error is PASS_OVER:  # another shard's list moves the whole job's rows, so it must count here too
            with suppress(RowError):
                self._shifted = self._shifted or bool(self._items(record.fields))
        try:
            if record.error is None and (parts := self._parts(record)):
                self._shifted = True
                return [record._replace(fields=fields) for fields in parts]
        except RowError as error:
            record = record._replace(error=str(error))
        if self._shifted and own_id(record.fields, self._settings) is None:
            id = self._number if record.fields else f"line {record.line}"  # a damaged line's number may be another's id
            record = record._replace(fields=record.fields | {self._settings.id_field: id})
        return [record]

    def _parts(self, record: Record) -> list[Fields]:
        """The fields of each part, or nothing if the row stays as it is."""
        settings, items = self._settings, self._items(record.fields)
        if not items and self._chunker is None:
            return []
        row = make_row(self._number, record, settings)
        if row.error is not None:
            return []
        id_field = "custom_id" if row.is_batch_line else settings.id_field
        self._check(row, [SOURCE_ID] + [LIST_INDEX] * bool(items) + [CHUNK] * bool(self._chunker))
        parts = [item | {id_field: row.id, SOURCE_ID: row.id} for item in items or [row.fields]]
        if items:
            parts = _numbered(parts, id_field, LIST_INDEX)
        if chunker := self._chunker:
            return [chunk for part in parts for chunk in _numbered(self._chunks(part, chunker), id_field, CHUNK)]
        return parts

    def _check(self, row: Record, gained: list[str]) -> None:
        settings = self._settings
        if row.is_batch_line and self._chunker:
            raise SetupError(
                f"input.chunk_tokens is set, but line {row.line} is a request of an OpenAI batch, which gets one "
                "response. Leave the key out, or give plain rows."
            )
        if taken := [name for name in gained if name in row.fields]:
            raise SetupError(
                f"Line {row.line} is split into rows that gain {listed(taken)}, but it has such a field already.\n"
                "Rename that field in the input, or with input.sql."
            )
        if settings.id_column is not None and settings.id_column not in row.fields and not row.is_batch_line:
            raise RowError(f"input.id_column is {shown(settings.id_column)}, and the row has {listed(row.fields)}")

    def _items(self, fields: Fields) -> list[Fields]:
        """The row once for each of a reranker's documents, or each input of an embeddings request, if it has a list."""
        if isinstance(self._settings, PairSettings):
            return _pairs(fields, self._settings)
        if is_batch_line(fields, self._settings) and fields.get("url") == EMBEDDINGS_URL:
            inputs = field_at(fields, "body.input")
            is_list = isinstance(inputs, list) and not all(type(item) is int for item in inputs)  # or it is token ids
            if is_list and is_text(serialized(fields)):  # a part that cannot be stored would leave a short response
                return [_replaced(fields, inputs, item) for item in inputs]
        return []

    def _chunks(self, fields: Fields, chunker: Chunker) -> list[Fields]:
        """The row once for each chunk of the longest value that goes into its prompt."""
        if not self._settings.prompt_columns and fields.get("prompt_token_ids") is not None:
            raise RowError("input.chunk_tokens cuts text, and the row has prompt_token_ids: give it as prompt")
        longest = max(self._prompt_values(fields), key=lambda value: len(as_prompt_text(value)), default="")
        try:
            chunks = chunker.chunks(as_prompt_text(longest))
        except UnicodeEncodeError:  # a later stage names the character
            return [fields]
        return [_replaced(fields, longest, chunk) for chunk in chunks] if len(chunks) > 1 else [fields]

    def _prompt_values(self, fields: Fields) -> Iterator[str | list[Any] | Fields]:
        settings = self._settings
        own = [name for name in settings.prompt_columns or ["prompt", "messages"] if name != settings.history]
        for name in (*own, *settings.system_fields):  # a question is never cut
            value = ABSENT if name in (settings.id_field, SOURCE_ID, settings.image) else field_at(fields, name)
            if isinstance(value, list) and name in own and settings.template is None:  # a conversation
                contents = [field_at(turn, "content") for turn in value]
                contents += [field_at(part, "text") for it in contents if isinstance(it, list) for part in it]
                yield from (content for content in contents if isinstance(content, str))
            elif isinstance(value, str | list | dict):
                yield value


def _pairs(fields: Fields, settings: PairSettings) -> list[Fields]:
    if settings.document_column is None and fields.get("document") is None and "documents" in fields:
        rest = {name: value for name, value in fields.items() if name != "documents"}
        return [rest | {"document": text} for text in _documents("documents", fields["documents"])]
    given = field_at(fields, name := settings.prompt_columns[1])
    in_a_cell = settings.document_column is not None and isinstance(given, str) and _SPELLS_LIST.fullmatch(given)
    if isinstance(given, list) or in_a_cell:
        return [_replaced(fields, given, text) for text in _documents(name, given)]
    return []


def _documents(name: str, given: Any) -> list[str]:
    """The texts of a list, which a table's cell holds as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        given = json.loads(given)
    if not (isinstance(given, list) and given and all(isinstance(text, str) for text in given)):
        raise RowError(f"{name} is {shown(given)}: use a JSON list of one or more texts")
    return given


def _numbered(parts: list[Fields], id_field: str, counter: str) -> list[Fields]:
    return [part | {id_field: f"{part[id_field]}#{place}", counter: place} for place, part in enumerate(parts)]


def _replaced(value: Any, old: Any, new: Any) -> Any:
    """A copy with `new` in the place of the very object `old`, however deep that lies."""
    if value is old:
        return new
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    return [_replaced(item, old, new) for item in value] if isinstance(value, list) else value
