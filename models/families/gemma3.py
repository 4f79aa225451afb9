"""Gemma 3 with images: SigLIP on one square, pooled to a fixed number of tokens, which see each other in all layers."""

from dataclasses import replace
from math import isqrt

from ..decoder import Decoder
from ..layers.linear import Layer
from ..layers.loader import Loader
from ..vision.blocks import Exit, mean
from ..vision.cutters import Square
from ..vision.siglip import Siglip
from ..vision.vision import BILINEAR, Vision, VisionSource

_TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config = source.config.section("vision_config").with_defaults(**_TOWER, image_size=224, patch_size=16)
    side, patch = config.integer("image_size"), config.integer("patch_size")
    tokens = source.config.integer("mm_tokens_per_image", 256)
    if isqrt(tokens) * isqrt(tokens) != tokens or side % (isqrt(tokens) * patch):
        source.config.refuse("mm_tokens_per_image", "It must be a square number, and pool whole patches.")
    source.require_tokens(tokens)
    source.processor.require("do_pan_and_scan", False)
    source.processor.require("size", {"height": side, "width": side})
    placeholder, soft = source.token("image_token_index", 262_144)
    (_, start), (_, end) = source.token("boi_token_index", 255_999), source.token("eoi_token_index", 256_000)
    square = Square((f"\n\n{start}", soft, f"{end}\n\n"), source.resample(BILINEAR), side // isqrt(tokens), tokens)
    siglip = Siglip.of(config, "model.vision_tower", source.patches(patch, square.token_side // patch), _projector)
    layers = frozenset(range(len(decoder.mlps)))
    return replace(decoder, vision=Vision(square, siglip, start, placeholder, two_way_layers=layers))


def _projector(loader: Loader, siglip: Siglip, norm: Layer, text_width: int) -> Exit:
    name, shape = "model.multi_modal_projector", siglip.shape
    pooled_norm = replace(loader, norm_offset=1.0).norm(f"{name}.mm_soft_emb_norm", shape.width, shape.epsilon)
    project = loader.fused([loader.weights.read(f"{name}.mm_input_projection_weight", shape.width, text_width).T])
    return Exit(shape.layers, norm, mean, lambda x, layout: project(pooled_norm(x, layout), layout))
