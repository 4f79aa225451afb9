"""Checks of sigmoid and grouped routing, and of experts with biases and other gates."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..backend import Backend, Gating, Precision, Routing, Rows
from ..batch import Batch, Capacity, Span
from .case import BFLOAT16, FLOAT32, INT8, Case, matrix, normal, promise, twin

_TOKENS, _EXPERTS, _WIDTH, _HIDDEN = 11, 12, 40, 24
_GROUPED = Routing(3, scale=2.5, sigmoid=True, groups=4, top_groups=2)
_CLAMPED = Gating(limit=1.0)
_HARD_ROWS = [
    [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],  # groups tie, and so do experts
    [9, -9, -9, 1, 1, -9, 0, 0, 0, -9, 2, 1],  # the best expert's group loses, and so does the best sum of three
    [0, 0, 0, -200, -200, -200, 0, 0, 0, 200, 200, 200],  # exp overflows
]


def cases() -> Iterator[Case]:
    yield twin("route", "sigmoid, raw", _layer, FLOAT32, routing=Routing(2, normalize=False, sigmoid=True))
    yield twin("route", "2 of 4 groups, with ties", _layer, FLOAT32, routing=_GROUPED)
    yield twin("route", "2 of 4 groups, corrected to below zero", _layer, FLOAT32, routing=_GROUPED, corrected=True)
    yield twin("route", "softmax, all of 1 of 3 groups", _layer, FLOAT32, routing=Routing(4, groups=3, top_groups=1))
    yield twin("experts", "GELU", _layer, FLOAT32, routing=Routing(2), gating=Gating("gelu_tanh"))
    for precision in (FLOAT32, BFLOAT16, INT8):
        yield twin("experts", "biased and clamped", _layer, precision, routing=Routing(2), gating=_CLAMPED, biased=True)
    for precision in (BFLOAT16, INT8):
        yield promise("experts", "alone and in company, grouped, biased and clamped", _in_company, precision)


def _layer(
    backend: Backend,
    precision: Precision,
    routing: Routing,
    steps: Sequence[Sequence[int]] = (range(_TOKENS),),
    corrected: bool = False,
    gating: Gating | None = None,
    biased: bool = False,
) -> np.ndarray:
    """Router logits are given, so that rounding cannot change a route."""
    logits = 2 * normal(0, _TOKENS, _EXPERTS)
    logits[: len(_HARD_ROWS)] = _HARD_ROWS
    router, embedding = (backend.load_linear(rows, FLOAT32) for rows in (logits, normal(1, _TOKENS, _WIDTH)))
    shapes = {2: (_HIDDEN, _WIDTH), 3: (_HIDDEN, _WIDTH), 4: (_WIDTH, _HIDDEN)}  # by seed
    gate, up, down = (list(matrix(seed, _EXPERTS, *shape)) for seed, shape in shapes.items())
    biases = [normal(seed + 3, _EXPERTS, outputs) / 2 for seed, (outputs, _) in shapes.items()] if biased else None
    weights = backend.load_experts(gate, up, down, precision, biases, gating)
    if corrected:
        routing = replace(routing, correction=backend.load_table(normal(8, 1, _EXPERTS) / 4 - 2))
    batch = Batch(Capacity(tokens=12, spans=1, picks=1, length=16, block_size=16, vocabulary=_TOKENS))

    def forward() -> Rows:
        routes, total = backend.route(backend.embed(router, batch), routing), backend.embed(embedding, batch, 0.1)
        rows = backend.experts(backend.embed(embedding, batch), routes, weights)
        for index in routes.ranks:
            total = backend.zip_add(total, rows, index)
        return total

    step, results = backend.capture(batch, forward), []
    for tokens in steps:
        batch.fill([Span(tokens, 0, len(tokens), [1])])
        results.append(backend.get(step()))
    return np.concatenate(results)


def _in_company(backend: Backend, precision: Precision) -> list[np.ndarray]:
    steps = [range(_TOKENS), range(_TOKENS - 1), [_TOKENS - 1]]
    return np.split(_layer(backend, precision, _GROUPED, steps, corrected=True, gating=_CLAMPED, biased=True), 2)
