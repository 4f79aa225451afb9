"""Routing, unzipping and zipping, with no sort and no scatter-add, and with shapes that the routing does not change.

Each expert's rows are padded to whole tiles, so that one batched product runs every tile against its own expert:

    expert    0        2                 3
    tiles   | a b c  | a d e  | f . .  | b c .  | . . . |      a to f are tokens; . is padding

Counts and places are float32, which is exact at these sizes and has the sums and the division that both devices need.
"""

from dataclasses import dataclass

from ..backend import Routing
from .memory import Memory, Tensor, paddle
from .tensors import argmax, cut, running_sum, where
from .weights import Experts, as_type


@dataclass(frozen=True)
class Routes:
    tile_experts: Tensor  # [tiles]
    tokens: Tensor  # of each unzipped row; padding reads token 0
    weights: Tensor  # of each unzipped row
    ranks: list[Tensor]


def route(memory: Memory, logits: Tensor, routing: Routing) -> Routes:
    tokens, experts = logits.shape
    functional = paddle.nn.functional
    probabilities = functional.sigmoid(logits) if routing.sigmoid else functional.softmax(logits, axis=1)
    scores = probabilities if routing.correction is None else probabilities + routing.correction
    choices = _choose(memory, _in_best_groups(memory, scores, routing), routing.top)
    weights = (choices * probabilities).sum(axis=2)  # [top, tokens]
    if routing.normalize:
        weights = weights / paddle.maximum(weights.sum(axis=0, keepdim=True), memory.full([1], routing.floor))

    assignments = tokens * routing.top
    height = -(-assignments // experts)  # of a tile: an expert's even share
    tiles = (assignments + min(assignments, experts) * (height - 1)) // height  # the most that any routing needs
    tile_experts, places = _arrange(memory, choices.sum(axis=0), tiles, height)
    rows = (choices * places).sum(axis=2).cast("int32")  # [top, tokens]: where each choice is unzipped to

    def unzipped(index: Tensor, values: Tensor, fill: int, dtype: str) -> Tensor:
        return paddle.index_put_(
            memory.full([tiles * height], fill, dtype), (index.reshape([-1]),), values.reshape([-1])
        )

    numbers = memory.count(tokens)
    return Routes(
        tile_experts,
        tokens=unzipped(rows, numbers.expand(rows.shape), 0, "int32"),
        weights=unzipped(rows, weights * routing.scale, 0, "float32"),
        ranks=[unzipped(rank, numbers, -1, "int32") for rank in cut(memory, rows, [1] * routing.top)],
    )


def _in_best_groups(memory: Memory, scores: Tensor, routing: Routing) -> Tensor:
    """The scores, with those of the other groups far below any, though above those that `_choose` has taken."""
    if routing.top_groups >= routing.groups:
        return scores
    groups = scores.reshape([scores.shape[0] * routing.groups, -1])
    merits = (_choose(memory, groups, 2) * groups).sum(axis=2).sum(axis=0).reshape([-1, routing.groups])
    kept = _choose(memory, merits, routing.top_groups).sum(axis=0).reshape([-1, 1])
    return (groups + (kept - 1) * 1e20).reshape(scores.shape)


def _choose(memory: Memory, scores: Tensor, top: int) -> Tensor:
    """One-hot [top, tokens, experts], by repeated argmax."""
    experts, choices = memory.count(scores.shape[1]), []
    scores = where(memory, scores == scores, scores, 0)  # even a row of NaN takes `top` different experts
    for _ in range(top):
        choices.append((experts == argmax(scores)).cast("float32"))
        scores = scores - choices[-1] * 1e30
    return paddle.concat(choices).reshape([top, *scores.shape])


def _arrange(memory: Memory, chosen: Tensor, tiles: int, height: int) -> tuple[Tensor, Tensor]:
    """From which experts each token chose: each tile's expert, and [tokens, experts], the row of each choice."""
    tile_counts = paddle.floor((chosen.sum(axis=0) + (height - 0.5)) * (1 / height))  # rounds up, clear of any error
    ends = paddle.cumsum(tile_counts, axis=0)
    passed = (ends <= memory.count(tiles, "float32").reshape([-1, 1])).cast("float32").sum(axis=1)
    tile_experts = where(memory, passed < chosen.shape[1], passed, 0).cast("int32")
    return tile_experts, (ends - tile_counts) * height + running_sum(chosen, axis=0) - 1


def run_experts(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    return run_outward(run_inward(x, routes, experts), routes, experts)


def run_inward(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    tiles = paddle.index_select(x, routes.tokens).reshape([routes.tile_experts.shape[0], -1, x.shape[1]])
    return experts.gated.take(routes.tile_experts).times(tiles, experts.gating.activation, experts.gating.limit)


def run_outward(hidden: Tensor, routes: Routes, experts: Experts) -> Tensor:
    rows = experts.down.take(routes.tile_experts).times(hidden)
    return rows.reshape([-1, rows.shape[2]]) * routes.weights.reshape([-1, 1])


def zip_add(memory: Memory, pieces: list[Tensor], rows: Tensor, index: Tensor) -> list[Tensor]:
    """Indices are unique, so the index can be inverted, and each accumulator row fetches what is to be added to it."""
    sizes = [piece.shape[0] for piece in pieces]
    targets = where(memory, index >= 0, index, sum(sizes))  # skipped rows go to one spare entry
    sources = paddle.index_put_(memory.full([sum(sizes) + 1], -1, "int32"), (targets,), memory.count(rows.shape[0]))
    sums = []
    for piece, source in zip(pieces, cut(memory, sources, sizes), strict=True):
        fetched = as_type(paddle.index_select(rows, where(memory, source >= 0, source, 0)), "float32")
        sums.append(paddle.where(source.reshape([-1, 1]).expand(piece.shape) >= 0, piece + fetched, piece))
    return sums
