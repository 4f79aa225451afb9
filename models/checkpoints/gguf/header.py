"""Reads the header of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package gives the format's constants. Its own reader makes a NumPy array of every token, and so takes
seconds on a vocabulary that this reads in hundredths.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....ops import SetupError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate(("<u1", "<i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?"))) | {10: "<u8", 11: "<i8", 12: "<f8"}
_LENGTH = struct.Struct("<Q")


class Tensor(NamedTuple):
    """A stored tensor. Its rows follow one another, and each is a series of its type's blocks."""

    file: Path
    offset: int
    type: str  # GGML's name, such as F16 or Q4_K
    shape: tuple[int, ...]  # in NumPy's order, so the last is a row's length
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_header(file: Path) -> Header:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_MAGIC)) != _MAGIC:
                raise SetupError(
                    f"{file} is a file, and not a GGUF one. Name a GGUF file, or the folder that holds config.json "
                    "and the safetensors weights."
                )
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(file, data).header()
    except OSError as error:
        raise SetupError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from error
    except (struct.error, LookupError, ArithmeticError, RecursionError, TypeError, ValueError) as error:
        raise SetupError(f"{file} is cut off or damaged in its header. Download it again.") from error


class _Parser:
    """Reads values one after another."""

    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self._file, self._data, self._at = file, data, len(_MAGIC)

    def header(self) -> Header:
        version, tensor_count, key_count = self._unpack("<IQQ")
        if version not in _VERSIONS:
            found = f"has GGUF version {version}" if version & 0xFFFF else "is big-endian"
            raise SetupError(f"{self._file} {found}. Use a little-endian file of version 2 or 3.")
        metadata = {self._string(): self._value(*self._unpack("<I")) for _ in range(key_count)}
        entries = [(self._string(), self._shape(), self._unpack("<IQ")) for _ in range(tensor_count)]
        start = self._at + -self._at % metadata.get("general.alignment", 32)
        tensors = {name: self._tensor(name, shape, type, start + offset) for name, shape, (type, offset) in entries}
        return Header(metadata, tensors)

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, offset: int) -> Tensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # too slow to import for `--help`

        if number not in GGML_QUANT_SIZES:
            raise SetupError(
                f"{self._file} stores {name} as GGML's type number {number}, which is not supported. "
                "Use a file of another type, such as Q4_K_M."
            )
        weights, size = GGML_QUANT_SIZES[type := GGMLQuantizationType(number)]
        if shape[-1] % weights or not all(shape):
            raise ValueError(f"{name} has the shape {shape}")
        tensor = Tensor(self._file, offset, type.name, shape, shape[-1] // weights * size)
        if offset + tensor.rows * tensor.row_bytes > len(self._data):
            raise SetupError(f"{self._file} is cut off before the end of the tensor {name}. Download it again.")
        return tensor

    def _value(self, type: int) -> Any:
        if type == _STRING:
            return self._string()
        if type != _ARRAY:
            (number,) = self._numbers(type, 1)
            # By its shortest digits, a float32 becomes the number that config.json had, such as 1e-05.
            return float(str(number)) if isinstance(number, np.floating) else number.item()
        type, count = self._unpack("<IQ")
        if type == _STRING:
            return self._strings(count)
        return [self._value(type) for _ in range(count)] if type == _ARRAY else self._numbers(type, count).tolist()

    def _numbers(self, type: int, count: int) -> np.ndarray:
        (stored,) = self._unpack(f"{count * np.dtype(_NUMBERS[type]).itemsize}s")
        return np.frombuffer(stored, _NUMBERS[type])

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """Each follows its length. One that runs past the file's end makes the next read fail."""
        data, end, strings = self._data, self._at, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        self._at = end
        return strings

    def _shape(self) -> tuple[int, ...]:
        (dimensions,) = self._unpack("<I")
        return self._unpack(f"<{dimensions}Q")[::-1]

    def _unpack(self, format: str) -> tuple[Any, ...]:
        values = struct.unpack_from(format, self._data, self._at)
        self._at += struct.calcsize(format)
        return values
