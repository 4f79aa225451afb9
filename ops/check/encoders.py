"""Checks of the operations of encoders and embedding models: learned positions, layer norm, GELU, clipping, pooling."""

from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np

from ..backend import Backend, Pooling, Precision, Rows
from ..batch import Batch, Capacity, Span
from ..sampling import Sampler
from .case import FLOAT32, Case, normal, promise, run_steps, twin

_WIDTH, _LENGTH = 131, 70
_SEQUENCES = ((9, 4), (1, 0), (_LENGTH, 2), (3, 3))  # each one's length, and that of its first part


def cases() -> Iterator[Case]:
    yield twin("layer_norm", "7 × 67, small to large and off centre", _layer_norm, FLOAT32)
    yield twin("gelu", "small to huge values", _gelu, FLOAT32, tanh=False)
    yield twin("gelu", "small to huge values, with tanh", _gelu, FLOAT32, tanh=True)
    yield twin("clip", "7 × 67", _clip, FLOAT32)
    yield twin("add_positions", "to pairs of texts", _one_step, FLOAT32, kind=None)
    for kind in get_args(Pooling):
        yield twin("pool", f"{kind}, with and without the first part", _one_step, FLOAT32, kind=kind)
    yield promise("pool", "after positions, GELU and a layer norm, alone and among others", _in_company, FLOAT32)


def _layer_norm(backend: Backend, precision: Precision) -> np.ndarray:
    sizes = np.logspace(-3, 3, 7, dtype=np.float32)[:, None]
    x, weights = backend.put((normal(0, 7, 67) + 20) * sizes), backend.load_table(normal(1, 2, 67))
    return np.hstack([backend.get(backend.layer_norm(x, weights, 1e-6)), backend.get(x) / sizes / 20])


def _clip(backend: Backend, precision: Precision) -> np.ndarray:
    x = backend.put(normal(0, 7, 67))
    return np.hstack([backend.get(rows) for rows in (backend.clip(x, -0.5, 1.25), backend.clip(x, -np.inf, 0), x)])


def _gelu(backend: Backend, precision: Precision, tanh: bool) -> np.ndarray:
    """Each result is divided by its input's size, so that the other form would fail."""
    x = np.linspace(-6, 6, 3 * 67, dtype=np.float32).reshape(3, 67)
    x[0, :4] = -1e4, -100, 100, 1e4
    return backend.get(backend.gelu(backend.put(x), tanh)) / np.maximum(np.abs(x), 1)


def _one_step(backend: Backend, precision: Precision, kind: Pooling | None) -> np.ndarray:
    return _steps(backend, kind, [_SEQUENCES], whole_layer=False)[0]


def _in_company(backend: Backend, precision: Precision) -> list[np.ndarray]:
    return [rows[-1] for rows in _steps(backend, "mean", [_SEQUENCES[:1], _SEQUENCES[::-1]], whole_layer=True)]


def _steps(
    backend: Backend, kind: Pooling | None, steps: Sequence[Sequence[tuple[int, int]]], whole_layer: bool
) -> list[np.ndarray]:
    words = backend.load_linear(normal(0, _LENGTH, _WIDTH) - 1, FLOAT32)
    places, weights = backend.load_table(normal(1, 2 * _LENGTH, _WIDTH)), backend.load_table(normal(2, 2, _WIDTH))
    batch = Batch(Capacity(tokens=96, spans=5, picks=6, length=_LENGTH, block_size=128, vocabulary=_LENGTH))

    def forward() -> Rows:
        x = backend.add_positions(backend.embed(words, batch), places, batch, second=_LENGTH)
        x = backend.layer_norm(backend.gelu(x), weights, 1e-12) if whole_layer else x
        if kind is None:
            return x
        return backend.columns([(backend.pool(x, batch, kind, skips), 0, _WIDTH) for skips in (False, True)])

    spans = ([Span(range(n)[::-1], 0, n, [1], 1, Sampler(prompt_length=part)) for n, part in step] for step in steps)
    return run_steps(backend, batch, forward, *spans)
