"""LFM2 and LFM2.5: short convolutions, with attention in a few layers."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.attention import FULL, AttentionMixer, layer_kinds
from ..layers.block import Norms
from ..layers.convolution import ConvolutionMixer
from ..layers.mlp import GatedMlp
from . import llama

_MLP = ("feed_forward.w1", "feed_forward.w3", "feed_forward.w2")


def describe(config: Config, inner: int | None = None) -> Decoder:
    """`inner` is the width of the MLPs, for a family that states it plainly."""
    config = config.with_defaults(max_position_embeddings=128_000, num_key_value_heads=8, rope_theta=1_000_000)
    inner, tied = inner or _inner(config), config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    epsilon = config.number("norm_eps", 1e-5)
    decoder = llama.describe(config.with_values(intermediate_size=inner, rms_norm_eps=epsilon))
    attention = replace(decoder.attention, head_norm_epsilon=epsilon, norm_name="layernorm", output_name="out_proj")
    full, short = AttentionMixer(attention, decoder.rotary), ConvolutionMixer.of(config)
    listed = None if config.get("full_attn_idxs") is None else config.integers("full_attn_idxs")
    kinds = layer_kinds(config, "conv", lambda layer: listed is not None and layer not in listed)
    return replace(
        decoder,
        tied=tied,
        mixers=tuple(full if kind == FULL else short for kind in kinds),
        mlps=(GatedMlp(inner, names=_MLP),) * len(kinds),
        mixer_norms=Norms("operator_norm"),
        mlp_norms=Norms("ffn_norm"),
        norm_name="model.embedding_norm",
    )


def _inner(config: Config) -> int:
    """The MLPs' width. The first checkpoints leave it to be worked out, as Meta's code for Llama does."""
    inner = config.integer("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return inner
    multiplier = config.with_defaults(block_ffn_dim_multiplier=1).optional_number("block_ffn_dim_multiplier")
    step = config.integer("block_multiple_of", 256) if multiplier else 1
    return -(-int((multiplier or 1) * (2 * inner // 3)) // step) * step
