"""The paged cache, and the launches that write and read it."""

from dataclasses import dataclass
from typing import Any

from ..backend import Attention
from .launch import Extent, Launch, covering, tiles
from .program import DeviceBatch, Program
from .rows import converted
from .tensors import BFLOAT16, FLOAT32, Norm, Pointer, Rows, Table

SEGMENT = 512  # positions; changing it changes results
_SPREAD_TOKENS = 32  # steps up to this size spread each query's segments over programs
_ROTATED_HEADS, _MERGED_HEADS = 16, 8  # in one program
_NO_WINDOW = 2**30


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


def attend(program: Program, queries: Rows, cache: Cache, batch: DeviceBatch, attention: Attention) -> Rows:
    queries = converted(program, queries, cache.data.dtype)
    out = program.rows(queries.count, queries.width, cache.data.dtype)
    heads, segments = queries.width // cache.head_dim, tiles(batch.capacity.length, SEGMENT)
    spread_tokens = _SPREAD_TOKENS if segments > 1 else 0
    parts = min(spread_tokens, batch.capacity.tokens) * heads * segments
    causal = attention.causal and not attention.cross
    shared: dict[str, Any] = {
        "partial_values": program.allocate(FLOAT32, parts * cache.head_dim),
        "partial_sums": program.allocate(FLOAT32, parts * 2),
        "out": out.data,
        "tokens": batch.tokens,
        "spans": batch.spans,
        "token_count": batch.token_count.word,
        "head_dim": Extent(cache.head_dim),
        "segments": segments,
        "causal": causal,
        "window": min(attention.window or _NO_WINDOW, _NO_WINDOW),
        "cross": attention.cross,
        "SEGMENT": SEGMENT,
        "DIM": covering(cache.head_dim),
    }

    def merge(tokens: int) -> Launch | None:
        grid = (tokens, tiles(heads, _MERGED_HEADS))
        return (
            Launch("attention.merge", grid, heads=heads, HEADS=_MERGED_HEADS, **shared)
            if tokens <= spread_tokens
            else None
        )

    def launch(tokens: int) -> Launch:
        return _attend(program, queries, cache, batch, attention, tokens, tokens <= spread_tokens, shared)

    program.add("attend", batch.token_count, launch)
    program.add("attend", batch.token_count, merge)
    return out


def _attend(
    program: Program,
    queries: Rows,
    cache: Cache,
    batch: DeviceBatch,
    attention: Attention,
    tokens: int,
    spread: bool,
    shared: dict[str, Any],
) -> Launch:
    """`tokens` and `spread` shape the grid and no more: a model has one variant, whatever the step."""
    gpu, group = program.memory.gpu, queries.width // cache.head_dim // cache.kv_heads
    side = 64 if cache.data.dtype == BFLOAT16 else 32  # float32 operands live in registers
    rows = max(side, covering(group))
    anchors = (tokens - 1) // (rows // group)
    programs = (anchors + batch.span_count.most(tokens)) * cache.kv_heads
    lanes = min(shared["segments"], tiles(4 * gpu.processors, programs)) if spread else 1
    tile_bytes = side * shared["DIM"] * cache.data.dtype.itemsize
    return Launch(
        "attention.attend",
        (programs, lanes),
        stages=3 if 8 * tile_bytes <= gpu.shared_bytes else 2 if 6 * tile_bytes <= gpu.shared_bytes else 1,
        queries=queries.data,
        cache=cache.data,
        bias=attention.bias.data if attention.bias else shared["partial_sums"],
        heap=batch.heap,
        span_count=batch.span_count.word,
        anchors=anchors,
        kv_heads=cache.kv_heads,
        group=group,
        slots=cache.slots,
        block_bits=cache.block_size.bit_length() - 1,
        spread=spread,
        reach=attention.bias.width // 2 if attention.bias else 0,
        scale=float(attention.scale),
        BIASED=attention.bias is not None,
        QUERIES=rows,
        KEYS=side,
        **shared,
    )
