"""Python's tables and values, as the rows and values that a file would hold."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...ops import SetupError
from ..input.digests import as_text
from ..input.field_names import respelled
from ..input.records import TOO_DEEP, Record, shown
from ..input.settings import InputSettings


def rows_of(given: Any) -> Iterable[Any]:
    """Iterating over most tables would give their columns, whose names would then be the prompts."""
    if isinstance(given, Mapping) and hasattr(given, "column_names"):
        raise SetupError(f"rows holds several splits. Choose one, as in rows[{next(iter(given), 'train')!r}].")
    if isinstance(given, str | Mapping):
        return [given]
    if hasattr(given, "with_format"):  # a set of `datasets`, which may have been told to give tensors
        return given.with_format(None)
    if hasattr(given, "itertuples"):  # pandas, whose columns of mixed types Arrow would refuse
        return (dict(zip(given.columns, row, strict=True)) for row in given.itertuples(index=False, name=None))
    if hasattr(given, "collect_schema") and hasattr(given, "collect"):  # a lazy Polars frame
        given = given.collect()
    if hasattr(given, "__arrow_c_stream__") and hasattr(given, "schema"):
        import pyarrow

        batches = pyarrow.RecordBatchReader.from_stream(given)
        slices = (batch.slice(first, 1024) for batch in batches for first in range(0, len(batch), 1024))
        return (row for piece in slices for row in piece.to_pylist())
    if hasattr(given, "columns"):
        raise SetupError("rows is a table of an unknown kind. Give an Arrow table, or its rows as dictionaries.")
    return given.to_pylist() if hasattr(given, "to_pylist") else given


def record_of(place: int, given: object, settings: InputSettings) -> Record:
    try:
        row = plain(given)
    except RecursionError:
        return Record(place, {}, TOO_DEEP)
    if isinstance(row, str):
        return Record(place, {settings.text_field: row})
    if not isinstance(row, dict):
        return Record(place, {}, f"a row is a prompt or a mapping of fields, but this is {shown(row)}")
    record = respelled(Record(place, row), settings)
    for name in record.fields.keys() & settings.prompt_columns:  # dates and decimals, which a prompt holds as text
        record.fields[name] = json.loads(json.dumps(record.fields[name], default=as_text))
    return record


def plain(value: Any) -> Any:
    """A notebook's tuples, arrays, NumPy numbers and empty cells, as the lists, numbers and nulls of a file."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a Pydantic class stands for its schema
        return value.model_json_schema()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    return None if _is_empty_cell(value) else value


def _is_empty_cell(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")  # its markers exist only where the caller has imported it
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
