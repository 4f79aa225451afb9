"""Checks of the small operations between the products: norms, sums, gates, caps, columns, stored rows, `by_head`."""

from collections.abc import Iterator
from functools import partial
from typing import get_args

import ml_dtypes
import numpy as np

from ..backend import Backend, Gate, Precision, Rows
from ..batch import NULL_SLOT, Batch, Capacity, Span
from .case import BFLOAT16, FLOAT32, INT8, Case, expect_same, matrix, normal, promise, run_steps, twin


def cases() -> Iterator[Case]:
    for precision, shapes in ((FLOAT32, [(1, 1, 24), (7, 1, 203), (5, 3, 24)]), (BFLOAT16, [(7, 1, 72), (5, 2, 256)])):
        for shape in shapes:
            yield twin("norm", "{} rows of {} × {}".format(*shape), _norm, precision, shape=shape)
    yield twin("add", "summed, scaled, and into new rows", _add, FLOAT32)
    for activation in get_args(Gate):
        yield twin("gate", f"{activation}, with some huge gates", _gate, FLOAT32, activation=activation)
    yield twin("cap", "small to huge values", _cap, FLOAT32)
    yield twin("columns", "from two rows, one of them twice", _columns, FLOAT32)
    for precision, width in ((FLOAT32, 67), (BFLOAT16, 67), (BFLOAT16, 2100)):
        detail = f"rows of {width} from an earlier step, at two offsets, {precision.dtype}"
        yield Case("store and gather", detail, partial(_store_and_gather, precision, width))
        detail = f"rows of {width} from the host, among zeros and among other rows, {precision.dtype}"
        yield Case("write and gather", detail, partial(_write_and_gather, precision, width))
    yield twin("by_head", "1 × 2 heads of 128 → 512", _by_head, BFLOAT16, shape=(1, 2, 128, 512))
    for precision in (FLOAT32, BFLOAT16, INT8):
        yield twin("by_head", "7 × 3 heads of 40 → 21", _by_head, precision, shape=(7, 3, 40, 21))
        yield promise("by_head", "among the other small operations, in 1, 7 and 37 rows", _in_company, precision)
    yield twin("by_head", "among the other small operations, in steps of changing size", _in_steps, FLOAT32)


def _norm(backend: Backend, precision: Precision, shape: tuple[int, int, int]) -> np.ndarray:
    rows, runs, width = shape
    norm = backend.load_norm(1 + normal(0, width) / 4, 1e-5, precision)
    sizes = np.logspace(-3, 3, rows * runs, dtype=np.float32)[:, None]  # epsilon matters in the first run
    return backend.get(backend.norm(backend.put((normal(1, rows * runs, width) * sizes).reshape(rows, -1)), norm))


def _add(backend: Backend, precision: Precision) -> np.ndarray:
    x, other = (backend.put(normal(seed, 7, 67)) for seed in (0, 1))
    sums = [backend.add(x, other), backend.add(x, other, scale=0.7), backend.add(x, scale=-1.5)]
    overwritten = backend.linear(other, backend.load_linear(matrix(2, 67, 67), precision), add_to=backend.add(x))
    return np.stack([backend.get(rows) for rows in (*sums, overwritten, x, other)])


def _gate(backend: Backend, precision: Precision, activation: Gate) -> np.ndarray:
    gate, x = 2 * normal(0, 7, 67), normal(1, 7, 67)
    gate[0, :4], x[0, :4] = (-1000, -100, 100, 1000), 1e-3  # exp overflows float32 from 89 on
    return backend.get(backend.gate(backend.put(gate), backend.put(x), activation))


def _cap(backend: Backend, precision: Precision) -> np.ndarray:
    sizes = np.logspace(-1, 5, 7, dtype=np.float32)[:, None]
    return backend.get(backend.cap(backend.put(normal(0, 7, 131) * sizes), 30.0))


def _columns(backend: Backend, precision: Precision) -> np.ndarray:
    x, y = backend.put(normal(0, 7, 67)), backend.put(normal(1, 7, 20))
    mixed, lone = backend.columns([(x, 30, 67), (y, 0, 20), (x, 3, 4), (x, 0, 33)]), backend.columns([(y, 5, 16)])
    return np.hstack([backend.get(mixed), backend.get(lone)])


