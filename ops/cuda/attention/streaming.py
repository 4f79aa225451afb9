"""The faster kernels that autotuning tries: which tiles suit a GPU, and the launches of `kernels.streaming`."""

from functools import partial
from typing import Any, NamedTuple

from ..launch import Launch, covering
from ..tensors import BFLOAT16
from .layer import Layer, States, Way
from .plan import plan_for


class Tile(NamedTuple):
    queries: int
    warps: int
    stages: int


# By the card's generation and the width of a head: the tile of short tasks, then those on offer for tall ones.
# Lanes add up a row of weights in an order that follows its layout, so each tile gives a row the lanes and warps that
# the general kernel does. On Hopper that takes 64 rows even to decode. They cost less than reading the keys, and two
# such programs share a multiprocessor.
_TILES = {
    (8, 64): (Tile(16, 1, 3), [Tile(16, 1, 3)]),
    (8, 128): (Tile(16, 4, 3), [Tile(32, 4, 3)]),
    (9, 64): (Tile(64, 4, 4), [Tile(64, 4, 4), Tile(128, 8, 4)]),
    (9, 128): (Tile(64, 4, 3), [Tile(64, 4, 3), Tile(128, 8, 4)]),
    (10, 64): (Tile(64, 4, 3), [Tile(64, 4, 3)]),
    (10, 128): (Tile(64, 4, 1), [Tile(64, 4, 1)]),  # more stages spill
    (12, 128): (Tile(16, 4, 3), [Tile(32, 4, 3)]),  # Ampere's, whose instructions it has; for heads of 64 they spill
}
_NAMES = ("streaming", "streaming-tall")
_SMALLEST_BLOCK = 16  # a tile looks up each of its blocks


def candidates(layer: Layer, spread: bool) -> dict[str, Way]:
    cache, generation = layer.cache, layer.program.memory.gpu.capability // 10
    short, talls = _TILES.get((generation, covering(cache.head_dim, 64)), (None, []))
    if not layer.plain:
        return {}
    if not short or cache.data.dtype != BFLOAT16 or cache.block_size < _SMALLEST_BLOCK or layer.group > short.queries:
        return {}
    ways: list[Way] = [partial(_spread, short)] if spread else [partial(_planned, short, tall) for tall in talls]
    return dict(zip(_NAMES, ways, strict=False))


def _planned(short: Tile, tall: Tile, layer: Layer, sizes: range) -> None:
    plan = plan_for(layer, sizes, short.queries // layer.group, tall.queries // layer.group)
    states, sight = layer.states(2 * sizes[-1] if plan.shares else 0), layer.sight

    def launch(tile: Tile, is_tall: bool, tokens: int) -> Launch:
        tasks = plan.tall if is_tall else plan.short
        return Launch(
            "streaming.planned",
            (tasks.abreast(tokens) * layer.cache.kv_heads,),
            **_operands(layer, tile, states),
            out=layer.out.data,
            state_values=states.values,
            state_sums=states.sums,
            tasks=tasks.records,
            task_count=tasks.length,
            sharers=plan.sharers,
            causal=sight["causal"],
            window=sight["window"],
            TALL=is_tall,
        )

    layer.add(sizes, partial(launch, tall, True))
    layer.add(sizes, partial(launch, short, False))


def _spread(tile: Tile, layer: Layer, sizes: range) -> States:
    parts = layer.states(sizes[-1] * layer.segments)

    def launch(tokens: int) -> Launch:
        grid, tiling = layer.tiling(tokens, tile.queries, spread=True)
        arguments = _operands(layer, tile, parts) | tiling
        return Launch("streaming.spread", grid, **arguments, partial_values=parts.values, partial_sums=parts.sums)

    layer.add(sizes, launch)
    layer.merge(sizes, parts)
    return parts


def _operands(layer: Layer, tile: Tile, states: States) -> dict[str, Any]:
    cache = layer.cache
    return layer.operands(states.sums) | {
        "warps": tile.warps,
        "stages": min(tile.stages, 3) if layer.attention.bias else tile.stages,  # a bias is loaded ahead too
        "QUERIES": tile.queries,
        "KV_HEADS": cache.kv_heads,
        "GROUP": layer.group,
        "HEAD_DIM": cache.head_dim,
        "BLOCK": cache.block_size,
    }
