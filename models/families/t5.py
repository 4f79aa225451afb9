"""T5 (ReLU, a tied head) and T5 1.1 and FLAN-T5 (gated GELU, a head of their own)."""

from ..config import Config
from ..encoder_decoder import T5
from ..layers.mlp import GatedMlp, Mlp, ReluMlp
from ..layers.relative import RelativeBias


def describe(config: Config) -> T5:
    inner, gated = config.integer("d_ff"), ("wi_0", "wi_1", "wo")
    mlps: dict[str, Mlp] = {
        "relu": ReluMlp(inner, ("wi", "wo")),
        "gated-gelu": GatedMlp(inner, "gelu_tanh", gated),
        "gated-silu": GatedMlp(inner, "silu", gated),
    }
    width, layers, tied = (
        config.integer("d_model"),
        config.integer("num_layers"),
        config.flag("tie_word_embeddings", True),
    )
    return T5(
        token_rows=config.integer("vocab_size"),
        width=width,
        heads=config.integer("num_heads"),
        head_dim=config.integer("d_kv"),
        encoder_layers=layers,
        decoder_layers=config.integer("num_decoder_layers", layers),
        epsilon=config.number("layer_norm_epsilon", 1e-6),
        tied=tied,
        logit_scale=width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0,
        start_token=config.integer("decoder_start_token_id", config.get("pad_token_id") or 0, least=0),
        bias=RelativeBias.of(config),
        mlp=mlps[config.choice("feed_forward_proj", list(mlps), "relu")],
    )
