"""Checks of the experts' products apart, and of LoRA on them."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ..backend import Backend, Gating, Precision, Routes, Routing, Rows
from ..batch import Batch, Capacity, Span
from .case import BFLOAT16, FLOAT32, INT8, Case, expect_close, matrix, normal, promise, run_steps

_TOKENS, _EXPERTS, _WIDTH, _INNER, _SUBBATCH = 9, 3, 40, 35, 12
_ROUTING = Routing(2, normalize=False, sigmoid=True)
_LOGITS, _WORDS = 2 * normal(0, _TOKENS, _EXPERTS), normal(1, _TOKENS, _WIDTH)
_SHAPES = ((_INNER, _WIDTH), (_WIDTH, _INNER))  # of the inward matrices, and of the outward ones
_BASES = [matrix(2 + side, _EXPERTS, *shape) for side, shape in enumerate(_SHAPES)]
_RANKS = {5: 3, 2: 18}  # by adapter; 0 has no matrices
_SPANS = ((2, 4), (0, 2), (5, 9), (2, 3))  # each one's adapter and length; the third lies in two sub-batches


def cases() -> Iterator[Case]:
    for precision, picked, limit in ((FLOAT32, False, 1e-5), (BFLOAT16, True, 2e-2)):
        detail = f"{'picks' if picked else 'tokens'} of mixed ranks in sub-batches, {precision.dtype}"
        yield Case("adapt_by_expert", detail, partial(_as_defined, precision, picked, limit))
    yield promise("adapt_by_expert", "alone and beside other adapters", _in_company, BFLOAT16)
    yield promise("by_expert", "as experts, biased and clamped", partial(_fused_and_apart, Gating(limit=1.0)), BFLOAT16)
    for precision in (FLOAT32, INT8):
        yield promise("by_expert", "as experts, biased", partial(_fused_and_apart, Gating()), precision)


def _pairs(adapter: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    (outputs, inputs), rank, seed = _SHAPES[side], _RANKS[adapter], 10 * adapter + 2 * side
    return matrix(seed, _EXPERTS, rank, inputs), matrix(seed + 1, _EXPERTS, outputs, rank)


def _as_defined(precision: Precision, picked: bool, limit: float, backend: Backend, reference: Backend) -> float:
    expected = []
    for adapter, length in _SPANS:
        inward, outward = (base.astype(np.float64) for base in _BASES)
        for side, merged in enumerate((inward, outward) if adapter in _RANKS else ()):
            down, up = _pairs(adapter, side)
            merged += up @ down
        for token in range(length - 1 if picked else 0, length):
            shares = (1 + np.tanh(_LOGITS[token] / 2)) / 2
            shares[np.argsort(-shares)[_ROUTING.top :]] = 0
            expected.append(shares @ (outward @ inward @ _WORDS[token]))
    return expect_close(_step(backend, precision, list(_RANKS), _SPANS, picked), np.array(expected), limit)


def _in_company(backend: Backend, precision: Precision) -> list[np.ndarray]:
    alone = _step(backend, precision, [5], _SPANS[1:3], picked=False)
    return [alone, _step(backend, precision, list(_RANKS), _SPANS, picked=False)[4:15]]


def _step(
    backend: Backend, precision: Precision, adapters: list[int], spans: Sequence[tuple[int, int]], picked: bool
) -> np.ndarray:
    """Two adapted products, with no activation between them."""
    rank, sides = max(_RANKS[adapter] for adapter in adapters), []
    for side, (outputs, inputs) in enumerate(_SHAPES):
        down, up = (np.zeros((len(adapters), _EXPERTS, *shape)) for shape in ((rank, inputs), (outputs, rank)))
        for copy, adapter in enumerate(adapters):
            down[copy, :, : _RANKS[adapter]], up[copy, ..., : _RANKS[adapter]] = _pairs(adapter, side)
        low_rank = backend.load_low_rank(down.astype(np.float32), up.astype(np.float32), adapters, precision)
        sides.append((backend.load_by_expert(list(_BASES[side]), precision), low_rank))
    words, router = (backend.load_linear(table, FLOAT32) for table in (_WORDS, _LOGITS))
    batch = Batch(Capacity(tokens=24, spans=4, picks=4, length=_TOKENS, block_size=32, vocabulary=_TOKENS))
    size = 2 if picked else _SUBBATCH

    def forward() -> Rows:
        rows = [backend.embed(words, batch), backend.embed(router, batch), backend.embed(words, batch, 0.0)]
        pieces, sums = [backend.split(backend.select(each, batch) if picked else each, size) for each in rows], []
        for number, (x, logits, total) in enumerate(zip(*pieces, strict=True)):
            routes = backend.route(logits, _ROUTING)
            for outward, (base, low_rank) in zip((False, True), sides, strict=True):
                y = backend.by_expert(x, routes, base, outward)
                x = backend.adapt_by_expert(x, routes, low_rank, outward, batch, picked, number * size, add_to=y)
            sums.append(_zipped(backend, total, x, routes))
        return backend.join(sums)

    step = [Span(range(length), 0, length, [1], 1, adapter=adapter) for adapter, length in spans]
    return run_steps(backend, batch, forward, step)[0]


def _fused_and_apart(gating: Gating, backend: Backend, precision: Precision) -> list[np.ndarray]:
    matrices = [list(each) for each in (matrix(4, _EXPERTS, _INNER, _WIDTH), *_BASES)]
    biases = [normal(seed, _EXPERTS, len(each[0])) / 2 for seed, each in enumerate(matrices)]
    x, routes = backend.put(_WORDS), backend.route(backend.put(_LOGITS), _ROUTING)
    fused = backend.experts(
        x, routes, backend.load_experts(matrices[0], matrices[1], matrices[2], precision, biases, gating)
    )
    gate, up, down = (backend.load_by_expert(own, precision, bias) for own, bias in zip(matrices, biases, strict=True))
    gates, ups = (backend.by_expert(x, routes, each, outward=False) for each in (gate, up))
    inner = backend.activate(ups, precision, gates, gating.activation, gating.limit)
    apart = backend.by_expert(inner, routes, down, outward=True)
    return [backend.get(_zipped(backend, backend.put(0 * _WORDS), rows, routes)) for rows in (fused, apart)]


def _zipped(backend: Backend, total: Rows, rows: Rows, routes: Routes) -> Rows:
    for index in routes.ranks:
        total = backend.zip_add(total, rows, index)
    return total
