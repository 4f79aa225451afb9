"""LoRA adapters. All run on every row and a mask keeps the row's own, so no shape depends on which are in use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backend import Precision
from .experts import Routes, grouped
from .memory import Memory, Tensor, paddle
from .weights import Matrix


@dataclass(frozen=True)
class LowRank:
    down: Matrix  # [adapters × rank, inputs], or a stack with one for each expert
    up: Matrix  # [outputs, adapters × rank]
    adapters: Tensor  # [1, adapters × rank]

    @classmethod
    def load(
        cls, memory: Memory, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision
    ) -> "LowRank":
        first = Matrix.load(memory, np.concatenate(list(down), axis=-2), precision)
        second = Matrix.load(memory, np.concatenate(list(up), axis=-1), precision)
        return cls(first, second, memory.upload(np.repeat(np.array([adapters], np.float32), down.shape[-2], axis=1)))

    def times(self, x: Tensor, adapters: Tensor) -> Tensor:
        """`adapters` is [rows, 1]."""
        return self.up.times(self.down.times(x) * _is_zero(adapters - self.adapters))

    def times_by_expert(self, adapters: Tensor, rows: Tensor, routes: Routes) -> Tensor:
        """`adapters` has a row for each of the unzipped `rows`."""
        return grouped(self.up, grouped(self.down, rows, routes) * _is_zero(adapters - self.adapters), routes)


def choose(x: Tensor, adapter: int, adapters: Tensor, into: Tensor) -> Tensor:
    taken = _is_zero(adapters - float(adapter))
    return x * taken + into * (1 - taken)


def _is_zero(whole_numbers: Tensor) -> Tensor:
    return paddle.nn.functional.relu(1 - whole_numbers * whole_numbers)
