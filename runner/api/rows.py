"""Python's tables and values, as the rows and values that a file would hold."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from ...ops import SetupError
from ..quoting import shown
from ..readers.arrow_values import ROWS_AT_ONCE, plain_rows, shortest_decimals
from ..readers.document_files import IMAGE_FIELD
from ..readers.field_names import respelled
from ..readers.images.naming import refuse_images_as_text
from ..readers.images.stash import is_pil_image
from ..readers.records import TOO_DEEP, Record, RowError, as_text
from ..settings.input import InputSettings
from ..settings.sampling import MAX_NESTING
from ..settings.validators import Validators, is_pydantic_class, schema_of
from ..text.turns import is_image_part


@dataclass(frozen=True)
class Unreadable:
    """Stands for a table's row that has a value which cannot be decoded."""

    cause: str


def rows_of(given: Any, settings: InputSettings) -> Iterable[Any]:
    """The rows of any table or iterable. Iterating over most tables would give their columns' names as the prompts."""
    if isinstance(given, Mapping) and hasattr(given, "column_names"):
        raise SetupError(f"rows holds several splits. Choose one, as in rows[{next(iter(given), 'train')!r}].")
    if isinstance(given, str | Mapping) or is_pil_image(given):
        return [given]
    if hasattr(given, "with_format"):  # a set of `datasets`, which may have been told to give tensors
        if given.features is None:  # a stream of Python's own values
            return given.with_format(None)
        tables = given.with_format("arrow").iter(ROWS_AT_ONCE)
        return _arrow_rows((batch for table in tables for batch in table.to_batches()), settings)
    if hasattr(given, "itertuples"):  # pandas, whose columns of mixed types Arrow would refuse
        return _frame_rows(given, settings)
    if hasattr(given, "to_frame") and hasattr(given, "index"):  # a column of pandas
        return _series_rows(given, settings)
    if hasattr(given, "collect_schema") and hasattr(given, "collect"):  # a lazy Polars frame
        given = given.collect()
    if hasattr(given, "__arrow_c_stream__") and hasattr(given, "schema"):
        import pyarrow

        return _arrow_rows(pyarrow.RecordBatchReader.from_stream(given), settings)
    if hasattr(given, "columns"):
        raise SetupError("rows is a table of an unknown kind. Give an Arrow table, or its rows as dictionaries.")
    return given.to_pylist() if hasattr(given, "to_pylist") else given


def image_field(rows: Any) -> str | None:
    """What `image` is by default, if the rows are PIL images and nothing else."""
    return IMAGE_FIELD if is_pil_image(rows[0] if isinstance(rows, list | tuple) and rows else rows) else None


def record_of(line: int, given: object, settings: InputSettings, validators: Validators) -> Record:
    """One of those rows as a reader of a file would give it."""
    if isinstance(given, Unreadable):
        return Record(line, {}, given.cause)
    try:
        row = plain_row(line, given, settings, validators)
        if is_pil_image(row):
            return Record(line, {}, 'the row is an image: pass image="image"')
        if not isinstance(row, dict):
            return Record(line, {}, f"a row is a prompt or a mapping of fields, but this is {shown(row)}")
        record = respelled(Record(line, row), settings)
        for name in (record.fields.keys() & settings.prompt_columns) - {settings.image}:
            record.fields[name] = _as_json(record.fields[name])
    except (RowError, RecursionError):  # the second from printing a container that `plain` does not know
        return Record(line, {}, TOO_DEEP)
    return record


def plain_row(line: int, given: object, settings: InputSettings, validators: Validators) -> Any:
    """The row in plain values, with a lone prompt or image in its field. Pydantic classes are noted in `validators`."""
    classes: list[Any] = []
    row = plain(given, classes)
    if classes:
        validators.of_rows[line] = classes
    if isinstance(row, dict):  # before its values become text
        refuse_images_as_text(row, settings)
    if settings.image is not None and (is_pil_image(row) or isinstance(row, bytes | PurePath)):
        return {settings.image: row}
    return {settings.text_field: row} if isinstance(row, str) else row


def _as_json(value: Any) -> Any:
    """With dates and decimals as the text that a prompt holds. The parts of turns that are images stay."""
    if isinstance(value, dict):
        return value if is_image_part(value) else {key: _as_json(item) for key, item in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list) else json.loads(json.dumps(value, default=as_text))


def plain(value: Any, classes: list[Any], depth: int = 0) -> Any:
    """A notebook's tuples, arrays, NumPy numbers and empty cells, as the lists, numbers and nulls of a file.

    A Pydantic class becomes its schema, and is added to `classes`. Raises RowError if the value nests too deep.
    """
    if is_pydantic_class(value):
        classes.append(value)
        return schema_of(value)
    if isinstance(value, np.ndarray | np.generic):
        # A narrow float goes by way of its shortest decimal, so that 4.7 does not become 4.699999809265137.
        value = (shortest_decimals(value) if _is_narrow_float(value.dtype) else value).tolist()
    if not isinstance(value, list | tuple | Mapping):
        return None if _is_empty_cell(value) else value
    if depth == MAX_NESTING:
        raise RowError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {name: plain(item, classes, depth + 1) for name, item in value.items()}
    return [plain(item, classes, depth + 1) for item in value]


def _arrow_rows(batches: Iterable[Any], settings: InputSettings) -> Iterator[Any]:
    return (row.fields if row.error is None else Unreadable(row.error) for row in plain_rows(batches, settings))


def _frame_rows(frame: Any, settings: InputSettings) -> Iterator[Any]:
    """The rows of a pandas frame. A named index counts as columns, unless the frame has those too."""
    levels = [(place, name) for place, name in enumerate(frame.index.names) if name is not None and name not in frame]
    names = [*(name for _, name in levels), *frame.columns]
    columns = [*(frame.index.get_level_values(place) for place, _ in levels), *(column for _, column in frame.items())]
    for cells in zip(*(_cells(name, it, settings) for name, it in zip(names, columns, strict=True)), strict=True):
        unreadable = next((cell for cell in cells if isinstance(cell, Unreadable)), None)
        yield unreadable or dict(zip(names, cells, strict=True))


def _series_rows(series: Any, settings: InputSettings) -> Iterable[Any]:
    """The rows of a pandas series. Each value is one, and gains the fields of a named index."""
    if all(name is None for name in series.index.names):
        return series
    indexes = _frame_rows(series.to_frame().iloc[:, :0], settings)
    return (
        index | dict(row if isinstance(row, Mapping) else {settings.text_field: row})
        for index, row in zip(indexes, series, strict=True)
    )


def _cells(name: Any, column: Any, settings: InputSettings) -> Iterable[Any]:
    """The values of a pandas column or index. Its own iterator would widen narrow floats."""
    if hasattr(column.dtype, "pyarrow_dtype"):
        import pyarrow

        rows = _arrow_rows(pyarrow.table({str(name): column.array}).to_batches(), settings)
        return (row if isinstance(row, Unreadable) else next(iter(row.values())) for row in rows)
    categories = getattr(column.dtype, "categories", column)
    return column.to_numpy(categories.dtype.type, na_value=np.nan) if _is_narrow_float(categories.dtype) else column


def _is_narrow_float(dtype: Any) -> bool:
    return dtype.type in (np.float16, np.float32)


def _is_empty_cell(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")  # its markers exist only where the caller has imported it
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
