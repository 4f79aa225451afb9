"""Rows from Parquet."""

from collections.abc import Iterator
from typing import IO, Any

from ...ops import SetupError
from .arrow_rows import ROWS_AT_ONCE, records_of
from .records import Record
from .settings import InputSettings
from .shards import is_remote

_SEAM = b"\0PAR1PAR1"  # the end of one Parquet file, and the start of another


def read_parquet(file: IO[bytes], settings: InputSettings) -> Iterator[Record]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        yield from table.iter_batches(batch_size=ROWS_AT_ONCE, use_threads=False)

    if not is_remote(settings.path or "") and _is_joined(file):  # looking would download it twice
        raise SetupError(
            "The input is several Parquet files joined end to end. Keep them apart, and name their folder."
        )
    yield from records_of(batches(), "Parquet", settings)


def _is_joined(file: IO[bytes]) -> bool:
    """The last file's index would be applied to the first file's pages, and may well fit them."""
    file.seek(0)
    seen = b""
    while more := file.read(1 << 20):
        if _SEAM in (seen := seen[-len(_SEAM) :] + more):
            return True
    return False
