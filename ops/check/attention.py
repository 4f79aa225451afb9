"""Checks of rotation, the cache and attention. Every cache starts full of NaN, its null block included."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..backend import Attention, Backend, Precision, Rows
from ..batch import Batch, Capacity, Span
from .case import BFLOAT16, FLOAT32, Case, normal, promise, twin

_NAN_TOKEN = 0
_TOKENS = 97


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 24
    block_size: int = 16
    rotary: bool = True
    head_norms: bool = False
    causal: bool = True
    window: int | None = None
    bias: bool = False
    cross: bool = False


def cases() -> Iterator[Case]:
    mixed = [(0, 19), (37, 1), (14, 5)]  # each span's cached and new tokens
    scenes: list[tuple[str, Layer, list[tuple[int, int]]]] = [
        ("a first token, heads of 8", Layer(heads=2, head_dim=8), [(0, 1)]),
        ("decoding, 3 heads of 64 on 1", Layer(heads=3, kv_heads=1, head_dim=64), [(16, 1), (0, 1), (31, 1), (70, 1)]),
        ("a prompt, a decode and a draft", Layer(), mixed),
        ("normed heads of 128", Layer(2, 1, head_dim=128, block_size=32, head_norms=True), [(30, 7)]),
        ("a window", Layer(window=11), [(0, 19), (70, 1), (30, 5)]),
        ("a bias, no rotation", Layer(rotary=False, bias=True), mixed),
        ("not causal, with a bias", Layer(heads=2, rotary=False, bias=True, causal=False), [(0, 21), (0, 1), (0, 7)]),
        ("cross", Layer(heads=2, rotary=False, causal=False, cross=True), [(0, 3), (20, 1)]),
        ("across position 512", Layer(2, 1, head_dim=8, block_size=128), [(509, 7), (3, 1)]),
        ("a window across position 512", Layer(2, 1, head_dim=8, block_size=64, window=300), [(530, 1), (3, 1)]),
    ]
    for detail, layer, spans in scenes:
        yield twin("attend", detail, _attend, FLOAT32, layer=layer, spans=spans)
    for detail, layer, spans in scenes[1:8]:
        yield twin("attend", detail, _attend, BFLOAT16, layer=layer, spans=spans)
    sharing = {"layer": Layer(), "spans": [(140, 1), (133, 4), (150, 1)], "prefix": 130}
    yield twin("attend", "decodes and a draft after one prefix", _attend, BFLOAT16, **sharing)
    yield twin("rotate_and_cache", "normed and rotated queries", _queries, FLOAT32)
    for precision in (FLOAT32, BFLOAT16):
        yield promise("attend", "whole, in chunks, in company and in other blocks", _prompt_in_parts, precision)
    yield promise("attend", "drafted and decoded across position 512", _long_in_parts, BFLOAT16)
    yield promise("attend", "alone and in a crowd after one prefix, in every GPU tile", _crowd, BFLOAT16)


class _Scene:
    """One attention layer and some sequences. A token's row of `qkv` is its embedding.

    The sequences begin with the same `prefix` tokens, and share the blocks that these fill.
    """

    def __init__(
        self, backend: Backend, precision: Precision, layer: Layer, lengths: Sequence[int], prefix: int = 0
    ) -> None:
        self._backend, self._layer, size = backend, layer, layer.block_size
        self._sources = len(lengths) if layer.cross else 0  # each sequence's source comes after all sequences
        lengths = [*lengths, *(5 + 18 * number for number in range(self._sources))]
        self._texts = [
            np.random.default_rng(n).integers(1, _TOKENS, length).tolist() for n, length in enumerate(lengths)
        ]
        self._texts = [self._texts[0][:prefix] + text[prefix:] for text in self._texts]
        counts = [prefix // size, *(-(-length // size) - prefix // size for length in lengths)]
        blocks = 1 + np.random.default_rng(0).permutation(sum(counts))
        shared, *tails = (table.tolist() for table in np.split(blocks, np.cumsum(counts)[:-1]))
        self._tables = [shared + tail for tail in tails]
        slots = (len(blocks) + 1) * size
        self._batch = Batch(Capacity(slots, len(lengths), 1, slots, size, _TOKENS))
        self._cache = backend.new_cache(len(blocks) + 1, size, layer.kv_heads, layer.head_dim, precision)
        self._load(slots)

        self._write = backend.capture(self._batch, self._cache_keys_and_values)
        self._attend = backend.capture(self._batch, self._forward)
        self._batch.fill([Span([_NAN_TOKEN] * slots, 0, slots, range(len(blocks) + 1))])
        self._write()
        self.write([(0, 0, len(shared) * size)])
        self.write([(number, 0, lengths[number]) for number in range(len(lengths) - self._sources, len(lengths))])

    def _load(self, positions: int) -> None:
        backend, layer, half = self._backend, self._layer, self._layer.head_dim // 2
        qkv = normal(0, _TOKENS, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
        qkv[_NAN_TOKEN] = np.nan
        queries, keys_and_values = np.split(qkv, [layer.heads * layer.head_dim], axis=1)
        self._qkv = backend.load_linear(queries if layer.cross else qkv, FLOAT32)
        self._keys_and_values = backend.load_linear(keys_and_values, FLOAT32)
        angles = np.arange(positions)[:, None] * 100.0 ** (-np.arange(half) / half)
        rotary = np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
        norms = tuple(backend.load_norm(1 + normal(seed, layer.head_dim) / 4, 1e-6, FLOAT32) for seed in (1, 2))
        self._rotation: dict[str, Any] = {
            "rotary": backend.load_table(rotary) if layer.rotary else None,
            "head_norms": norms if layer.head_norms else None,
        }
        bias = backend.load_table(normal(3, layer.heads, 13)) if layer.bias else None
        self._attention = Attention(layer.head_dim**-0.5, layer.causal, layer.window, bias, layer.cross)

    def _cache_keys_and_values(self) -> None:
        rows = self._backend.embed(self._keys_and_values, self._batch)
        self._backend.rotate_and_cache(rows, self._cache, self._batch, **self._rotation)

    def _queries(self) -> Rows:
        rows = self._backend.embed(self._qkv, self._batch)
        if self._layer.cross:
            return rows
        return self._backend.rotate_and_cache(rows, self._cache, self._batch, **self._rotation)

    def _forward(self) -> Rows:
        return self._backend.attend(self._queries(), self._cache, self._batch, self._attention)

    def _fill(self, parts: Sequence[tuple[int, int, int]]) -> None:
        spans = [Span(self._texts[number], start, end, self._tables[number]) for number, start, end in parts]
        for span, (number, _, _) in zip(spans, parts, strict=True):
            if number < self._sources:
                span.source_blocks = self._tables[self._sources + number]
                span.source_length = len(self._texts[self._sources + number])
        self._batch.fill(spans)

    def write(self, parts: Sequence[tuple[int, int, int]]) -> None:
        """Cache each (sequence, start, end) that is not empty."""
        if parts := [(number, start, end) for number, start, end in parts if start < end]:
            self._fill(parts)
            self._write()

    def attend(self, *parts: tuple[int, int, int]) -> np.ndarray:
        self._fill(parts)
        return self._backend.get(self._attend())

    def queries(self, *parts: tuple[int, int, int]) -> np.ndarray:
        step = self._backend.capture(self._batch, self._queries)
        self._fill(parts)
        return self._backend.get(step())


def _cached(
    backend: Backend, precision: Precision, layer: Layer, spans: list[tuple[int, int]], prefix: int
) -> tuple[_Scene, list[tuple[int, int, int]]]:
    """A scene that holds each span's cached tokens, and the parts that are new."""
    scene = _Scene(backend, precision, layer, [cached + new for cached, new in spans], prefix)
    scene.write([(number, prefix - prefix % layer.block_size, cached) for number, (cached, _) in enumerate(spans)])
    return scene, [(number, cached, cached + new) for number, (cached, new) in enumerate(spans)]


