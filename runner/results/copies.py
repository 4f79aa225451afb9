"""The results in other forms: CSV, Parquet and NumPy's .npy."""

import csv
import io
import json
import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np
from loguru import logger

from ..prompts.row_spec import RowParser
from ..quoting import listed
from ..readers.rows import Rows
from .answer_columns import AnswerColumns, QuestionColumns
from .column_types import ColumnType, arrow_type, as_text, conformed
from .columns import Columns
from .derived import results_by_row

_EXCEL_ROWS = 1_048_576
_EXCEL_COLUMNS = 16_384
_EXCEL_CELL_CHARACTERS = 32_767
_PARQUET_GROUP_ROWS = 4096
_PARQUET_GROUP_BYTES = 4 << 20
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")  # East Asian versions of Excel run the wide signs too
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


def write_npy(target: IO[bytes], results: Path, field: str, shape: tuple[int, ...]) -> None:
    """The embeddings, scores or labels' probabilities as one float32 array. A failed result is all NaN."""
    np.lib.format.write_array_header_1_0(target, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with results.open("rb") as file:
        for line in file:
            output = json.loads(line).get(field, np.nan)
            target.write(
                np.full(shape[1:], [*output.values()] if isinstance(output, dict) else output, "<f4").tobytes()
            )


def write_csv(target: IO[bytes], lines: Iterable[Iterable[Any]]) -> list[int]:
    """A table that a spreadsheet opens safely. Returns the length of each column's longest cell."""
    text = io.TextIOWrapper(target, "utf-8-sig", "backslashreplace", newline="")  # Excel needs the byte-order mark
    writer = csv.writer(text)
    widths: list[int] = []
    for line in lines:
        cells = list(map(_spreadsheet_cell, line))
        writer.writerow(cells)
        widths = list(map(max, zip_longest(widths, map(len, cells), fillvalue=0)))
    text.detach()
    return widths


def write_parquet(
    target: IO[bytes], types: Mapping[str, ColumnType], lines: Iterable[list[Any]], maps: Collection[str] = ()
) -> None:
    """`types` has each column's by its name. The columns in `maps` go from a text to a number."""
    import pyarrow as pa
    import pyarrow.parquet

    schema = pa.schema(
        (name, pa.map_(pa.string(), pa.float64()) if name in maps else arrow_type(dtype))
        for name, dtype in types.items()
    )
    with pyarrow.parquet.ParquetWriter(target, schema) as writer:
        for group in _groups(lines):
            arrays = [
                pa.array(values if name in maps else [conformed(value, types[name]) for value in values], kind)
                for name, kind, values in zip(types, schema.types, zip(*group, strict=True), strict=True)
            ]
            writer.write_batch(pa.record_batch(arrays, schema))


class Table:
    """The results as a table, with a line for each. `picked` is `output.columns`.

    With a `parser`, parsed answers are spread over columns. A job with `questions` gives one for each by its name.
    """

    def __init__(
        self,
        rows: Rows,
        results: Path,
        parser: RowParser | None = None,
        picked: Sequence[str] | None = None,
        questions: Mapping[str, RowParser | None] | None = None,
    ) -> None:
        self._rows = rows
        self._results = results
        answers = QuestionColumns(questions) if questions else AnswerColumns(parser)
        found = Columns(results_by_row(rows, results), answers, picked)
        with results.open("rb") as file:
            found.fit(map(json.loads, file))
        columns = found.chosen()
        self._columns = list(columns.values())
        self.header = list(columns)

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
        if len(self.header) > _EXCEL_COLUMNS:
            logger.warning("The table exceeds {:,} columns. {}", _EXCEL_COLUMNS, cure)

    def write_parquet(self, target: IO[bytes]) -> None:
        columns = dict(zip(self.header, self._columns, strict=True))
        maps = [name for name, column in columns.items() if column.is_map]
        write_parquet(target, {name: column.dtype for name, column in columns.items()}, self._lines(), maps)

    def _lines(self) -> Iterator[list[Any]]:
        for row, samples in results_by_row(self._rows, self._results):
            for result in samples:
                yield [column.of(row, result) for column in self._columns]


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


def _spreadsheet_cell(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    text = "" if value is None else as_text(value).replace("\0", "\ufffd")
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
