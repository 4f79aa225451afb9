"""Idefics3, SmolVLM and granite-docling: SigLIP on square crops, whose patches are joined into tokens for a Llama."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.linear import Layer
from ..layers.loader import Loader
from ..vision.blocks import Exit, side_by_side
from ..vision.cutters import Crops
from ..vision.siglip import Siglip
from ..vision.vision import LANCZOS, Vision, VisionSource
from . import describe_text

_LLAMA = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32, "num_attention_heads": 32}
_TOWER = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
_LONGEST_EDGE = 4096


def describe(config: Config) -> Decoder:
    text = config.section("text_config").with_defaults(model_type="llama", **_LLAMA)
    return describe_text(config, text, text.choice("model_type", ["llama", "granite", "mistral", "qwen2", "qwen3"]))


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config = source.config.section("vision_config").with_defaults(**_TOWER, image_size=224, patch_size=32)
    patches = source.patches(config.integer("patch_size"), source.config.integer("scale_factor", 2))
    siglip, processor = Siglip.of(config, "model.vision_model", patches, _connector), source.processor
    side, per_side = (
        processor.section("max_image_size").integer("longest_edge", 364),
        siglip.table_side // patches.merge,
    )
    if side // patches.side != per_side * patches.merge or siglip.table_side % patches.merge:
        processor.refuse("max_image_size", "It must be the tower's image_size, and divide into whole tokens.")
    source.require_tokens(per_side * per_side)
    placeholder, text = source.token("image_token_id", 128_257)
    crops = Crops(
        text,
        source.resample(LANCZOS),
        min(processor.section("size").integer("longest_edge", 4 * 364), _LONGEST_EDGE),
        side,
        per_side,
        splits=processor.flag("do_image_splitting", True),
        most_tiles=source.image_tokens and source.image_tokens // (per_side * per_side),
    )
    return replace(decoder, vision=Vision(crops, siglip, text, placeholder))


def _connector(loader: Loader, siglip: Siglip, norm: Layer, text_width: int) -> Exit:
    merged = siglip.shape.width * siglip.patches.per_token
    project = loader.linear("model.connector.modality_projection.proj", text_width, merged)
    return Exit(siglip.shape.layers, norm, side_by_side, project)
