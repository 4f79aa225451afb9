"""The `Backend` protocol over a team of ranks.

A product reads whole rows and leaves each rank its own outputs. So a transformer block has four all-gathers: of
the heads, the residual, the MLP's inner rows, and the residual again. No sum is ever split.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..backend import Activation, Attention, Backend, BlockCopy, Gate, Heads, Pending, Pooling, Precision, Routing, Step
from ..batch import Batch
from ..sampling import Picks
from .layout import Layout
from .loading import Cache, Experts, Norm, Product, Repeated, RowStore, Sharded, ShardedLoading, Table
from .rank import piece_of, run_copy
from .rows import Mover, Rows
from .team import Held, Team, mapped


class Routes(NamedTuple):
    held: Held
    ranks: list[Held]  # see `backend.Routes`: these are the k best experts, and no ranks of the team


class ParallelBackend(ShardedLoading, Backend):
    """A tensor-parallel backend. It has the name of one rank, since it computes the same bits."""

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self.name, self.exact, self.info = team.name, team.exact, team.info
        self._call, self._mover = team.call, Mover(team)
        self._whole, self._in_layout = self._mover.whole, self._mover.in_layout

    def free_memory(self) -> int:
        return self._team.free_memory()

    @property
    def weight_shares(self) -> list[int]:
        """The bytes of each rank's matrices. Only CPU ranks count them."""
        return self._team.ask(getattr, "weight_bytes", ranks=self.ranks)

    @property
    def weight_bytes(self) -> int:
        return sum(self.weight_shares)

    # Running

    def capture(self, batch: Batch, forward: Callable[[], Rows | None]) -> Step:
        results: list[Rows | None] = []
        replay = self._team.capture(batch, partial(self._trace, forward, results))

        def step() -> Rows | None:
            replay()
            return results[0]

        return step

    def capture_queued(self, batch: Batch, forward: Callable[[], Rows]) -> Callable[[], Pending]:
        """On GPUs every rank samples, and picks the same tokens, so each can feed its own next step."""
        if not self.info.queues:
            return super().capture_queued(batch, forward)
        return self._team.capture_queued(batch, partial(self._trace, forward, []))

    def _trace(self, forward: Callable[[], Rows | None], results: list[Rows | None]) -> Held:
        self._mover.capture = object()
        try:
            results.append(mapped(forward(), Rows, lambda x: Rows(self._whole(x), self._all(x))))
        finally:
            self._mover.capture = None
        return mapped(results[0], Rows, self._whole)

    def capture_copy(self, caches: Sequence[Cache | RowStore], block_size: int, most: int) -> BlockCopy:
        copies = self._team.load("capture_copy", [cache.held for cache in caches], block_size, most)

        def copy(pairs: Sequence[tuple[int, int]]) -> None:
            self._team.load(run_copy, copies, list(pairs))

        return copy

    def sample(self, logits: Rows, batch: Batch) -> Picks:
        return self._team.ask("sample", self._whole(logits), batch)[0]

    def time_kernels(self, enabled: bool) -> None:
        self._team.load("time_kernels", enabled)

    def kernel_seconds(self) -> dict[str, float]:
        return self._team.ask("kernel_seconds")[0]

    def put(self, array: np.ndarray) -> Rows:
        return Rows(self._team.load("put", array), Layout.whole(array.shape[1], self.ranks))

    def write(self, store: RowStore, slot: int, rows: np.ndarray) -> None:
        self._team.load("write", store.held, slot, rows)

    def get(self, rows: Rows) -> np.ndarray:
        return self._team.ask("get", self._whole(rows))[0]

    # Operations that each rank does on its own columns

    def embed(self, table: Product, batch: Batch, scale: float = 1.0) -> Rows:
        if table.outputs.is_whole:
            return Rows(self._call("embed", table.held, batch, scale), table.inputs)
        edges = np.cumsum([0, *table.outputs.widths]).tolist()
        return Rows(self._team.embed(table.held, batch, scale, edges), table.inputs)

    def select(self, x: Rows, batch: Batch) -> Rows:
        return Rows(self._call("select", x.held, batch), x.layout)

    def norm(self, x: Rows, norm: Norm) -> Rows:
        """Norm shards only if each has several heads: a GPU would take one for a whole row, and use another kernel."""
        layout = x.layout if x.layout.keeps(norm.width) and min(x.layout.widths) > norm.width else self._all(x)
        return Rows(self._call("norm", self._in_layout(x, layout), norm.held), layout)

    def add(self, x: Rows, other: Rows | None = None, scale: float = 1.0) -> Rows:
        layout = other.layout if other and other.layout.is_whole and not x.layout.is_whole else x.layout
        return Rows(
            self._call("add", self._in_layout(x, layout), other and self._in_layout(other, layout), scale), layout
        )

    def gate(self, gate: Rows, x: Rows, activation: Gate) -> Rows:
        """The gate moves to where `x` lies. Moving `x` could widen it, and on a GPU the result takes its type."""
        return Rows(self._call("gate", self._in_layout(gate, x.layout), x.held, activation), x.layout)

    def cap(self, x: Rows, limit: float) -> Rows:
        return Rows(self._call("cap", x.held, limit), x.layout)

    def gelu(self, x: Rows, tanh: bool = False) -> Rows:
        return Rows(self._call("gelu", x.held, tanh), x.layout)

    def clip(self, x: Rows, low: float, high: float) -> Rows:
        return Rows(self._call("clip", x.held, low, high), x.layout)

    def columns(self, parts: Sequence[tuple[Rows, int, int]]) -> Rows:
        return self._mover.columns(parts)

    def by_head(self, x: Rows, weights: Product) -> Rows:
        return Rows(self._call("by_head", self._in_layout(x, weights.inputs), weights.held), weights.outputs)

    def linear(
        self, x: Rows, weight: Product, *, scale: float = 1.0, relu: bool = False, add_to: Rows | None = None
    ) -> Rows:
        total = add_to and self._in_layout(add_to, weight.outputs)
        out = self._call("linear", self._whole(x), weight.held, scale=scale, relu=relu, add_to=total)
        return Rows(out, weight.outputs)

    def gated(self, x: Rows, weight: Product, activation: Activation = "silu") -> Rows:
        return Rows(self._call("gated", self._whole(x), weight.held, activation), weight.outputs)

    def rotate_and_cache(
        self,
        qkv: Rows,
        cache: Cache,
        batch: Batch,
        rotary: Table | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
        queries_only: bool = False,
        axes: Table | None = None,
    ) -> Rows:
        stored = 0 if queries_only else 1 if cache.latent else 2
        heads = qkv.layout.width // cache.head_dim - stored * cache.kv_heads
        layout = Layout.by_heads(Heads.of_attention(heads, cache.kv_heads, cache.head_dim, stored), self.ranks)
        settings = (*_repeated((rotary, head_norms)), queries_only, _repeated(axes))
        queries = self._call("rotate_and_cache", self._in_layout(qkv, layout), cache.held, batch, *settings)
        return Rows(queries, self._heads(cache.kv_heads, heads, cache.head_dim))

    def attend(self, queries: Rows, cache: Cache, batch: Batch, attention: Attention) -> Rows:
        heads = queries.layout.width // cache.head_dim
        each, layout = (self._heads(cache.kv_heads, heads, width) for width in (1, cache.head_dim))
        bias, sinks = self._table_by_heads(attention.bias, each, 0), self._table_by_heads(attention.sinks, each, 1)
        own = replace(attention, bias=bias, sinks=sinks)
        return Rows(self._call("attend", self._in_layout(queries, layout), cache.held, batch, own), layout)

    def scan(self, x: Rows, layer: Product, state: Sharded, batch: Batch) -> Rows:
        return Rows(self._call("scan", self._in_layout(x, layer.inputs), layer.held, state.held, batch), layer.outputs)

    def route(self, logits: Rows, routing: Routing) -> Routes:
        held = self._call("route", self._whole(logits), _repeated(routing))
        return Routes(held, [self._call(_routing_rank, held, rank) for rank in range(routing.top)])

    def experts(self, x: Rows, routes: Routes, weights: Experts) -> Rows:
        inner = Rows(self._call("experts_inward", self._whole(x), routes.held, weights.held), weights.inner)
        return Rows(self._call("experts_outward", self._whole(inner), routes.held, weights.held), weights.outputs)

    def by_expert(self, x: Rows, routes: Routes, weights: Product, outward: bool) -> Rows:
        return Rows(self._call("by_expert", self._whole(x), routes.held, weights.held, outward), weights.outputs)

    def adapt_by_expert(
        self,
        x: Rows,
        routes: Routes,
        weights: Product,
        outward: bool,
        batch: Batch,
        picked: bool,
        first: int,
        *,
        add_to: Rows,
    ) -> Rows:
        operands = self._whole(x), routes.held, weights.held, outward, batch, picked, first
        total = self._in_layout(add_to, weights.outputs)
        return Rows(self._call("adapt_by_expert", *operands, add_to=total), weights.outputs)

    def zip_add(
        self,
        accumulator: Rows | list[Rows] | None,
        rows: Rows,
        index: Held | np.ndarray,
        total_rows: int | None = None,
        subbatch_rows: int | None = None,
    ) -> Rows | list[Rows]:
        totals = mapped(accumulator, Rows, lambda piece: self._in_layout(piece, rows.layout))
        held = self._call("zip_add", totals, rows.held, index, total_rows, subbatch_rows)
        if isinstance(accumulator, Rows) or (accumulator is None and subbatch_rows is None):
            return Rows(held, rows.layout)
        count = len(accumulator or range(0, total_rows or 1, subbatch_rows or total_rows or 1))
        return [Rows(self._call(piece_of, held, number), rows.layout) for number in range(count)]

    def split(self, x: Rows, rows: int) -> list[Rows]:
        """To change a piece's layout, the whole is moved and split again, so that `join` finds them in one buffer."""
        pieces = cache(lambda layout: self._team.split(self._in_layout(x, layout), rows))

        def cut(number: int, layout: Layout) -> Held:
            return pieces(layout)[number]

        return [Rows(held, x.layout, partial(cut, number)) for number, held in enumerate(pieces(x.layout))]

    def join(self, pieces: list[Rows]) -> Rows:
        layout = pieces[0].layout
        return Rows(self._team.join([self._in_layout(piece, layout) for piece in pieces]), layout)

    # Operations that every rank repeats on whole rows

    def adapt(
        self, x: Rows, weights: Repeated, batch: Batch, picked: bool, *, add_to: Rows, scale: float = 1.0
    ) -> Rows:
        return self._repeat("adapt", add_to, x, weights, batch, picked, add_to=add_to, scale=scale)

    def choose(self, x: Rows, adapter: int, batch: Batch, picked: bool, *, into: Rows) -> Rows:
        return self._repeat("choose", into, x, adapter, batch, picked, into=into)

    def activate(
        self,
        x: Rows,
        precision: Precision,
        gate: Rows | None = None,
        activation: Activation = "silu",
        limit: float | None = None,
    ) -> Rows:
        return self._repeat("activate", x, x, precision, gate, activation, limit)

    def layer_norm(self, x: Rows, weights: Table, epsilon: float) -> Rows:
        return self._repeat("layer_norm", x, x, weights, epsilon)

    def add_positions(self, x: Rows, table: Table, batch: Batch, second: int = 0) -> Rows:
        return self._repeat("add_positions", x, x, table, batch, second)

    def pool(self, x: Rows, batch: Batch, kind: Pooling, skips: bool = False) -> Rows:
        return self._repeat("pool", x, x, batch, kind, skips)

    def store(self, x: Rows, store: RowStore, batch: Batch, offset: int = 0) -> None:
        self._call("store", self._whole(x), store.held, batch, offset)

    def gather(self, store: RowStore, batch: Batch, offset: int = 0, into: Rows | None = None) -> Rows:
        held = self._call("gather", store.held, batch, offset, into and self._whole(into))
        return Rows(held, Layout.whole(store.width, self.ranks))

    def _repeat(self, operation: str, as_wide_as: Rows, *arguments: Any, **options: Any) -> Rows:
        def held(operand: Rows | Repeated) -> Held:
            if isinstance(operand, Repeated):
                return operand.held
            if not operand.cut:  # the operation may overwrite the whole rows, so no other copy is kept
                operand.held, operand.layout, operand.copies = self._whole(operand), self._all(operand), {}
            return self._whole(operand)

        arguments, options = mapped((arguments, options), (Rows, Repeated), held)
        return Rows(self._call(operation, *arguments, **options), self._all(as_wide_as))

    def _all(self, x: Rows) -> Layout:
        return Layout.whole(x.layout.width, self.ranks)


def _repeated(value: Any) -> Any:
    return mapped(value, Repeated, lambda each: each.held)


def _routing_rank(backend: Backend, routes: Any, rank: int) -> Any:
    return routes.ranks[rank]
