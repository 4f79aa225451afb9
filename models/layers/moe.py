"""Mixture of experts: route each token, run all experts as one grouped product, and add up their weighted outputs."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...ops import Operations, Routing
from ...ops.backend import Rows, Table
from ..config import Config
from ..tensors.weights import LazyMatrices
from .experts import ExpertWeights, Routed
from .linear import Projection, RowLayout
from .loader import Loader
from .mlp import FeedForward, GatedMlp


@dataclass(frozen=True)
class MoeLayer:
    ops: Operations
    router: Projection
    routing: Routing
    experts: Routed
    shared: FeedForward | None
    subbatch_rows: int

    def __call__(self, x: Rows, residual: Rows | None, layout: RowLayout, routed_by: Rows | None = None) -> Rows:
        """A `FeedForward`. The router reads `routed_by`, if that differs from the experts' input.

        Each token's row is copied once for each of its experts, so only `subbatch_rows` tokens are run at a time.
        """
        ops = self.ops
        if self.shared:
            residual = self.shared(x, residual, layout)
        elif residual is None:
            residual = ops.add(x, scale=0.0)
        logits, size = self.router(x if routed_by is None else routed_by, layout), self.subbatch_rows
        pieces = enumerate(zip(*(ops.split(rows, size) for rows in (x, logits, residual)), strict=True))
        return ops.join([self._add_experts(layout, number * size, *piece) for number, piece in pieces])

    def _add_experts(self, layout: RowLayout, first: int, x: Rows, logits: Rows, total: Rows) -> Rows:
        routes = self.ops.route(logits, self.routing)
        outputs = self.experts(x, routes, layout, first)
        for index in routes.ranks:  # every token's best expert, then its second, so sums have one order in any batch
            total = self.ops.zip_add(total, outputs, index)
        return total


@dataclass(frozen=True)
class Moe:
    """Describes an MoE layer of `count` experts, each a gated MLP that is `inner` wide."""

    count: int
    inner: int
    routing: Routing
    name: str = "mlp"
    shared_experts: int = 0  # that every token goes through
    corrected: bool = False  # e_score_correction_bias is added to the scores that choose experts
    router_bias: bool = False
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of an expert that is stored by itself

    @classmethod
    def of(cls, config: Config, count: str, top: str, inner: str, normalize: bool = True) -> Self:
        """`count`, `top` and `inner` are the family's keys for those numbers."""
        config.choice("hidden_act", ["silu", "swish"], "silu")
        if config.integer(top) > config.integer(count):
            config.refuse(top, f"It must not exceed {count}, which is {config[count]}.")
        return cls(config.integer(count), config.integer(inner), Routing(config.integer(top), normalize))

    @classmethod
    def grouped(cls, config: Config) -> Self:
        """DeepSeek-V3's: corrected sigmoids choose groups of experts, and then experts within them."""
        for key, value in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            config.require(key, value)
        keys = ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
        moe = cls.of(config, *keys, normalize=config.flag("norm_topk_prob", True))
        groups, top_groups = config.integer("n_group", 1), config.integer("topk_group", 1)
        if moe.count % groups or moe.count < 2 * groups:
            config.refuse("n_group", f"It must divide the {moe.count} experts into groups of two or more.")
        if top_groups > groups or top_groups * moe.count // groups < moe.routing.top:
            config.refuse("topk_group", "It must not exceed n_group, and its groups must hold num_experts_per_tok.")
        scale = config.number("routed_scaling_factor", 1)
        routing = replace(moe.routing, floor=1e-20, scale=scale, sigmoid=True, groups=groups, top_groups=top_groups)
        shared = config.integer("n_shared_experts", 1, least=0)
        return replace(moe, routing=routing, shared_experts=shared, corrected=True)

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        # transformers 5 renames Mixtral's module to the usual `mlp`, and may save it so.
        name = f"{layer}.mlp" if loader.weights.has_matrix(f"{layer}.mlp.gate") else f"{layer}.{self.name}"
        routing = replace(self.routing, scale=self.routing.scale * scale, correction=self._correction(loader, name))
        router, shared = self._router(loader, name, width), self._shared(loader, name, width, scale)
        experts = loader.experts(name, self._experts(loader, name, width))
        return MoeLayer(loader.backend, router, routing, experts, shared, loader.moe_subbatch_rows)

    def _router(self, loader: Loader, name: str, width: int) -> Projection:
        """The router stays in float32: a rounding here would change which experts run, not just a last digit."""
        spellings = (f"{name}.{part}" for part in ("gate", "router.layer", "router", "router.proj"))
        router = loader.weights.find_matrix(*spellings)
        return loader.in_float32().linear(router, self.count, width, self.router_bias)

    def _correction(self, loader: Loader, name: str) -> Table | None:
        if not self.corrected:
            return self.routing.correction
        weights = loader.weights
        if self.routing.sigmoid:
            flat = weights.find(f"{name}.gate.e_score_correction_bias", f"{name}.expert_bias")
            return loader.backend.load_table(weights.read(flat, self.count)[None])
        bias = weights.find(*(f"{owner}.moe_statics.e_score_correction_bias" for owner in (name, f"{name}.gate")))
        return loader.backend.load_table(weights.read(bias, 1, self.count))

    def _shared(self, loader: Loader, name: str, width: int, scale: float) -> FeedForward | None:
        if not self.shared_experts:
            return None
        names = tuple(f"shared_experts.{part}_proj" for part in ("gate", "up", "down"))
        return GatedMlp(self.shared_experts * self.inner, names=names).load(loader, name, width, scale)

    def _experts(self, loader: Loader, name: str, width: int) -> ExpertWeights:
        gate, up, down = self._matrices(loader, name, width)
        return ExpertWeights(gate, up, down, width, self.inner)

    def _matrices(self, loader: Loader, name: str, width: int) -> list[LazyMatrices]:
        """Each expert's gate, up and down. Files hold them one by one, or stacked with gate and up together."""
        weights, count, inner = loader.weights, self.count, self.inner
        inward, outward = (
            weights.find(f"{name}.{old}.weight", f"{name}.experts.{new}", f"{name}.experts.{new}.weight")
            for old, new in (("input_linear", "gate_up_proj"), ("output_linear", "down_proj"))
        )
        if weights.holds(inward) or weights.holds(outward):
            both = loader.stacked_experts(inward, count, 2 * inner, width)
            down = loader.stacked_experts(outward, count, width, inner)
            return [both.rows(np.s_[:inner]), both.rows(np.s_[inner:]), down]
        experts = [f"{name}.experts.{number}" for number in range(count)]
        gate, up = loader.separate_experts(experts, self.parts[:2], inner, width)
        return [gate, up, *loader.separate_experts(experts, self.parts[2:], width, inner)]
