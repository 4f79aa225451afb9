"""Weights on the device, and the products with them."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..backend import Activation, Precision
from .memory import Memory, Tensor, paddle

_GELU_SLOPE = 2 * (2 / np.pi) ** 0.5


def rounded(values: np.ndarray, precision: Precision) -> np.ndarray:
    """The values as the precision stores them."""
    return values.astype(ml_dtypes.bfloat16 if precision.dtype == "bfloat16" else np.float32, copy=False)


def as_type(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == getattr(paddle, dtype) else x.cast(dtype)


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs], or one such for each expert."""

    values: Tensor
    dtype: str  # of the product's operands
    scales: Tensor | None = None  # int8 only: one float32 for each output
    bias: Tensor | None = None

    @classmethod
    def load(cls, memory: Memory, weight: np.ndarray, precision: Precision, bias: np.ndarray | None = None) -> "Matrix":
        dtype = "float32" if memory.kind == "cpu" else precision.dtype  # Paddle's CPU has no bfloat16 product
        offsets = None if bias is None else memory.upload(bias.astype(np.float32))
        if precision.quantization:
            steps = weight.astype(np.float32)
            scales = np.maximum(np.abs(steps).max(axis=-1) / 127, np.finfo(np.float32).tiny)
            steps /= scales[..., None]
            return cls(memory.upload(np.rint(steps, out=steps).astype(np.int8)), dtype, memory.upload(scales), offsets)
        return cls(memory.upload(rounded(weight, precision).astype(dtype, copy=False)), dtype, bias=offsets)

    def take(self, index: Tensor) -> "Matrix":
        """Some rows of a matrix, or some matrices of a stack. Neither device can index int8, so that widens first."""
        values = paddle.index_select(as_type(self.values, self.dtype), index)
        return Matrix(values, self.dtype, None if self.scales is None else paddle.index_select(self.scales, index))

    def widened(self) -> Tensor:
        values = as_type(self.values, "float32")
        return values if self.scales is None else values * self.scales.reshape([-1, 1])

    def times(self, x: Tensor) -> Tensor:
        """x·selfᵀ + bias, from float32 to float32."""
        y = paddle.matmul(as_type(x, self.dtype), as_type(self.values, self.dtype), transpose_y=True)
        y = as_type(y, "float32")
        if self.scales is not None:
            y = y * self.scales.reshape([*y.shape[:-2], 1, -1])
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True)
class Gated:
    gate: Matrix
    up: Matrix

    def take(self, index: Tensor) -> "Gated":
        return Gated(self.gate.take(index), self.up.take(index))

    def times(self, x: Tensor, activation: Activation) -> Tensor:
        gate = self.gate.times(x)
        # Both are g × sigmoid(f(g)), since (1 + tanh(t)) / 2 = sigmoid(2t).
        argument = gate if activation == "silu" else gate * (gate * gate * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)
        return gate * paddle.nn.functional.sigmoid(argument) * self.up.times(x)


@dataclass(frozen=True)
class Experts:
    gated: Gated
    down: Matrix

    @classmethod
    def load(cls, memory: Memory, precision: Precision, *matrices: Sequence[np.ndarray]) -> "Experts":
        gate, up, down = (Matrix.load(memory, np.stack(stack), precision) for stack in matrices)
        return cls(Gated(gate, up), down)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float

    def of(self, x: Tensor) -> Tensor:
        """Normalize the last axis."""
        return x * paddle.rsqrt((x * x).mean(axis=-1, keepdim=True) + self.epsilon) * self.weight
