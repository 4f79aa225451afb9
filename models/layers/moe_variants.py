"""MoE layers that differ from the usual one in their experts, or in what runs beside them."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np

from ...ops import Gating
from ...ops.backend import Rows
from ..tensors.weights import LazyMatrices
from .experts import ExpertWeights
from .linear import RowLayout
from .loader import Loader
from .mlp import FeedForward, GatedMlp
from .moe import Moe, MoeLayer


@dataclass(frozen=True)
class GatedSharedMoe(Moe):
    """Qwen3.5's: each token weighs the shared expert by a sigmoid of its own."""

    shared_inner: int = 0

    def _shared(self, loader: Loader, name: str, width: int, scale: float) -> FeedForward:
        ops, names = loader.backend, tuple(f"shared_expert.{part}_proj" for part in ("gate", "up", "down"))
        gated, down = GatedMlp(self.shared_inner, names=names).load_halves(loader, name, width)
        row = loader.matrix(f"{name}.shared_expert_gate", 1, width)
        gate = loader.fused([row[np.zeros(self.shared_inner, int)]])  # repeated for each of the inner columns

        def shared(x: Rows, residual: Rows | None, layout: RowLayout) -> Rows:
            inner = ops.gate(gate(x, layout), gated(x, layout), "sigmoid")
            return down(inner, layout, scale=scale, add_to=residual)

        return shared


@dataclass(frozen=True)
class ClampedMoe(Moe):
    """gpt-oss's: experts have biases and are clamped. Their matrices are stored transposed, gate and up interleaved."""

    limit: float = 7.0

    def _experts(self, loader: Loader, name: str, width: int) -> ExpertWeights:
        separate = loader.weights.has_matrix(f"{name}.experts.0.gate_proj")  # as quantizers rewrite them
        (gate, up, down), biases = (self._one_by_one if separate else self._stacked)(loader, name, width)
        return ExpertWeights(gate, up, down, width, self.inner, biases, Gating(limit=self.limit), transposed=True)

    def _stacked(self, loader: Loader, name: str, width: int) -> tuple[list[LazyMatrices], list[np.ndarray]]:
        read, count, inner = loader.weights.read, self.count, self.inner
        inward = loader.stacked_experts(f"{name}.experts.gate_up_proj", count, 2 * inner, width, transposed=True)
        down = loader.stacked_experts(f"{name}.experts.down_proj", count, width, inner, transposed=True)
        offsets = read(f"{name}.experts.gate_up_proj_bias", count, 2 * inner)
        biases = [offsets[:, ::2], offsets[:, 1::2], read(f"{name}.experts.down_proj_bias", count, width)]
        return [inward.rows(np.s_[::2]), inward.rows(np.s_[1::2]), down], biases

    def _one_by_one(self, loader: Loader, name: str, width: int) -> tuple[list[LazyMatrices], list[np.ndarray]]:
        biases = [
            np.stack([loader.weights.read(f"{name}.experts.{n}.{part}_proj.bias", size) for n in range(self.count)])
            for part, size in (("gate", self.inner), ("up", self.inner), ("down", width))
        ]
        return self._matrices(loader, name, width), biases


@dataclass(frozen=True)
class UngatedMoe(Moe):
    """Nemotron's: an expert is down(relu(up(x))²). The experts may work on a narrower projection of their input."""

    latent: int = 0  # that projection's width

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        if not self.latent:
            return super().load(loader, layer, width, scale)
        name = f"{layer}.{self.name}"
        routing = replace(self.routing, correction=self._correction(loader, name))
        router, experts = (
            self._router(loader, name, width),
            loader.experts(name, self._experts(loader, name, self.latent)),
        )
        moe = MoeLayer(loader.backend, router, routing, experts, None, loader.moe_subbatch_rows)
        narrow = loader.linear(f"{name}.fc1_latent_proj", self.latent, width)
        widen = loader.linear(f"{name}.fc2_latent_proj", width, self.latent)

        def through_latent(x: Rows, residual: Rows | None, layout: RowLayout) -> Rows:
            return widen(moe(narrow(x, layout), None, layout, routed_by=x), layout, scale=scale, add_to=residual)

        return through_latent

    def _experts(self, loader: Loader, name: str, width: int) -> ExpertWeights:
        def matrices(part: str, outputs: int, inputs: int) -> LazyMatrices:
            if loader.weights.holds(stack := f"{name}.experts.{part}"):
                return loader.stacked_experts(stack, self.count, outputs, inputs)
            experts = [f"{name}.experts.{number}" for number in range(self.count)]
            return loader.separate_experts(experts, [part], outputs, inputs)[0]

        up, down = matrices("up_proj", self.inner, width), matrices("down_proj", width, self.inner)
        return ExpertWeights(None, up, down, width, self.inner)


@dataclass(frozen=True, kw_only=True)
class MoeBesideMlp(Moe):
    """Gemma 4's: experts and a dense MLP each norm the residual and their own result, and the two are summed."""

    dense: GatedMlp
    epsilon: float

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        ops, epsilon, exact = loader.backend, self.epsilon, loader.in_float32()
        dense = self.dense.load(loader, layer, width)
        router, experts = self._router(loader, layer, width), loader.experts(layer, self._experts(loader, layer, width))
        moe = MoeLayer(ops, router, self.routing, experts, None, loader.moe_subbatch_rows)
        before = [loader.norm(f"{layer}.pre_feedforward_layernorm{end}", width, epsilon) for end in ("", "_2")]
        after = [exact.norm(f"{layer}.post_feedforward_layernorm{end}", width, epsilon) for end in ("_1", "_2")]
        gain = loader.weights.read(f"{layer}.router.scale", width).astype(np.float32) * (1 / sqrt(width))
        before_router = exact.packed_norm(gain, epsilon)

        def both(x: Rows, residual: Rows | None, layout: RowLayout) -> Rows:
            assert residual is None, "its block norms the sum before adding it"
            first = dense(before[0](x, layout), None, layout)
            second = moe(before[1](x, layout), None, layout, routed_by=ops.norm(x, before_router))
            return ops.add(after[0](first, layout), after[1](second, layout), scale)

        return both

    def _experts(self, loader: Loader, name: str, width: int) -> ExpertWeights:
        gate, up, down = self._matrices(loader, name, width)
        scales = loader.weights.read(f"{name}.router.per_expert_scale", self.count).astype(np.float32)
        return ExpertWeights(gate, up, down, width, self.inner, gating=Gating(self.dense.activation), scales=scales)
