"""The `Backend` protocol, which is all that a model knows of a device, and the values that its methods take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from .batch import Batch
from .device_info import DeviceInfo
from .matrix import Weight
from .sampling import Picks
from .scan import ScanShape, ScanWeights

ARITHMETIC = 2  # raised whenever a change to an exact backend changes a bit of what it computes

# Opaque handles: only the backend that made one may look inside.
Rows: TypeAlias = Any  # activations, [rows, width]; the batch decides how many of the rows are live
Index: TypeAlias = Any  # one int32 for each row of some Rows
Linear: TypeAlias = Any  # a packed matrix, with its bias
Gated: TypeAlias = Any  # the gate and up matrices of a gated MLP
Experts: TypeAlias = Any  # the gated MLPs of an MoE layer
ByExpert: TypeAlias = Any  # one matrix for each expert, with its bias
Norm: TypeAlias = Any  # an RMS norm's weight and epsilon
LowRank: TypeAlias = Any  # the two thin matrices of each LoRA adapter
Table: TypeAlias = Any  # float32 constants
Cache: TypeAlias = Any  # one layer's KV cache
ByHead: TypeAlias = Any  # a matrix for each head
Scan: TypeAlias = Any  # a recurrent layer's convolution and decay
State: TypeAlias = Any  # one recurrent layer's state, in slots
RowStore: TypeAlias = Any  # rows that outlive a step, by slot, such as a draft head's hidden states
# An MoE router's choice of experts and weights for each token. "Unzipping" copies each token's row once for each of its
# `top` experts, grouped by expert, and "zipping" adds the results back. `routes.ranks[k]` is the Index that zips every
# token's k-th best expert: for each unzipped row, its token, or −1 if the row belongs to another k.
Routes: TypeAlias = Any

Activation: TypeAlias = Literal["silu", "gelu_tanh"]
Gate: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "sigmoid", "relu"]
Pooling: TypeAlias = Literal["first", "max", "mean", "root_mean", "weighted_mean"]
CacheRounding: TypeAlias = Literal["int8", "fp8"]
Step: TypeAlias = Callable[[], Rows | None]
Pending: TypeAlias = Callable[[], tuple[Picks, float]]  # waits for one step: its picks, and the device's seconds
BlockCopy: TypeAlias = Callable[[Sequence[tuple[int, int]]], None]  # takes pairs of blocks: a source and a target


@dataclass(frozen=True)
class Precision:
    """How weights and the KV cache are stored. Sums and the residual stream are always float32."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    quantization: Literal["int8", "int4", "fp8"] | None = None  # of the matrices that a checkpoint holds as floats
    cache: CacheRounding | None = None  # of keys and values, which otherwise have the `dtype`

    @property
    def itemsize(self) -> int:
        """Bytes of one cached value."""
        return 1 if self.cache else 2 if self.dtype == "bfloat16" else 4

    def head_bytes(self, head_dim: int) -> int:
        """Bytes of one head's cached key or value, with its scale."""
        return head_dim * self.itemsize + (4 if self.cache else 0)


@dataclass(frozen=True)
class Attention:
    """Which keys a query sees, and how they are scored: softmax(scale × q·k + bias)."""

    scale: float
    causal: bool = True  # otherwise a query sees every position before its span's end
    window: int | None = None  # a query sees only the keys that are fewer than this many positions away
    bias: Table | None = None  # [heads, 2 × reach + 1], read at clip(key − query, −reach, reach) + reach
    cross: bool = False  # cross-attention: read all of the encoder's cached output, not the span's own blocks
    cap: float | None = None  # scaled scores become cap × tanh(score / cap)
    sinks: Table | None = None  # [1, heads]: one more score in each head's softmax, whose value is zero
    # Follow `Span.groups`. If causal, a query also sees the rest of its group. If not, it sees nothing outside it.
    groups: bool = False


