"""Qwen2.5-VL: Qwen2 with M-RoPE, and a tower that mostly attends within windows."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..vision import mrope
from ..vision.qwen import Qwen25Transformer
from ..vision.vision import Vision, VisionSource
from . import describe_text

_TOWER = {"hidden_size": 3584, "intermediate_size": 3420, "depth": 32, "num_heads": 16, "patch_size": 14}


def describe(config: Config) -> Decoder:
    text = _text(config).with_defaults(rms_norm_eps=1e-5, rope_theta=1_000_000, max_window_layers=80)
    for key in ("rope_scaling", "rope_parameters"):
        settings = text.section(key)
        if settings.get("rope_type", settings.get("type")) == "mrope":  # which scales nothing
            text = text.with_values(**{key: settings | {"rope_type": "default"}})
    return describe_text(config, text, "qwen2")


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config = source.config.section("vision_config").with_defaults(**_TOWER, fullatt_block_indexes=[7, 15, 23, 31])
    placeholder, text = source.token("image_token_id", 151_655)
    cutter, patches = source.native(config, text, 56 * 56, 28 * 28 * 1280)
    patches = replace(patches, window=config.integer("window_size", 112, least=cutter.token_side) // cutter.token_side)
    axes = mrope.in_sections(_text(source.config), len(decoder.rotary.frequencies), [16, 24, 24])
    return replace(decoder, vision=Vision(cutter, Qwen25Transformer.of(config, patches), text, placeholder, axes))


def _text(config: Config) -> Config:
    """The published configs have the text model's keys at the top."""
    return config.section("text_config") or config
