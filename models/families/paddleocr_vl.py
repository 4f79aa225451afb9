"""PaddleOCR-VL: SigLIP at an image's own size, with 2-D RoPE, and ERNIE 4.5 with M-RoPE."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.linear import Layer
from ..layers.loader import Loader
from ..vision import mrope
from ..vision.blocks import AxialRotary, Exit, gelu_mlp, layer_norm, side_by_side
from ..vision.siglip import Siglip
from ..vision.vision import Vision, VisionSource
from . import describe_text

_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}


def describe(config: Config) -> Decoder:
    """Unlike ERNIE's own, its RoPE pairs a head's halves."""
    decoder = describe_text(config, _text(config).with_defaults(num_key_value_heads=2), "ernie4_5")
    return replace(decoder, attention=replace(decoder.attention, interleaved=False), advice=Decoder.advice)


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config = source.config.section("vision_config").with_defaults(**_TOWER, image_size=384, patch_size=14)
    placeholder, text = source.token("image_token_id", 100_295)
    cutter, patches = source.native(config, text, 384 * 384, 1536 * 1536)
    siglip = Siglip.of(config, "model.visual.vision_model", patches, _projector)
    siglip = replace(siglip, rotary=AxialRotary.of(config, siglip.shape.head_dim))
    axes = mrope.in_sections(_text(source.config), len(decoder.rotary.frequencies), [16, 24, 24])
    return replace(decoder, vision=Vision(replace(cutter, widens=True), siglip, text, placeholder, axes))


def _text(config: Config) -> Config:
    """The published configs have the text model's keys at the top."""
    return config.section("text_config") or config


def _projector(loader: Loader, siglip: Siglip, norm: Layer, text_width: int) -> Exit:
    width, merged = siglip.shape.width, siglip.shape.width * siglip.patches.per_token
    second_norm = layer_norm(loader, "model.projector.pre_norm", width, 1e-5)
    mlp = gelu_mlp(loader, [f"model.projector.linear_{n}" for n in (1, 2)], (merged, merged, text_width))
    return Exit(
        siglip.shape.layers,
        lambda x, layout: second_norm(norm(x, layout), layout),
        side_by_side,
        lambda x, layout: mlp(x, None, layout),
    )
