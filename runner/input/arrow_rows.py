"""Rows from Arrow, as a file or as a stream, which is how `datasets` saves them."""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ...ops import SetupError
from .field_names import column_names
from .records import Record
from .settings import InputSettings

FILE_MARK = b"ARROW1"
STREAM_MARK = b"\xff\xff\xff\xff"
ROWS_AT_ONCE = 256


def read_arrow_file(file: IO[bytes], settings: InputSettings) -> Iterator[Record]:
    import pyarrow

    def batches() -> Iterator[Any]:
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))

    return records_of(batches(), "Arrow", settings)


def read_arrow_stream(stream: io.BufferedReader, settings: InputSettings) -> Iterator[Record]:
    import pyarrow

    def batches() -> Iterator[Any]:
        while stream.peek(1):  # `cat` may have joined several
            yield from pyarrow.ipc.open_stream(stream)

    return records_of(batches(), "Arrow", settings)


def records_of(batches: Iterable[Any], kind: str, settings: InputSettings) -> Iterator[Record]:
    """Only a few rows at a time become Python's objects, however large a batch is."""
    import pyarrow

    number = 0
    try:
        for batch in batches:
            batch.validate(full=True)
            names = column_names(batch.schema.names, settings)
            for start in range(0, len(batch), ROWS_AT_ONCE):
                columns = batch.slice(start, ROWS_AT_ONCE).columns
                for values in zip(*(column.to_pylist() for column in columns), strict=True):
                    number += 1
                    yield Record(number, dict(zip(names, values, strict=True)))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SetupError(f"The {kind} input is damaged after row {number}: {error}\nWrite it again.") from None
