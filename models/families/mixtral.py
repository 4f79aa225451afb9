"""Mixtral: Mistral with experts in every layer, and by default no window."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.moe import Moe
from . import mistral


def describe(config: Config) -> Decoder:
    decoder = mistral.describe(config.with_defaults(rms_norm_eps=1e-5, rope_theta=1_000_000, sliding_window=None))
    moe = Moe.of(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    moe = replace(moe, name="block_sparse_moe", parts=("w1", "w3", "w2"))
    return replace(decoder, mlps=(moe,) * len(decoder.mlps))
