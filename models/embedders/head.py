"""The layers that follow pooling. They see one row for each text, so they are kept in float32 at no cost."""

from dataclasses import dataclass, replace
from math import sqrt
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ...ops.backend import Pooling, Rows
from ...ops.matrix import as_floats
from ..layers.linear import Layer, RowLayout
from ..layers.loader import HEAD, Loader
from ..tensors.weights import Weights

Mode: TypeAlias = Pooling | Literal["last"]
ADVICE = "Check that config.json, modules.json and the weights belong to one checkpoint."


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation."""

    name: str  # of its tensors
    inputs: int
    outputs: int
    activation: str | None = None  # tanh, relu, gelu or silu
    bias: bool = True

    def load(self, loader: Loader) -> Layer:
        ops, linear = loader.backend, loader.linear(self.name, self.outputs, self.inputs, self.bias)

        def layer(x: Rows, layout: RowLayout) -> Rows:
            x = linear(x, layout, relu=self.activation == "relu")
            match self.activation:
                case "tanh":
                    return ops.cap(x, 1.0)
                case "gelu":
                    return ops.gelu(x)
                case "silu":
                    return ops.gate(x, x, "sigmoid")
            return x

        return layer


@dataclass(frozen=True)
class LayerNorm:
    """A layer norm. The encoders use it for their own layers too."""

    name: str
    outputs: int
    epsilon: float
    bias: bool = True

    def load(self, loader: Loader) -> Layer:
        gain = loader.weights.read(f"{self.name}.weight", self.outputs)
        shift = loader.weights.read(f"{self.name}.bias", self.outputs) if self.bias else np.zeros_like(gain)
        ops, table = loader.backend, loader.backend.load_table(np.stack([gain, shift]))
        return lambda x, layout: ops.layer_norm(x, table, self.epsilon)


@dataclass(frozen=True)
class Normalize:
    """Scales each vector to length 1. That is an RMS norm whose weight is 1 / sqrt(width) throughout."""

    outputs: int

    def load(self, loader: Loader) -> Layer:
        width = self.outputs
        ops, norm = loader.backend, loader.packed_norm(np.full(width, 1 / sqrt(width), np.float32), 1e-24 / width)
        return lambda x, layout: ops.norm(x, norm)


@dataclass(frozen=True)
class LogitScore:
    """A language model's logit for one token, less that for another if there are two. No other logit is computed."""

    tokens: tuple[int, ...]
    vocab_size: int
    inputs: int
    tied: bool
    scale: float
    cap: float | None

    outputs = 1

    def load(self, loader: Loader) -> Layer:
        name = loader.weights.find_matrix(HEAD, *["model.embed_tokens"] * self.tied)
        rows = as_floats(loader.weights.matrix(name, self.vocab_size, self.inputs)[np.array(self.tokens)])
        signs = np.array([[1, -1][: len(self.tokens)]], np.float32)
        ops, head, difference = loader.backend, loader.fused([rows]), loader.fused([signs])

        def layer(x: Rows, layout: RowLayout) -> Rows:
            logits = head(x, layout, scale=self.scale)
            return difference(ops.cap(logits, self.cap) if self.cap else logits, layout)

        return layer


@dataclass(frozen=True)
class InOwnFile:
    """A module whose tensors are not among the transformer's."""

    module: Dense | LayerNorm
    file: Path

    @property
    def outputs(self) -> int:
        return self.module.outputs

    def load(self, loader: Loader) -> Layer:
        weights = Weights(str(self.file), [self.file], ADVICE)
        layer = self.module.load(replace(loader, weights=weights))
        weights.check_all_read()
        return layer


Module: TypeAlias = Dense | LayerNorm | Normalize | LogitScore | InOwnFile


class Head(NamedTuple):
    """How the tokens' vectors become a text's output."""

    modes: tuple[Mode, ...]  # of pooling; their vectors are concatenated
    modules: tuple[Module, ...]
