"""The paged KV cache, and the launch that applies RoPE and writes to it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...backend import CacheRounding
from ..launch import Extent, Launch, covering, tiles
from ..program import DeviceBatch, Program
from ..rows import converted
from ..tensors import FLOAT32, Norm, Pointer, Rows, Table

_ROTATED_HEADS, _ROTATED_VALUES = 16, 4096  # in one program, at most


class Rounded(NamedTuple):
    """What an 8-bit cache has beside its bytes."""

    kind: CacheRounding
    scales: Pointer  # laid out like the bytes, with 1 in place of head_dim
    widened: np.dtype


@dataclass(frozen=True)
class Cache:
    """[kv_heads, slots, 2, head_dim]: a head's block is one run of memory, and the layout ignores the block size."""

    data: Pointer
    slots: int
    block_size: int
    kv_heads: int
    head_dim: int
    windowed: bool = False
    latent: bool = False  # it has no values, and so 1 in place of that 2
    rounded: Rounded | None = None

    @property
    def dtype(self) -> np.dtype:
        """The type of the operands of attention's products."""
        return self.rounded.widened if self.rounded else self.data.dtype

    def rounding(self, unused: Pointer) -> dict[str, Any]:
        """The kernel arguments that describe the rounding. `unused` is any float32 buffer, in place of scales."""
        kind, scales = self.rounded[:2] if self.rounded else (None, unused)
        return {"scales": scales, "ROUNDING": (None, "int8", "fp8").index(kind)}


def rotate_and_cache(
    program: Program,
    qkv: Rows,
    cache: Cache,
    batch: DeviceBatch,
    rotary: Table | None,
    norms: tuple[Norm, Norm] | None,
    queries_only: bool = False,
    axes: Table | None = None,
) -> Rows:
    qkv = converted(program, qkv, FLOAT32)
    kv_heads = 0 if queries_only else cache.kv_heads
    heads = qkv.width // cache.head_dim - (1 if cache.latent else 2) * kv_heads
    together = min(_ROTATED_HEADS, tiles(_ROTATED_VALUES, covering(cache.head_dim)))
    queries = program.rows(qkv.count, heads * cache.head_dim, cache.dtype)
    query_norm, key_norm = norms or 2 * (Norm(qkv.data, 0.0, FLOAT32),)

    def launch(tokens: int) -> Launch:
        query_programs = tiles(tokens * heads, together)
        return Launch(
            "rotary.rotate_and_cache",
            (query_programs + tiles(tokens * kv_heads, together),),
            qkv=qkv.data,
            queries=queries.data,
            cache=cache.data,
            **cache.rounding(qkv.data),
            rotary=rotary.data if rotary else qkv.data,
            axes=axes.data if axes else qkv.data,
            query_norm=query_norm.weight,
            key_norm=key_norm.weight,
            tokens=batch.tokens,
            count=batch.token_count.word,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=Extent(cache.head_dim),
            slots=cache.slots,
            rotates=rotary is not None,
            norms=norms is not None,
            query_epsilon=query_norm.epsilon,
            key_epsilon=key_norm.epsilon,
            query_programs=query_programs,
            HEADS=together,
            DIM=covering(cache.head_dim),
            TURNED=rotary.width if rotary and rotary.width < cache.head_dim else 0,
            AXES=axes is not None,
            WINDOWED=cache.windowed,
            LATENT=cache.latent,
        )

    program.add("rotate_and_cache", batch.token_count, launch)
    return queries
