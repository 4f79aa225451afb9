"""T5's encoder and decoder.

Each decoder layer has one paged cache. A sequence's own blocks hold the keys and values of self-attention there, and
its prompt's blocks hold those of cross-attention. The encoder needs no cache of its own: until it has finished, the
prompt's blocks are unused, so each of its layers attends through them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..ops import Attention, Batch
from ..ops.backend import Cache, Rows
from .layers.attention import SelfAttention
from .layers.caches import Caches, Paged
from .layers.linear import Layer, Projection, RowLayout
from .layers.loader import Loader
from .layers.mlp import FeedForward, Mlp
from .layers.relative_bias import RelativeBias
from .model import Encoder
from .special_tokens import NO_SPECIAL_TOKENS

_EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
_CROSS = Attention(scale=1.0, causal=False, cross=True)


@dataclass(frozen=True)
class T5:
    """Describes an encoder-decoder: an `Architecture`."""

    vocab_size: int
    width: int
    heads: int
    head_dim: int
    encoder_layers: int
    decoder_layers: int
    epsilon: float
    tied: bool
    logit_scale: float
    start_token: int
    bias: RelativeBias
    mlp: Mlp

    is_encoder_decoder = True
    max_length = default_length = 2048  # FLAN-T5's longest inputs in training; relative positions set no limit
    family_tokens = NO_SPECIAL_TOKENS
    skipped = ()
    unused = r"coder\.embed_tokens\.weight$|EncDecAttention\.relative_attention_bias\.weight$"
    advice = "Check that config.json and the weights belong to one checkpoint, with an encoder and a decoder."

    def load(self, loader: Loader, max_length: int) -> "T5Model":
        return T5Model(self, loader, max_length)


class _Block(NamedTuple):
    attention_norm: Layer
    attention: SelfAttention
    mlp_norm: Layer
    mlp: FeedForward

    def attend_to_self(self, x: Rows, cache: Cache, batch: Batch) -> Rows:
        layout = RowLayout(batch)
        heads = self.attention.heads(self.attention_norm(x, layout), cache, batch)
        return self.attention.output(heads, layout, add_to=x)


class _CrossAttention(NamedTuple):
    norm: Layer
    queries: Projection
    keys_and_values: Projection
    output: Projection


class T5Model:
    """T5's weights on a backend: a `Model` with an `encoder`."""

    tower = None

    def __init__(self, t5: T5, loader: Loader, max_length: int) -> None:
        self._backend = loader.backend
        self._logit_scale = t5.logit_scale
        shapes = [Paged(t5.heads, t5.head_dim)] * t5.decoder_layers
        caches = Caches(loader.backend, loader.precision, shapes, max_length)
        self.max_length = max_length
        self.vocab_size = t5.vocab_size
        self.encoder = Encoder(t5.start_token, self._encode)
        self.cache_groups = caches.groups
        self.new_caches, self.paged = caches.allocate, caches.paged

        loader.weights.ignore(t5.unused)
        self._embedding, self._head = loader.embedding_and_head(_EMBEDDINGS, t5.vocab_size, t5.width, t5.tied)
        self._encoder_blocks = _load_blocks(t5, loader, "encoder", t5.encoder_layers)
        self._decoder_blocks = _load_blocks(t5, loader, "decoder", t5.decoder_layers)
        self._cross = [_load_cross(t5, loader, f"decoder.block.{n}.layer.1") for n in range(t5.decoder_layers)]
        self._encoder_norm = loader.norm("encoder.final_layer_norm", t5.width, t5.epsilon)
        self._decoder_norm = loader.norm("decoder.final_layer_norm", t5.width, t5.epsilon)

    def _encode(self, batch: Batch, caches: Sequence[Cache]) -> None:
        layout = RowLayout(batch)
        x = self._embedding(layout)
        for block in self._encoder_blocks:
            x = block.attend_to_self(x, caches[0], batch)
            x = block.mlp(block.mlp_norm(x, layout), x, layout)
        encoded = self._encoder_norm(x, layout)
        for cross, cache in zip(self._cross, caches, strict=True):
            self._backend.rotate_and_cache(cross.keys_and_values(encoded, layout), cache, batch)

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        ops, layout = self._backend, RowLayout(batch)
        x = self._embedding(layout)
        for block, cross, cache in zip(self._decoder_blocks, self._cross, caches, strict=True):
            x = block.attend_to_self(x, cache, batch)
            heads = ops.attend(cross.queries(cross.norm(x, layout), layout), cache, batch, _CROSS)
            if block is self._decoder_blocks[-1]:
                x, heads, layout = ops.select(x, batch), ops.select(heads, batch), RowLayout(batch, picked=True)
            x = cross.output(heads, layout, add_to=x)
            x = block.mlp(block.mlp_norm(x, layout), x, layout)
        return self._head(self._decoder_norm(x, layout), layout, scale=self._logit_scale)


def _load_blocks(t5: T5, loader: Loader, stack: str, count: int) -> list[_Block]:
    """The encoder's or the decoder's blocks, without cross-attention. All share the first one's position bias."""
    causal, inner = stack == "decoder", t5.heads * t5.head_dim
    bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    table = t5.bias.table(loader.weights.read(bias, t5.bias.buckets, t5.heads), causal)
    attention = Attention(scale=1.0, causal=causal, bias=loader.backend.load_table(table))

    def load(first: str, last: str) -> _Block:
        name = f"{first}.SelfAttention"
        qkv = loader.fused([loader.matrix(f"{name}.{letter}", inner, t5.width) for letter in "qkv"])
        return _Block(
            loader.norm(f"{first}.layer_norm", t5.width, t5.epsilon),
            SelfAttention(loader.backend, qkv, loader.linear(f"{name}.o", t5.width, inner), attention),
            loader.norm(f"{last}.layer_norm", t5.width, t5.epsilon),
            t5.mlp.load(loader, f"{last}.DenseReluDense", t5.width),
        )

    return [load(f"{stack}.block.{n}.layer.0", f"{stack}.block.{n}.layer.{2 if causal else 1}") for n in range(count)]


def _load_cross(t5: T5, loader: Loader, layer: str) -> _CrossAttention:
    name, inner = f"{layer}.EncDecAttention", t5.heads * t5.head_dim
    return _CrossAttention(
        loader.norm(f"{layer}.layer_norm", t5.width, t5.epsilon),
        loader.linear(f"{name}.q", inner, t5.width),
        loader.fused([loader.matrix(f"{name}.{letter}", inner, t5.width) for letter in "kv"]),
        loader.linear(f"{name}.o", t5.width, inner),
    )
