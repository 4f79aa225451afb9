"""Nemotron-H, Nano 2 and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.attention import AttentionMixer
from ..layers.block import Mixer, Norms
from ..layers.mamba import MambaMixer
from ..layers.mlp import Mlp, ReluMlp, SummedMlps
from ..layers.moe_variants import UngatedMoe
from . import llama

_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
_MAMBA = {"groups": "n_groups", "state": "ssm_state_size", "heads": "mamba_num_heads", "head_dim": "mamba_head_dim"}


def describe(config: Config) -> Decoder:
    config = config.with_defaults(conv_kernel=4, head_dim=128, max_position_embeddings=4096, num_key_value_heads=8)
    for key, value in (("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu"), ("sliding_window", None)):
        config.require(key, value)
    config.require("attention_bias", False)
    pattern, epsilon = _pattern(config), config.number("layer_norm_epsilon", 1e-5)
    decoder = llama.describe(config.with_values(num_hidden_layers=len(pattern), rms_norm_eps=epsilon))
    mixers: dict[str, Mixer] = {
        "M": MambaMixer.of(config, "mixer", epsilon, **_MAMBA, taps="conv_kernel", bias="use_conv_bias"),
        "*": AttentionMixer(decoder.attention, None, name="mixer"),
    }
    mlps: dict[str, Mlp] = {"-": _mlp(config, "intermediate_size", "mixer")}
    if "E" in pattern:
        moe = replace(UngatedMoe.grouped(config), name="mixer", shared_experts=0)
        shared = _mlp(config, "moe_shared_expert_intermediate_size", "mixer.shared_experts")
        mlps["E"] = SummedMlps(shared, replace(moe, latent=config.integer("moe_latent_size", 0, least=0)))
    return replace(
        decoder,
        mixers=tuple(map(mixers.get, pattern)),
        mlps=tuple(map(mlps.get, pattern)),
        mixer_norms=Norms("norm"),
        mlp_norms=Norms("norm"),
        embedding_name="model.embeddings",
        norm_name="model.norm_f",
        skipped=(r"^mtp\.",),  # the layers for multi-token prediction
    )


def _mlp(config: Config, inner: str, module: str) -> ReluMlp:
    return ReluMlp(config.integer(inner), (f"{module}.up_proj", f"{module}.down_proj"), squared=True)


def _pattern(config: Config) -> str:
    """A letter for each layer. transformers 5 saves a list of words instead."""
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    layers = config.get(key)
    letters = [_LETTERS.get(str(kind), kind) for kind in layers] if isinstance(layers, list | str) else []
    if not letters or any(letter not in _LETTERS.values() for letter in letters):
        config.refuse(key, "Each layer must be M (mamba), * (attention), - (mlp) or E (moe).")
    return "".join(letters)
