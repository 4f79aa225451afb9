"""Dense feed-forward layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ...ops.backend import Activation, Rows
from ..config import Config
from ..loader import Loader

FeedForward: TypeAlias = Callable[[Rows, Rows], Rows]  # (normed rows, residual) → residual + the layer's output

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
    names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

    @classmethod
    def of(cls, config: Config) -> "GatedMlp":
        for key in ("mlp_bias", "use_bias"):
            if config.flag(key):
                config.refuse(key, "Use a checkpoint whose MLPs have no biases.")
        activation = _ACTIVATIONS[config.choice("hidden_act", list(_ACTIVATIONS), "silu")]
        return cls(config.integer("intermediate_size"), activation)

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        ops = loader.backend
        gate, up = (loader.weights.read(f"{layer}.{name}.weight", self.inner, width) for name in self.names[:2])
        gated = ops.load_gated(gate, up, loader.precision)
        down = loader.linear(f"{layer}.{self.names[2]}", width, self.inner)
        return lambda x, residual: ops.linear(ops.gated(x, gated, self.activation), down, scale=scale, add_to=residual)


@dataclass(frozen=True)
class ReluMlp:
    """down(relu(up(x)))."""

    inner: int
    names: tuple[str, str]

    def load(self, loader: Loader, layer: str, width: int, scale: float = 1.0) -> FeedForward:
        ops = loader.backend
        up = loader.linear(f"{layer}.{self.names[0]}", self.inner, width)
        down = loader.linear(f"{layer}.{self.names[1]}", width, self.inner)
        return lambda x, residual: ops.linear(ops.linear(x, up, relu=True), down, scale=scale, add_to=residual)
