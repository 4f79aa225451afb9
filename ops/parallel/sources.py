"""Weights on their way to a rank. Those that still lie in a checkpoint's file go as their place in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..matrix import Weight
from .team import mapped


class InFile:
    """A view of a memory map, which holds no file open."""

    def __init__(self, view: np.ndarray, whole: np.memmap) -> None:
        self._region = str(whole.filename), whole.offset, whole.nbytes
        self._view = view.shape, view.dtype, view.ctypes.data - whole.ctypes.data, view.strides

    def read(self) -> np.ndarray:
        (file, start, size), (shape, dtype, offset, strides) = self._region, self._view
        return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "c", start, size), offset, strides)


def described(array: np.ndarray) -> np.ndarray | InFile:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return InFile(array, whole) if isinstance(whole, np.memmap) and whole.filename else array


class Stack(Sequence[Weight]):
    """One rank's rows of every expert. Each is mapped when it is asked for: a layer can have more than may be open."""

    def __init__(self) -> None:
        self._weights: list[Any] = []

    def append(self, weight: Weight) -> None:
        self._weights.append(mapped(weight, np.ndarray, described))

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: Any) -> Any:
        return mapped(self._weights[index], InFile, InFile.read)
