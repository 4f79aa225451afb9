"""Per-layer embeddings: each token brings a short vector for every block, which gates an update of the residual."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import TypeAlias

import numpy as np

from ...ops.backend import Activation, Rows
from .linear import Embedding, Layer, RowLayout, embedding
from .loader import Loader

Blend: TypeAlias = Callable[[Rows, Rows, RowLayout], Rows]  # (residual, all blocks' inputs, layout) → residual


@dataclass(frozen=True)
class LayerInputs:
    vocab_size: int
    layers: int
    size: int  # of one block's vector
    activation: Activation
    stand_in: tuple[int, int] | None = None  # a token, and another whose vectors it takes, as images' placeholders do

    def load(self, loader: Loader, width: int, epsilon: float) -> Layer:
        """The layer that turns the tokens' embeddings into all blocks' inputs, [tokens, layers × size]."""
        ops, columns = loader.backend, self.layers * self.size
        table = self._table(loader, "model.embed_tokens_per_layer", columns)
        projection = loader.linear("model.per_layer_model_projection", columns, width)
        norm = loader.in_float32().norm("model.per_layer_projection_norm", self.size, epsilon)

        def embed(x: Rows, layout: RowLayout) -> Rows:
            projected = norm(projection(x, layout, scale=1 / sqrt(width)), layout)
            return ops.add(projected, table(layout, scale=sqrt(self.size)), sqrt(0.5))

        return embed

    def _table(self, loader: Loader, name: str, columns: int) -> Embedding:
        if not self.stand_in:
            return loader.embedding(name, self.vocab_size, columns)
        rows = np.arange(self.vocab_size)
        rows[self.stand_in[0]] = self.stand_in[1]
        weight = loader.matrix(name, self.vocab_size, columns)[rows]
        return embedding(loader.backend, loader.backend.load_linear(weight, loader.precision))

    def load_blend(self, loader: Loader, number: int, width: int, epsilon: float, scale: float) -> Blend:
        """The layer that adds this block's share of those inputs to the residual, and multiplies by `scale`."""
        ops, layer, start = loader.backend, f"model.layers.{number}", number * self.size
        gate = loader.linear(f"{layer}.per_layer_input_gate", self.size, width)
        output = loader.linear(f"{layer}.per_layer_projection", width, self.size)
        norm = loader.in_float32().norm(f"{layer}.post_per_layer_input_norm", width, epsilon)

        def blend(x: Rows, inputs: Rows, layout: RowLayout) -> Rows:
            gated = ops.gate(gate(x, layout), ops.columns([(inputs, start, start + self.size)]), self.activation)
            return ops.add(x, norm(output(gated, layout), layout), scale)

        return blend
