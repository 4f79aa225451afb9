"""Checks of 8-bit caches, in the scenes that caches of floats are checked in."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np

from ..backend import Attention, Backend, CacheRounding, Precision
from ..batch import Batch, Capacity, Span
from . import attention, caches
from .case import BFLOAT16, FLOAT32, Case, expect_close, normal, promise


def cases() -> Iterator[Case]:
    mixed, few = [(0, 0, 19), (1, 70, 71), (2, 30, 35)], [(0, 14, 19), (1, 2, 3)]
    cross = attention.Layer(heads=2, rotary=False, causal=False, cross=True)
    for rounding in get_args(CacheRounding):
        exact, half = replace(FLOAT32, cache=rounding), replace(BFLOAT16, cache=rounding)
        yield _twin("rotate_and_cache", "the nearest values", _stored_values, exact, 1e-4)
        yield _twin("attend", "cross", attention._attend, half, layer=cross, spans=[(0, 3), (20, 1)])
        for detail, layer, parts, precision in (
            ("a prompt, a decode and a draft", caches.Layer(), mixed, exact),
            ("a window table, a cap and sinks", caches.Layer(window=11, cap=1.5, sinks=True), mixed, half),
            ("latent heads of 576", caches.Layer(3, 1, 576, turned=64, latent=True), few, half),
        ):
            yield _twin("attend", detail, caches._attend, precision, layer=layer, parts=parts)
        run = partial(caches._in_parts, layer=caches.Layer(2, 1, window=18), start=0, end=37)
        yield promise("attend", f"however split, in an {rounding} cache", run, half)


def _twin(
    operation: str, detail: str, run: Callable[..., np.ndarray], precision: Precision, limit: float = 2e-2, **scene: Any
) -> Case:
    """The default limit allows for a rotated key that lies between two bytes, and goes to either."""

    def check(backend: Backend, reference: Backend) -> float:
        return expect_close(run(backend, precision, **scene), run(reference, precision, **scene), limit)

    return Case(operation, f"{detail}, {precision.dtype} with an {precision.cache} cache", check)


def _stored_values(backend: Backend, precision: Precision) -> np.ndarray:
    """A first token sees only itself, so attention gives its value back. Heads differ in size, and one is all zeros."""
    tokens, head_dim = 12, 22
    sizes = np.geomspace(1e-6, 1e6, 2 * tokens, dtype=np.float32).reshape(tokens, 2, 1)
    qkv = np.concatenate([normal(0, tokens, 4, head_dim), normal(1, tokens, 2, head_dim) ** 3 * sizes], axis=1)
    qkv[0, 3:5] = 0
    table = backend.load_linear(qkv.reshape(tokens, -1), FLOAT32)
    batch = Batch(Capacity(tokens, tokens, 1, 16, 16, tokens))
    cache = backend.new_cache(1 + tokens, 16, 2, head_dim, precision)

    def forward() -> Any:
        queries = backend.rotate_and_cache(backend.embed(table, batch), cache, batch)
        return backend.attend(queries, cache, batch, Attention(1.0))

    step = backend.capture(batch, forward)
    batch.fill([Span([token], 0, 1, [1 + token]) for token in range(tokens)])
    return backend.get(step()).reshape(tokens, 2, head_dim) / sizes
