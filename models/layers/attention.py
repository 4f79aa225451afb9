"""Grouped-query self-attention with RoPE."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any, Self

import numpy as np

from ...ops import Attention, Batch, Heads, Operations
from ...ops.backend import Cache, Norm, Rows, Table
from ..config import Config
from .caches import Paged
from .linear import Layer, Projection, RowLayout
from .loader import Loader
from .rotary import QueryScales, Rotary, RotaryTables, reordered

FULL, SLIDING = "full_attention", "sliding_attention"
_OLDER_KINDS = {"attention": FULL, "mamba": "linear_attention"}  # as Granite 4 is published


@dataclass(frozen=True)
class SelfAttention:
    """A loaded attention layer."""

    ops: Operations
    qkv: Projection
    output: Projection
    attention: Attention
    rotary: Table | None = None
    head_norms: tuple[Norm, Norm] | None = None
    adjust: Layer | None = None  # applied to the output of `qkv`, before the head norms and the rotation
    gate: Projection | None = None  # its sigmoid multiplies the heads
    queries_only: bool = False  # `qkv` makes only queries, for a cache that another layer has filled
    query_scales: Table | None = None  # see `QueryScales`
    axes: Table | None = None  # of RoPE by coordinates, as `Operations.rotate_and_cache` takes them

    def heads(self, x: Rows, cache: Cache, batch: Batch) -> Rows:
        """Cache keys and values, and attend. The caller applies `output`, to the rows that it still needs."""
        ops, layout = self.ops, RowLayout(batch)
        qkv = self.qkv(x, layout)
        qkv = self.adjust(qkv, layout) if self.adjust else qkv
        queries = ops.rotate_and_cache(qkv, cache, batch, self.rotary, self.head_norms, self.queries_only, self.axes)
        del qkv  # its buffer is free again, and a backend that fuses the rotation need not write it at all
        if self.query_scales is not None:
            queries = ops.rotate_and_cache(queries, cache, batch, self.query_scales, queries_only=True)
        heads = ops.attend(queries, cache, batch, self.attention)
        return heads if self.gate is None else ops.gate(self.gate(x, layout), heads, "sigmoid")


@dataclass(frozen=True)
class GroupedAttention:
    """Describes grouped-query attention, with tensors named as Llama's are."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm_epsilon: float | None = None  # norm each query and key head
    interleaved: bool = False  # rotation pairs element 2i with 2i + 1
    stacked: bool = False  # one tensor holds queries, keys and values
    cap: float | None = None  # soft cap of the attention scores
    sinks: bool = False  # a learned score in each head's softmax, as in gpt-oss
    inputs: int | None = field(default=None, kw_only=True)  # their width, if not the model's, as in an EAGLE-3 head
    output_name: str = field(default="o_proj", kw_only=True)
    norm_name: str = field(default="norm", kw_only=True)  # of the head norms, after q_ and k_

    @classmethod
    def of(cls, config: Config) -> Self:
        heads = config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"It must divide num_attention_heads, which is {heads}.")
        head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
        bias = config.flag("attention_bias")
        return cls(heads, kv_heads, head_dim, 1 / sqrt(head_dim), qkv_bias=bias, output_bias=bias)

    def load(self, loader: Loader, name: str, width: int, window: int | None, rotary: Table | None) -> SelfAttention:
        weights = self._projections(lambda part, rows: loader.matrix(f"{name}.{part}", rows, self.inputs or width))
        biases = []
        if self.qkv_bias:
            biases = self._projections(lambda part, rows: loader.weights.read(f"{name}.{part}.bias", rows))
        qkv = loader.fused(weights, biases, Heads.of_attention(self.heads, self.kv_heads, self.head_dim))
        del weights
        output = loader.linear(f"{name}.{self.output_name}", width, self.heads * self.head_dim, self.output_bias)
        head_norms = None
        if epsilon := self.head_norm_epsilon:
            q_norm, k_norm = (loader.head_norm(f"{name}.{x}_{self.norm_name}", self.head_dim, epsilon) for x in "qk")
            head_norms = (q_norm, k_norm)
        sinks = (
            loader.backend.load_table(loader.weights.read(f"{name}.sinks", self.heads)[None]) if self.sinks else None
        )
        attention = Attention(self.scale, window=window, cap=self.cap, sinks=sinks)
        return SelfAttention(loader.backend, qkv, output, attention, rotary, head_norms)

    def _projections(self, read: Callable[[str, int], Any]) -> list[Any]:
        """The weights or the biases of queries, keys and values, which `read(module, rows)` gives."""
        rows = {"q": self.heads * self.head_dim} | dict.fromkeys("kv", self.kv_heads * self.head_dim)
        if self.stacked:
            return [read("qkv_proj", sum(rows.values()))]
        q, k, v = (read(f"{letter}_proj", rows[letter]) for letter in "qkv")
        halves = np.r_[0 : self.head_dim : 2, 1 : self.head_dim : 2]
        return [reordered(q, halves), reordered(k, halves), v] if self.interleaved else [q, k, v]