def _attend(
    backend: Backend, precision: Precision, layer: Layer, spans: list[tuple[int, int]], prefix: int = 0
) -> np.ndarray:
    scene, parts = _cached(backend, precision, layer, spans, prefix)
    return scene.attend(*parts)


def _crowd(backend: Backend, precision: Precision) -> list[np.ndarray]:
    """So many sequences that a GPU gains by reading their prefix once. It ends inside the second segment."""
    spans = [(700, 90), (1020, 7), *((700 + number, 1 + number % 3) for number in range(46))]
    scene, parts = _cached(backend, precision, Layer(16, 8, head_dim=128), spans, 700)
    return [np.concatenate([scene.attend(part) for part in parts]), scene.attend(*parts)]


def _queries(backend: Backend, precision: Precision) -> np.ndarray:
    return _Scene(backend, precision, Layer(head_norms=True), [6, 30]).queries((0, 0, 6), (1, 29, 30))


def _prompt_in_parts(backend: Backend, precision: Precision) -> list[np.ndarray]:
    whole = _Scene(backend, precision, Layer(2, 1, block_size=64), [37]).attend((0, 0, 37))
    scene = _Scene(backend, precision, Layer(2, 1, block_size=16), [37, 9])
    chunks = [
        scene.attend((0, 0, 17)),
        scene.attend((1, 0, 8), (0, 17, 36))[8:],
        scene.attend((1, 8, 9), (0, 36, 37))[1:],
    ]
    return [whole, np.concatenate(chunks)]


def _long_in_parts(backend: Backend, precision: Precision) -> list[np.ndarray]:
    results = []
    for block_size, edges in ((128, [510, 514]), (16, [510, 511, 512, 513, 514])):
        scene = _Scene(backend, precision, Layer(2, 1, head_dim=8, block_size=block_size), [514])
        scene.write([(0, 0, 510)])
        results.append(np.concatenate([scene.attend((0, start, end)) for start, end in pairwise(edges)]))
    return results