def _store_and_gather(precision: Precision, width: int, backend: Backend, reference: Backend) -> float:
    """Both are copies, so every backend must give exactly the rounded rows, and leave the stored `x` as it was."""
    rows, offset = normal(0, 21, width), 48
    table, store = backend.load_linear(rows, FLOAT32), backend.new_store(2 * offset, width, precision)
    batch = Batch(Capacity(tokens=24, spans=2, picks=2, length=32, block_size=16, vocabulary=len(rows)))

    def store_twice() -> Rows:
        x = backend.embed(table, batch)
        backend.store(x, store, batch)
        backend.store(backend.add(x, scale=2.0), store, batch, offset)
        return x

    storing = backend.capture(batch, store_twice)
    gathering = backend.capture(batch, lambda: backend.gather(store, batch))
    batch.fill([Span(range(21), 0, 21, [2, 1])])  # tokens 0 to 15 get slots 32 to 47, and the others 16 to 20
    expect_same(backend.get(storing()), rows)
    first, second = [47, 16, 32], [offset + 20, offset + 33]
    batch.fill([Span([0] * 3, 0, 3, [1], gather_slots=first), Span([0] * 2, 0, 2, [2], gather_slots=second)])
    expected = np.concatenate([rows[[15, 16, 0]], 2 * rows[[20, 1]]])
    rounded = expected.astype(ml_dtypes.bfloat16).astype(np.float32) if precision.dtype == "bfloat16" else expected
    expect_same(backend.get(gathering()), rounded)
    return 0.0


def _write_and_gather(precision: Precision, width: int, backend: Backend, reference: Backend) -> float:
    rows, words, offset = normal(0, 6, width), normal(1, 4, width), 16
    table, store = backend.load_linear(words, FLOAT32), backend.new_store(2 * offset, width, precision)
    batch = Batch(Capacity(tokens=8, spans=2, picks=2, length=16, block_size=16, vocabulary=len(words), images=True))
    backend.write(store, offset, rows * np.nan)
    backend.write(store, offset + 3, rows)

    def forward() -> Rows:
        spliced = backend.gather(store, batch, offset, into=backend.embed(table, batch))
        return backend.columns([(spliced, 0, width), (backend.gather(store, batch, offset), 0, width)])

    spans = [Span([0], 0, 1, [1]), Span([1, 2, 3], 0, 3, [2], gather_slots=[8, NULL_SLOT, 3])]
    rounded = rows.astype(ml_dtypes.bfloat16).astype(np.float32) if precision.dtype == "bfloat16" else rows
    expected = np.hstack([words, np.zeros_like(words)])
    expected[[1, 3]] = np.tile(rounded[[5, 0]], 2)
    expect_same(run_steps(backend, batch, forward, spans)[0], expected)
    return 0.0


def _by_head(backend: Backend, precision: Precision, shape: tuple[int, int, int, int]) -> np.ndarray:
    rows, heads, inputs, outputs = shape
    weights = backend.load_by_head(matrix(0, heads, inputs, outputs).transpose(0, 2, 1), precision)  # strided
    return backend.get(backend.by_head(backend.put(normal(1, rows, heads * inputs)), weights))


def _in_company(backend: Backend, precision: Precision) -> list[np.ndarray]:
    return [rows[-1] for rows in _steps(backend, precision)]


def _in_steps(backend: Backend, precision: Precision) -> np.ndarray:
    return np.concatenate(_steps(backend, precision))


def _steps(backend: Backend, precision: Precision) -> list[np.ndarray]:
    """All of the operations in one captured chain, on batches that end in the same token."""
    table = backend.load_linear(normal(0, 37, 72), FLOAT32)
    norm = backend.load_norm(1 + normal(1, 24) / 4, 1e-5, FLOAT32)
    weights = backend.load_by_head(matrix(2, 3, 20, 24), precision)
    batch = Batch(Capacity(tokens=40, spans=1, picks=1, length=64, block_size=64, vocabulary=37))

    def forward() -> Rows:
        x = backend.embed(table, batch)
        y = backend.by_head(backend.norm(x, norm), weights)
        gate = backend.columns([(x, 50, 72), (y, 1, 39)])
        return backend.cap(backend.add(backend.gate(gate, y, "sigmoid"), gate, scale=0.7), 2.0)

    return run_steps(backend, batch, forward, *([Span(range(37 - count, 37), 0, count, [1])] for count in (7, 37, 1)))
