"""The routed experts of an MoE layer: their matrices on the host, and the layers that run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ...ops import Backend, Gating, Operations, Precision
from ...ops.backend import Routes, Rows
from ...ops.matrix import Weight, alike, scaled, stacked
from ..tensors.weights import LazyMatrices
from .linear import RowLayout

# (rows, routes, layout, first) → a row for each of the routes' choices. The routes are those of one sub-batch, which
# begins at row `first` of the layout.
Routed: TypeAlias = Callable[[Rows, Routes, RowLayout, int], Rows]


@dataclass(frozen=True)
class ExpertWeights:
    """Each expert's MLP, from `width` to `inner` and back. See `Loading.load_experts`."""

    gate: Sequence[Weight] | None  # None: an expert is down(relu(up(x))²)
    up: Sequence[Weight]
    down: Sequence[Weight]
    width: int
    inner: int
    biases: Sequence[np.ndarray] | None = None
    gating: Gating = field(default_factory=Gating)
    scales: np.ndarray | None = None  # of each expert's output, which go into its last matrix
    transposed: bool = False  # transformers holds them with the inputs first, and with gate and up interleaved

    @cached_property
    def is_mixed(self) -> bool:
        """Whether gate and up are quantized differently, and so cannot share a product."""
        return self.gate is not None and not alike(self.gate[0], self.up[0])

    @property
    def scaled_down(self) -> Sequence[Weight]:
        if (scales := self.scales) is None:
            return self.down
        return LazyMatrices(range(len(scales)), lambda expert: scaled(self.down[expert], scales[expert]))


def fused_experts(backend: Backend, weights: ExpertWeights, precision: Precision) -> Routed:
    if weights.gate is None or weights.is_mixed:  # no operation fuses these
        return unfused_experts(backend, *expert_products(backend, weights, precision), weights, precision)
    matrices = weights.gate, weights.up, weights.scaled_down
    experts = backend.load_experts(*matrices, precision, weights.biases, weights.gating)
    return lambda x, routes, layout, first: backend.experts(x, routes, experts)


def expert_products(backend: Backend, weights: ExpertWeights, precision: Precision) -> tuple[Routed, Routed]:
    """The experts' two products as layers of their own: gate and up side by side, and then down."""
    gate, up = weights.gate, weights.up

    def product(matrices: Sequence[Weight], biases: slice, outward: bool = False) -> Routed:
        bias = np.hstack(list(weights.biases[biases])) if weights.biases else None
        packed = backend.load_by_expert(matrices, precision, bias)
        return lambda x, routes, layout, first: backend.by_expert(x, routes, packed, outward=outward)

    down = product(weights.scaled_down, np.s_[2:], outward=True)
    if gate is not None and weights.is_mixed:
        halves = product(gate, np.s_[:1]), product(up, np.s_[1:2])
        return lambda *inputs: backend.columns([(half(*inputs), 0, weights.inner) for half in halves]), down
    both = up if gate is None else LazyMatrices(range(len(up)), lambda expert: stacked([gate[expert], up[expert]]))
    return product(both, np.s_[:2]), down


def unfused_experts(
    ops: Operations, inward: Routed, outward: Routed, weights: ExpertWeights, precision: Precision
) -> Routed:
    """Experts from their two `expert_products`, with the bits of `fused_experts`."""
    inner, gating, is_gated = weights.inner, weights.gating, weights.gate is not None

    def run(x: Rows, routes: Routes, layout: RowLayout, first: int) -> Rows:
        both = inward(x, routes, layout, first)
        if not is_gated:
            return outward(ops.gate(both, both, "relu"), routes, layout, first)
        gate, up = (ops.columns([(both, start, start + inner)]) for start in (0, inner))
        return outward(ops.activate(up, precision, gate, gating.activation, gating.limit), routes, layout, first)

    return run
