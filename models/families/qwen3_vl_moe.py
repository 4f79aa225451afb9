"""Qwen3-VL with experts."""

from dataclasses import dataclass, replace

import numpy as np

from ..config import Config
from ..decoder import Decoder
from ..layers.loader import Loader
from ..layers.moe import Moe
from ..tensors.weights import LazyMatrices
from . import describe_text
from .qwen3_vl import TEXT, with_vision

__all__ = ["describe", "with_vision"]


def describe(config: Config) -> Decoder:
    text = config.section("text_config").with_defaults(**TEXT)
    text.require("norm_topk_prob", True)
    text = text.with_values(norm_topk_prob=True, use_sliding_window=False, layer_types=None)
    decoder = describe_text(config, text, "qwen3_moe")
    return replace(decoder, mlps=tuple(_Moe(**vars(mlp)) if isinstance(mlp, Moe) else mlp for mlp in decoder.mlps))


@dataclass(frozen=True)
class _Moe(Moe):
    """The published checkpoints stack the experts with their inputs first, and only the shapes say so."""

    def _matrices(self, loader: Loader, name: str, width: int) -> list[LazyMatrices]:
        inward, outward, count, inner = (
            f"{name}.experts.gate_up_proj",
            f"{name}.experts.down_proj",
            self.count,
            self.inner,
        )
        shapes = [loader.weights.describe(tensor)[1] for tensor in (inward, outward) if tensor in loader.weights]
        if shapes != [[count, width, 2 * inner], [count, inner, width]]:
            return super()._matrices(loader, name, width)
        both = loader.stacked_experts(inward, count, 2 * inner, width, transposed=True)
        down = loader.stacked_experts(outward, count, width, inner, transposed=True)
        return [both.rows(np.s_[:inner]), both.rows(np.s_[inner:]), down]
