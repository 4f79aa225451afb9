"""Self-attention with rotary positions, and the caches that any attention needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...ops import Attention, Backend, Batch, Precision
from ...ops.backend import Cache, Linear, Norm, Rows, Table
from ..config import Config
from ..loader import Loader


@dataclass(frozen=True)
class CacheLayout:
    """A paged cache for each layer."""

    backend: Backend
    precision: Precision
    layers: int
    kv_heads: int
    head_dim: int

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * self.precision.itemsize

    def allocate(self, blocks: int, block_size: int) -> list[Cache]:
        shape = (blocks, block_size, self.kv_heads, self.head_dim)
        return [self.backend.new_cache(*shape, self.precision) for _ in range(self.layers)]


@dataclass(frozen=True)
class SelfAttention:
    backend: Backend
    qkv: Linear
    output: Linear
    attention: Attention
    rotary: Table | None = None
    head_norms: tuple[Norm, Norm] | None = None

    def heads(self, x: Rows, cache: Cache, batch: Batch) -> Rows:
        """Cache keys and values, and attend. The caller applies `output`, to the rows that it still needs."""
        ops = self.backend
        queries = ops.rotate_and_cache(ops.linear(x, self.qkv), cache, batch, self.rotary, self.head_norms)
        return ops.attend(queries, cache, batch, self.attention)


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

    @classmethod
    def of(cls, config: Config) -> "GroupedAttention":
        heads = config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"It must divide num_attention_heads, which is {heads}.")
        head_dim = config.integer("head_dim", config.integer("hidden_size") // heads)
        bias = config.flag("attention_bias")
        return cls(heads, kv_heads, head_dim, head_dim**-0.5, qkv_bias=bias, output_bias=bias)

    def load(self, loader: Loader, name: str, width: int, window: int | None, rotary: Table) -> SelfAttention:
        def projections(kind: str, *inputs: int) -> list[np.ndarray]:
            q, k, v = (
                loader.weights.read(f"{name}.{letter}_proj.{kind}", heads * self.head_dim, *inputs)
                for letter, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads))
            )
            return [self._in_halves(q), self._in_halves(k), v] if self.interleaved else [q, k, v]

        qkv = loader.fused(projections("weight", width), projections("bias") if self.qkv_bias else ())
        output = loader.linear(f"{name}.o_proj", width, self.heads * self.head_dim, self.output_bias)
        head_norms = None
        if epsilon := self.head_norm_epsilon:
            q_norm, k_norm = (loader.norm(f"{name}.{letter}_norm", self.head_dim, epsilon) for letter in "qk")
            head_norms = (q_norm, k_norm)
        return SelfAttention(loader.backend, qkv, output, Attention(self.scale, window=window), rotary, head_norms)

    def _in_halves(self, rows: np.ndarray) -> np.ndarray:
        """Put each head's even rows before its odd ones. Scores do not change, and every backend rotates one way."""
        return rows.reshape(-1, self.head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def sliding_windows(config: Config, slides: Callable[[int], bool]) -> tuple[int | None, ...]:
    """Each layer's window. `layer_types` says which layers have one; without it, the family's own rule does."""
    layers = config.integer("num_hidden_layers")
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types") or [sliding if slides(layer) else full for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (full, sliding) for kind in kinds):
        config.refuse("layer_types", f"It must list {full} or {sliding} for each of the {layers} layers.")
    windowed = config.get("sliding_window") is not None
    return tuple(config.integer("sliding_window") if windowed and kind == sliding else None for kind in kinds)
