"""Qwen's vision transformers, which take an image whole, at its own size."""

from dataclasses import dataclass
from math import isqrt

from ..config import Config
from ..layers.block import LoadedBlock
from ..layers.linear import Layer
from ..layers.loader import Loader
from . import blocks
from .blocks import AxialRotary, Exit, Network, Rotation, Shape
from .patches import Patches, interpolated

_NAME = "model.visual"


@dataclass(frozen=True)
class Qwen3Transformer:
    """Qwen3-VL's and Qwen3.5's: learned positions besides RoPE, and DeepStack's exits from some inner blocks."""

    shape: Shape
    patches: Patches
    rotary: AxialRotary
    frames: int  # of a video, that one patch spans
    tanh: bool
    table_side: int
    deepstack: tuple[int, ...]  # the numbers of the blocks that have an exit

    @classmethod
    def of(cls, config: Config, patches: Patches, deepstack: tuple[int, ...]) -> "Qwen3Transformer":
        shape, positions = Shape.of(config, "num_heads", "depth"), config.integer("num_position_embeddings", 2304)
        if isqrt(positions) * isqrt(positions) != positions:
            config.refuse("num_position_embeddings", "It must be a square number.")
        if list(deepstack) != sorted(set(deepstack) & set(range(shape.layers))):
            config.refuse("deepstack_visual_indexes", f"It must list blocks below {shape.layers}, in order.")
        rotary, frames = AxialRotary.of(config, shape.head_dim), config.integer("temporal_patch_size", 2)
        return cls(shape, patches, rotary, frames, blocks.is_tanh_gelu(config), isqrt(positions), deepstack)

    def load(self, loader: Loader, text_width: int, most_tokens: int) -> Network:
        shape, side, floats = self.shape, self.table_side, loader.without_int8()
        table = loader.weights.read(f"{_NAME}.pos_embed.weight", side * side, shape.width)
        rotation = self.rotary.load(loader, most_tokens * self.patches.merge)
        exits = [self._exit(floats, "merger", shape.layers, text_width, norms_patches=True)]
        for index, number in enumerate(self.deepstack):
            exits.append(self._exit(floats, f"deepstack_merger_list.{index}", number + 1, text_width))
        return Network(
            blocks.convolution(loader, f"{_NAME}.patch_embed.proj", shape.width, self.patches.side, self.frames),
            interpolated(table.reshape(side, side, -1), aligns_corners=True),
            [self._block(loader, f"{_NAME}.blocks.{number}", rotation) for number in range(shape.layers)],
            exits,
        )

    def _block(self, loader: Loader, layer: str, rotation: Rotation) -> LoadedBlock:
        shape, mlp = self.shape, [f"{layer}.mlp.linear_fc{n}" for n in (1, 2)]
        return blocks.block(
            blocks.attention(loader, [f"{layer}.attn.qkv"], f"{layer}.attn.proj", shape, rotation),
            blocks.gelu_mlp(loader, mlp, (shape.width, shape.inner, shape.width), self.tanh),
            [blocks.layer_norm(loader, f"{layer}.norm{n}", shape.width, shape.epsilon) for n in (1, 2)],
        )

    def _exit(self, loader: Loader, module: str, after: int, text_width: int, norms_patches: bool = False) -> Exit:
        """The last exit norms each patch, and the others each token's patches together."""
        name, merged = f"{_NAME}.{module}", self.shape.width * self.patches.per_token
        norm = blocks.layer_norm(loader, f"{name}.norm", self.shape.width if norms_patches else merged, 1e-6)
        mlp = blocks.gelu_mlp(loader, [f"{name}.linear_fc{n}" for n in (1, 2)], (merged, merged, text_width))
        if norms_patches:
            return Exit(after, norm, blocks.side_by_side, lambda x, layout: mlp(x, None, layout))
        return Exit(after, None, blocks.side_by_side, lambda x, layout: mlp(norm(x, layout), None, layout))


@dataclass(frozen=True)
class Qwen25Transformer:
    """Qwen2.5-VL's: RMS norms, gated MLPs with biases, and attention within windows in most blocks."""

    shape: Shape
    patches: Patches
    rotary: AxialRotary
    frames: int
    full_layers: tuple[int, ...]  # these see the whole image

    @classmethod
    def of(cls, config: Config, patches: Patches) -> "Qwen25Transformer":
        config.require("hidden_act", "silu", "swish")
        shape, full = Shape.of(config, "num_heads", "depth"), tuple(config.integers("fullatt_block_indexes"))
        return cls(
            shape, patches, AxialRotary.of(config, shape.head_dim), config.integer("temporal_patch_size", 2), full
        )

    def load(self, loader: Loader, text_width: int, most_tokens: int) -> Network:
        shape, side, merged = self.shape, self.patches.side, self.shape.width * self.patches.per_token
        rotation = self.rotary.load(loader, most_tokens * self.patches.merge)
        names, sizes = [f"{_NAME}.merger.mlp.{n}" for n in (0, 2)], (merged, merged, text_width)
        norm, mlp = self._norm(loader, f"{_NAME}.merger.ln_q"), blocks.gelu_mlp(loader.without_int8(), names, sizes)
        return Network(
            blocks.convolution(loader, f"{_NAME}.patch_embed.proj", shape.width, side, self.frames, bias=False),
            None,
            [self._block(loader, number, rotation) for number in range(shape.layers)],
            [Exit(shape.layers, norm, blocks.side_by_side, lambda x, layout: mlp(x, None, layout))],
        )

    def _block(self, loader: Loader, number: int, rotation: Rotation) -> LoadedBlock:
        ops, shape, layer = loader.backend, self.shape, f"{_NAME}.blocks.{number}"
        gate, up = (loader.linear(f"{layer}.mlp.{n}_proj", shape.inner, shape.width, bias=True) for n in ("gate", "up"))
        down = loader.linear(f"{layer}.mlp.down_proj", shape.width, shape.inner, bias=True)
        windowed = number not in self.full_layers
        return blocks.block(
            blocks.attention(loader, [f"{layer}.attn.qkv"], f"{layer}.attn.proj", shape, rotation, windowed),
            lambda x, total, layout: down(ops.gate(gate(x, layout), up(x, layout), "silu"), layout, add_to=total),
            [self._norm(loader, f"{layer}.norm{n}") for n in (1, 2)],
        )

    def _norm(self, loader: Loader, name: str) -> Layer:
        return loader.norm(name, self.shape.width, self.shape.epsilon)
