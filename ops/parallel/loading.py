"""The half of the parallel backend that shards weights and caches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..backend import Gating, Heads, Precision
from ..matrix import Weight, stacked
from ..scan import ScanShape, ScanWeights
from .layout import Layout, Runs, dealt_heads
from .mapped_weights import Stack
from .team import Each, Held, Team

_FLAT = 16  # with this many inputs for each output, as in a router, repeating a product costs less than a gather


@dataclass(frozen=True, eq=False)
class Repeated:
    """A weight of which every rank has a whole copy."""

    held: Held


@dataclass(frozen=True, eq=False)
class Norm(Repeated):
    width: int


@dataclass(frozen=True, eq=False)
class RowStore(Repeated):
    width: int


@dataclass(frozen=True, eq=False)
class Table(Repeated):
    values: np.ndarray
    shares: dict[Layout, Held] = field(default_factory=dict)  # its shards by heads, made when attention asks


@dataclass(frozen=True, eq=False)
class Sharded:
    """A weight or cache of which each rank has a shard."""

    held: Held


@dataclass(frozen=True, eq=False)
class Product(Sharded):
    inputs: Layout
    outputs: Layout


@dataclass(frozen=True, eq=False)
class Experts(Sharded):
    """Every rank has some outputs of every expert, so their loads are equal however tokens are routed."""

    inner: Layout
    outputs: Layout


@dataclass(frozen=True, eq=False)
class Cache(Sharded):
    kv_heads: int
    head_dim: int
    latent: bool


class ShardedLoading:
    """The `Loading` protocol: it gives each rank its shard of every weight and cache."""

    def __init__(self, team: Team) -> None:
        self._team, self.ranks = team, team.info.ranks

    def load_linear(
        self, weight: Weight, precision: Precision, bias: np.ndarray | None = None, heads: Heads | None = None
    ) -> Product:
        outputs, inputs = weight.shape
        unnamed = Layout.whole if outputs * _FLAT <= inputs else Layout.even
        layout = Layout.by_heads(heads, self.ranks) if heads else unnamed(outputs, self.ranks)
        biases = None if bias is None else shares(bias, layout)
        held = self._team.load("load_linear", shares(weight, layout), precision, biases)
        return self._product(held, weight, layout)

    def load_gated(self, gate: Weight, up: Weight, precision: Precision) -> Product:
        layout = Layout.even(len(gate), self.ranks)
        held = self._team.load("load_gated", shares(gate, layout), shares(up, layout), precision)
        return self._product(held, gate, layout)

    def _product(self, held: Held, weight: Weight, outputs: Layout) -> Product:
        inputs = Layout.whole(weight.shape[1], self.ranks)
        return Product(self._team.load("as_share", held, outputs.width), inputs, outputs)

    def load_experts(
        self,
        gate: Sequence[Weight],
        up: Sequence[Weight],
        down: Sequence[Weight],
        precision: Precision,
        biases: Sequence[np.ndarray] | None = None,
        gating: Gating | None = None,
    ) -> Experts:
        stacks = [Each(Stack() for _ in range(self.ranks)) for _ in range(3)]
        for matrices in zip(gate, up, down, strict=True):  # each is made once, and so quantized once
            layouts = [Layout.even(len(matrix), self.ranks) for matrix in matrices]
            for own, matrix, layout in zip(stacks, matrices, layouts, strict=True):
                for stack, share in zip(own, shares(matrix, layout), strict=True):
                    stack.append(share)
        offsets = [shares(*pair, axis=1) for pair in zip(biases, layouts, strict=True)] if biases else None
        return Experts(self._team.load("load_experts", *stacks, precision, offsets, gating), *layouts[1:])

    def load_by_expert(
        self, weights: Sequence[Weight], precision: Precision, bias: np.ndarray | None = None
    ) -> Product:
        stacks = Each(Stack() for _ in range(self.ranks))
        for matrix in weights:
            layout = Layout.even(len(matrix), self.ranks)
            for stack, share in zip(stacks, shares(matrix, layout), strict=True):
                stack.append(share)
        held = self._team.load("load_by_expert", stacks, precision, None if bias is None else shares(bias, layout, 1))
        return Product(held, Layout.whole(matrix.shape[1], self.ranks), layout)

    def load_by_head(self, weights: np.ndarray, precision: Precision) -> Product:
        heads, *widths = weights.shape
        each, outputs, inputs = (self._heads(1, heads, width) for width in (1, *widths))
        return Product(self._team.load("load_by_head", shares(weights, each), precision), inputs, outputs)

    def load_low_rank(
        self, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision
    ) -> Repeated | Product:
        """Experts' adapters are large, so their second matrices are sharded as `load_by_expert` shards the base."""
        if up.ndim == 3:
            return Repeated(self._team.load("load_low_rank", down, up, adapters, precision))
        layout = Layout.even(up.shape[2], self.ranks)
        ups = Each(up[:, :, start:end] for ((start, end),) in layout.shares)
        held = self._team.load("load_low_rank", down, ups, adapters, precision)
        return Product(held, Layout.whole(down.shape[3], self.ranks), layout)

    def load_scan(self, shape: ScanShape, weights: ScanWeights) -> Product:
        heads, each = Heads.of_scan(shape), self._heads(shape.key_heads, shape.value_heads, 1)
        channels = Layout.by_heads(heads._replace(sections=heads.sections[:3]), self.ranks)
        parts = Each(map(ScanWeights, shares(weights.by_channel, channels, 1), shares(weights.by_head, each, 1)))
        outputs = self._heads(shape.key_heads, shape.value_heads, shape.value_dim)
        held = self._team.load("load_scan", self._shapes(shape), parts)
        return Product(held, Layout.by_heads(heads, self.ranks), outputs)

    def load_norm(self, weight: np.ndarray, epsilon: float, precision: Precision) -> Norm:
        return Norm(self._team.load("load_norm", weight, epsilon, precision), weight.size)

    def load_table(self, values: np.ndarray) -> Table:
        return Table(self._team.load("load_table", values), values)

    def new_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        precision: Precision,
        windowed: bool = False,
        latent: bool = False,
    ) -> Cache:
        shape = blocks, block_size, Each(self._counts(kv_heads, kv_heads)), head_dim
        return Cache(self._team.load("new_cache", *shape, precision, windowed, latent), kv_heads, head_dim, latent)

    def new_state(self, slots: int, shape: ScanShape) -> Sharded:
        return Sharded(self._team.load("new_state", slots, self._shapes(shape)))

    def new_store(self, slots: int, width: int, precision: Precision) -> RowStore:
        return RowStore(self._team.load("new_store", slots, width, precision), width)

    def _table_by_heads(self, table: Table | None, heads: Layout, axis: int) -> Held:
        if table and heads not in table.shares:
            table.shares[heads] = self._team.load("load_table", shares(table.values, heads, axis))
        return table and table.shares[heads]

    def _heads(self, groups: int, count: int, width: int) -> Layout:
        return Layout.by_heads(Heads(groups, ((count, width),)), self.ranks)

    def _counts(self, groups: int, heads: int) -> list[int]:
        return [end - start for start, end in dealt_heads(groups, heads, self.ranks)]

    def _shapes(self, shape: ScanShape) -> Each:
        counts = (self._counts(shape.key_heads, heads) for heads in (shape.key_heads, shape.value_heads))
        return Each(replace(shape, key_heads=keys, value_heads=values) for keys, values in zip(*counts, strict=True))


def shares(weight: Weight, layout: Layout, axis: int = 0) -> Each:
    """Each rank's rows, or an array's columns. A single run is a view, so nothing is read here."""
    if axis:
        return Each(share.T for share in shares(np.asarray(weight).T, layout))
    return Each(_rows(weight, runs) for runs in layout.shares)


def _rows(weight: Weight, runs: Runs) -> Any:
    parts = [weight[start:end] for start, end in runs]
    return parts[0] if len(parts) == 1 else stacked(parts)
