"""Checks of windowed, latent and shared caches, and of attention with wide heads, caps and sinks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..backend import Attention, Backend, Linear, Precision, Rows
from ..batch import NULL_BLOCK, Batch, Capacity, Span
from .case import BFLOAT16, FLOAT32, Case, normal, promise, twin

_NAN_TOKEN = 0
_TOKENS = 97
_SINKS = (7, 1, -1, 100, -100, 0)  # the first rivals a thousand keys, and 100 overflows an exp that is not shifted

Part = tuple[int, int, int]  # a sequence's number, and the start and end of its span


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 24
    turned: int = 8  # of each head's elements
    block_size: int = 16
    head_norms: bool = False
    window: int | None = None  # with a windowed cache
    latent: bool = False
    shared: bool = False  # the queries come apart, after another layer has cached the keys and values
    cap: float | None = None
    sinks: bool = False


def cases() -> Iterator[Case]:
    mixed, few = [(0, 0, 19), (1, 70, 71), (2, 30, 35)], [(0, 14, 19), (1, 2, 3)]
    long = Layer(2, 1, head_dim=8, block_size=128, sinks=True)
    scenes: list[tuple[str, Layer, list[Part], list[Precision]]] = [
        ("a window table", Layer(window=11), mixed, [FLOAT32, BFLOAT16]),
        ("decoding by a window table", Layer(window=18), [(0, 48, 49), (1, 49, 50), (2, 0, 1)], [FLOAT32]),
        ("another layer's windowed cache", Layer(window=16, shared=True, head_norms=True), mixed, [FLOAT32]),
        ("a cap and sinks", Layer(6, 2, cap=1.5, sinks=True), mixed, [FLOAT32, BFLOAT16]),
        ("sinks across position 1024", long, [(0, 1022, 1026), (1, 0, 1)], [FLOAT32]),
        ("sinks and a window, past position 512", replace(long, window=128), [(0, 700, 701), (1, 3, 4)], [FLOAT32]),
        ("normed heads of 256", Layer(4, 1, 256, turned=64, head_norms=True), few, [FLOAT32, BFLOAT16]),
        ("normed heads of 512", Layer(2, 1, 512, turned=512, head_norms=True), few, [FLOAT32, BFLOAT16]),
        ("a latent cache", Layer(5, 1, head_dim=40, latent=True), mixed, [FLOAT32]),
        ("a latent cache of 576", Layer(3, 1, 576, turned=64, latent=True), few, [FLOAT32, BFLOAT16]),
    ]
    for detail, layer, parts, precisions in scenes:
        for precision in precisions:
            yield twin("attend", detail, _attend, precision, layer=layer, parts=parts)
    for detail, layer, precision in (
        ("with a window table, a cap and sinks", Layer(2, 1, window=11, cap=1.5, sinks=True), FLOAT32),
        ("with a window table and heads of 256", Layer(2, 1, 256, window=18), BFLOAT16),
        ("with a latent cache", Layer(3, 1, head_dim=40, latent=True), BFLOAT16),
    ):
        yield promise("attend", f"however split, {detail}", partial(_in_parts, layer=layer, start=0, end=37), precision)
    for detail, layer in (("sinks", long), ("sinks and a window table", replace(long, window=600))):
        run = partial(_in_parts, layer=layer, start=1021, end=1027)
        yield promise("attend", f"across position 1024, with {detail}", run, BFLOAT16)


class _Scene:
    """One attention layer, whose cache starts full of NaN. A token's row of `qkv` is its embedding."""

    def __init__(self, backend: Backend, precision: Precision, layer: Layer, lengths: Sequence[int]) -> None:
        self._backend, self._layer, size = backend, layer, layer.block_size
        self._texts = [np.random.default_rng(n).integers(1, _TOKENS, end).tolist() for n, end in enumerate(lengths)]
        counts = [-(-length // size) for length in lengths]
        blocks = 1 + sum(counts)
        order = 1 + np.random.default_rng(0).permutation(blocks - 1)
        self._tables = [table.tolist() for table in np.split(order, np.cumsum(counts)[:-1])]
        self._batch = batch = Batch(Capacity(blocks * size, len(lengths), 1, blocks * size, size, _TOKENS))
        self._cache = backend.new_cache(
            blocks, size, layer.kv_heads, layer.head_dim, precision, windowed=bool(layer.window), latent=layer.latent
        )
        self._load(blocks * size)
        self._write, self._attend = backend.capture(batch, self._store), backend.capture(batch, self._forward)
        batch.fill([Span([_NAN_TOKEN] * blocks * size, 0, blocks * size, range(blocks))])
        self._write()

    def _load(self, positions: int) -> None:
        backend, layer = self._backend, self._layer
        qkv = normal(0, _TOKENS, (layer.heads + (1 if layer.latent else 2) * layer.kv_heads) * layer.head_dim)
        qkv[_NAN_TOKEN] = np.nan
        queries, cached = np.split(qkv, [layer.heads * layer.head_dim], axis=1)
        self._qkv, self._queries, self._cached = (backend.load_linear(x, FLOAT32) for x in (qkv, queries, cached))
        angles = np.arange(positions)[:, None] * np.geomspace(1, 0.01, layer.turned // 2)
        self._rotary = backend.load_table(np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32))
        query, key = (backend.load_norm(1 + normal(seed, layer.head_dim) / 4, 1e-6, FLOAT32) for seed in (1, 2))
        self._norms = (query, key) if layer.head_norms else None
        sinks = backend.load_table(np.array([_SINKS[: layer.heads]], np.float32)) if layer.sinks else None
        self._attention = Attention(layer.head_dim**-0.5, window=layer.window, cap=layer.cap, sinks=sinks)

    def _rotated(self, table: Linear, queries_only: bool = False) -> Rows:
        rows = self._backend.embed(table, self._batch)
        return self._backend.rotate_and_cache(rows, self._cache, self._batch, self._rotary, self._norms, queries_only)

    def _store(self) -> None:
        self._rotated(self._cached)

    def _forward(self) -> Rows:
        if self._layer.shared:
            self._store()
        queries = self._rotated(self._queries, queries_only=True) if self._layer.shared else self._rotated(self._qkv)
        return self._backend.attend(queries, self._cache, self._batch, self._attention)

    def _span(self, number: int, start: int, end: int) -> Span:
        """With a window the ordinary table is all null, and blocks that were passed are null or another sequence's."""
        text, table, layer = self._texts[number], self._tables[number], self._layer
        if not layer.window:
            return Span(text, start, end, table)
        passed = max(start + 1 - layer.window, 0) // layer.block_size
        stale = [self._tables[number - 1][-1] if place % 2 else NULL_BLOCK for place in range(passed)]
        return Span(text, start, end, [NULL_BLOCK] * len(table), window_blocks=stale + table[passed:])

    def write(self, *parts: Part) -> None:
        if spans := [self._span(number, start, end) for number, start, end in parts if start < end]:
            self._batch.fill(spans)
            self._write()

    def attend(self, *parts: Part) -> np.ndarray:
        self._batch.fill([self._span(*part) for part in parts])
        return self._backend.get(self._attend())


def _attend(backend: Backend, precision: Precision, layer: Layer, parts: list[Part]) -> np.ndarray:
    scene = _Scene(backend, precision, layer, [end for _, _, end in parts])
    scene.write(*((number, 0, start) for number, start, _ in parts))
    return scene.attend(*parts)


def _in_parts(backend: Backend, precision: Precision, layer: Layer, start: int, end: int) -> list[np.ndarray]:
    """Whole and alone, and then in other blocks as a chunk, a chunk in company, and a token decoded in company."""
    whole = _attend(backend, precision, replace(layer, block_size=128), [(0, start, end)])
    scene, middle = _Scene(backend, precision, replace(layer, block_size=16), [end, 4]), (start + end) // 2 - 1
    scene.write((0, 0, start))
    chunks = [
        scene.attend((0, start, middle)),
        scene.attend((1, 0, 3), (0, middle, end - 1))[3:],
        scene.attend((1, 3, 4), (0, end - 1, end))[1:],
    ]
    return [whole, np.concatenate(chunks)]
