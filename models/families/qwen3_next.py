"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, but for how the DeltaNet's projections are stored."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.delta import DeltaMixer
from . import qwen3_5_moe_text


def describe(config: Config) -> Decoder:
    decoder = qwen3_5_moe_text.describe(config)
    mixers = (replace(mixer, by_key_head=True) if isinstance(mixer, DeltaMixer) else mixer for mixer in decoder.mixers)
    return replace(decoder, mixers=tuple(mixers))