@dataclass(frozen=True)
class Routing:
    """How router logits choose experts: softmax, then the `top` largest, with ties going to the lowest expert."""

    top: int
    normalize: bool = True  # divide the chosen probabilities by max(their sum, floor)
    floor: float = 0.0
    scale: float = 1.0  # multiplies the final weights
    correction: Table | None = None  # [1, experts], added to the probabilities for choosing, not for weighing
    sigmoid: bool = False  # of each logit, in place of the softmax
    groups: int = 1  # of consecutive experts, each ranked by the sum of its two largest corrected probabilities
    top_groups: int = 1  # experts are chosen only from the best so many groups; ties go to the lowest


@dataclass(frozen=True)
class Gating:
    """How an expert combines its gate and up projections. A `limit`, which needs silu, selects gpt-oss's formula:

    g = min(gate, limit), and then g × sigmoid(1.702 g) × (clip(up, −limit, limit) + 1).
    """

    activation: Activation = "silu"
    limit: float | None = None


class Heads(NamedTuple):
    """How a projection's outputs divide into heads, so that tensor parallelism can give each rank whole heads.

    The outputs are consecutive sections, such as queries, keys and values. Each section's heads fall evenly, and in
    order, into the same groups: one for each KV head.
    """

    groups: int
    sections: tuple[tuple[int, int], ...]  # how many heads, and how wide each is

    @classmethod
    def of_attention(cls, heads: int, kv_heads: int, head_dim: int, stored: int = 2) -> "Heads":
        """Queries, and then `stored` sections for the cache: keys and values (2), keys alone (1), or neither (0)."""
        return cls(kv_heads, ((heads, head_dim), *[(kv_heads, head_dim)] * stored))

    @classmethod
    def of_scan(cls, shape: ScanShape) -> "Heads":
        """The input of `scan`: queries, keys, values, and each gate."""
        keys, gates = (shape.key_heads, shape.key_dim), ((shape.value_heads, dim) for dim in shape.gate_dims)
        return cls(shape.key_heads, (keys, keys, (shape.value_heads, shape.value_dim), *gates))


class Loading(Protocol):
    """Puts weights and caches on a device. Host arrays may be float32, float16 or bfloat16, with any strides.

    A quantized `Matrix` keeps its width and its exact weights, whatever the precision. In float32, a product with it
    reads its inputs as they are. In bfloat16 it may round them further, each row by itself and alike in any batch.
    """

    def load_linear(
        self, weight: Weight, precision: Precision, bias: np.ndarray | None = None, heads: Heads | None = None
    ) -> Linear:
        """Pack an [outputs, inputs] matrix. An embedding is one too, so a tied head is stored once.

        Naming the `heads` that it makes saves an all-gather under tensor parallelism. One device ignores them.
        """

    def load_gated(self, gate: Weight, up: Weight, precision: Precision) -> Gated:
        """Pack two [outputs, inputs] matrices, which must be `matrix.alike`."""

    def load_experts(
        self,
        gate: Sequence[Weight],
        up: Sequence[Weight],
        down: Sequence[Weight],
        precision: Precision,
        biases: Sequence[np.ndarray] | None = None,
        gating: Gating | None = None,
    ) -> Experts:
        """Pack one gated MLP for each expert. `biases` are gate's, up's and down's, each [experts, outputs].

        Gates and ups are all floats or all of one `Matrix.form`, and so are downs. Each expert may have its own input
        orders, but its gate and up share theirs.
        """

    def load_by_expert(
        self, weights: Sequence[Weight], precision: Precision, bias: np.ndarray | None = None
    ) -> ByExpert:
        """Pack a matrix for each expert: all floats, or all of one `Matrix.form`. `bias` is [experts, outputs]."""

    def load_by_head(self, weights: np.ndarray, precision: Precision) -> ByHead:
        """Pack [heads, outputs, inputs] matrices."""

    def load_low_rank(self, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision) -> LowRank:
        """Pack LoRA's [adapters, rank, inputs] and [adapters, outputs, rank]. Zeros that pad a rank change no bit.

        For `adapt_by_expert`, both have an axis of experts after that of adapters.
        """

    def load_scan(self, shape: ScanShape, weights: ScanWeights) -> Scan:
        """Keep a recurrent layer's constants, as float32."""

    def load_norm(self, weight: np.ndarray, epsilon: float, precision: Precision) -> Norm:
        """Keep an RMS norm's [width] weight."""

    def load_table(self, values: np.ndarray) -> Table:
        """Keep a matrix of constants, such as RoPE's angles, as float32."""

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
        """Allocate one layer's paged KV cache. `blocks` counts the null block. Unwritten slots may hold anything.

        A `windowed` cache, for sliding-window attention, is reached through the spans' `window_blocks`. In a `latent`
        cache (MLA) each key is its own value too, and is stored once.

        With `precision.cache`, each key and each value of a head has a float32 scale: its largest magnitude over 127,
        or over 448 for fp8 (E4M3). Its elements are divided by that and rounded to the nearest byte.
        """

    def new_state(self, slots: int, shape: ScanShape) -> State:
        """Allocate one layer's recurrent state. `slots` counts the null slot. Unwritten slots may hold anything."""

    def new_store(self, slots: int, width: int, precision: Precision) -> RowStore:
        """Allocate [slots, width] in `precision.dtype`, for `store` and `gather`. Unwritten slots may hold anything."""


