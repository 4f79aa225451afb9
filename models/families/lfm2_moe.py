"""LFM2 with experts in all but the first layers, which are chosen by corrected sigmoids."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.moe import Moe
from . import lfm2


def describe(config: Config) -> Decoder:
    decoder = lfm2.describe(config, config.integer("intermediate_size"))
    keys = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    moe = Moe.of(config, *keys, normalize=config.flag("norm_topk_prob", True))
    # transformers adds the floor to the sum of the chosen sigmoids, which is far larger.
    routing = replace(moe.routing, floor=1e-6, scale=config.number("routed_scaling_factor", 1), sigmoid=True)
    moe = replace(moe, routing=routing, name="feed_forward", parts=("w1", "w3", "w2"))
    moe = replace(moe, corrected=config.flag("use_expert_bias", True))
    dense = config.integer("num_dense_layers", 2, least=0)
    return replace(decoder, mlps=tuple(mlp if layer < dense else moe for layer, mlp in enumerate(decoder.mlps)))
