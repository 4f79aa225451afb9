"""Granite 4: Mamba-2 layers between attention layers, and a shared MLP that may have experts beside it."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.attention import FULL, AttentionMixer, layer_kinds
from ..layers.mamba import MambaMixer
from ..layers.mlp import GatedMlp, Mlp, SummedMlps
from ..layers.moe import Moe
from . import granite


def describe(config: Config) -> Decoder:
    config.choice("hidden_act", ["silu", "swish"], "silu")
    decoder, kinds = granite.describe(config), layer_kinds(config, "linear_attention", lambda layer: True)
    rotates = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    full = AttentionMixer(decoder.attention, decoder.rotary if rotates else None)
    inward = ("gate_proj", "up_proj") if config.flag("shared_gate_and_up_apart") else ("input_linear",)  # in GGUF
    names = tuple(f"shared_mlp.{name}" for name in (*inward, "output_linear"))
    mlp: Mlp = GatedMlp(config.integer("shared_intermediate_size"), names=names)
    if config.integer("num_local_experts", least=0):
        moe = Moe.of(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
        mlp = SummedMlps(mlp, replace(moe, name="block_sparse_moe"))
    mixers = (full if kind == FULL else _mamba(config, decoder) for kind in kinds)
    return replace(decoder, mixers=tuple(mixers), mlps=(mlp,) * len(kinds))


def _mamba(config: Config, decoder: Decoder) -> MambaMixer:
    if config.get("mamba_d_head") in (None, "auto"):
        inner = config.integer("mamba_expand", 2) * decoder.width
        config = config.with_values(mamba_d_head=inner // config.integer("mamba_n_heads"))
    return MambaMixer.of(
        config.with_defaults(mamba_n_groups=1, mamba_d_conv=4),
        "mamba",
        decoder.epsilon,
        groups="mamba_n_groups",
        state="mamba_d_state",
        heads="mamba_n_heads",
        head_dim="mamba_d_head",
        taps="mamba_d_conv",
        bias="mamba_conv_bias",
    )
