"""SigLIP's vision transformer, which Idefics3, Gemma 3 and PaddleOCR-VL share. Each brings its own projector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ..config import Config
from ..layers.block import LoadedBlock
from ..layers.linear import Layer
from ..layers.loader import Loader
from . import blocks
from .blocks import AxialRotary, Exit, Network, Rotation, Shape
from .patches import Patches, interpolated

# (loader, the transformer, its last norm, the decoder's width) → the way out. It is a module's function, to be pickled.
Projector: TypeAlias = Callable[[Loader, "Siglip", Layer, int], Exit]


@dataclass(frozen=True)
class Siglip:
    """A `Transformer`. Its tensors' names begin with `name`."""

    name: str
    shape: Shape
    patches: Patches
    tanh: bool
    table_side: int  # of the learned position embeddings, in patches
    projector: Projector
    rotary: AxialRotary | None = None

    @classmethod
    def of(cls, config: Config, name: str, patches: Patches, projector: Projector) -> "Siglip":
        side = config.integer("image_size", least=patches.side) // patches.side
        return cls(name, Shape.of(config), patches, blocks.is_tanh_gelu(config), side, projector)

    def load(self, loader: Loader, text_width: int, most_tokens: int) -> Network:
        name, shape, side = self.name, self.shape, self.table_side
        loader.weights.ignore(rf"^{name}\.(head\.|embeddings\.(packing_position_embedding\.|position_ids))")
        table = loader.weights.read(f"{name}.embeddings.position_embedding.weight", side * side, shape.width)
        rotation = self.rotary.load(loader, most_tokens * self.patches.merge) if self.rotary else None
        norm = blocks.layer_norm(loader, f"{name}.post_layernorm", shape.width, shape.epsilon)
        return Network(
            blocks.convolution(loader, f"{name}.embeddings.patch_embedding", shape.width, self.patches.side),
            interpolated(table.reshape(side, side, -1), aligns_corners=False),
            [self._block(loader, f"{name}.encoder.layers.{number}", rotation) for number in range(shape.layers)],
            [self.projector(loader.without_int8(), self, norm, text_width)],
        )

    def _block(self, loader: Loader, layer: str, rotation: Rotation | None) -> LoadedBlock:
        shape, inward = self.shape, [f"{layer}.self_attn.{letter}_proj" for letter in "qkv"]
        sizes = shape.width, shape.inner, shape.width
        return blocks.block(
            blocks.attention(loader, inward, f"{layer}.self_attn.out_proj", shape, rotation),
            blocks.gelu_mlp(loader, [f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"], sizes, self.tanh),
            [blocks.layer_norm(loader, f"{layer}.layer_norm{n}", shape.width, shape.epsilon) for n in (1, 2)],
        )
