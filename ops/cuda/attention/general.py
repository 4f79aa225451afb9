"""Launches the default attention kernel: one binary for every step and block size, whose bits the others must give."""

from functools import partial

from ..launch import Extent, Launch, covering
from ..tensors import BFLOAT16
from .layer import STRIP, Layer, States


def folded(layer: Layer, sizes: range) -> None:
    """For large steps: a program goes through all of its queries' segments of keys."""
    layer.add(sizes, partial(_launch, layer, layer.states(0), False))


def spread(layer: Layer, sizes: range) -> States:
    """For small steps (split-KV): segments of keys go to different programs, and a second launch merges them."""
    parts = layer.states(sizes[-1] * layer.segments)
    layer.add(sizes, partial(_launch, layer, parts, True))
    layer.merge(sizes, parts)
    return parts


def _launch(layer: Layer, parts: States, spreads: bool, tokens: int) -> Launch:
    cache, room = layer.cache, layer.program.memory.gpu.shared_bytes
    short = layer.strip > STRIP and cache.dtype == BFLOAT16  # a wider strip leaves registers for fewer queries
    queries = covering(layer.group, least=16 if short else layer.keys)
    grid, tiling = layer.tiling(tokens, queries, spreads)
    tile_bytes = layer.keys * layer.strip * cache.dtype.itemsize
    return Launch(
        "attention.attend",
        grid,
        warps=8 if layer.strips > 1 and queries > 64 else 4,
        stages=3 if 8 * tile_bytes <= room else 2 if 6 * tile_bytes <= room else 1,
        **layer.operands(parts.sums),
        **tiling,
        **cache.rounding(parts.sums),
        out=layer.out.data,
        partial_values=parts.values,
        partial_sums=parts.sums,
        kv_heads=cache.kv_heads,
        group=layer.group,
        head_dim=Extent(cache.head_dim),
        block_bits=cache.block_size.bit_length() - 1,
        spread=spreads,
        **layer.sinks(parts.sums),
        cap=float(layer.attention.cap or 0),
        CAPPED=bool(layer.attention.cap),
        GROUPS=layer.attention.groups,
        WINDOWED=cache.windowed,
        LATENT=cache.latent,
        QUERIES=queries,
        STRIPS=layer.strips,
    )
