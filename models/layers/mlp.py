"""Dense feed-forward layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from ...ops.backend import Activation, Rows
from ...ops.matrix import Weight, with_inputs
from ..config import Config
from .linear import Layer, Projection, RowLayout
from .loader import Loader

# (normed rows, residual, layout) → residual + the layer's output, or that output alone if the residual is None
FeedForward: TypeAlias = Callable[[Rows, Rows | None, RowLayout], Rows]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Mlp(Protocol):
    """Describes a feed-forward layer, dense or not."""

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        """`layer` begins the tensors' names, and `scale` multiplies the output."""


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(x)) × up(x))."""

    inner: int
    activation: Activation = "silu"
    names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")  # two, if gate and up are stacked

    @classmethod
    def of(cls, config: Config, activation_key: str = "hidden_act", default: str = "silu") -> "GatedMlp":
        for key in ("mlp_bias", "use_bias"):
            if config.flag(key):
                config.refuse(key, "Use a checkpoint whose MLPs have no biases.")
        activation = _ACTIVATIONS[config.choice(activation_key, list(_ACTIVATIONS), default)]
        return cls(config.integer("intermediate_size"), activation)

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        outward = f"{layer}.{self.names[-1]}"
        if loader.outliers and (massive := loader.outliers.massive_neurons(outward, self.inner)) is not None:
            return self._load_apart(loader, layer, width, scale, massive)
        return _feed_forward(*self.load_halves(loader, layer, width), scale)

    def load_halves(self, loader: Loader, layer: str, width: int) -> tuple[Layer, Projection]:
        """The activated product of gate and up, and the down projection."""
        gated = loader.gated(*self._gate_and_up(loader, layer, width), self.activation)
        return gated, loader.linear(f"{layer}.{self.names[-1]}", width, self.inner)

    def _load_apart(self, loader: Loader, layer: str, width: int, scale: float, massive: np.ndarray) -> FeedForward:
        """The sum of two MLPs: one of the `massive` neurons, in floats, and one of all the others, in int8."""
        gate, up = self._gate_and_up(loader, layer, width)
        down = loader.matrix(f"{layer}.{self.names[-1]}", width, self.inner)

        def of(neurons: np.ndarray, loader: Loader) -> FeedForward:
            gated = loader.gated(gate[neurons], up[neurons], self.activation)
            return _feed_forward(gated, loader.fused([with_inputs(down, neurons)]), scale)

        few, others = of(massive, loader.without_int8()), of(np.delete(np.arange(self.inner), massive), loader)
        return lambda x, residual, layout: few(x, others(x, residual, layout), layout)

    def _gate_and_up(self, loader: Loader, layer: str, width: int) -> tuple[Weight, Weight]:
        inward = [f"{layer}.{name}" for name in self.names[:-1]]
        first, *second = (loader.matrix(name, 2 * self.inner // len(inward), width) for name in inward)
        return (first, second[0]) if second else (first[: self.inner], first[self.inner :])


def _feed_forward(gated: Layer, down: Projection, scale: float) -> FeedForward:
    return lambda x, residual, layout: down(gated(x, layout), layout, scale=scale, add_to=residual)


@dataclass(frozen=True)
class ReluMlp:
    """down(relu(up(x))), or with the ReLU squared."""

    inner: int
    names: tuple[str, str]
    squared: bool = False

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        ops, up = loader.backend, loader.linear(f"{layer}.{self.names[0]}", self.inner, width)
        down = loader.linear(f"{layer}.{self.names[1]}", width, self.inner)

        def squared(x: Rows, layout: RowLayout) -> Rows:
            inner = up(x, layout)
            return ops.gate(inner, inner, "relu")

        return _feed_forward(squared if self.squared else partial(up, relu=True), down, scale)


@dataclass(frozen=True)
class SummedMlps:
    """Two feed-forward layers that read the same input, such as a shared MLP and routed experts."""

    first: Mlp
    second: Mlp

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        first, second = (mlp.load(loader, layer, width, scale) for mlp in (self.first, self.second))
        return lambda x, residual, layout: second(x, first(x, residual, layout), layout)
