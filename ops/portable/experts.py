"""The MoE layer: routing, the experts' grouped products and `zip_add`, with no sort and no scatter-add."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..backend import Routing
from .expert_tiles import Group, Tiling
from .memory import Memory, Tensor, paddle
from .tensors import argmax, cut, where
from .weights import Experts, Gated, Matrix, as_type


@dataclass(frozen=True)
class Routes:
    tile_experts: Tensor | None  # the expert of each spare tile (see `expert_tiles`), which runs against a copy
    tokens: Tensor  # of each unzipped row; padding reads token 0
    weights: Tensor  # of each unzipped row
    ranks: list[Tensor]
    in_place: Sequence[Group] = ()


def route(memory: Memory, logits: Tensor, routing: Routing, ragged: bool = False) -> Routes:
    """Choose experts. With `ragged` the host reads the choice, and each product gets exactly its expert's rows."""
    tokens, experts = logits.shape
    functional = paddle.nn.functional
    probabilities = functional.sigmoid(logits) if routing.sigmoid else functional.softmax(logits, axis=1)
    scores = probabilities if routing.correction is None else probabilities + routing.correction
    choices = _choose(memory, _in_best_groups(memory, scores, routing), routing.top)
    weights = (choices * probabilities).sum(axis=2)  # [top, tokens]
    if routing.normalize:
        weights = weights / paddle.maximum(weights.sum(axis=0, keepdim=True), memory.full([1], routing.floor))

    tiling = Tiling(0, tokens * routing.top, 1) if ragged else Tiling.cheapest(tokens, experts, routing.top)
    tile_experts, places = tiling.arrange(memory, choices.sum(axis=0))
    in_place = [Group(None, experts, tiling.height)] if tiling.own else []
    if ragged:
        counts = Counter(memory.download(tile_experts).tolist())
        tile_experts, in_place = None, [Group(expert, 1, count) for expert, count in counts.items()]
    rows = (choices * places).sum(axis=2).cast("int32")  # [top, tokens]: where each choice is unzipped to

    def unzipped(index: Tensor, values: Tensor, fill: int, dtype: str) -> Tensor:
        blank = memory.full([(tiling.own + tiling.spare) * tiling.height], fill, dtype)
        return paddle.index_put_(blank, (index.reshape([-1]),), values.reshape([-1]))

    numbers = memory.count(tokens)
    return Routes(
        tile_experts,
        tokens=unzipped(rows, numbers.expand(rows.shape), 0, "int32"),
        weights=unzipped(rows, weights * routing.scale, 0, "float32"),
        ranks=[unzipped(rank, numbers, -1, "int32") for rank in cut(memory, rows, [1] * routing.top)],
        in_place=in_place,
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


def run_inward(x: Tensor, routes: Routes, experts: Experts) -> Tensor:
    rows, gating = paddle.index_select(x, routes.tokens), experts.gating
    return grouped(experts.gated, rows, routes, gating.activation, gating.limit)


def run_outward(hidden: Tensor, routes: Routes, experts: Experts) -> Tensor:
    return grouped(experts.down, hidden, routes) * routes.weights.reshape([-1, 1])


def by_expert(x: Tensor, routes: Routes, product: Callable[[Tensor, Routes], Tensor], outward: bool) -> Tensor:
    """A product of unzipped rows, with what comes before an inward one or after an outward one."""
    if outward:
        return product(x, routes) * routes.weights.reshape([-1, 1])
    return product(paddle.index_select(x, routes.tokens), routes)


def grouped(stack: Gated | Matrix, rows: Tensor, routes: Routes, *settings: Any) -> Tensor:
    """Each unzipped row times its own expert of the stack."""
    groups = list(routes.in_place)
    if routes.tile_experts is not None:
        left, tiles = rows.shape[0] - sum(group.tiles * group.height for group in groups), len(routes.tile_experts)
        groups.append(Group(routes.tile_experts, tiles, left // tiles))
    results, end = [], 0
    for experts, tiles, height in groups:
        start, end = end, end + tiles * height
        weights = stack if experts is None else stack.take(experts)
        result = weights.times(rows[start:end].reshape([tiles, height, -1]), *settings)
        results.append(result.reshape([end - start, -1]))
    return paddle.concat(results) if len(results) > 1 else results[0]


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
