"""Ministral 3 and Devstral 2: Mistral with YaRN, whose queries grow with their position as Llama 4's do."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from ..layers.attention import AttentionMixer
from ..layers.rotary import QueryScales
from . import mistral, mistral3

_YARN = {"rope_type": "yarn", "factor": 16, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
_YARN |= {"original_max_position_embeddings": 16_384}


def describe(config: Config) -> Decoder:
    if config.get("text_config"):  # some conversions give the whole checkpoint its text model's type
        return mistral3.describe(config)
    config = config.with_defaults(head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5, sliding_window=None)
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config = config.with_values(rope_parameters=_YARN | {"rope_theta": 1_000_000})
    decoder = mistral.describe(config)
    scales = QueryScales.of(config, decoder.attention.head_dim)
    mixers = (AttentionMixer(decoder.attention, decoder.rotary, window, scales) for window in decoder.windows)
    return replace(decoder, mixers=tuple(mixers))
