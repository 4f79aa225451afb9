"""Activation functions. They use only operators that XPU and HPU both have, and so neither tanh nor clip."""

import math

from ..backend import Gate
from .encoders import gelu
from .memory import Tensor, paddle

_GELU_SLOPE = 2 * (2 / math.pi) ** 0.5


def activated(x: Tensor, activation: Gate) -> Tensor:
    if activation == "sigmoid":
        return paddle.nn.functional.sigmoid(x)
    if activation == "gelu":
        return gelu(x)
    if activation == "relu":
        return paddle.nn.functional.relu(x)
    # Both are x × sigmoid(f(x)), since (1 + tanh(t)) / 2 = sigmoid(2t).
    argument = x if activation == "silu" else x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)
    return x * paddle.nn.functional.sigmoid(argument)


def clamped_gate(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """See `Gating`."""
    gate, up = _at_most(gate, limit), _at_most(-_at_most(-up, limit), limit)
    return gate * paddle.nn.functional.sigmoid(gate * 1.702) * (up + 1)


def _at_most(x: Tensor, limit: float) -> Tensor:
    return limit - paddle.nn.functional.relu(limit - x)


def capped(x: Tensor, limit: float) -> Tensor:
    """limit × tanh(x / limit)."""
    return (paddle.nn.functional.sigmoid(x * (2 / limit)) - 0.5) * (2 * limit)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), in a form that cannot overflow."""
    return paddle.nn.functional.relu(x) + paddle.log(paddle.exp(-paddle.maximum(x, -x)) + 1)
