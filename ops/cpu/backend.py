"""The Backend protocol over the native kernels: this file allocates their operands, and C++ does the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np

from ..backend import (
    Activation,
    Attention,
    Backend,
    BlockCopy,
    Gate,
    Gating,
    Heads,
    Pooling,
    Precision,
    Routing,
    Step,
)
from ..batch import Batch
from ..device_info import DeviceInfo
from ..host import available_memory, usable_cores
from ..matrix import Weight
from ..sampling import MAX_TOP_LOGPROBS, Picks
from ..scan import ScanShape, ScanWeights
from ..workspace import Workspace
from ..zipping import as_pieces, checked_index, checked_total, piece_sizes
from .cores import batch_defaults, default_threads, places
from .isa import import_kernels
from .memory import HostMemory
from .packing import pack


@dataclass(frozen=True, slots=True)
class _Rows:
    native: Any
    array: np.ndarray  # [capacity, width], over the same memory
    owner: object = None  # the workspace's lease, or the rows that this is a piece of


class _Linear(NamedTuple):
    matrix: Any
    bias: Any


class _Routes(NamedTuple):
    native: Any
    ranks: list[tuple[Any, int]]


@dataclass
class _Recording:
    accumulators: list[np.ndarray]
    program: Any = None

    def clear(self) -> None:
        for accumulator in self.accumulators:
            accumulator.fill(0)


class CpuBackend(Backend):
    """C++ kernels. A captured step is a list of kernel calls that one native call replays, with the GIL released."""

    exact = True

    def __init__(self, threads: int | None = None, isa: str = "auto") -> None:
        isa, self._kernels = import_kernels(isa)
        self.name = "cpu/amx" if isa == "amx" else "cpu"  # AMX adds bfloat16 products in an order of its own
        self.threads = min(threads or default_threads(), usable_cores())  # more would only take turns
        self.info = DeviceInfo("cpu", batch_defaults=batch_defaults(self.threads), threads=self.threads, isa=isa)
        self._device = self._kernels.Device(self.threads, places(self.threads))
        self._memory = HostMemory()
        self._pack = partial(pack, self._kernels, self._device, self._memory)
        self._workspace = Workspace(self._memory.allocate)
        self._batches: WeakKeyDictionary[Batch, Any] = WeakKeyDictionary()
        self._zeroed: list[np.ndarray] = []  # accumulators of the step being captured, which each replay must clear

    @property
    def weight_bytes(self) -> int:
        """The packed size of all the matrices that were loaded."""
        return self._memory.weight_bytes

    def free_memory(self) -> int:
        return available_memory()

    # Loading

    def load_linear(
        self, weight: Weight, precision: Precision, bias: np.ndarray | None = None, heads: Heads | None = None
    ) -> _Linear:
        return _Linear(self._pack(precision, [weight]), None if bias is None else self.load_table(bias[None]))

    def load_gated(self, gate: Weight, up: Weight, precision: Precision) -> Any:
        return self._pack(precision, [gate], [up])

    def load_experts(
        self,
        gate: Sequence[Weight],
        up: Sequence[Weight],
        down: Sequence[Weight],
        precision: Precision,
        biases: Sequence[np.ndarray] | None = None,
        gating: Gating | None = None,
    ) -> Any:
        kernels, gating = self._kernels, gating or Gating()
        matrices = self._pack(precision, gate, up), self._pack(precision, down)
        tables = [] if biases is None else [self.load_table(bias) for bias in biases]
        return kernels.Experts(*matrices, tables, kernels.Activation[gating.activation], gating.limit)

    def load_by_expert(
        self, weights: Sequence[Weight], precision: Precision, bias: np.ndarray | None = None
    ) -> _Linear:
        return _Linear(self._pack(precision, weights), None if bias is None else self.load_table(bias))

    def load_by_head(self, weights: np.ndarray, precision: Precision) -> Any:
        return self._pack(precision, list(weights))

    def load_low_rank(self, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision) -> Any:
        matrices = (self._pack(precision, list(each.reshape(-1, *each.shape[-2:]))) for each in (down, up))
        return self._kernels.LowRank(*matrices, list(adapters))

    def load_scan(self, shape: ScanShape, weights: ScanWeights) -> Any:
        return self._kernels.ScanWeights(self._scan_shape(shape), *map(self.load_table, weights))

    def _scan_shape(self, shape: ScanShape) -> Any:
        *sizes, rule = astuple(shape)
        return self._kernels.ScanShape(*sizes, self._kernels.ScanRule[rule])

    def load_norm(self, weight: np.ndarray, epsilon: float, precision: Precision) -> Any:
        return self._kernels.Norm(self.load_table(weight[None]), epsilon)

    def load_table(self, values: np.ndarray) -> Any:
        return self.put(np.asarray(values, np.float32)).native

    def new_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        precision: Precision,
        windowed: bool = False,
        latent: bool = False,
    ) -> Any:
        shape = (self._kernels.CacheFormat[precision.cache or precision.dtype], blocks, block_size, kv_heads, head_dim)
        memory = self._memory.allocate_huge(self._kernels.Cache.bytes(*shape, latent))
        return self._kernels.Cache(self._kernels.Memory(memory), *shape, windowed, latent)

    def new_state(self, slots: int, shape: ScanShape) -> Any:
        layout = self._scan_shape(shape)
        memory = self._memory.allocate_huge(slots * layout.slot_bytes)
        return self._kernels.State(self._kernels.Memory(memory), slots, layout)

    def new_store(self, slots: int, width: int, precision: Precision) -> Any:
        bf16 = precision.dtype == "bfloat16"
        memory = self._memory.allocate_huge(slots * self._kernels.Rows.row_bytes(width, bf16))
        return self._kernels.RowStore(self._kernels.Memory(memory), slots, width, bf16)

    # Running

    def capture(self, batch: Batch, forward: Callable[[], _Rows | None]) -> Step:
        with self._recording(batch) as recording:
            result = forward()
        device, native_batch = self._device, self._batches[batch]

        def step() -> _Rows | None:
            recording.clear()
            device.replay(recording.program, native_batch, batch.used)
            return result

        return step

    @contextmanager
    def _recording(self, batch: Batch) -> Iterator[_Recording]:
        if batch not in self._batches:
            most = batch.capacity
            self._batches[batch] = self._kernels.Batch(
                most.tokens, most.spans, most.picks, most.block_size, most.vocabulary
            )
        # The step gets a workspace of its own: no other step writes over its result, and both are freed together.
        outer, self._workspace = self._workspace, Workspace(self._memory.allocate)
        self._zeroed = []
        recording = _Recording(self._zeroed)
        self._device.start_recording()
        try:
            yield recording
        finally:
            recording.program, self._workspace = self._device.stop_recording(), outer

    def capture_copy(self, caches: Sequence[Any], block_size: int, most: int) -> BlockCopy:
        return partial(self._device.copy_blocks, [self._kernels.Blocks(cache, block_size) for cache in caches])

    def sample(self, logits: _Rows, batch: Batch) -> Picks:
        native_batch, top = self._batches[batch], MAX_TOP_LOGPROBS
        ints = np.empty((native_batch.picks.live, 4 + 2 * top), np.int32)  # `Picked` in sampling.h
        candidates = np.empty((len(ints), batch.most_candidates), np.float32)
        self._device.sample(logits.native, native_batch, ints, candidates)
        floats = ints.view(np.float32)
        return Picks(
            ints[:, 0], floats[:, 1], floats[:, 2], floats[:, 3], ints[:, 4:-top], floats[:, -top:], candidates
        )

    def time_kernels(self, enabled: bool) -> None:
        self._device.time(enabled)

    def kernel_seconds(self) -> dict[str, float]:
        return dict(self._device.seconds())

    def census(self, run: Callable[[], object]) -> list[Any]:
        """List the jobs that `run` gives the threads: each one's `kernel`, `items`, and whether it has a `barrier`."""
        self._device.start_census()
        try:
            run()
        finally:
            jobs = self._device.stop_census()
        return list(jobs)

    def put(self, array: np.ndarray) -> _Rows:
        (count, width), bf16 = array.shape, array.dtype == ml_dtypes.bfloat16
        memory = self._memory.allocate(count * self._kernels.Rows.row_bytes(width, bf16))
        rows = self._view(memory, self._kernels.Count.fixed(count), width, bf16)
        rows.array[:] = array
        return rows

    def write(self, store: Any, slot: int, rows: np.ndarray) -> None:
        self._device.write(store, slot, np.ascontiguousarray(rows))

    def get(self, rows: _Rows) -> np.ndarray:
        return rows.array[: rows.native.count.live].astype(np.float32)

    def _new(self, count: Any, width: int) -> _Rows:
        lease = self._workspace.lease(count.capacity * self._kernels.Rows.row_bytes(width, False))
        return self._view(lease.buffer, count, width, owner=lease)

    def _view(self, memory: np.ndarray, count: Any, width: int, bf16: bool = False, owner: object = None) -> _Rows:
        padded = memory.reshape(count.capacity, self._kernels.Rows.row_bytes(width, bf16))
        array = padded.view(ml_dtypes.bfloat16 if bf16 else np.float32)[:, :width]
        return _Rows(self._kernels.Rows(self._kernels.Memory(memory), count, width, bf16), array, owner)

    # Operations

    def embed(self, table: _Linear, batch: Batch, scale: float = 1.0) -> _Rows:
        out = self._new(self._batches[batch].tokens, table.matrix.inputs)
        self._device.embed(table.matrix, self._batches[batch], scale, out.native)
        return out

    def select(self, x: _Rows, batch: Batch) -> _Rows:
        out = self._new(self._batches[batch].picks, x.native.width)
        self._device.select(x.native, self._batches[batch], out.native)
        return out

    def norm(self, x: _Rows, norm: Any) -> _Rows:
        out = self._new(x.native.count, x.native.width)
        self._device.norm(x.native, norm, out.native)
        return out

    def add(self, x: _Rows, other: _Rows | None = None, scale: float = 1.0) -> _Rows:
        out = self._new(x.native.count, x.native.width)
        self._device.add(x.native, other and other.native, scale, out.native)
        return out

    def gate(self, gate: _Rows, x: _Rows, activation: Gate) -> _Rows:
        out = self._new(x.native.count, x.native.width)
        self._device.gate(gate.native, x.native, self._kernels.Activation[activation], out.native)
        return out

    def cap(self, x: _Rows, limit: float) -> _Rows:
        self._device.cap(x.native, limit, x.native)
        return x

    def columns(self, parts: Sequence[tuple[_Rows, int, int]]) -> _Rows:
        out = self._new(parts[0][0].native.count, sum(end - start for _, start, end in parts))
        self._device.columns([self._kernels.Columns(x.native, start, end) for x, start, end in parts], out.native)
        return out

    def by_head(self, x: _Rows, weights: Any) -> _Rows:
        count, heads = x.native.count, weights.copies
        apart, out = self._new(count.times(heads), weights.inputs), self._new(count, heads * weights.outputs)
        self._device.by_head(x.native, weights, apart.native, out.native)
        return out

    def linear(
        self, x: _Rows, weight: _Linear, *, scale: float = 1.0, relu: bool = False, add_to: _Rows | None = None
    ) -> _Rows:
        if add_to is x:
            raise ValueError("linear cannot add to the rows that it is reading")
        out = add_to or self._new(x.native.count, weight.matrix.outputs)
        self._device.linear(x.native, weight.matrix, weight.bias, scale, relu, add_to is not None, out.native)
        return out

    def gated(self, x: _Rows, weight: Any, activation: Activation = "silu") -> _Rows:
        out = self._new(x.native.count, weight.outputs)
        self._device.gated(x.native, weight, self._kernels.Activation[activation], out.native)
        return out

    def adapt(self, x: _Rows, weights: Any, batch: Batch, picked: bool, *, add_to: _Rows, scale: float = 1.0) -> _Rows:
        inner = self._new(x.native.count, weights.rank)
        self._device.adapt(x.native, weights, self._batches[batch], picked, scale, inner.native, add_to.native)
        return add_to

    def choose(self, x: _Rows, adapter: int, batch: Batch, picked: bool, *, into: _Rows) -> _Rows:
        self._device.choose(x.native, adapter, self._batches[batch], picked, into.native)
        return into

    def activate(
        self,
        x: _Rows,
        precision: Precision,
        gate: _Rows | None = None,
        activation: Activation = "silu",
        limit: float | None = None,
    ) -> _Rows:
        if gate and limit is not None:
            self._device.clamped_gate(gate.native, limit, x.native)
        elif gate:
            self._device.gate(gate.native, x.native, self._kernels.Activation[activation], x.native)
        else:
            self._device.rectify(x.native)
        return x

    def rotate_and_cache(
        self,
        qkv: _Rows,
        cache: Any,
        batch: Batch,
        rotary: Any = None,
        head_norms: tuple[Any, Any] | None = None,
        queries_only: bool = False,
        axes: Any = None,
    ) -> _Rows | None:
        stored = 0 if queries_only else 1 if cache.latent else 2
        width = qkv.native.width - stored * cache.kv_heads * cache.head_dim
        out = self._new(qkv.native.count, width) if width else None
        settings = (rotary, *(head_norms or (None, None)), axes, queries_only)
        self._device.rotate_and_cache(qkv.native, cache, self._batches[batch], *settings, out and out.native)
        return out

    def attend(self, queries: _Rows, cache: Any, batch: Batch, attention: Attention) -> _Rows:
        out = self._new(queries.native.count, queries.native.width)
        seen = (attention.causal, attention.cross, attention.groups, attention.window or 0)
        settings = (attention.scale, *seen, attention.bias, attention.cap, attention.sinks)
        self._device.attend(queries.native, cache, self._batches[batch], *settings, out.native)
        return out

    def scan(self, x: _Rows, layer: Any, state: Any, batch: Batch) -> _Rows:
        out = self._new(x.native.count, layer.outputs)
        self._device.scan(x.native, layer, state, self._batches[batch], out.native)
        return out

    def store(self, x: _Rows, store: Any, batch: Batch, offset: int = 0) -> None:
        self._device.store(x.native, store, self._batches[batch], offset)

    def gather(self, store: Any, batch: Batch, offset: int = 0, into: _Rows | None = None) -> _Rows:
        out = into or self._new(self._batches[batch].tokens, store.width)
        self._device.gather(store, self._batches[batch], offset, into is not None, out.native)
        return out

    def layer_norm(self, x: _Rows, weights: Any, epsilon: float) -> _Rows:
        out = self._new(x.native.count, x.native.width)
        self._device.layer_norm(x.native, weights, epsilon, out.native)
        return out

    def gelu(self, x: _Rows, tanh: bool = False) -> _Rows:
        self._device.gelu(x.native, tanh)
        return x

    def clip(self, x: _Rows, low: float, high: float) -> _Rows:
        out = self._new(x.native.count, x.native.width)
        self._device.clip(x.native, low, high, out.native)
        return out

    def add_positions(self, x: _Rows, table: Any, batch: Batch, second: int = 0) -> _Rows:
        self._device.add_positions(x.native, table, self._batches[batch], second)
        return x

    def pool(self, x: _Rows, batch: Batch, kind: Pooling, skips: bool = False) -> _Rows:
        out = self._new(self._batches[batch].picks, x.native.width)
        self._device.pool(x.native, self._batches[batch], self._kernels.Pooling[kind], skips, out.native)
        return out

    def route(self, logits: _Rows, routing: Routing) -> _Routes:
        routes = self._kernels.Routes()
        settings = (routing.top, routing.normalize, routing.floor, routing.scale, routing.correction)
        self._device.route(logits.native, *settings, routing.sigmoid, routing.groups, routing.top_groups, routes)
        return _Routes(routes, [(routes, rank) for rank in range(routing.top)])

    def experts(self, x: _Rows, routes: _Routes, weights: Any) -> _Rows:
        count = x.native.count.times(len(routes.ranks))
        inner, out = self._new(count, weights.inward.outputs), self._new(count, weights.outward.outputs)
        self._device.experts(x.native, routes.native, weights, inner.native, out.native)
        return out

    def by_expert(self, x: _Rows, routes: _Routes, weights: _Linear, outward: bool) -> _Rows:
        out = self._new(x.native.count.times(1 if outward else len(routes.ranks)), weights.matrix.outputs)
        self._device.by_expert(x.native, routes.native, weights.matrix, weights.bias, outward, out.native)
        return out

    def adapt_by_expert(
        self,
        x: _Rows,
        routes: _Routes,
        weights: Any,
        outward: bool,
        batch: Batch,
        picked: bool,
        first: int,
        *,
        add_to: _Rows,
    ) -> _Rows:
        inner, rows = self._new(add_to.native.count, weights.rank), (self._batches[batch], picked, first)
        self._device.adapt_by_expert(x.native, routes.native, weights, outward, *rows, inner.native, add_to.native)
        return add_to

    def zip_add(
        self,
        accumulator: _Rows | list[_Rows] | None,
        rows: _Rows,
        index: Any,
        total_rows: int | None = None,
        subbatch_rows: int | None = None,
    ) -> _Rows | list[_Rows]:
        pieces, in_pieces = as_pieces(accumulator, subbatch_rows)
        if not pieces:
            sizes = piece_sizes(total_rows, subbatch_rows)
            zeros = self.put(np.broadcast_to(np.float32(0), (sum(sizes), rows.native.width)))
            pieces = self.split(zeros, sizes[0]) if in_pieces else [zeros]
            if self._device.recording:
                self._zeroed.append(zeros.array)
        total = checked_total([len(piece.array) for piece in pieces], total_rows, subbatch_rows if in_pieces else None)
        if isinstance(index, np.ndarray):
            index = (checked_index(index, rows.native.count.live, total),)
        self._device.zip_add([piece.native for piece in pieces], rows.native, *index)
        return pieces if in_pieces else pieces[0]

    def split(self, x: _Rows, rows: int) -> list[_Rows]:
        arrays = {first: x.array[first : first + rows] for first in range(0, len(x.array), rows)}
        return [_Rows(x.native.piece(first, len(array)), array, x) for first, array in arrays.items()]

    def join(self, pieces: list[_Rows]) -> _Rows:
        whole = pieces[0].owner
        if not isinstance(whole, _Rows) or any(piece.owner is not whole for piece in pieces):
            raise ValueError("join needs the pieces of one split")
        return whole
