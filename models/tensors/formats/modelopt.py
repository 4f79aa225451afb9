"""NVIDIA's ModelOpt: NVFP4 and FP8, perhaps mixed by layer. Each matrix's tensors show which it is.

NVFP4   weight  [outputs, inputs / 2]    weight_scale  [outputs, inputs / 16]    weight_scale_2, which multiplies them
FP8     weight  [outputs, inputs]        weight_scale: one, one for each output, or [blocks, 1, blocks, 1]
"""

import math

from ....ops.matrix import Weight
from ...config import Config
from .format import NVFP4, Parts, Scheme

_BLOCK = 128
# The algorithms that we read, with the group_size of each that has one.
_GROUPS = {"NVFP4": 16, "W4A16_NVFP4": 16, "FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "FP8_PB_WO": _BLOCK}
_MIXED = "MIXED_PRECISION"


class ModelOpt:
    order_ending = None

    @classmethod
    def of(cls, settings: Config) -> "ModelOpt":
        """With no `quant_algo`, only the cache was calibrated."""
        settings = settings.section("quantization") or settings
        if settings.get("quant_algo") == _MIXED:
            layers = settings.section("quantized_layers")
            for layer in layers:
                _check(layers.section(layer), list(_GROUPS))
        elif settings.get("quant_algo"):
            _check(settings, [*_GROUPS, _MIXED])
        return cls()

    def scheme(self, parts: Parts) -> Scheme | None:
        stored = parts.dtype("") if "" in parts else None
        if stored == "U8" or "_scale_2" in parts:
            return NVFP4
        if "_scale" not in parts:
            return Scheme("fp8", rows=None) if stored == "F8_E4M3" else None
        shape = parts.shape("_scale")
        if math.prod(shape) == 1:
            return Scheme("fp8", rows=None)
        return Scheme("fp8") if shape[0] == parts.shape("")[0] else Scheme("fp8", _BLOCK, _BLOCK)

    def matrix(self, parts: Parts, scheme: Scheme) -> Weight:
        if scheme == NVFP4:
            values = parts.read("", ["U8"], parts.outputs, parts.inputs // 2)
            return parts.nvfp4(values, parts.global_scale("_scale_2"))
        values = parts.read("", ["F8_E4M3"], parts.outputs, parts.inputs)
        return parts.matrix(scheme, values, parts.scales("_scale", scheme))


def _check(settings: Config, algorithms: list[str]) -> None:
    if group := _GROUPS[settings.choice("quant_algo", algorithms)]:
        settings.require("group_size", group)
