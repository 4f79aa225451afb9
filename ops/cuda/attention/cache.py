"""The paged cache, and the launch that writes it."""

from dataclasses import dataclass

from ..launch import Extent, Launch, covering, tiles
from ..program import DeviceBatch, Program
from ..rows import converted
from ..tensors import FLOAT32, Norm, Pointer, Rows, Table

_ROTATED_HEADS = 16  # in one program


@dataclass(frozen=True)
class Cache:
    """[kv_heads, slots, 2, head_dim]: a head's block is one run of memory, and the layout ignores the block size."""

    data: Pointer
    slots: int
    block_size: int
    kv_heads: int
    head_dim: int


def rotate_and_cache(
    program: Program, qkv: Rows, cache: Cache, batch: DeviceBatch, rotary: Table | None, norms: tuple[Norm, Norm] | None
) -> Rows:
    qkv = converted(program, qkv, FLOAT32)
    heads = qkv.width // cache.head_dim - 2 * cache.kv_heads
    queries = program.rows(qkv.count, heads * cache.head_dim, cache.data.dtype)
    query_norm, key_norm = norms or 2 * (Norm(qkv.data, 0.0, FLOAT32),)

    def launch(tokens: int) -> Launch:
        query_programs = tiles(tokens * heads, _ROTATED_HEADS)
        return Launch(
            "rotary.rotate_and_cache",
            (query_programs + tiles(tokens * cache.kv_heads, _ROTATED_HEADS),),
            qkv=qkv.data,
            queries=queries.data,
            cache=cache.data,
            rotary=rotary.data if rotary else qkv.data,
            query_norm=query_norm.weight,
            key_norm=key_norm.weight,
            tokens=batch.tokens,
            count=batch.token_count.word,
            heads=heads,
            kv_heads=cache.kv_heads,
            head_dim=Extent(cache.head_dim),
            slots=cache.slots,
            rotates=rotary is not None,
            norms=norms is not None,
            query_epsilon=query_norm.epsilon,
            key_epsilon=key_norm.epsilon,
            query_programs=query_programs,
            HEADS=_ROTATED_HEADS,
            DIM=covering(cache.head_dim),
        )

    program.add("rotate_and_cache", batch.token_count, launch)
    return queries