class Operations(Protocol):
    """What a forward pass is made of. An operation that takes a batch works only inside `Backend.capture`.

    An argument called `add_to` or `accumulator` may be overwritten: use the result in its place.
    """

    def embed(self, table: Linear, batch: Batch, scale: float = 1.0) -> Rows:
        """scale × the table's row for each token of the batch."""

    def select(self, x: Rows, batch: Batch) -> Rows:
        """From rows that are the batch's tokens, keep those that a token is picked after: one for each pick."""

    def norm(self, x: Rows, norm: Norm) -> Rows:
        """x / sqrt(mean(x²) + epsilon) × weight, for each run of the row that is as wide as the weight."""

    def add(self, x: Rows, other: Rows | None = None, scale: float = 1.0) -> Rows:
        """(x + other) × scale, in new rows."""

    def gate(self, gate: Rows, x: Rows, activation: Gate) -> Rows:
        """activation(gate) × x."""

    def cap(self, x: Rows, limit: float) -> Rows:
        """limit × tanh(x / limit). It may overwrite `x`."""

    def columns(self, parts: Sequence[tuple[Rows, int, int]]) -> Rows:
        """Concatenate the column ranges, each given as (rows, start, end), into new float32 rows."""

    def by_head(self, x: Rows, weights: ByHead) -> Rows:
        """Each head of [rows, heads × inputs] times its own matrix: [rows, heads × outputs]."""

    def linear(
        self, x: Rows, weight: Linear, *, scale: float = 1.0, relu: bool = False, add_to: Rows | None = None
    ) -> Rows:
        """add_to + scale × (x·weightᵀ + bias), with the bracket clipped at zero if `relu`."""

    def gated(self, x: Rows, weight: Gated, activation: Activation = "silu") -> Rows:
        """activation(x·gateᵀ) × x·upᵀ."""

    def adapt(self, x: Rows, weights: LowRank, batch: Batch, picked: bool, *, add_to: Rows, scale: float = 1.0) -> Rows:
        """add_to + scale × x·downᵀ·upᵀ, by the adapter of each row's span. Rows of other adapters stay as they are.

        The rows are the batch's tokens, or if `picked` its picks.
        """

    def choose(self, x: Rows, adapter: int, batch: Batch, picked: bool, *, into: Rows) -> Rows:
        """The rows of `x` that belong to this adapter, and the others of `into`, which may be overwritten."""

    def activate(
        self,
        x: Rows,
        precision: Precision,
        gate: Rows | None = None,
        activation: Activation = "silu",
        limit: float | None = None,
    ) -> Rows:
        """activation(gate) × x, or relu(x) without a gate, for outputs of `linear`. It may overwrite `x`.

        The result has the bits that the fused `gated`, `experts`, or `linear` with `relu`, would have given. `limit` is
        that of `Gating`.
        """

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
        """Apply RoPE, write keys and values to the KV cache, and return the queries, [tokens, heads × head_dim].

        A row of `qkv` is its query heads (possibly none), then its key heads, then its value heads, which a latent
        cache lacks. With `queries_only` it has only the first, and nothing is written. Each query and key head is
        first normed by `head_norms`, then rotated. `rotary` is [positions, width], the cosines and then the sines: it
        turns a head's first `width` elements, where element i pairs with i + width / 2.

        With `axes`, a [1, width / 2] table of 0, 1 and 2, pair i reads `rotary` at the token's coordinate `axes[i]`, in
        place of its position. That is M-RoPE, and the two-dimensional RoPE of vision towers.
        """

    def attend(self, queries: Rows, cache: Cache, batch: Batch, attention: Attention) -> Rows:
        """Grouped-query attention over the cache. A position that a query does not see adds exactly nothing."""

    def scan(self, x: Rows, layer: Scan, state: State, batch: Batch) -> Rows:
        """A recurrent layer, token by token through each span, in float32: [tokens, value_heads × value_dim].

        A row of `x` is the channels, and then the gates. With conv, each channel's causal convolution and its bias:

            delta (gates b, a):        q, k, v = silu(conv(channels)), with q and k times rsqrt(sum of squares + 1e-6)
                                       S ← S × exp(−rate × softplus(a + step_bias))
                                       S ← S + k ⊗ (v − kᵀS) × sigmoid(b);  out = qᵀS / sqrt(key_dim)
            mamba (gate a):            q, k, v = silu(conv(channels));  step = softplus(a + step_bias)
                                       S ← S × exp(−rate × step) + k ⊗ v × step;  out = qᵀS + skip × v
            convolution (gates b, c):  out = c × conv(b × channels)

        A span starts from slot `state_from`, or from zeros if that is the null slot. The state after its first
        `state_end` positions goes to `state_to`, and that after `snapshot_end` to `snapshot`, unless the slot is null.
        Both lie in (start, end]. `state_from` may be `state_to`. No other span of the step writes a slot that it uses.
        """

    def store(self, x: Rows, store: RowStore, batch: Batch, offset: int = 0) -> None:
        """Write each token's row to slot `offset` + its KV cache slot, rounded to nearest even. `x` stays as it is.

        Padding may write to the null block's slots, from `offset` on.
        """

    def gather(self, store: RowStore, batch: Batch, offset: int = 0, into: Rows | None = None) -> Rows:
        """For each token, the row in slot `offset` + its entry in `Span.gather_slots`, in float32.

        A token whose entry is the null slot gets zeros, or else keeps its row of `into`, which may be overwritten.
        """

    def layer_norm(self, x: Rows, weights: Table, epsilon: float) -> Rows:
        """(x − mean) / sqrt(variance + epsilon) × weights[0] + weights[1], in new float32 rows."""

    def gelu(self, x: Rows, tanh: bool = False) -> Rows:
        """x × Φ(x), the form with erf, or else its approximation with `tanh`. It may overwrite `x`."""

    def clip(self, x: Rows, low: float, high: float) -> Rows:
        """min(max(x, low), high), in new float32 rows."""

    def add_positions(self, x: Rows, table: Table, batch: Batch, second: int = 0) -> Rows:
        """x + the table's row for each token's position. It may overwrite `x`.

        For sentence pairs: each span has one pick, whose `prompt_length` is the length of the first sentence. The
        tokens of the second read the table at their position + `second`.
        """

    def pool(self, x: Rows, batch: Batch, kind: Pooling, skips: bool = False) -> Rows:
        """Pool each span's rows into one, in position order. `skips` leaves out its pick's first `prompt_length` rows.

        The last row always counts. `root_mean` is sum / sqrt(count). In `weighted_mean`, position p weighs p + 1.
        """

    def route(self, logits: Rows, routing: Routing) -> Routes:
        """Choose experts from [tokens, experts] logits."""

    def experts(self, x: Rows, routes: Routes, weights: Experts) -> Rows:
        """Unzip `x` (see `Routes`), run each row through its expert, and weigh it: [tokens × top, width]."""

    def by_expert(self, x: Rows, routes: Routes, weights: ByExpert, outward: bool) -> Rows:
        """One of the two products of `experts`, in float32: [tokens × top, outputs].

        The first unzips `x`. The `outward` one takes rows that are unzipped already, and weighs its results.
        """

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
        """add_to + `by_expert` with each row's own adapter. Rows of other adapters stay as they are.

        The routed rows are the batch's tokens, or if `picked` its picks, from number `first` on.
        """

    def zip_add(
        self,
        accumulator: Rows | list[Rows] | None,
        rows: Rows,
        index: Index | np.ndarray,
        total_rows: int | None = None,
        subbatch_rows: int | None = None,
    ) -> Rows | list[Rows]:
        """accumulator[index[i]] += rows[i] in float32, skipping negative indices.

        The accumulator is whole, or a list of pieces of `subbatch_rows` rows (the last may be shorter), and comes back
        in the same form. An empty one (None, or an empty list) starts as `total_rows` rows of zeros, anew in each step.
        None comes back whole, or in pieces if `subbatch_rows` is given. An index given as a host array is checked: a
        value that is repeated or out of range raises ValueError, and nothing is written.
        """

    def split(self, x: Rows, rows: int) -> list[Rows]:
        """Consecutive pieces of at most `rows` rows. Late pieces may have no live row."""

    def join(self, pieces: list[Rows]) -> Rows:
        """Undo `split`, given its pieces or what `add_to` and `zip_add` made of them."""


