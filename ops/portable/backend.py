"""The backend protocol in Paddle's operators: the reference for every kernel, and the backend of XPU and HPU."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import ml_dtypes
import numpy as np
from loguru import logger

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
from ..batch import NULL_BLOCK, NULL_SLOT, Batch, Span
from ..device_info import DeviceInfo
from ..errors import SetupError
from ..host import usable_cores
from ..matrix import Weight
from ..paddle_import import explaining_build
from ..sampling import Entropy, Picks, Sampler
from ..scan import ScanShape, ScanWeights
from ..zipping import as_pieces, checked_index, checked_total, piece_sizes
from . import attention as paged
from . import encoders
from . import experts as mixture
from .activations import activated, capped, clamped_gate
from .adapters import LowRank, choose
from .buckets import Buckets, NoBuckets, Shape
from .layout import Layout, padded
from .memory import Memory, Tensor, paddle
from .sampling import sample
from .scan import Scan, State, scan
from .tensors import Rows
from .weights import Experts, Gated, Matrix, Norm, as_stack, as_type, rounded

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Portable = TypeVar("Portable", bound="PortableBackend")

_OFFERED_SHARE = 0.8  # of the free memory; the rest is kept for Paddle's operators, which allocate as they run
_PLUG_IN_EXHAUSTED = (
    "CustomDevice error, the error code is : 2.",  # C_FAILED, as a plug-in's allocator returns it
    "synDeviceMalloc() failed",  # Gaudi's throws this instead
)
_COPIED_AT_ONCE = 16  # blocks
_WRITTEN_AT_ONCE = 256  # rows
_EVERY_STAGE = Sampler(temperature=1, top_k=1, top_p=0.5, presence_penalty=1, top_logprobs=1, entropy=Entropy.SAMPLING)


@contextmanager
def _explained(backend: str, doing: str) -> Iterator[None]:
    """Turns running out of memory, or a build that does not suit the card, into advice."""
    try:
        with explaining_build():
            yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and not any(words in str(error) for words in _PLUG_IN_EXHAUSTED):
            raise
        raise SetupError(
            f"{backend} ran out of memory in {doing}. Lower cache.num_blocks, scheduler.max_batch_size,"
            " prefill.chunk_size or model.max_length, or set model.quantization=int8 or int4."
            " device.parallel shares a model among several devices."
        ) from error


def _operation(
    method: Callable[Concatenate[Portable, Arguments], Result],
) -> Callable[Concatenate[Portable, Arguments], Result]:
    """Times a method on request, and explains its failures."""

    @wraps(method)
    def run(self: Portable, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        start = time.perf_counter() if self._timing else 0.0
        with _explained(self.name, method.__name__):
            result = method(self, *args, **kwargs)
        if self._timing:
            self.memory.synchronize()
            self._seconds[method.__name__] += time.perf_counter() - start
        return result

    return run


class PortableBackend(Backend):
    """Runs on any Paddle place. Vendors' matrix kernels choose their order of sums by shape, so it is not exact."""

    exact = False

    def __init__(
        self,
        place: str = "cpu",
        threads: int | None = None,
        buckets: Buckets | None = None,
        memory_gib: float | None = None,
    ) -> None:
        self.memory = Memory(place, int(memory_gib * 2**30) if memory_gib else None)
        self.name = f"portable/{self.memory.kind}"
        on_host = self.memory.kind == "cpu"
        self.info = DeviceInfo("portable", on_host=on_host, rounds_inputs=False, offered_share=_OFFERED_SHARE)
        self._buckets = buckets or NoBuckets()
        self._step: Layout | None = None
        self._timing = False
        self._seconds: dict[str, float] = defaultdict(float)
        paddle.base.core.set_num_threads(threads or usable_cores())

    def free_memory(self) -> int:
        return int(self.memory.free_bytes() * _OFFERED_SHARE)

    # Loading

    @_operation
    def load_linear(
        self, weight: Weight, precision: Precision, bias: np.ndarray | None = None, heads: Heads | None = None
    ) -> Matrix:
        return Matrix.load(self.memory, weight, precision, bias)

    @_operation
    def load_gated(self, gate: Weight, up: Weight, precision: Precision) -> Gated:
        return Gated(Matrix.load(self.memory, gate, precision), Matrix.load(self.memory, up, precision))

    @_operation
    def load_experts(
        self,
        gate: Sequence[Weight],
        up: Sequence[Weight],
        down: Sequence[Weight],
        precision: Precision,
        biases: Sequence[np.ndarray] | None = None,
        gating: Gating | None = None,
    ) -> Experts:
        parts = zip((gate, up, down), [None] * 3 if biases is None else list(biases), strict=True)
        gates, ups, downs = (Matrix.load(self.memory, as_stack(weights), precision, bias) for weights, bias in parts)
        return Experts(Gated(gates, ups), downs, gating or Gating())

    @_operation
    def load_by_expert(self, weights: Sequence[Weight], precision: Precision, bias: np.ndarray | None = None) -> Matrix:
        return Matrix.load(self.memory, as_stack(weights), precision, bias)

    @_operation
    def load_by_head(self, weights: np.ndarray, precision: Precision) -> Matrix:
        return Matrix.load(self.memory, weights, precision)

    @_operation
    def load_low_rank(self, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision) -> LowRank:
        return LowRank.load(self.memory, down, up, adapters, precision)

    @_operation
    def load_scan(self, shape: ScanShape, weights: ScanWeights) -> Scan:
        return Scan(
            shape, *map(self.memory.upload, (weights.by_channel[:-1], weights.by_channel[-1], *weights.by_head))
        )

    def load_norm(self, weight: np.ndarray, epsilon: float, precision: Precision) -> Norm:
        return Norm(self.load_table(rounded(weight, precision)), epsilon)

    @_operation
    def load_table(self, values: np.ndarray) -> Tensor:
        return self.memory.upload(values.astype(np.float32))

    @_operation
    def new_cache(
        self,
        blocks: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        precision: Precision,
        windowed: bool = False,
        latent: bool = False,
    ) -> paged.Cache:
        shape = (self.memory, blocks * block_size, kv_heads, head_dim)
        if precision.cache:
            return paged.RoundedCache.of(*shape, precision.cache, windowed, latent)
        return paged.Cache.allocate(*shape, precision.dtype, windowed, latent)

    @_operation
    def new_state(self, slots: int, shape: ScanShape) -> State:
        return State([self.memory.full([slots + 1, width], 0) for width in shape.state_widths if width])

    @_operation
    def new_store(self, slots: int, width: int, precision: Precision) -> Tensor:
        return self.memory.empty([slots, width], precision.dtype)

    # Running

    def capture(self, batch: Batch, forward: Callable[[], Rows | None]) -> Step:
        """Nothing is recorded: a step calls `forward`. With buckets, each shape runs once here, and is compiled."""

        def step(least: Shape | None = None) -> Rows | None:
            try:
                with _explained(self.name, "a step"):
                    self._step = Layout(self.memory, batch, self._buckets, least)
                    return forward()
            finally:
                self._step = None

        shapes, sampled = list(self._buckets.warm_up_shapes(batch.capacity)), set()
        if shapes:
            logger.info("Warming up {} shapes. Fewer device.buckets make this quicker.", len(shapes))
        for shape in shapes:
            batch.fill([])
            result = step(shape)
            if result is None or shape.picks in sampled:
                continue
            if result.tensor.shape[1] >= batch.capacity.vocabulary:
                sampled.add(shape.picks)
                self._warm_up_sampling(result, batch)
        return step

    def _warm_up_sampling(self, logits: Rows, batch: Batch) -> None:
        masks = np.ones((1, batch.capacity.mask_words), np.int32)
        for entropy, candidates in ((Entropy.SAMPLING, []), (Entropy.MODEL, [0])):
            batch.fill(
                [Span([0], 0, 1, [NULL_BLOCK], picks=1, sampler=_EVERY_STAGE, masks=masks, candidates=candidates)]
            )
            batch.picks["entropy"] = entropy
            self.sample(logits, batch)

    @property
    def _layout(self) -> Layout:
        if self._step is None:
            raise RuntimeError("An operation that takes a batch works only inside a captured step")
        return self._step

    def capture_copy(self, caches: Sequence[paged.Cache | Tensor], block_size: int, most: int) -> BlockCopy:
        """With buckets, blocks go in groups of one size, which the null block fills up, so that no shape is new."""

        def copy(pairs: Sequence[tuple[int, int]]) -> None:
            if self._buckets.pads:
                pairs = [*pairs, *[(NULL_BLOCK, NULL_BLOCK)] * (-len(pairs) % _COPIED_AT_ONCE)]
            for first in range(0, len(pairs), _COPIED_AT_ONCE):
                blocks = np.array(pairs[first : first + _COPIED_AT_ONCE], np.int32).T
                self._copy_slots(caches, blocks[..., None] * block_size + np.arange(block_size, dtype=np.int32))

        copy([(NULL_BLOCK, NULL_BLOCK)])
        return copy

    @_operation
    def _copy_slots(self, caches: Sequence[paged.Cache | Tensor], slots: np.ndarray) -> None:
        sources, targets = (self.memory.upload(side.ravel()) for side in slots)  # not every device slices int32
        for cache in caches:
            if isinstance(cache, paged.Cache):
                cache.copy(sources, targets)
            else:
                paged.copy_rows(cache, sources, targets)

    @_operation
    def sample(self, logits: Rows, batch: Batch) -> Picks:
        return sample(self.memory, logits.tensor, batch, self._buckets.pads)

    def time_kernels(self, enabled: bool) -> None:
        self._timing = enabled
        self._seconds.clear()

    def kernel_seconds(self) -> dict[str, float]:
        return dict(self._seconds)

    def put(self, array: np.ndarray) -> Rows:
        stored = array if array.dtype == ml_dtypes.bfloat16 else array.astype(np.float32, copy=False)
        return Rows(self.memory.upload(stored), len(array))

    @_operation
    def write(self, store: Tensor, slot: int, rows: np.ndarray) -> None:
        """With buckets, rows go in groups of one size, which the null slot fills up, so that no shape is new."""
        size = _WRITTEN_AT_ONCE if self._buckets.pads else len(rows)
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            slots = padded(np.arange(len(part), dtype=np.int32) + (slot + first), size, NULL_SLOT)
            paddle.index_put_(
                store, (self.memory.upload(slots),), self.memory.upload(padded(part, size)).cast(store.dtype)
            )

    def get(self, rows: Rows) -> np.ndarray:
        return self.memory.download(as_type(rows.tensor, "float32"))[: rows.live]

    # Operations

    @_operation
    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Rows:
        return Rows(table.take(self._layout.ids).widened() * scale, self._layout.live_tokens)

    @_operation
    def select(self, x: Rows, batch: Batch) -> Rows:
        return Rows(paddle.index_select(x.tensor, self._layout.pick_rows), self._layout.live_picks)

    @_operation
    def norm(self, x: Rows, norm: Norm) -> Rows:
        return Rows(norm.of(x.tensor), x.live)

    @_operation
    def add(self, x: Rows, other: Rows | None = None, scale: float = 1.0) -> Rows:
        y = x.tensor if other is None else x.tensor + other.tensor  # nothing overwrites rows here, so none is copied
        return Rows(y if scale == 1 else y * scale, x.live)

    @_operation
    def gate(self, gate: Rows, x: Rows, activation: Gate) -> Rows:
        return Rows(activated(gate.tensor, activation) * x.tensor, x.live)

    @_operation
    def cap(self, x: Rows, limit: float) -> Rows:
        return Rows(capped(x.tensor, limit), x.live)

    @_operation
    def columns(self, parts: Sequence[tuple[Rows, int, int]]) -> Rows:
        return Rows(paddle.concat([x.tensor[:, start:end] for x, start, end in parts], axis=1), parts[0][0].live)

    @_operation
    def by_head(self, x: Rows, weights: Matrix) -> Rows:
        return Rows(weights.times_by_head(x.tensor), x.live)

    @_operation
    def linear(
        self, x: Rows, weight: Matrix, *, scale: float = 1.0, relu: bool = False, add_to: Rows | None = None
    ) -> Rows:
        y = weight.times(x.tensor)
        y = paddle.nn.functional.relu(y) if relu else y
        y = y if scale == 1 else y * scale
        return Rows(y if add_to is None else add_to.tensor + y, x.live)

    @_operation
    def gated(self, x: Rows, weight: Gated, activation: Activation = "silu") -> Rows:
        return Rows(weight.times(x.tensor, activation), x.live)

    @_operation
    def adapt(self, x: Rows, weights: LowRank, batch: Batch, picked: bool, *, add_to: Rows, scale: float = 1.0) -> Rows:
        return Rows(add_to.tensor + weights.times(x.tensor, self._layout.adapters[picked]) * scale, x.live)

    @_operation
    def choose(self, x: Rows, adapter: int, batch: Batch, picked: bool, *, into: Rows) -> Rows:
        return Rows(choose(x.tensor, adapter, self._layout.adapters[picked], into.tensor), x.live)

    @_operation
    def activate(
        self,
        x: Rows,
        precision: Precision,
        gate: Rows | None = None,
        activation: Activation = "silu",
        limit: float | None = None,
    ) -> Rows:
        if gate and limit is not None:
            return Rows(clamped_gate(gate.tensor, x.tensor, limit), x.live)
        return self.gate(gate, x, activation) if gate else Rows(paddle.nn.functional.relu(x.tensor), x.live)

    @_operation
    def rotate_and_cache(
        self,
        qkv: Rows,
        cache: paged.Cache,
        batch: Batch,
        rotary: Tensor | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
        queries_only: bool = False,
        axes: Tensor | None = None,
    ) -> Rows:
        angles = None if rotary is None else paged.angles_of(self._layout, rotary, axes)
        queries = paged.rotate_and_cache(qkv.tensor, cache, self._layout, angles, head_norms, queries_only)
        return Rows(qkv.tensor, 0) if queries is None else Rows(queries, qkv.live)

    @_operation
    def attend(self, queries: Rows, cache: paged.Cache, batch: Batch, attention: Attention) -> Rows:
        return Rows(paged.attend(queries.tensor, cache, self._layout, attention), queries.live)

    @_operation
    def scan(self, x: Rows, layer: Scan, state: State, batch: Batch) -> Rows:
        return Rows(scan(self.memory, x.tensor, layer, state, self._layout.lanes), x.live)

    @_operation
    def store(self, x: Rows, store: Tensor, batch: Batch, offset: int = 0) -> None:
        slots = self._layout.slots + self.memory.full([1], offset, "int32")
        paddle.index_put_(store, (slots,), x.tensor.cast(store.dtype))

    @_operation
    def gather(self, store: Tensor, batch: Batch, offset: int = 0, into: Rows | None = None) -> Rows:
        slots, full = self._layout.gather_slots, self.memory.full
        rows = as_type(paddle.index_select(store, slots + full([1], offset, "int32")), "float32")
        is_stored = slots.cast("float32").reshape([-1, 1]).expand(rows.shape) > full([1], NULL_SLOT)
        return Rows(
            paddle.where(is_stored, rows, into.tensor if into else full(rows.shape, 0)), self._layout.live_tokens
        )

    @_operation
    def layer_norm(self, x: Rows, weights: Tensor, epsilon: float) -> Rows:
        return Rows(encoders.layer_norm(x.tensor, weights, epsilon), x.live)

    @_operation
    def gelu(self, x: Rows, tanh: bool = False) -> Rows:
        return Rows(activated(x.tensor, "gelu_tanh") if tanh else encoders.gelu(x.tensor), x.live)

    @_operation
    def clip(self, x: Rows, low: float, high: float) -> Rows:
        raised = paddle.maximum(x.tensor, self.memory.full([1], low))
        return Rows(-paddle.maximum(-raised, self.memory.full([1], -high)), x.live)  # HPU has no clip

    @_operation
    def add_positions(self, x: Rows, table: Tensor, batch: Batch, second: int = 0) -> Rows:
        return Rows(encoders.add_positions(x.tensor, table, self._layout, second), x.live)

    @_operation
    def pool(self, x: Rows, batch: Batch, kind: Pooling, skips: bool = False) -> Rows:
        return Rows(encoders.pool(x.tensor, self._layout, kind, skips), self._layout.live_picks)

    @_operation
    def route(self, logits: Rows, routing: Routing) -> mixture.Routes:
        ragged = self.memory.kind == "cpu" and not self._buckets.pads
        return mixture.route(self.memory, logits.tensor, routing, ragged)

    @_operation
    def experts(self, x: Rows, routes: mixture.Routes, weights: Experts) -> Rows:
        """Padding may lie between the experts' rows here. It has an index of −1 in each of `routes.ranks`."""
        rows = mixture.run_outward(mixture.run_inward(x.tensor, routes, weights), routes, weights)
        return Rows(rows, rows.shape[0])

    @_operation
    def by_expert(self, x: Rows, routes: mixture.Routes, weights: Matrix, outward: bool) -> Rows:
        rows = mixture.by_expert(x.tensor, routes, partial(mixture.grouped, weights), outward)
        return Rows(rows, rows.shape[0])

    @_operation
    def adapt_by_expert(
        self,
        x: Rows,
        routes: mixture.Routes,
        weights: LowRank,
        outward: bool,
        batch: Batch,
        picked: bool,
        first: int,
        *,
        add_to: Rows,
    ) -> Rows:
        owners = routes.tokens + self.memory.full([1], first, "int32")
        adapters = paddle.index_select(self._layout.adapters[picked], owners)
        rows = mixture.by_expert(x.tensor, routes, partial(weights.times_by_expert, adapters), outward)
        return Rows(add_to.tensor + rows, add_to.live)

    @_operation
    def zip_add(
        self,
        accumulator: Rows | list[Rows] | None,
        rows: Rows,
        index: Tensor | np.ndarray,
        total_rows: int | None = None,
        subbatch_rows: int | None = None,
    ) -> Rows | list[Rows]:
        pieces, in_pieces = as_pieces(accumulator, subbatch_rows)
        subbatch_rows = subbatch_rows if in_pieces else None
        if not pieces:
            sizes = piece_sizes(total_rows, subbatch_rows)
            pieces = [Rows(self.memory.full([size, rows.tensor.shape[1]], 0), size) for size in sizes]
        if isinstance(index, np.ndarray):
            total = checked_total([piece.live for piece in pieces], total_rows, subbatch_rows)
            index = checked_index(index, rows.live, total)
            index = self.memory.upload(np.pad(index, (0, rows.tensor.shape[0] - rows.live), constant_values=-1))
        if widths := {piece.tensor.shape[1] for piece in pieces} - {rows.tensor.shape[1]}:
            raise ValueError(f"zip_add: rows of width {rows.tensor.shape[1]} do not fit a width of {widths.pop()}")
        sums = mixture.zip_add(self.memory, [piece.tensor for piece in pieces], rows.tensor, index)
        results = [Rows(tensor, piece.live) for tensor, piece in zip(sums, pieces, strict=True)]
        return results if in_pieces else results[0]

    def split(self, x: Rows, rows: int) -> list[Rows]:
        if x.tensor.shape[0] <= rows:
            return [x]
        starts = range(0, x.tensor.shape[0], rows)
        return [Rows(x.tensor[start : start + rows], min(max(x.live - start, 0), rows)) for start in starts]

    def join(self, pieces: list[Rows]) -> Rows:
        if len(pieces) == 1:
            return pieces[0]
        return Rows(paddle.concat([piece.tensor for piece in pieces]), sum(piece.live for piece in pieces))
