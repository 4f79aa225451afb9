"""Reads a checkpoint's tensors by name, puts them on a backend, and returns the layers that run them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from ...ops import Backend, Heads, Precision
from ...ops.backend import Activation, Linear, Norm
from ...ops.matrix import Weight, alike, as_floats, concatenated, stacked
from ..tensors.weights import LazyMatrices, Weights
from .experts import ExpertWeights, Routed, fused_experts
from .linear import Embedding, Layer, Projection, embedding, projection, unfused

if TYPE_CHECKING:
    from ..tensors.int4 import Int4
    from ..tensors.outliers import Outliers

MOE_SUBBATCH_ROWS = 1024  # the default of `model.moe_subbatch_rows`
HEAD = "lm_head"


@dataclass(frozen=True)
class Loader:
    """Everything that a layer needs to load itself. Names are those of modules, such as `model.norm`."""

    weights: Weights
    backend: Backend
    precision: Precision
    moe_subbatch_rows: int = MOE_SUBBATCH_ROWS
    norm_offset: float = 0.0  # added to the norms' stored weights
    int4: "Int4 | None" = None  # quantizes float matrices before the backend sees them
    outliers: "Outliers | None" = None  # with int8, finds the neurons that a dense gated MLP keeps in floats
    gains: np.ndarray | None = None  # see `norm_before`

    def in_float32(self) -> "Loader":
        """A loader that rounds nothing. A norm's output may otherwise be rounded, as the input of a product is."""
        return replace(self, precision=Precision("float32"), int4=None, outliers=None)

    def without_int8(self) -> "Loader":
        return replace(self, precision=replace(self.precision, quantization=None), outliers=None)

    # Norms

    def norm(self, name: str, width: int, epsilon: float, divisors: np.ndarray | None = None) -> Layer:
        return self._norm(self.norm_weight(name, width), epsilon, divisors)

    def norm_before(self, part: str, name: str, width: int, epsilon: float) -> tuple[Layer, "Loader"]:
        """The norm that feeds one attention or MLP (`part`), and the loader for that part.

        With int4, the norm's weight is divided by `Int4.gains`, and that loader multiplies the part's inputs by them.
        """
        gains = self.int4.gains(part, width) if self.int4 else None
        return self.norm(name, width, epsilon, gains), replace(self, gains=gains)

    def norm_weight(self, name: str, width: int) -> np.ndarray:
        """A norm's weight as it is stored, without `norm_offset`."""
        return self.weights.read(f"{name}.weight", width)

    def head_norm(self, name: str, width: int, epsilon: float) -> Norm:
        """The backend's handle of a query or key norm, which `rotate_and_cache` applies itself."""
        return self.packed_norm(self._with_offset(self.norm_weight(name, width)), epsilon)

    def packed_norm(self, weight: np.ndarray, epsilon: float) -> Norm:
        """The backend's handle of a norm with exactly this weight."""
        return self.backend.load_norm(weight, epsilon, self.precision)

    def _norm(self, stored: np.ndarray, epsilon: float, divisors: np.ndarray | None) -> Layer:
        weight = self._with_offset(stored)
        if divisors is not None:
            weight = weight.astype(np.float32) / divisors.astype(np.float32)
        ops, norm = self.backend, self.packed_norm(weight, epsilon)
        return lambda x, layout: ops.norm(x, norm)

    def _with_offset(self, weight: np.ndarray) -> np.ndarray:
        return weight.astype(np.float32) + self.norm_offset if self.norm_offset else weight

    # Matrices on the host, which a layer may rearrange before it loads them

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        return self._quantized(name, self.weights.matrix(name, outputs, inputs))

    def stacked_experts(
        self, tensor: str, count: int, outputs: int, inputs: int, transposed: bool = False
    ) -> LazyMatrices:
        """Each expert's matrix, from one tensor that stacks them. A `transposed` one has its inputs first."""
        stack = self.weights.matrices(tensor, count, outputs, inputs, transposed)
        # Gate and up are halves of one matrix, and are asked for in turn.
        return LazyMatrices(range(count), lru_cache(1)(lambda expert: self._quantized(tensor, stack[expert])))

    def separate_experts(
        self, experts: Sequence[str], parts: Sequence[str], outputs: int, inputs: int
    ) -> list[LazyMatrices]:
        """For each part, such as `up_proj`, every expert's matrix.

        They are expanded to floats if the experts differ in quantization, or an expert's parts in their input order.
        """
        forms = [[self.weights.form(f"{expert}.{part}") for part in parts] for expert in experts]
        schemes = {tuple(scheme for scheme, _ in own) for own in forms}
        uniform = len(schemes) == 1 and all(len({order for _, order in own}) == 1 for own in forms)

        def read(part: str, expert: int) -> Weight:
            weight = self.weights.matrix(name := f"{experts[expert]}.{part}", outputs, inputs)
            return self._quantized(name, weight if uniform else as_floats(weight))

        return [LazyMatrices(range(len(experts)), partial(read, part)) for part in parts]

    def _quantized(self, name: str, weight: Weight, is_head: bool = False) -> Weight:
        """Apply int4, if it is on. It needs each matrix whole and under its own name."""
        if self.int4 and isinstance(weight, np.ndarray):
            return self.int4.quantized(name, weight, self.gains, is_head)
        return weight

    # Projections and embeddings

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.matrix(name, outputs, inputs)
        return self.fused([weight], [self.weights.read(f"{name}.bias", outputs)] if bias else ())

    def fused(
        self, weights: Sequence[Weight], biases: Sequence[np.ndarray] = (), heads: Heads | None = None
    ) -> Projection:
        """One projection for matrices that read the same input, with their outputs side by side.

        Neighbours that are quantized alike share a product. `heads` is as in `Loading.load_linear`.
        """

        def load(run: slice, heads: Heads | None = None) -> Linear:
            weight = stacked(weights[run]) if len(weights[run]) > 1 else weights[run.start]  # stacking copies
            bias = concatenated(biases[run]) if biases else None
            return self.backend.load_linear(weight, self.precision, bias, heads)

        edges = [0, *(n for n in range(1, len(weights)) if not alike(weights[n - 1], weights[n])), len(weights)]
        runs = [slice(start, end) for start, end in pairwise(edges)]
        if len(runs) == 1:
            return projection(self.backend, load(runs[0], heads))
        return unfused(self.backend, [(load(run), sum(map(len, weights[run]))) for run in runs])

    def gated(self, gate: Weight, up: Weight, activation: Activation) -> Layer:
        """activation(gate(x)) × up(x): one operation, unless the two are quantized differently."""
        if not alike(gate, up):
            return self._gated_unfused(gate, up, activation)
        ops, both = self.backend, self.backend.load_gated(gate, up, self.precision)
        return lambda x, layout: ops.gated(x, both, activation)

    def _gated_unfused(self, gate: Weight, up: Weight, activation: Activation) -> Layer:
        ops, gate_proj, up_proj = self.backend, self.fused([gate]), self.fused([up])
        return lambda x, layout: ops.gate(gate_proj(x, layout), up_proj(x, layout), activation)

    def experts(self, name: str, weights: ExpertWeights) -> Routed:
        """The routed experts of the MoE layer `name`."""
        return fused_experts(self.backend, weights, self.precision)

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        return embedding(self.backend, self._table(name, vocab_size, width, is_head=False))

    def head(self, name: str, vocab_size: int, width: int) -> Projection:
        return projection(self.backend, self._table(name, vocab_size, width, is_head=True))

    def embedding_and_head(
        self, names: Sequence[str], vocab_size: int, width: int, tied: bool
    ) -> tuple[Embedding, Projection]:
        """Load these first: they are the largest tensors, and their host copies then fit where the layers will go.

        The embedding is stored under one of `names`. A tied pair may be stored under either name or both, and is kept
        once. As in transformers, a stored head that differs from the embedding is used, whatever config.json says.
        """
        name = self.weights.find_matrix(*names, *[HEAD] * tied)
        table = self._table(name, vocab_size, width, is_head=tied)
        shared = tied and (name == HEAD or not self.weights.has_matrix(HEAD) or self._is_head(name, vocab_size, width))
        head = projection(self.backend, table) if shared else self.head(HEAD, vocab_size, width)
        return embedding(self.backend, table), head

    def _table(self, name: str, vocab_size: int, width: int, is_head: bool) -> Linear:
        weight = self._quantized(name, self.weights.matrix(name, vocab_size, width), is_head)
        return self.backend.load_linear(weight, self.precision)

    def _is_head(self, name: str, *shape: int) -> bool:
        """Whether the stored head is a copy of this embedding."""
        table, head = (self.weights.matrix(module, *shape) for module in (name, HEAD))
        if isinstance(table, np.ndarray) and isinstance(head, np.ndarray):
            return np.array_equal(head.view(np.uint16), table.view(np.uint16))
        return False
