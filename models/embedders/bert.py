"""The encoders BERT, RoBERTa, XLM-RoBERTa, DistilBERT and MPNet, in which every token sees the whole text.

A layer's keys and values are not needed once it has attended, so all layers take turns in one cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from ...ops import Attention, Batch
from ...ops.backend import Cache, Rows
from ..config import Config
from ..layers.attention import SelfAttention
from ..layers.caches import Caches, Paged
from ..layers.linear import Layer, Projection, RowLayout
from ..layers.loader import Loader
from ..layers.relative_bias import RelativeBias
from .head import Dense, Head, LayerNorm


class _Spelling(NamedTuple):
    """What a `model_type` calls its modules and the keys of its config. The defaults are BERT's."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    classifier: tuple[str, str, str] = ("pooler.dense", "tanh", "classifier")
    sizes: tuple[str, ...] = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers")
    activation: str = "hidden_act"


_ROBERTA = _Spelling(classifier=("classifier.dense", "tanh", "classifier.out_proj"))
SPELLINGS = {
    "bert": _Spelling(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": _ROBERTA._replace(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
    ),
    "distilbert": _Spelling(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        ("ffn.lin1", "ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
        ("pre_classifier", "relu", "classifier"),
        ("dim", "n_heads", "hidden_dim", "n_layers"),
        "activation",
    ),
}
_UNUSED = r"^(cls|lm_head|pooler|vocab_(transform|layer_norm|projector))\.|^embeddings\.(position|token_type)_ids$"


@dataclass(frozen=True)
class Bert:
    """Describes an encoder of BERT's kind."""

    spelling: _Spelling
    vocab_size: int
    width: int
    heads: int
    inner: int
    layers: int
    epsilon: float
    max_length: int
    first_position: int  # RoBERTa and MPNet count from after their padding token
    token_types: int  # DistilBERT and MPNet have none
    relative_bias: RelativeBias | None  # MPNet's, which all layers share

    @classmethod
    def of(cls, config: Config) -> "Bert":
        kind = config["model_type"]
        spelling, is_roberta, is_mpnet = SPELLINGS[kind], kind.endswith("roberta"), kind == "mpnet"
        config.require(spelling.activation, "gelu")
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        config.require("relative_attention_num_buckets", 32)  # transformers' MPNet has that many, whatever this says
        width, heads, inner, layers = map(config.integer, spelling.sizes)
        if width % heads:
            config.refuse(spelling.sizes[1], f"It must divide {spelling.sizes[0]}, which is {width}.")
        first = config.integer("pad_token_id", 1, least=0) + 1 if is_roberta else 2 if is_mpnet else 0
        return cls(
            spelling,
            config.integer("vocab_size"),
            width,
            heads,
            inner,
            layers,
            1e-12 if kind == "distilbert" else config.number("layer_norm_eps", 1e-12),
            config.integer("max_position_embeddings", 512, least=first + 2) - first,
            first,
            config.integer("type_vocab_size", 2) if is_roberta or kind == "bert" else 0,
            RelativeBias(32, 128) if is_mpnet else None,
        )

    def classifier(self, config: Config, labels: int) -> Head:
        """The head of a checkpoint for sequence classification."""
        (inward, activation, outward), width = self.spelling.classifier, self.width
        return Head(("first",), (Dense(inward, width, width, activation), Dense(outward, width, labels)))

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.width, self.epsilon)


class _Layer(NamedTuple):
    attention: SelfAttention
    attention_norm: Layer
    up: Projection
    down: Projection
    mlp_norm: Layer


class BertModel:
    """An encoder's weights on a backend. With `pairs`, a span may hold two texts, which differ in token type."""

    def __init__(self, bert: Bert, loader: Loader, max_length: int, pairs: bool) -> None:
        ops, weights, width = loader.backend, loader.weights, bert.width
        caches = Caches(ops, loader.precision, [Paged(bert.heads, width // bert.heads)], max_length)
        self._backend, self.cache_groups, self.new_caches, self.paged = (
            ops,
            caches.groups,
            caches.allocate,
            caches.paged,
        )

        for stored, own in (
            (r"^(bert|roberta|distilbert|mpnet)\.", ""),
            (r"\.gamma$", ".weight"),
            (r"\.beta$", ".bias"),
        ):
            weights.rename(stored, own)
        weights.ignore(_UNUSED)
        self._words, _ = loader.embedding_and_head(["embeddings.word_embeddings"], bert.vocab_size, width, True)
        first, count = bert.first_position, bert.first_position + bert.max_length
        positions = weights.read("embeddings.position_embeddings.weight", count, width)[first : first + max_length]
        if bert.token_types:
            types = weights.read("embeddings.token_type_embeddings.weight", bert.token_types, width)[: 1 + pairs]
            positions = np.vstack(types[:, None].astype(np.float32) + positions)
        self._positions = ops.load_table(positions)
        self._second_type = len(positions) - max_length  # where its rows begin in that table
        self._norm = bert.norm("embeddings.LayerNorm").load(loader)
        bias = None
        if relative := bert.relative_bias:
            stored_bias = weights.read("encoder.relative_attention_bias.weight", relative.buckets, bert.heads)
            bias = ops.load_table(relative.table(stored_bias, causal=False))
        attention = Attention(1 / sqrt(width // bert.heads), causal=False, bias=bias)
        self._layers = [_layer(bert, loader, number, attention) for number in range(bert.layers)]

    def hidden(self, batch: Batch, caches: Sequence[Cache], keep: Callable[[Rows], Rows] | None) -> Rows:
        """The last layer's output, as in `DecoderModel.hidden`. Each span must be a whole text."""
        ops, layout = self._backend, RowLayout(batch)
        x = self._norm(ops.add_positions(self._words(layout), self._positions, batch, self._second_type), layout)
        for layer in self._layers:
            heads = layer.attention.heads(x, caches[0], batch)
            if keep and layer is self._layers[-1]:
                x, heads, layout = keep(x), keep(heads), RowLayout(batch, picked=True)
            x = layer.attention_norm(layer.attention.output(heads, layout, add_to=x), layout)
            x = layer.mlp_norm(layer.down(ops.gelu(layer.up(x, layout)), layout, add_to=x), layout)
        return x


def _layer(bert: Bert, loader: Loader, number: int, attention: Attention) -> _Layer:
    spelling, width, inner = bert.spelling, bert.width, bert.inner
    name = f"{spelling.layers}.{number}"
    biases = [loader.weights.read(f"{name}.{part}.bias", width) for part in spelling.qkv]
    qkv = loader.fused([loader.matrix(f"{name}.{part}", width, width) for part in spelling.qkv], biases)
    output = loader.linear(f"{name}.{spelling.output}", width, width, bias=True)
    return _Layer(
        SelfAttention(loader.backend, qkv, output, attention),
        bert.norm(f"{name}.{spelling.norms[0]}").load(loader),
        loader.linear(f"{name}.{spelling.mlp[0]}", inner, width, bias=True),
        loader.linear(f"{name}.{spelling.mlp[1]}", width, inner, bias=True),
        bert.norm(f"{name}.{spelling.norms[1]}").load(loader),
    )