class Backend(Loading, Operations, Protocol):
    """A device: it loads a model, and runs its operations as captured steps."""

    name: str  # of its arithmetic, such as `cpu`: exact backends of one name give the same bits
    exact: bool  # a row's results are bit-identical whatever else is in the batch, and however it is split
    info: DeviceInfo

    def free_memory(self) -> int:
        """Bytes that the device can still give to caches."""

    def capture(self, batch: Batch, forward: Callable[[], Rows | None]) -> Step:
        """Turn `forward` into a step that runs it on whatever `batch` holds at the time, and returns its result.

        The backend may call `forward` once and replay its operations, or call it on every step. So `forward` never
        looks at the batch's contents. The result is valid until the next step. Capturing may overwrite the batch and
        the caches' null blocks.
        """

    def capture_queued(self, batch: Batch, forward: Callable[[], Rows]) -> Callable[[], Pending]:
        """Like `capture`, but a step samples too, and returns a function that waits for its picks.

        With `info.queues`, a step returns as soon as it is queued, steps run in order, and the batch may be filled
        again at once: the device does `Batch.feed` itself, with the picks of this step's last run. Other backends
        inherit this default, whose picks must be collected before the next step.
        """
        step = self.capture(batch, forward)

        def run() -> Pending:
            start = perf_counter()
            logits = step()
            return lambda: (self.sample(logits, batch), perf_counter() - start)

        return run

    def capture_copy(self, caches: Sequence[Cache | RowStore], block_size: int, most: int) -> BlockCopy:
        """A function that copies up to `most` whole blocks within each of these caches, in order with the steps.

        A target is in no other pair of the same call. Capturing may overwrite the null blocks.
        """

    def sample(self, logits: Rows, batch: Batch) -> Picks:
        """Pick a token from each row of `logits`, which a step on `batch` has just returned. See `Sampler`."""

    def time_kernels(self, enabled: bool) -> None:
        """Start or stop timing each operation, from zero."""

    def kernel_seconds(self) -> dict[str, float]:
        """Seconds spent in each operation since timing started."""

    def put(self, array: np.ndarray) -> Rows:
        """Copy a [rows, width] array to the device. It is float32, or bfloat16 for `zip_add`'s rows."""

    def write(self, store: RowStore, slot: int, rows: np.ndarray) -> None:
        """Copy float32 [rows, width] to the store's slots from `slot` on, in order with the steps."""

    def get(self, rows: Rows) -> np.ndarray:
        """Copy the live rows to the host, as float32."""
