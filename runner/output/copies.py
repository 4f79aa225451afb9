"""The results in other forms: CSV, Parquet and OpenAI's batch output."""

import csv
import io
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import IO, Any

from loguru import logger

from ...models.checkpoint import Checkpoint
from ..input.records import listed
from ..input.rows import Rows
from ..text.spelling import Speller
from ..text.tokenizer import Tokenizer
from .derived import results_by_row as results_by_row
from .journal import json_line
from .openai_batch import response_line

_RESULT_COLUMNS = (
    *("id", "sample", "text", "finish_reason", "error", "truncated", "choice_probs", "confidence", "logprob"),
    *("is_greedy", "mean_entropy", "prompt_tokens", "token_ids", "logprobs", "top_logprobs", "prompt_logprobs"),
    "entropy",
)
_MAX_INPUT_COLUMNS = 16_000  # Excel opens 16,384 columns
_EXCEL_ROWS = 1_048_576
_EXCEL_CELL_CHARACTERS = 32_767
_PARQUET_GROUP_ROWS = 4096
_PARQUET_GROUP_BYTES = 4 << 20
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")  # East Asian versions of Excel run the wide signs too
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


def write_responses(
    target: IO[bytes], rows: Rows, results: Path, model: str, created: int, checkpoint: Checkpoint
) -> None:
    spell = Speller(Tokenizer(checkpoint))
    write_batch_output(target, rows, results, model, created, spell, opens=checkpoint.is_encoder_decoder)


def write_batch_output(
    target: IO[bytes],
    rows: Rows,
    results: Path,
    model: str,
    created: int,
    spell: Speller | Callable[[int], str],
    opens: bool = False,
) -> None:
    for row, samples in results_by_row(rows, results):
        line = response_line(row.number, row.fields.get("url"), samples, model, created, spell, opens)
        target.write(json_line(line))


def write_csv(target: IO[bytes], lines: Iterable[Iterable[Any]]) -> list[int]:
    """A table that a spreadsheet opens safely. Returns the length of each column's longest cell."""
    text = io.TextIOWrapper(target, "utf-8-sig", "backslashreplace", newline="")  # Excel needs the mark
    writer = csv.writer(text)
    widths: list[int] = []
    for line in lines:
        cells = list(map(_spreadsheet_cell, line))
        writer.writerow(cells)
        widths = list(map(max, zip_longest(widths, map(len, cells), fillvalue=0)))
    text.detach()
    return widths


class Table:
    """One line for each result: the input's columns, then those of the results that occur in this job."""

    def __init__(self, rows: Rows, results: Path) -> None:
        self._rows = rows
        self._results = results
        self._inputs: dict[str, set[type]] = {}  # and the types of their values
        self._id_types: set[type] = set()
        present: set[str] = set()
        id_is_input = True
        for row, samples in results_by_row(rows, results):
            for name, value in row.fields.items():
                if name in self._inputs or len(self._inputs) < _MAX_INPUT_COLUMNS:
                    self._inputs.setdefault(name, set()).add(_type_of(value))
            self._id_types.add(_type_of(row.id))
            id_is_input = id_is_input and (row.error is not None or row.fields.get("id", row.id) == row.id)
            present.update(*samples)
        # An `id` column that is the rows' id stands once, where the input has it.
        self._own_id = "id" in self._inputs and id_is_input
        self._outputs = [name for name in _RESULT_COLUMNS[self._own_id :] if name in present]
        self.header = [self._free_name(name) for name in self._inputs] + self._outputs

    def write_csv(self, target: IO[bytes]) -> None:
        widths = write_csv(target, chain([self.header], self._lines()))
        overlong = [name for name, width in zip(self.header, widths, strict=True) if width > _EXCEL_CELL_CHARACTERS]
        cure = "The CSV copy is whole, but Excel will not show it so. output.format=parquet has no such limit."
        if overlong:
            logger.warning(
                "Some cells of {} exceed {:,} characters. {}", listed(overlong), _EXCEL_CELL_CHARACTERS, cure
            )
        if self._rows.first_slots[-1] >= _EXCEL_ROWS:
            logger.warning("The table exceeds {:,} lines. {}", _EXCEL_ROWS, cure)

    def write_parquet(self, target: IO[bytes]) -> None:
        import pyarrow as pa
        import pyarrow.parquet

        scalars = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}

        def type_for(types: set[type]) -> Any:
            """Values of one scalar type keep it. Anything else is text, or JSON as text."""
            types = types - {type(None)} - ({int} if float in types else set())
            return scalars.get(next(iter(types)), pa.string()) if len(types) == 1 else pa.string()

        floats = pa.list_(pa.float64())
        top = pa.struct({"id": pa.int64(), "token": pa.string(), "logprob": pa.float64()})
        known = {
            "id": type_for(self._id_types),
            **dict.fromkeys(("sample", "prompt_tokens"), pa.int64()),
            **dict.fromkeys(("truncated", "is_greedy"), pa.bool_()),
            **dict.fromkeys(("confidence", "logprob", "mean_entropy"), pa.float64()),
            **dict.fromkeys(("logprobs", "prompt_logprobs", "entropy"), floats),
            "token_ids": pa.list_(pa.int64()),
            "top_logprobs": pa.list_(pa.list_(top)),
            "choice_probs": pa.map_(pa.string(), pa.float64()),
        }
        types = [
            known["id"] if name == "id" and self._own_id else type_for(self._inputs[name]) for name in self._inputs
        ]
        types += [known.get(name, pa.string()) for name in self._outputs]
        schema = pa.schema(zip(self.header, types, strict=True))
        convert = {pa.string(): _as_text, pa.float64(): _as_float}
        with pyarrow.parquet.ParquetWriter(target, schema) as writer:
            for group in _groups(self._lines()):
                columns = [
                    pa.array(list(map(convert[kind], values)) if kind in convert else values, kind)
                    for kind, values in zip(types, zip(*group, strict=True), strict=True)
                ]
                writer.write_batch(pa.record_batch(columns, schema))

    def _lines(self) -> Iterator[list[Any]]:
        for row, samples in results_by_row(self._rows, self._results):
            fields = row.fields | {"id": row.id} if self._own_id else row.fields
            for result in samples:
                yield [*map(fields.get, self._inputs), *map(result.get, self._outputs)]

    def _free_name(self, name: str) -> str:
        """An input column that is called like a result gets a prefix."""
        free = name
        while free in self._outputs or (free != name and free in self._inputs):
            free = f"input.{free}"
        return free


def _groups(lines: Iterable[list[Any]]) -> Iterator[list[list[Any]]]:
    """Runs of lines that are few and small enough to hold at once."""
    group, size = [], 0
    for line in lines:
        group.append(line)
        size += len(pickle.dumps(line))  # the quickest measure of nested values
        if len(group) == _PARQUET_GROUP_ROWS or size >= _PARQUET_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _type_of(value: Any) -> type:
    return object if type(value) is int and not -(2**63) <= value < 2**63 else type(value)


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json_line(value).decode().rstrip()


def _as_float(value: float | None) -> float | None:
    return None if value is None else float(value)


def _spreadsheet_cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    text = (_as_text(value) or "").replace("\0", "\ufffd")
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