@dataclass(frozen=True)
class AttentionMixer:
    """One layer's attention: its shape, its RoPE if it has one, and its sliding window."""

    attention: GroupedAttention
    rotary: Rotary | None
    window: int | None = None
    query_scales: QueryScales | None = None
    name: str = "self_attn"

    @property
    def cache(self) -> Paged:
        return Paged(self.attention.kv_heads, self.attention.head_dim, self.window)

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> SelfAttention:
        rotary = tables.of(self.rotary) if self.rotary else None
        loaded = self.attention.load(loader, f"{layer}.{self.name}", width, self.window, rotary)
        return replace(loaded, query_scales=tables.of_scales(self.query_scales)) if self.query_scales else loaded


def layer_kinds(config: Config, other: str, is_other: Callable[[int], bool]) -> list[str]:
    """Full attention or the `other` kind, for each layer. Without `layer_types`, the family's own rule decides."""
    layers = config.integer("num_hidden_layers")
    kinds = config.get("layer_types") or [other if is_other(layer) else FULL for layer in range(layers)]
    kinds = [_OLDER_KINDS.get(str(kind), kind) for kind in kinds] if isinstance(kinds, list) else []
    if len(kinds) != layers or any(kind not in (FULL, other) for kind in kinds):
        config.refuse("layer_types", f"It must list {FULL} or {other} for each of the {layers} layers.")
    return kinds


def sliding_windows(config: Config, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """Each layer's window. `layer_types` says which layers have one; without it, the family's own rule does."""
    kinds, windowed = layer_kinds(config, SLIDING, slides), config.get("sliding_window") is not None
    return tuple(config.integer("sliding_window") if windowed and kind == SLIDING else None for kind in kinds)


def rotary_by_kind(config: Config, kind: str, head_dim: int, theta: float, proportional: bool = False) -> Rotary:
    """The RoPE of full or of sliding-window layers. Older configs have one `rope_scaling`, for the full ones.

    A `proportional` family may rotate only the pairs with the highest frequencies, as Gemma 4 does.
    """
    kinds = config.section("rope_parameters")
    for key in kinds.keys() - {FULL, SLIDING}:
        kinds.refuse(key, f"It must lie within {FULL} or {SLIDING}.")
    settings = kinds.section(kind) | (config.section("rope_scaling") if kind == FULL else {})
    share = 1.0
    if proportional and settings.get("rope_type") == "proportional":
        share = Config(settings, kinds.origin).number("partial_rotary_factor", 1)
        settings = {"factor": 1} | settings | {"rope_type": "linear", "partial_rotary_factor": 1}
    rotary = Rotary.of(config.with_values(rope_parameters=settings, rope_scaling=None, rope_theta=theta), head_dim)
    frequencies = rotary.frequencies[: int(share * head_dim // 2)]
    # In these families, max_position_embeddings already includes the scaling.
    return replace(rotary, frequencies=frequencies, max_length=config.integer("max_position_embeddings"))
