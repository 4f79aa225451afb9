"""The tables that a query reads: where their rows come from, and a copy of them on disk with its types."""

import json
import marshal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import orjson

from ....ops import SetupError
from ...settings.input import InputSettings
from ..field_paths import is_result
from ..images.stash import stashed_record
from ..records import VERBATIM_FIELDS, Record, as_text, serialized
from ..result_rows import stored_results
from ..rows import own_id
from .shapes import MOST_FIELDS, Shape
from .shortcuts import Shortcuts
from .syntax import Path as FieldPath

Fields = dict[str, Any]

FILE_ID = "id_1"  # a file's column called `id`, where `input.id_column` names another
# The fields that any job's results may have, so that a query can name one that no row happens to have.
RESULT_EXAMPLE: Fields = {
    "id": None,
    "sample": 0,
    "text": "",
    "token_ids": [0],
    "finish_reason": "",
    "prompt_tokens": 0,
    "reasoning": "",
    "tool_calls": [{"id": "", "type": "", "function": {"name": "", "arguments": ""}}],
    "validation_error": "",
    "truncated": False,
    "error": "",
    "retry": False,
}

_BATCH_BYTES = 1 << 20
_MOST_COLUMNS = 10 * MOST_FIELDS
_MOST_UNREADABLE = 10_000


@dataclass(frozen=True)
class Table:
    """`example` is a row with the columns that it has at least. None in it is any type, and for it any columns."""

    read: Callable[[], Iterable[Record]] | None  # None while it has no rows yet
    example: Fields | None = None
    is_stored: bool = False  # an earlier step made its rows


def input_table(read: Callable[[], Iterable[Record]], settings: InputSettings) -> Table:
    """A file's rows, each with the id that a job gives it under `id`. An image's bytes cannot pass through JSON."""

    def with_ids() -> Iterator[Record]:
        records = read()
        if settings.image is not None and settings.stash is not None:
            records = (stashed_record(record, settings.stash.add) for record in records)
        for number, (line, fields, error, *_) in enumerate(records):
            id = number if (own := own_id(fields, settings)) is None else own
            if settings.id_field != "id":
                fields = {FILE_ID if name == "id" else name: value for name, value in fields.items()}
            fields = {"id": id, **fields}
            fields["id"] = id
            yield Record(line, fields, error)

    return Table(with_ids, {"id": None})


def results_table(results: Path, example: Fields | None = None) -> Table:
    """A step's `results.jsonl`, with its ids as they are."""

    def read() -> Iterator[Record]:
        with results.open("rb") as file:
            yield from stored_results(file)

    return Table(read, example, is_stored=True)


def example_of(table: Table) -> Fields:
    """A row with all the table's columns and their types. It reads every row."""
    shape = Loaded(table, (), None).shape
    return {name: shape.fields[name].example() for name in shape.names}


class Loaded:
    """A table's rows, read once into `spool`. `paths` are those of the query that may lead into it."""

    def __init__(self, table: Table, paths: Sequence[FieldPath], spool: IO[bytes] | None) -> None:
        self.shape = Shape(verbatim=VERBATIM_FIELDS)
        self.unreadable: list[Record] = []
        self.has_samples = False  # some row of an earlier job has several
        self.is_unknown = table.read is None and table.example is None
        self._spool, self._batches = spool, 0
        self.shortcuts = Shortcuts(paths)
        self.holds_results = False

        with ExitStack() as stack:
            records = table.read() if table.read else ()
            if hasattr(records, "close"):
                stack.enter_context(closing(records))  # type: ignore[type-var]
            for batch in self._batched(records):
                self._add(batch, table.is_stored)
        if self.unreadable and not self._batches:
            raise unreadable(self.unreadable[0])
        self.shape.expect(self.shortcuts.added_to(table.example or {}, is_example=True))
        if self.holds_results:  # those of questions have all but `error` under `answers`
            self.shape.expect(RESULT_EXAMPLE if "text" in self.shape.fields else {"error": ""})
        if not self.shape.fields:
            self.shape.expect({"id": None})

    def batches(self) -> Iterator[list[Fields]]:
        if self._spool:
            self._spool.seek(0)
            for _ in range(self._batches):
                yield marshal.loads(self._spool.read(int.from_bytes(self._spool.read(8), "little")))

    def _batched(self, records: Iterable[Record]) -> Iterator[list[Fields]]:
        batch, size = [], 0
        for record in records:
            if record.error is not None and not is_result(record.fields):
                self._set_aside(record)
                continue
            try:
                fields, length = _as_json(record.fields)
            except UnicodeEncodeError:
                self._set_aside(record._replace(error="the text holds half of a character; remove it"))
                continue
            batch.append(fields)
            if (size := size + length) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _set_aside(self, record: Record) -> None:
        self.unreadable.append(Record(record.line, {}, record.error))
        if len(self.unreadable) > _MOST_UNREADABLE:
            raise unreadable(self.unreadable[0])

    def _add(self, batch: list[Fields], is_stored: bool) -> None:
        for place, fields in enumerate(batch):
            if result := is_result(fields):
                self.holds_results = True
                if "error" in fields:
                    _drop_failed_texts(fields)
            if (result or is_stored) and type(sample := fields.get("sample")) is int and sample:
                self.has_samples = True
            if self.shortcuts.names:
                batch[place] = self.shortcuts.added_to(fields)
        self.shape.add(batch)
        if len(self.shape.fields) > _MOST_COLUMNS:
            raise SetupError(
                f"The query reads rows with over {_MOST_COLUMNS:,} different keys. Put them in one object."
            )
        self._batches += 1
        if self._spool:
            content = marshal.dumps(batch)
            self._spool.write(len(content).to_bytes(8, "little") + content)


def added_fields(tables: Mapping[str, Loaded]) -> tuple[set[str], dict[tuple[str, ...], set[str]]]:
    """What was added for a query's sake: the columns, and the keys of each `input`, which is known by all its keys."""
    deep = (table for table in tables.values() if table.shortcuts.added_to_input)
    keys = {tuple(table.shape.fields["input"].names): table.shortcuts.added_to_input for table in deep}
    return {name for table in tables.values() for name in table.shortcuts.added_columns}, keys


def unreadable(record: Record) -> SetupError:
    return SetupError(f"The query needs every row, but line {record.line} cannot be read: {record.error}.")


def _as_json(fields: Fields) -> tuple[Fields, int]:
    """A copy as JSON holds it, and its size. Parquet's dates are text, and NaN, a data frame's empty cell, is null."""
    try:
        text = orjson.dumps(fields, as_text, orjson.OPT_PASSTHROUGH_DATETIME)
        return orjson.loads(text), len(text)
    except TypeError:  # a whole number beyond 64 bits, or half a character
        text = serialized(fields).encode()
        return json.loads(text, parse_constant=lambda _: None), len(text)


def _drop_failed_texts(result: Fields) -> None:
    """A failure's empty text would pass for an answer in `coalesce` or in a vote."""
    answers = result["answers"].values() if isinstance(result.get("answers"), dict) else ()
    for answer in (result, *(it for each in answers for it in (each if isinstance(each, list) else [each]))):
        if isinstance(answer, dict) and answer.get("error") and answer.get("text") == "":
            answer["text"] = None
