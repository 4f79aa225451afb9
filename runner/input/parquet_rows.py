"""Rows from Parquet."""

from collections.abc import Iterator
from typing import IO

from ...ops import SetupError
from .field_names import column_names
from .records import Record
from .settings import InputSettings

_SEAM = b"\0PAR1PAR1"  # the end of one Parquet file, and the start of another


def read_parquet(file: IO[bytes], settings: InputSettings) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    if _is_joined(file):
        raise SetupError("The input is several Parquet files joined end to end. Merge them into one, or run each.")
    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = column_names(table.schema_arrow.names, settings)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                number += 1
                yield Record(number, dict(zip(names, values, strict=True)))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SetupError(f"The Parquet input is damaged after row {number}: {error}\nWrite it again.") from None


def _is_joined(file: IO[bytes]) -> bool:
    """The last file's index would be applied to the first file's pages, and may well fit them."""
    file.seek(0)
    seen = b""
    while more := file.read(1 << 20):
        if _SEAM in (seen := seen[-len(_SEAM) :] + more):
            return True
    return False
