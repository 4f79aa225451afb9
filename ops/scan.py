"""The sizes and weights of a recurrent layer, as `Operations.scan` takes them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

ScanRule: TypeAlias = Literal["delta", "mamba", "convolution"]


@dataclass(frozen=True)
class ScanShape:
    """The sizes of a recurrent layer. Value head h reads key head h // (value_heads / key_heads).

    In Mamba's terms, queries are C, keys B and values x; the key heads are its groups, and `key_dim` its state's size.
    A convolution alone has a `key_dim` of 0, and heads only so that threads and ranks can share out its channels.
    """

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # of the convolution
    rule: ScanRule = "delta"

    @property
    def channels(self) -> int:
        """The width of the convolution: queries, then keys, then values."""
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def gate_dims(self) -> tuple[int, ...]:
        """For each gate that follows the channels in the scan's input, how many numbers a value head has."""
        return {"delta": (1, 1), "mamba": (1,), "convolution": (self.value_dim, self.value_dim)}[self.rule]

    @property
    def inputs(self) -> int:
        return self.channels + self.value_heads * sum(self.gate_dims)

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def state_widths(self) -> tuple[int, int]:
        """The float32 values in one slot: of the value heads' matrices, and of the convolution's last inputs."""
        return self.key_dim * self.outputs, (self.taps - 1) * self.channels

    @property
    def state_bytes(self) -> int:
        return 4 * sum(self.state_widths)


class ScanWeights(NamedTuple):
    """A recurrent layer's constants, as two tables."""

    by_channel: np.ndarray  # [taps + 1, channels]: the convolution, the newest input's tap last, and then its bias
    by_head: np.ndarray  # [3, value_heads]: `rate`, `step_bias` and `skip`

    @classmethod
    def of(
        cls,
        shape: ScanShape,
        convolution: np.ndarray,
        bias: np.ndarray | float = 0,
        rate: np.ndarray | float = 0,
        step_bias: np.ndarray | float = 0,
        skip: np.ndarray | float = 0,
    ) -> "ScanWeights":
        """From a [channels, taps] convolution, and whichever vectors the layer has."""
        by_channel = np.empty((shape.taps + 1, shape.channels), np.float32)
        by_head = np.empty((3, shape.value_heads), np.float32)
        by_channel[:-1], by_channel[-1] = convolution.T, bias
        by_head[0], by_head[1], by_head[2] = rate, step_bias, skip
        return cls(by_channel, by_head)
