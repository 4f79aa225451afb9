"""The decoder-only transformer, of which every family but T5 is a variation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ops import Batch
from ..ops.backend import Cache, Norm, Rows
from .layers.attention import CacheLayout, GroupedAttention, SelfAttention
from .layers.mlp import FeedForward, Mlp
from .layers.rotary import Rotary
from .loader import Loader


@dataclass(frozen=True)
class Decoder:
    """Describes a decoder-only model."""

    token_rows: int
    width: int
    epsilon: float
    tied: bool
    attention: GroupedAttention
    rotary: Rotary
    windows: tuple[int | None, ...]  # one for each layer
    mlps: tuple[Mlp, ...]  # likewise
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    unused: str = r"\.rotary_emb\.inv_freq$"  # tensors that are rightly left over
    advice: str = "Check that config.json and the weights belong to one text-generation checkpoint."

    is_encoder_decoder = False

    @property
    def max_length(self) -> int:
        return self.rotary.max_length

    def load(self, loader: Loader, max_length: int) -> "DecoderModel":
        return DecoderModel(self, loader, min(max_length, self.max_length))


class _Layer(NamedTuple):
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: FeedForward


class DecoderModel:
    """A `Model`."""

    def __init__(self, decoder: Decoder, loader: Loader, max_length: int) -> None:
        width, epsilon, attention = decoder.width, decoder.epsilon, decoder.attention
        self._decoder = decoder
        self._backend = loader.backend
        layout = CacheLayout(
            loader.backend, loader.precision, len(decoder.mlps), attention.kv_heads, attention.head_dim
        )
        self.max_length = max_length
        self.token_rows = decoder.token_rows
        self.cache_bytes_per_token = layout.bytes_per_token
        self.new_caches = layout.allocate

        loader.weights.ignore(decoder.unused)
        self._embedding, self._head = loader.embedding_and_head(
            ["model.embed_tokens.weight"], decoder.token_rows, width, decoder.tied
        )
        rotary = loader.backend.load_table(decoder.rotary.table(max_length))
        self._layers = [
            _Layer(
                loader.norm(f"model.layers.{number}.input_layernorm", width, epsilon),
                attention.load(loader, f"model.layers.{number}.self_attn", width, window, rotary),
                loader.norm(f"model.layers.{number}.post_attention_layernorm", width, epsilon),
                mlp.load(loader, f"model.layers.{number}", width, decoder.residual_scale),
            )
            for number, (window, mlp) in enumerate(zip(decoder.windows, decoder.mlps, strict=True))
        ]
        self._norm = loader.norm("model.norm", width, epsilon)

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        ops, decoder = self._backend, self._decoder
        x = ops.embed(self._embedding, batch, decoder.embedding_scale)
        for layer, cache in zip(self._layers, caches, strict=True):
            heads = layer.attention.heads(ops.norm(x, layer.attention_norm), cache, batch)
            if layer is self._layers[-1]:  # every key is cached, so only rows that yield logits matter from here on
                x, heads = ops.select(x, batch), ops.select(heads, batch)
            x = ops.linear(heads, layer.attention.output, scale=decoder.residual_scale, add_to=x)
            x = layer.mlp(ops.norm(x, layer.mlp_norm), x)
        return ops.linear(ops.norm(x, self._norm), self._head, scale=decoder.logit_scale)
