"""GLM-4.7-Flash: DeepSeek-V3's layers, with GLM's special tokens."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..special_tokens import SpecialTokens
from . import deepseek_v3


def describe(config: Config) -> Decoder:
    config = config.with_defaults(
        first_k_dense_replace=1,
        max_position_embeddings=202_752,
        n_group=1,
        q_lora_rank=768,
        rms_norm_eps=1e-5,
        routed_scaling_factor=1.8,
        topk_group=1,
    )
    if isinstance(kinds := config.get("mlp_layer_types"), list):  # as transformers 5 saves it
        dense = kinds.count("dense")
        config.require(
            "mlp_layer_types", ["dense"] * dense + ["sparse"] * (config.integer("num_hidden_layers") - dense)
        )
        config = config.with_values(first_k_dense_replace=dense)
    return replace(deepseek_v3.describe(config), family_tokens=SpecialTokens(handover="<|observation|>"))
