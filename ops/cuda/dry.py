"""A `Memory` that holds no data and runs nothing. It shows what a job would allocate and compile on a card."""

import weakref
from collections.abc import Callable
from sys import maxsize
from typing import cast

import numpy as np

from .launch import Launch, Variant, tiles
from .memory import Gpu, Memory
from .tensors import Buffer

_PAGE, _ALIGNMENT = 2 << 20, 512  # the driver gives whole pages, and packs what is under half of one
_KEPT_BYTES = 16  # of an upload: a batch's counts, by which `get` knows its rows


class _NoBuffer:
    def __init__(self, size: int) -> None:
        self.shape, self.head = (size,), np.empty(0, np.uint8)

    def data_ptr(self) -> int:
        return 0


class DryMemory(Memory):
    """`used` counts the bytes of the buffers that are alive, and `variants` lists the binaries. Results are zeros."""

    def __init__(self, gpu: Gpu, size: int = maxsize) -> None:
        self.gpu, self.size, self.used = gpu, size, 0
        self.variants: dict[Variant, None] = {}

    def allocate(self, size: int) -> Buffer:
        unit = _PAGE if 2 * size > _PAGE else _ALIGNMENT
        taken = tiles(size, unit) * unit
        if taken > self.free_bytes():
            raise MemoryError
        self._take(taken)
        weakref.finalize(buffer := _NoBuffer(size), self._take, -taken)
        return buffer

    def _take(self, size: int) -> None:
        self.used += size

    def upload(self, buffer: Buffer, data: np.ndarray) -> None:
        cast(_NoBuffer, buffer).head = data[:_KEPT_BYTES].copy()

    def download(self, buffer: Buffer, size: int) -> np.ndarray:
        data, head = np.zeros(size, np.uint8), cast(_NoBuffer, buffer).head[:size]
        data[: len(head)] = head
        return data

    def free_bytes(self) -> int:
        return self.size - self.used

    def stream(self) -> int:
        return 0

    def synchronize(self) -> None:
        pass

    def record(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def bind(self, launch: Launch) -> Callable[[int], None]:
        self.variants[launch.variant] = None
        return lambda stream: None
