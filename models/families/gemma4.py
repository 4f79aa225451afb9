"""Gemma 4 with images, which keep their shape. In the larger models their tokens see each other in windowed layers."""

from dataclasses import replace

from ..decoder import Decoder
from ..layers.attention_variants import NormedValueMixer
from ..vision.cutters import Filling
from ..vision.gemma4 import Gemma4Transformer
from ..vision.vision import BICUBIC, Vision, VisionSource

_TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "position_embedding_size": 10_240}
_HEADS = {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}
_BUDGETS = (70, 140, 280, 560, 1120)  # the tokens for an image that it was trained with


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    config, text = (
        source.config.section("vision_config").with_defaults(**_TOWER, **_HEADS),
        source.config.section("text_config"),
    )
    side, merge = config.integer("patch_size", 16), config.integer("pooling_kernel_size", 3)
    source = replace(source, processor=source.processor.with_defaults(do_normalize=False))
    source.processor.require("patch_size", side)
    source.processor.require("pooling_kernel_size", merge)
    source.require_tokens(_BUDGETS[0])
    tokens = source.processor.integer("max_soft_tokens", 280)
    tokens = max(budget for budget in _BUDGETS if budget <= source.image_tokens) if source.image_tokens else tokens
    config.integer("position_embedding_size", least=tokens * merge)
    patches = source.patches(side, merge, mean=(0, 0, 0), deviation=(1, 1, 1))
    # The tower itself moves its pixels from [0, 1] to [−1, 1].
    patches = replace(patches, gain=tuple(2 * x for x in patches.gain), offset=tuple(2 * x - 1 for x in patches.offset))
    placeholder, soft = source.token("image_token_id", 258_880)
    (_, start), (_, end) = source.token("boi_token_id", 255_999), source.token("eoi_token_id", 258_882)
    cutter = Filling((start, soft, end), source.resample(BICUBIC), side * merge, tokens)
    windowed = [n for n, mixer in enumerate(decoder.mixers) if isinstance(mixer, NormedValueMixer) and mixer.window]
    two_way = frozenset(windowed if text.get("use_bidirectional_attention") == "vision" else ())
    vision = Vision(cutter, Gemma4Transformer.of(config, patches), soft, placeholder, two_way_layers=two_way)
    stand_in = (placeholder, text.integer("pad_token_id", 0, least=0))
    inputs = decoder.layer_inputs and replace(decoder.layer_inputs, stand_in=stand_in)
    return replace(decoder, vision=vision, layer_inputs=inputs)
