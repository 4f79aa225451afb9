"""Idefics3, SmolVLM and granite-docling: SigLIP on square crops, whose patches are joined into tokens for a Llama."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..vision.cutters import Crops
from ..vision.vision import Vision, VisionSource
from . import describe_text

_LANCZOS = 1
_LONGEST_EDGE = 4096


def describe(config: Config) -> Decoder:
    text = config.section("text_config").with_defaults(model_type="llama", rms_norm_eps=1e-5)
    return describe_text(config, text, text.choice("model_type", ["llama", "granite", "mistral", "qwen2", "qwen3"]))


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config, processor = source.config.section("vision_config"), source.processor
    side = processor.section("max_image_size").integer("longest_edge", 364)
    per_side = side // config.integer("patch_size", 32) // source.config.integer("scale_factor", 2)
    source.require_tokens(per_side * per_side)
    placeholder, text = source.token("image_token_id", 128_257)
    crops = Crops(
        text,
        source.resample(_LANCZOS),
        min(processor.section("size").integer("longest_edge", 4 * 364), _LONGEST_EDGE),
        side,
        per_side,
        splits=processor.flag("do_image_splitting", True),
        most_tiles=source.image_tokens and source.image_tokens // (per_side * per_side),
    )
    return replace(decoder, vision=Vision(crops, text, placeholder))
