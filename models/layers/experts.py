"""The expert layer: route each token, run all experts as one grouped product, and zip the weighted rows back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...ops import Backend, Precision, Routing
from ...ops.backend import Experts, Linear, Rows
from ..config import Config
from ..loader import Loader
from ..weights import Weights
from .mlp import FeedForward, GatedMlp

_ROUTER_PRECISION = Precision("float32")  # a rounding here would change which experts run, not just a last digit


@dataclass(frozen=True)
class ExpertLayer:
    backend: Backend
    router: Linear
    routing: Routing
    experts: Experts
    shared: FeedForward | None
    subbatch_rows: int

    def __call__(self, x: Rows, residual: Rows) -> Rows:
        """Unzipping multiplies rows by the number of ranks, so it is done for `subbatch_rows` tokens at a time."""
        ops = self.backend
        if self.shared:
            residual = self.shared(x, residual)
        pieces = zip(ops.split(x, self.subbatch_rows), ops.split(residual, self.subbatch_rows), strict=True)
        return ops.join([self._add_experts(rows, total) for rows, total in pieces])

    def _add_experts(self, x: Rows, total: Rows) -> Rows:
        ops = self.backend
        routes = ops.route(ops.linear(x, self.router), self.routing)
        outputs = ops.experts(x, routes, self.experts)
        for index in routes.ranks:  # a token has one row in each rank, so its sum has one order in any batch
            total = ops.zip_add(total, outputs, index)
        return total


@dataclass(frozen=True)
class Mixture:
    """Describes an expert layer."""

    count: int
    inner: int
    routing: Routing
    name: str = "mlp"
    shared_experts: int = 0  # that every token goes through
    corrected: bool = False  # a stored bias for each expert sways the choice

    @classmethod
    def of(cls, config: Config, count: str, top: str, inner: str, normalize: bool = True) -> "Mixture":
        """`count`, `top` and `inner` are the family's keys for those numbers."""
        config.choice("hidden_act", ["silu", "swish"], "silu")
        if config.integer(top) > config.integer(count):
            config.refuse(top, f"It must not exceed {count}, which is {config[count]}.")
        return cls(config.integer(count), config.integer(inner), Routing(config.integer(top), normalize))

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        ops, weights, name = loader.backend, loader.weights, f"{layer}.{self.name}"
        router_name = weights.find(f"{name}.gate.weight", f"{name}.router.layer.weight", f"{name}.router.weight")
        router = ops.load_linear(weights.read(router_name, self.count, width), _ROUTER_PRECISION)
        routing = replace(self.routing, scale=scale)
        if self.corrected:
            bias = weights.find(*(f"{owner}.moe_statics.e_score_correction_bias" for owner in (name, f"{name}.gate")))
            routing = replace(routing, correction=ops.load_table(weights.read(bias, 1, self.count)))
        shared = None
        if self.shared_experts:
            names = tuple(f"shared_experts.{part}_proj" for part in ("gate", "up", "down"))
            shared = GatedMlp(self.shared_experts * self.inner, names=names).load(loader, name, width, scale)
        gate, up, down = self._matrices(weights, name, width)
        experts = ops.load_experts(gate, up, down, loader.precision)
        return ExpertLayer(ops, router, routing, experts, shared, loader.moe_subbatch_rows)

    def _matrices(self, weights: Weights, name: str, width: int) -> list[Sequence[np.ndarray]]:
        """Each expert's gate, up and down. Files hold them one by one, or stacked with gate and up together."""
        inward = weights.find(f"{name}.input_linear.weight", f"{name}.experts.gate_up_proj")
        outward = weights.find(f"{name}.output_linear.weight", f"{name}.experts.down_proj")
        if inward in weights or outward in weights:
            gate, up = np.split(weights.read(inward, self.count, 2 * self.inner, width), 2, axis=1)
            return [list(gate), list(up), list(weights.read(outward, self.count, width, self.inner))]
        shapes = {"gate": (self.inner, width), "up": (self.inner, width), "down": (width, self.inner)}
        return [
            _OnDemand(weights, [f"{name}.experts.{expert}.{part}_proj.weight" for expert in range(self.count)], shape)
            for part, shape in shapes.items()
        ]


@dataclass(frozen=True)
class _OnDemand(Sequence[np.ndarray]):
    """Tensors that are read when they are indexed: one layer's experts can be over a gigabyte."""

    weights: Weights
    names: list[str]
    tensor_shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, names=self.names[index])
        return self.weights.read(self.names[index], *self.tensor_shape)
