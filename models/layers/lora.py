"""LoRA layers: a base layer plus the low-rank product of each row's own adapter. Nothing is ever merged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...ops import Backend, Operations, Precision
from ...ops.backend import Linear, LowRank, Routes, Rows
from ...ops.matrix import Weight, with_inputs
from .experts import Routed
from .linear import Embedding, Projection, RowLayout


class Pair(NamedTuple):
    """One adapter's two matrices for one module, PEFT's A and B. The adapter's scale is folded into `up`."""

    down: np.ndarray  # float32 [rank, inputs]
    up: np.ndarray  # float32 [outputs, rank]


Pairs = Mapping[int, Pair]  # by the adapter's number


@dataclass(frozen=True)
class LoraProjection:
    ops: Operations
    base: Projection
    low_rank: LowRank
    precision: Precision

    @classmethod
    def over(cls, base: Projection, pairs: Pairs, backend: Backend, precision: Precision) -> Projection:
        return cls(backend, base, _load_low_rank(pairs, backend, precision), precision) if pairs else base

    def __call__(
        self, x: Rows, layout: RowLayout, *, scale: float = 1.0, relu: bool = False, add_to: Rows | None = None
    ) -> Rows:
        y = self.base(x, layout, scale=scale, add_to=add_to)
        y = self.ops.adapt(x, self.low_rank, layout.batch, layout.picked, add_to=y, scale=scale)
        return self.ops.activate(y, self.precision) if relu else y


@dataclass(frozen=True)
class LoraExperts:
    """One of the two products of an MoE layer's experts. Each expert has its own pair from each adapter."""

    ops: Operations
    base: Routed
    low_rank: LowRank
    outward: bool

    @classmethod
    def over(
        cls, base: Routed, pairs: Sequence[Pairs], outward: bool, backend: Backend, precision: Precision
    ) -> Routed:
        if not any(pairs):
            return base
        return cls(backend, base, backend.load_low_rank(*_padded(pairs), Precision(precision.dtype)), outward)

    def __call__(self, x: Rows, routes: Routes, layout: RowLayout, first: int) -> Rows:
        y = self.base(x, routes, layout, first)
        return self.ops.adapt_by_expert(x, routes, self.low_rank, self.outward, *layout, first, add_to=y)


@dataclass(frozen=True)
class LoraEmbedding:
    """One look-up in `table` serves all adapters. Each one's first product then only selects its own columns."""

    ops: Operations
    base: Embedding
    table: Linear  # [vocabulary, the sum of the ranks]: every adapter's `down`, transposed, side by side
    low_rank: LowRank

    @classmethod
    def over(cls, base: Embedding, pairs: Pairs, backend: Backend, precision: Precision) -> Embedding:
        if not pairs:
            return base
        table = np.vstack([down for down, _ in pairs.values()]).T
        edges = np.cumsum([len(down) for down, _ in pairs.values()])[:-1]
        selectors = np.split(np.eye(table.shape[1], dtype=np.float32), edges)
        selecting = {number: Pair(own, pairs[number].up) for number, own in zip(pairs, selectors, strict=True)}
        packed = backend.load_linear(table, Precision(precision.dtype))
        return cls(backend, base, packed, _load_low_rank(selecting, backend, precision))

    def __call__(self, layout: RowLayout, *, scale: float = 1.0) -> Rows:
        x, downs = self.base(layout, scale=scale), self.ops.embed(self.table, layout.batch)
        return self.ops.adapt(downs, self.low_rank, layout.batch, layout.picked, add_to=x, scale=scale)


@dataclass(frozen=True)
class PerAdapter:
    """A norm, embedding or head that some adapters replace (`modules_to_save`). Every version runs on every row."""

    ops: Operations
    base: Callable[..., Rows]
    replacements: Mapping[int, Callable[..., Rows]]

    def __call__(self, *inputs: Any, **options: Any) -> Rows:
        """Takes what `base` takes. The last of the `inputs` is the `RowLayout`."""
        y, (batch, picked) = self.base(*inputs, **options), inputs[-1]
        for adapter, layer in self.replacements.items():
            y = self.ops.choose(layer(*inputs, **options), adapter, batch, picked, into=y)
        return y


@dataclass(frozen=True, eq=False)
class AdaptedWeight:
    """A `Weight` on the host, with its adapters' pairs. They follow it when a layer reorders its rows or columns."""

    base: Weight
    pairs: Pairs

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, rows: slice | np.ndarray) -> "AdaptedWeight":
        pairs = {number: Pair(down, up[rows]) for number, (down, up) in self.pairs.items()}
        return AdaptedWeight(self.base[rows], pairs)

    def take(self, columns: np.ndarray, axis: int) -> "AdaptedWeight":
        """NumPy's method, through which `with_inputs` reorders columns."""
        pairs = {number: Pair(down.take(columns, axis), up) for number, (down, up) in self.pairs.items()}
        return AdaptedWeight(with_inputs(self.base, columns), pairs)


def base_of(weight: Weight | AdaptedWeight) -> Weight:
    return weight.base if isinstance(weight, AdaptedWeight) else weight


def pairs_of(weight: Weight | AdaptedWeight) -> Pairs:
    return weight.pairs if isinstance(weight, AdaptedWeight) else {}


def stacked_pairs(matrices: Sequence[Pairs], outputs: Sequence[int]) -> Pairs:
    """The pairs of stacked matrices with so many outputs. No adapter's pair depends on another's, nor do its bits."""
    starts = [0, *accumulate(outputs)]
    parts: dict[int, list[Pair]] = {}
    for own, start in zip(matrices, starts, strict=False):
        for number, (down, up) in own.items():
            placed = np.pad(up, [(start, starts[-1] - start - len(up)), (0, 0)])
            parts.setdefault(number, []).append(Pair(down, placed))
    return {
        number: Pair(np.vstack([down for down, _ in pairs]), np.hstack([up for _, up in pairs]))
        for number, pairs in parts.items()
    }


def _load_low_rank(pairs: Pairs, backend: Backend, precision: Precision) -> LowRank:
    """Pairs are never quantized."""
    downs, ups, numbers = _padded([pairs])
    return backend.load_low_rank(downs[:, 0], ups[:, 0], numbers, Precision(precision.dtype))


def _padded(experts: Sequence[Pairs]) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Each adapter's downs and ups for every expert, padded with zeros to the largest rank; and the adapters."""
    numbers = sorted({number for pairs in experts for number in pairs})
    down, up = max((pair for pairs in experts for pair in pairs.values()), key=lambda pair: len(pair.down))
    downs, ups = (np.zeros((len(numbers), len(experts), *largest.shape), np.float32) for largest in (down, up))
    for expert, pairs in enumerate(experts):
        for number, (down, up) in pairs.items():
            copy = numbers.index(number)
            downs[copy, expert, : len(down)], ups[copy, expert, :, : len(down)] = down, up
    return downs, ups, numbers
