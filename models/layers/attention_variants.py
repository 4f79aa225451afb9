"""Grouped-query attention with more steps than Llama's: a gate, norms across heads, or norms on values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from ...ops import Attention
from ...ops.backend import Norm, Rows, Table
from ...ops.matrix import Weight, with_inputs
from .attention import GroupedAttention, SelfAttention
from .caches import Paged, SharedKv
from .linear import Layer, RowLayout
from .loader import Loader
from .rotary import Rotary, RotaryTables, by_heads, reordered

# An epsilon so large that a mean square of at most 1 vanishes beside it. A norm with it only multiplies by its weight
# and by an exact power of two.
_OVERWHELMING = float(1 << 40)


def weighing_norm(loader: Loader, weight: np.ndarray) -> Norm:
    """A norm that only multiplies by `weight`, for rows that have been normed already."""
    return loader.packed_norm(weight.astype(np.float32) * sqrt(_OVERWHELMING), _OVERWHELMING)


@dataclass(frozen=True)
class GatedAttention(GroupedAttention):
    """Qwen3.5's: each head of the queries' matrix is followed by as many rows, which gate that head's result."""

    def load(self, loader: Loader, name: str, width: int, window: int | None, rotary: Table | None) -> SelfAttention:
        both = loader.matrix(f"{name}.q_proj", 2 * self.heads * self.head_dim, width)
        gate = loader.fused([both[self._half(1)]])
        return replace(super().load(loader, name, width, window, rotary), gate=gate)

    def _projections(self, read: Callable[[str, int], Any]) -> list[Any]:
        k, v = (read(f"{letter}_proj", self.kv_heads * self.head_dim) for letter in "kv")
        return [read("q_proj", 2 * self.heads * self.head_dim)[self._half(0)], k, v]

    def _half(self, half: int) -> np.ndarray:
        return np.arange(2 * self.heads * self.head_dim).reshape(self.heads, 2, -1)[:, half].ravel()


@dataclass(frozen=True)
class WideNormAttention(GroupedAttention):
    """OLMo's: one norm across all query heads, and one across all key heads."""

    epsilon: float = 1e-5

    def load(self, loader: Loader, name: str, width: int, window: int | None, rotary: Table | None) -> SelfAttention:
        ops, queries, keys = loader.backend, self.heads * self.head_dim, self.kv_heads * self.head_dim
        q_norm = loader.in_float32().norm(f"{name}.q_norm", queries, self.epsilon)
        k_norm = loader.in_float32().norm(f"{name}.k_norm", keys, self.epsilon)

        def adjust(qkv: Rows, layout: RowLayout) -> Rows:
            q = q_norm(ops.columns([(qkv, 0, queries)]), layout)
            k = k_norm(ops.columns([(qkv, queries, queries + keys)]), layout)
            return ops.columns([(q, 0, queries), (k, 0, keys), (qkv, queries + keys, queries + 2 * keys)])

        return replace(super().load(loader, name, width, window, rotary), adjust=adjust)


@dataclass(frozen=True)
class NormedValueMixer:
    """Gemma 4's: value heads are normed too, and scores are not scaled."""

    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rotary: Rotary  # it may rotate fewer pairs than a head has, though they lie half a head apart
    window: int | None
    keys_as_values: bool = False  # taken before the keys' weights and rotation
    kv_layer: int | None = None  # the layer whose KV cache it reads, if it has none of its own

    @property
    def cache(self) -> Paged | SharedKv:
        return Paged(self.kv_heads, self.head_dim, self.window) if self.kv_layer is None else SharedKv(self.kv_layer)

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> SelfAttention:
        ops, name, shares_kv = loader.backend, f"{layer}.self_attn", self.kv_layer is not None
        # Backends rotate a head's first elements, so the rotated pairs are moved there, and o_proj's inputs to match.
        pairs, half = len(self.rotary.frequencies), self.head_dim // 2
        order = np.r_[:pairs, half : half + pairs, pairs:half, half + pairs : 2 * half]

        def projection(letter: str) -> Weight:
            heads = self.heads if letter == "q" else self.kv_heads
            return reordered(loader.matrix(f"{name}.{letter}_proj", heads * self.head_dim, width), order)

        letters = "q" if shares_kv else "qk" if self.keys_as_values else "qkv"
        qkv = loader.fused([projection(letter) for letter in letters])
        output = loader.matrix(f"{name}.o_proj", width, self.heads * self.head_dim)
        # `adjust` norms queries, keys and values in one operation, which leaves the head norms only their weights.
        weights = (loader.norm_weight(f"{name}.{letter}_norm", self.head_dim)[order] for letter in letters[:2])
        norms = [loader.packed_norm(it, self.epsilon) if shares_kv else weighing_norm(loader, it) for it in weights]
        return SelfAttention(
            ops,
            qkv,
            loader.fused([with_inputs(output, by_heads(order, output.shape[1]))]),
            Attention(1.0, window=self.window),
            tables.of(self.rotary),
            (norms[0], norms[-1]),
            adjust=None if shares_kv else self._load_adjust(loader),
            queries_only=shares_kv,
        )

    def _load_adjust(self, loader: Loader) -> Layer:
        ops, start, end = loader.backend, self.heads * self.head_dim, (self.heads + self.kv_heads) * self.head_dim
        norm = loader.in_float32().packed_norm(np.ones(self.head_dim, np.float32), self.epsilon)

        def adjust(rows: Rows, layout: RowLayout) -> Rows:
            rows = ops.norm(rows, norm)
            return ops.columns([(rows, 0, end), (rows, start, end)]) if self.keys_as_values else rows

        return adjust
