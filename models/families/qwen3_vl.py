"""Qwen3-VL: Qwen3 with M-RoPE, whose first blocks are also fed by inner blocks of the tower (DeepStack)."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..vision import mrope
from ..vision.qwen import Qwen3Transformer
from ..vision.vision import Vision, VisionSource
from . import describe_text

TEXT = {"max_position_embeddings": 128_000, "rope_theta": 500_000}
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16}


def describe(config: Config) -> Decoder:
    text = config.section("text_config").with_defaults(**TEXT)
    return describe_text(config, text.with_values(use_sliding_window=False, layer_types=None), "qwen3")


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config = source.config.section("vision_config").with_defaults(deepstack_visual_indexes=[8, 16, 24])
    deepstack = tuple(config.integers("deepstack_visual_indexes"))
    if len(deepstack) >= len(decoder.mlps):
        config.refuse("deepstack_visual_indexes", "It must list fewer blocks than the decoder has.")
    return with_tower(decoder, source, [24, 20, 20], deepstack, 151_655)


def with_tower(
    decoder: Decoder, source: VisionSource, sections: list[int], deepstack: tuple[int, ...], placeholder: int
) -> Decoder:
    """`sections` and `placeholder` are the family's defaults."""
    config = source.config.section("vision_config").with_defaults(**_TOWER)
    placeholder, text = source.token("image_token_id", placeholder)
    cutter, patches = source.native(config, text, 56 * 56, 28 * 28 * 1280)
    axes = mrope.interleaved(source.config.section("text_config"), len(decoder.rotary.frequencies), sections)
    transformer = Qwen3Transformer.of(config, patches, deepstack)
    return replace(decoder, vision=Vision(cutter, transformer, text, placeholder, axes))
