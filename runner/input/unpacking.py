"""Looks at a stream's first bytes without using them up, and undoes the compression that they show."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ...ops import SetupError

HEAD_BYTES = 1 << 16


class Opened(NamedTuple):
    head: bytes
    stream: io.BufferedReader  # from the first byte on
    packed: bool


def _unzstd(stream: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


_PACKINGS: dict[str, tuple[tuple[bytes, ...], Callable[[Any], Any]]] = {
    "gzip": ((b"\x1f\x8b",), gzip.open),
    "zstd": ((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), _unzstd),  # pzstd starts with a frame to skip
    "xz": ((b"\xfd7zXZ",), lzma.open),
    "bzip2": (tuple(b"BZh%d1AY" % level for level in range(1, 10)), bz2.open),
}


def unpacked(file: IO[bytes], path: str | None) -> Opened:
    head, stream = _peek(file.read)
    for name, (marks, unpack) in _PACKINGS.items():
        if head.startswith(marks):
            return Opened(*_peek(_blaming(unpack(stream), f"input.path is {path}, a damaged {name} file")), True)
    return Opened(head, stream, False)


def _peek(read: Callable[[int], bytes]) -> tuple[bytes, io.BufferedReader]:
    head = read(HEAD_BYTES)
    return head, io.BufferedReader(_Rejoined(head, read), HEAD_BYTES)


def _blaming(file: IO[bytes], complaint: str) -> Callable[[int], bytes]:
    def read(size: int) -> bytes:
        try:
            return file.read(size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise SetupError(f"{complaint}: {error}.") from None

    return read


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot be rewound."""

    def __init__(self, head: bytes, read_rest: Callable[[int], bytes]) -> None:
        self._head = io.BytesIO(head)
        self._read_rest = read_rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._head.read(len(buffer)) or self._read_rest(len(buffer))
        buffer[: len(data)] = data
        return len(data)
