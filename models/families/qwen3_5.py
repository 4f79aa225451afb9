"""Qwen3.5 and 3.6 with images: Qwen3-VL's tower, without DeepStack."""

from ..decoder import Decoder
from ..vision.vision import VisionSource
from . import qwen3_vl


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    return qwen3_vl.with_tower(decoder, source, [11, 11, 10], (), 248_056)
