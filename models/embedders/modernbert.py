"""ModernBERT: an encoder with norms before each part, RoPE, a gated MLP, and a window in most layers.

As in BERT, all layers take turns in one cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

from ...ops import Attention, Batch, Heads
from ...ops.backend import Cache, Gate, Rows
from ..config import Config
from ..layers.attention import FULL, SLIDING, SelfAttention, layer_kinds, rotary_by_kind
from ..layers.caches import Caches, Paged
from ..layers.linear import Layer, Projection, RowLayout
from ..layers.loader import Loader
from ..layers.rotary import Rotary, RotaryTables
from .head import Dense, Head, LayerNorm

_GATES: dict[str, Gate] = {"gelu": "gelu", "silu": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class ModernBert:
    """Describes a ModernBERT."""

    vocab_size: int
    width: int
    heads: int
    inner: int
    epsilon: float
    max_length: int
    layers: tuple[tuple[Rotary, int | None], ...]  # each one's RoPE and window
    activation: Gate
    attention_bias: bool
    mlp_bias: bool
    norm_bias: bool

    @classmethod
    def of(cls, config: Config) -> "ModernBert":
        config = config.with_defaults(max_position_embeddings=8192, local_rope_theta=10_000)
        config.require("rope_scaling", None)
        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        if width % heads:
            config.refuse("num_attention_heads", f"It must divide hidden_size, which is {width}.")
        theta, period = config.number("global_rope_theta", 160_000), config.integer("global_attn_every_n_layers", 3)
        window = config.integer("local_attention", 128) // 2 + 1  # half of it lies on each side of the query
        kinds = {
            FULL: (rotary_by_kind(config, FULL, width // heads, theta), None),
            SLIDING: (
                rotary_by_kind(config, SLIDING, width // heads, config.number("local_rope_theta", theta)),
                window,
            ),
        }
        return cls(
            config.integer("vocab_size"),
            width,
            heads,
            config.integer("intermediate_size"),
            config.number("norm_eps", 1e-5),
            config.integer("max_position_embeddings"),
            tuple(kinds[kind] for kind in layer_kinds(config, SLIDING, lambda layer: layer % period != 0)),
            _GATES[config.choice("hidden_activation", list(_GATES), "gelu")],
            *(config.flag(f"{part}_bias") for part in ("attention", "mlp", "norm")),
        )

    def classifier(self, config: Config, labels: int) -> Head:
        """The head of a checkpoint for sequence classification."""
        activation = config.choice("classifier_activation", ["gelu", "silu", "relu", "tanh"], "gelu")
        inward = Dense("head.dense", self.width, self.width, activation, config.flag("classifier_bias"))
        takes_mean = config.choice("classifier_pooling", ["cls", "mean"], "cls") == "mean"
        modules = inward, self.norm("head.norm"), Dense("classifier", self.width, labels)
        return Head(("mean" if takes_mean else "first",), modules)

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.width, self.epsilon, self.norm_bias)


class _Layer(NamedTuple):
    attention_norm: Layer | None  # the first layer has the embeddings' norm before it
    attention: SelfAttention
    mlp_norm: Layer
    gate: Projection
    up: Projection
    down: Projection


class ModernBertModel:
    """A ModernBERT's weights on a backend."""

    def __init__(self, bert: ModernBert, loader: Loader, max_length: int) -> None:
        self._backend, self._activation = loader.backend, bert.activation
        caches = Caches(loader.backend, loader.precision, [Paged(bert.heads, bert.width // bert.heads)], max_length)
        self.cache_groups, self.new_caches, self.paged = caches.groups, caches.allocate, caches.paged

        loader.weights.rename(r"^model\.", "")
        loader.weights.ignore(r"^(head|decoder)\.")  # a masked language model's
        self._words, _ = loader.embedding_and_head(["embeddings.tok_embeddings"], bert.vocab_size, bert.width, True)
        self._first_norm, self._last_norm = (bert.norm(it).load(loader) for it in ("embeddings.norm", "final_norm"))
        tables = RotaryTables(loader.backend, max_length)
        self._layers = [_layer(bert, loader, number, tables) for number in range(len(bert.layers))]

    def hidden(self, batch: Batch, caches: Sequence[Cache], keep: Callable[[Rows], Rows] | None) -> Rows:
        """The final norm's output, as in `DecoderModel.hidden`. Each span must be a whole text."""
        ops, layout = self._backend, RowLayout(batch)
        x = self._first_norm(self._words(layout), layout)
        for layer in self._layers:
            heads = layer.attention.heads(
                layer.attention_norm(x, layout) if layer.attention_norm else x, caches[0], batch
            )
            if keep and layer is self._layers[-1]:
                x, heads, layout = keep(x), keep(heads), RowLayout(batch, picked=True)
            x = layer.attention.output(heads, layout, add_to=x)
            normed = layer.mlp_norm(x, layout)
            gated = ops.gate(layer.gate(normed, layout), layer.up(normed, layout), self._activation)
            x = layer.down(gated, layout, add_to=x)
        return self._last_norm(x, layout)


def _layer(bert: ModernBert, loader: Loader, number: int, tables: RotaryTables) -> _Layer:
    name, width, inner, (rotary, window) = f"layers.{number}", bert.width, bert.inner, bert.layers[number]
    head_dim, read = width // bert.heads, loader.weights.read
    qkv = loader.fused(
        [loader.matrix(f"{name}.attn.Wqkv", 3 * width, width)],
        [read(f"{name}.attn.Wqkv.bias", 3 * width)] if bert.attention_bias else [],
        Heads.of_attention(bert.heads, bert.heads, head_dim),
    )
    output = loader.linear(f"{name}.attn.Wo", width, width, bert.attention_bias)
    attention = Attention(1 / sqrt(head_dim), causal=False, window=window)
    inward = loader.matrix(f"{name}.mlp.Wi", 2 * inner, width)
    biases = [read(f"{name}.mlp.Wi.bias", 2 * inner)] if bert.mlp_bias else []
    gate, up = (
        loader.fused([inward[half]], [it[half] for it in biases]) for half in (slice(inner), slice(inner, None))
    )
    return _Layer(
        bert.norm(f"{name}.attn_norm").load(loader) if number else None,
        SelfAttention(loader.backend, qkv, output, attention, tables.of(rotary)),
        bert.norm(f"{name}.mlp_norm").load(loader),
        gate,
        up,
        loader.linear(f"{name}.mlp.Wo", width, inner, bert.mlp_bias),
    )
