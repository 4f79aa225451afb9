"""Gemma 4's vision transformer: the decoder's kind of block with 2-D RoPE, and perhaps bounds around each product."""

from dataclasses import dataclass, replace
from math import inf, sqrt

import numpy as np

from ...ops import Attention
from ...ops.backend import Rows
from ..config import Config
from ..layers.attention import GroupedAttention, SelfAttention
from ..layers.block import LoadedBlock
from ..layers.linear import Layer, Projection, RowLayout
from ..layers.loader import Loader
from ..layers.rotary import reordered
from . import blocks
from .blocks import AxialRotary, Exit, Network, Rotation, Shape
from .patches import COLUMN, ROW, Patches, by_axis

_NAME = "model.vision_tower"


@dataclass(frozen=True)
class Gemma4Transformer:
    """A `Transformer`."""

    shape: Shape
    patches: Patches
    rotary: AxialRotary
    table_length: int  # of the learned positions along each axis
    clipped: bool  # each product's input and output have stored bounds
    standardizes: bool  # the pooled rows, by stored means and scales

    @classmethod
    def of(cls, config: Config, patches: Patches) -> "Gemma4Transformer":
        config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        config.require("attention_bias", False)
        heads, epsilon = GroupedAttention.of(config), config.number("rms_norm_eps", 1e-6)
        return cls(
            replace(Shape.of(config), epsilon=epsilon, kv_heads=heads.kv_heads, head_dim=heads.head_dim),
            patches,
            replace(AxialRotary.of(config, heads.head_dim, theta=100), order=(COLUMN, ROW)),
            config.integer("position_embedding_size"),
            config.flag("use_clipped_linears"),
            config.flag("standardize"),
        )

    def load(self, loader: Loader, text_width: int, most_tokens: int) -> Network:
        shape, longest, floats = self.shape, most_tokens * self.patches.merge, loader.without_int8()
        table = f"{_NAME}.patch_embedder.position_embedding_table"
        columns, rows = loader.weights.read(table, 2, self.table_length, shape.width)[:, :longest]
        rotation = self.rotary.load(loader, longest)
        return Network(
            floats.linear(f"{_NAME}.patch_embedder.input_proj", shape.width, self.patches.width),
            by_axis(rows, columns),
            [self._block(loader, f"{_NAME}.encoder.layers.{number}", rotation) for number in range(shape.layers)],
            [Exit(shape.layers, None, blocks.mean, self._projector(floats, text_width))],
        )

    def _block(self, loader: Loader, layer: str, rotation: Rotation) -> LoadedBlock:
        ops, exact, width, inner = loader.backend, loader.in_float32(), self.shape.width, self.shape.inner
        gate, up = (self._linear(loader, f"{layer}.mlp.{part}_proj", inner, width) for part in ("gate", "up"))
        down = self._linear(loader, f"{layer}.mlp.down_proj", width, inner)

        def norms(*parts: str) -> list[Layer]:
            return [exact.norm(f"{layer}.{part}_layernorm", width, self.shape.epsilon) for part in parts]

        return blocks.block(
            self._attention(loader, f"{layer}.self_attn", rotation),
            lambda x, _, layout: down(ops.gate(gate(x, layout), up(x, layout), "gelu_tanh"), layout),
            norms("input", "pre_feedforward"),
            norms("post_attention", "post_feedforward"),
        )

    def _attention(self, loader: Loader, name: str, rotation: Rotation) -> SelfAttention:
        """A head's halves each rotate with one axis. Backends pair its halves, so its inner quarters change places."""
        ops, exact, shape = loader.backend, loader.in_float32(), self.shape
        order = np.arange(shape.head_dim).reshape(2, 2, -1).swapaxes(0, 1).ravel()
        parts = []
        for letter, heads in zip("qkv", (shape.heads, shape.kv_heads, shape.kv_heads), strict=True):
            is_value, rows = letter == "v", heads * shape.head_dim
            product = self._linear(loader, f"{name}.{letter}_proj", rows, shape.width, None if is_value else order)
            weight = np.ones(len(order)) if is_value else loader.norm_weight(f"{name}.{letter}_norm", len(order))[order]
            parts.append((product, exact.packed_norm(weight.astype(np.float32), shape.epsilon), rows))

        def qkv(x: Rows, layout: RowLayout, **options: object) -> Rows:
            return ops.columns([(ops.norm(product(x, layout), norm), 0, rows) for product, norm, rows in parts])

        output = self._linear(loader, f"{name}.o_proj", shape.width, shape.heads * shape.head_dim)
        return SelfAttention(ops, qkv, output, Attention(1.0, causal=False), rotation.table, axes=rotation.axes)

    def _linear(
        self, loader: Loader, name: str, outputs: int, inputs: int, head_order: np.ndarray | None = None
    ) -> Projection:
        """It ignores `add_to`, as a norm follows each of the block's halves."""
        ops, weight = loader.backend, loader.matrix(f"{name}.linear", outputs, inputs)
        product = loader.fused([weight if head_order is None else reordered(weight, head_order)])

        def bounds(side: str) -> tuple[float, ...]:
            return tuple(float(loader.weights.read(f"{name}.{side}_{end}")) for end in ("min", "max"))

        def clip(x: Rows, limits: tuple[float, ...]) -> Rows:
            return x if limits == (-inf, inf) else ops.clip(x, *limits)

        inward, outward = map(bounds, ("input", "output")) if self.clipped else [(-inf, inf)] * 2
        return lambda x, layout, **options: clip(product(clip(x, inward), layout), outward)

    def _projector(self, loader: Loader, text_width: int) -> Layer:
        ops, width, root = loader.backend, self.shape.width, sqrt(self.shape.width)
        norm = loader.packed_norm(np.ones(width, np.float32), self.shape.epsilon)
        project = loader.linear("model.embed_vision.embedding_projection", text_width, width)
        if not self.standardizes:
            return lambda x, layout: project(ops.norm(ops.add(x, scale=root), norm), layout)
        bias, scale = (loader.weights.read(f"{_NAME}.std_{n}", width).astype(np.float32) for n in ("bias", "scale"))
        standardize = loader.in_float32().fused([np.diag(scale * np.float32(root))], [-bias * scale])
        return lambda x, layout: project(ops.norm(standardize(x, layout), norm), layout)
