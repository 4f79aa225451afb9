"""The `Backend` protocol on an NVIDIA GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import Activation, Attention, Backend, Gate, Gating, Heads, Pooling, Precision, Routing
from ..batch import PICK, TOKEN, Batch
from ..device_info import Appetite, DeviceInfo
from ..matrix import Weight
from ..scan import ScanShape, ScanWeights
from ..zipping import as_pieces, checked_index, checked_total, piece_sizes
from . import adapters, elementwise, fusions, heads, packing, products, quantized
from . import attention as paged
from . import rows as rowwise
from .adapters import LowRank
from .attention.cache import Cache, Rounded
from .experts import Experts, Routes, route
from .launch import covering
from .memory import Memory, empty, fetched, require_triton, stored
from .packing import Packed
from .paddle_memory import PaddleMemory
from .products import Matrices, Product
from .rows import NORM_WARPS, for_each_row, norm_columns
from .scan import Scan, State, scan
from .steps import Steps
from .tensors import BFLOAT16, FLOAT32, INT8, INT32, Count, Norm, Pointer, Rows, Table, dtype_of
from .variants import variants_of

_COLUMNS = 1024  # that a program takes of its one row
_WRITTEN_ROWS = 1024  # at a time, through a buffer of their own
_POOLED_COLUMNS = 128  # fewer, as there are few spans, and each is walked row by row


class CudaBackend(Steps, Backend):
    """Triton kernels, replayed as CUDA graphs. `memory` reaches the GPU; the default goes through Paddle.

    With `tune`, it races the kernels that have not been proved on this kind of card.
    """

    exact = True

    def __init__(self, memory: Memory | None = None, tune: bool = False) -> None:
        require_triton()
        super().__init__(memory or PaddleMemory())
        self.name = f"cuda/{self._memory.gpu.kind}"
        # An H100 gets 1,024 sequences and 8,192 prompt tokens. Reading the weights is then a small part of a step.
        sequences = covering(4 * self._memory.gpu.processors, least=Appetite().sequences)
        batch = Appetite(sequences, max(8 * sequences, Appetite().prompt_tokens))
        self.info = DeviceInfo(
            "cuda",
            on_host=False,
            queues=True,
            preallocates=True,
            rounds_inputs=False,
            batch_defaults=batch,
            quantizations=("int8", "int4", "fp8"),
        )
        self.variants = variants_of(self._memory)
        self.variants.tune = tune

    def free_memory(self) -> int:
        return self._memory.free_bytes()

    # Loading

    def load_linear(
        self, weight: Weight, precision: Precision, bias: np.ndarray | None = None, heads: Heads | None = None
    ) -> Matrices:
        return packing.load(self._memory, [weight], 1, precision, bias)

    def load_gated(self, gate: Weight, up: Weight, precision: Precision) -> Matrices:
        return packing.load(self._memory, [gate, up], 2, precision)

    def load_experts(
        self,
        gate: Sequence[Weight],
        up: Sequence[Weight],
        down: Sequence[Weight],
        precision: Precision,
        biases: Sequence[np.ndarray] | None = None,
        gating: Gating | None = None,
    ) -> Experts:
        pairs = [matrix for pair in zip(gate, up, strict=True) for matrix in pair]
        paired_bias, down_bias = (None, None) if biases is None else (np.stack(list(biases[:2]), axis=1), biases[2])
        first = packing.load(self._memory, pairs, 2, precision, paired_bias)
        return Experts(first, packing.load(self._memory, down, 1, precision, down_bias), gating or Gating())

    def load_by_expert(
        self, weights: Sequence[Weight], precision: Precision, bias: np.ndarray | None = None
    ) -> Matrices:
        return packing.load(self._memory, weights, 1, precision, bias)

    def load_by_head(self, weights: np.ndarray, precision: Precision) -> Matrices:
        if precision.quantization == "fp8":  # these are small, and their kernel has no FP8
            precision = replace(precision, quantization=None)
        return Matrices.load(self._memory, list(weights), precision)

    def load_low_rank(self, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision) -> LowRank:
        return LowRank.load(self._memory, down, up, adapters, precision)

    def load_scan(self, shape: ScanShape, weights: ScanWeights) -> Scan:
        return Scan(shape, *(stored(self._memory, table, FLOAT32) for table in weights))

    def load_norm(self, weight: np.ndarray, epsilon: float, precision: Precision) -> Norm:
        return Norm(stored(self._memory, weight, FLOAT32), float(epsilon), dtype_of(precision), weight.size)

    def load_table(self, values: np.ndarray) -> Table:
        return Table(stored(self._memory, values, FLOAT32), values.shape[-1])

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
        if block_size & (block_size - 1):
            raise ValueError(f"The CUDA backend needs a block size that is a power of two, not {block_size}")
        heads, dtype = kv_heads * blocks * block_size * (1 if latent else 2), dtype_of(precision)
        data = empty(self._memory, INT8 if precision.cache else dtype, heads * head_dim)
        rounded = Rounded(precision.cache, empty(self._memory, FLOAT32, heads), dtype) if precision.cache else None
        return Cache(data, blocks * block_size, block_size, kv_heads, head_dim, windowed, latent, rounded)

    def new_state(self, slots: int, shape: ScanShape) -> State:
        return State(*(empty(self._memory, FLOAT32, slots * max(width, 1)) for width in shape.state_widths))

    def new_store(self, slots: int, width: int, precision: Precision) -> Table:
        return Table(empty(self._memory, dtype_of(precision), slots * width), width)

    # Copies

    def put(self, array: np.ndarray) -> Rows:
        data = stored(self._memory, array, BFLOAT16 if array.dtype == BFLOAT16 else FLOAT32)
        return Rows(data, self._program.fixed_count(len(array)), array.shape[1])

    def write(self, store: Table, slot: int, rows: np.ndarray) -> None:
        for first in range(0, len(rows), _WRITTEN_ROWS):
            part = self.put(rows[first : first + _WRITTEN_ROWS])
            target = Rows(store.data.plus((slot + first) * store.width), part.count, store.width)
            rowwise.gather(self._program, "write", part.data, target)

    def get(self, rows: Rows) -> np.ndarray:
        count = rows.count
        live = min(max(int(fetched(self._memory, count.word, 1)[0]) - count.skip, 0), count.limit)
        return fetched(self._memory, rows.data, live * rows.width).astype(np.float32).reshape(live, rows.width)

    # Operations

    def embed(self, table: Matrices, batch: Batch, scale: float = 1.0) -> Rows:
        on_device = self._batches[batch]
        return self._look_up(table, on_device.token_count, _field(on_device.tokens, TOKEN, "id"), scale)

    def _look_up(self, table: Matrices, count: Count, ids: tuple[Pointer, int], scale: float) -> Rows:
        out = self._program.rows(count, table.inputs, FLOAT32)
        if isinstance(table, Packed):
            return quantized.embed(self._program, table, out, ids, scale)
        return rowwise.gather(self._program, "embed", table.values, out, ids, table.scales, scale)

    def select(self, x: Rows, batch: Batch) -> Rows:
        on_device = self._batches[batch]
        out = self._program.rows(on_device.pick_count, x.width, x.start.dtype)
        return rowwise.gather(self._program, "select", x.data, out, _field(on_device.picks, PICK, "row"))

    def norm(self, x: Rows, norm: Norm) -> Rows:
        return (rowwise.norm if norm.width == x.width else heads.norm)(self._program, x, norm)

    def add(self, x: Rows, other: Rows | None = None, scale: float = 1.0) -> Rows:
        return elementwise.add(self._program, x, other, scale)

    def gate(self, gate: Rows, x: Rows, activation: Gate) -> Rows:
        return elementwise.gate(self._program, gate, x, activation)

    def cap(self, x: Rows, limit: float) -> Rows:
        return elementwise.cap(self._program, x, limit)

    def columns(self, parts: Sequence[tuple[Rows, int, int]]) -> Rows:
        return elementwise.columns(self._program, parts)

    def by_head(self, x: Rows, weights: Matrices) -> Rows:
        return heads.multiply(self._program, x, weights)

    def linear(
        self, x: Rows, weight: Matrices, *, scale: float = 1.0, relu: bool = False, add_to: Rows | None = None
    ) -> Rows:
        program = self._program
        out = rowwise.converted(program, add_to, FLOAT32) if add_to else program.rows(x.count, weight.outputs, FLOAT32)
        return self._multiply(Product("linear", x, weight, out, scale=scale, relu=relu, accumulate=add_to is not None))

    def gated(self, x: Rows, weight: Matrices, activation: Activation = "silu") -> Rows:
        out = self._program.rows(x.count, weight.outputs, weight.dtype)
        return self._multiply(Product("gated", x, weight, out, gelu=activation == "gelu_tanh"))

    def _multiply(self, product: Product) -> Rows:
        if isinstance(product.weight, Packed):
            return quantized.multiply(self._program, quantized.arranged(self._program, product, product.weight))
        return (products if product.groups else fusions).multiply(self._program, product)

    def adapt(self, x: Rows, weights: LowRank, batch: Batch, picked: bool, *, add_to: Rows, scale: float = 1.0) -> Rows:
        return adapters.adapt(self._program, x, weights, self._batches[batch], picked, add_to, scale)

    def choose(self, x: Rows, adapter: int, batch: Batch, picked: bool, *, into: Rows) -> Rows:
        return adapters.choose(self._program, x, adapter, self._batches[batch], picked, into)

    def activate(
        self,
        x: Rows,
        precision: Precision,
        gate: Rows | None = None,
        activation: Activation = "silu",
        limit: float | None = None,
    ) -> Rows:
        return adapters.activate(self._program, x, precision, gate, Gating(activation, limit))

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
        operands = (self._program, qkv, cache, self._batches[batch], rotary, head_norms, queries_only)
        return paged.rotate_and_cache(*operands, axes) if axes else fusions.rotate_and_cache(*operands)

    def attend(self, queries: Rows, cache: Cache, batch: Batch, attention: Attention) -> Rows:
        return paged.attend(self._program, queries, cache, self._batches[batch], attention)

    def scan(self, x: Rows, layer: Scan, state: State, batch: Batch) -> Rows:
        return scan(self._program, x, layer, state, self._batches[batch])

    def store(self, x: Rows, store: Table, batch: Batch, offset: int = 0) -> None:
        slots = _field(self._batches[batch].tokens, TOKEN, "slot")
        rowwise.store(self._program, x, store.data.plus(offset * store.width), slots)

    def gather(self, store: Table, batch: Batch, offset: int = 0, into: Rows | None = None) -> Rows:
        program, on_device = self._program, self._batches[batch]
        out = (
            rowwise.converted(program, into, FLOAT32)
            if into
            else program.rows(on_device.token_count, store.width, FLOAT32)
        )
        operands: dict[str, Any] = {"store": store.data.plus(offset * store.width), "tokens": on_device.tokens}
        for_each_row(program, "rows.recall", out, _COLUMNS, out=out.data, **operands, keeps=int(into is not None))
        return out

    def layer_norm(self, x: Rows, weights: Table, epsilon: float) -> Rows:
        x, out = rowwise.converted(self._program, x, FLOAT32), self._program.rows(x.count, x.width, FLOAT32)
        operands: dict[str, Any] = {"x": x.data, "weights": weights.data, "epsilon": float(epsilon), "out": out.data}
        for_each_row(self._program, "encoders.layer_norm", x, norm_columns(x.width), NORM_WARPS, **operands)
        return out

    def gelu(self, x: Rows, tanh: bool = False) -> Rows:
        x = rowwise.converted(self._program, x, FLOAT32)
        for_each_row(self._program, "encoders.gelu", x, _COLUMNS, out=x.data, TANH=tanh)
        return x

    def clip(self, x: Rows, low: float, high: float) -> Rows:
        x, out = rowwise.converted(self._program, x, FLOAT32), self._program.rows(x.count, x.width, FLOAT32)
        for_each_row(
            self._program, "encoders.clip", x, _COLUMNS, x=x.data, low=float(low), high=float(high), out=out.data
        )
        return out

    def add_positions(self, x: Rows, table: Table, batch: Batch, second: int = 0) -> Rows:
        x, on_device = rowwise.converted(self._program, x, FLOAT32), self._batches[batch]
        operands: dict[str, Any] = {"table": table.data, "tokens": on_device.tokens, "picks": on_device.picks}
        for_each_row(self._program, "encoders.add_positions", x, _COLUMNS, out=x.data, **operands, second=second)
        return x

    def pool(self, x: Rows, batch: Batch, kind: Pooling, skips: bool = False) -> Rows:
        on_device = self._batches[batch]
        out = self._program.rows(on_device.pick_count, x.width, FLOAT32)
        operands: dict[str, Any] = {"x": x.data, "spans": on_device.spans, "picks": on_device.picks}
        operands |= {f"IS_{name.upper()}": kind == name for name in ("first", "max", "root_mean", "weighted_mean")}
        for_each_row(self._program, "encoders.pool", out, _POOLED_COLUMNS, out=out.data, **operands, skips=int(skips))
        return out

    def route(self, logits: Rows, routing: Routing) -> Routes:
        return route(self._program, logits, routing)

    def experts(self, x: Rows, routes: Routes, weights: Experts) -> Rows:
        return self.experts_outward(self.experts_inward(x, routes, weights), routes, weights)

    def experts_inward(self, x: Rows, routes: Routes, weights: Experts) -> Rows:
        """The gate and up products. They gather their rows from `x`, so the unzipped input is never written out."""
        weight, gelu, limit = weights.gate_and_up, weights.gating.activation == "gelu_tanh", weights.gating.limit
        out = self._program.rows(routes.groups.count, weight.outputs, weight.dtype)
        return self._multiply(Product("gated", x, weight, out, routes.groups, gelu=gelu, clamp=limit))

    def experts_outward(self, inner: Rows, routes: Routes, weights: Experts) -> Rows:
        out = self._program.rows(inner.count, weights.down.outputs, FLOAT32)
        self._multiply(Product("linear", inner, weights.down, out, routes.groups))
        return fusions.to_be_zipped(self._program, routes, out)

    def by_expert(self, x: Rows, routes: Routes, weights: Matrices, outward: bool) -> Rows:
        program, groups = self._program, routes.groups
        if not outward:  # only the gated kernel unzips, and the linear one always weighs
            unzipped = program.rows(groups.count, x.width, x.start.dtype)
            x = rowwise.gather(program, "experts", x.data, unzipped, (groups.tokens.plus(0), 1))
            groups = replace(groups, weights=stored(self._memory, np.ones(groups.count.limit), FLOAT32))
        return self._multiply(Product("linear", x, weights, program.rows(x.count, weights.outputs, FLOAT32), groups))

    def adapt_by_expert(
        self,
        x: Rows,
        routes: Routes,
        weights: LowRank,
        outward: bool,
        batch: Batch,
        picked: bool,
        first: int,
        *,
        add_to: Rows,
    ) -> Rows:
        routed = adapters.Routed(routes.groups, outward, first)
        return adapters.adapt(self._program, x, weights, self._batches[batch], picked, add_to, 1.0, routed)

    def zip_add(
        self,
        accumulator: Rows | list[Rows] | None,
        rows: Rows,
        index: Pointer | np.ndarray,
        total_rows: int | None = None,
        subbatch_rows: int | None = None,
    ) -> Rows | list[Rows]:
        pieces, in_pieces = as_pieces(accumulator, subbatch_rows)
        subbatch_rows = subbatch_rows if in_pieces else None
        sizes = [piece.count.limit for piece in pieces] or piece_sizes(total_rows, subbatch_rows)
        total = checked_total(sizes, total_rows, subbatch_rows)
        if widths := {piece.width for piece in pieces} - {rows.width}:
            raise ValueError(f"zip_add: the rows are {rows.width} wide, and the accumulator {min(widths)}")
        if isinstance(index, np.ndarray):
            index = stored(self._memory, checked_index(index, rows.count.limit, total), INT32)

        pieces = [rowwise.converted(self._program, piece, FLOAT32) for piece in pieces]
        pieces = pieces or [rowwise.zeros(self._program, size, rows.width) for size in sizes]
        for number, piece in enumerate(pieces):
            fusions.zip_add(self._program, piece, number * sizes[0], rows, index)
        return pieces if in_pieces else pieces[0]

    def split(self, x: Rows, rows: int) -> list[Rows]:
        return [x.piece(start, rows) for start in range(0, x.count.limit, rows)]

    def join(self, pieces: list[Rows]) -> Rows:
        return rowwise.join(self._program, pieces)


def _field(records: Pointer, record: np.dtype, name: str) -> tuple[Pointer, int]:
    """A field's word in the first record, and the words from one record to the next."""
    assert record.fields is not None
    return records.plus(record.fields[name][1] // 4), record.itemsize // 4
