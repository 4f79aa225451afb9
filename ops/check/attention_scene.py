"""One attention layer with some sequences in its KV cache, on which the checks of attention run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backend import Attention, Backend, Linear, Precision, Rows
from ..batch import NULL_BLOCK, Batch, Capacity, Span
from .case import FLOAT32, normal

_NAN_TOKEN = 0
_VOCABULARY = 97
_SINKS = (7, 1, -1, 100, -100, 0)  # the first rivals a thousand keys, and 100 overflows an exp that is not shifted

Part = tuple[int, int, int]  # a sequence's number, and the start and end of its span


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 24
    block_size: int = 16
    rotated: int | None = None  # how many of each head's elements RoPE turns; None: all
    head_norms: bool = False
    causal: bool = True
    window: int | None = None
    window_table: bool = False  # the cache is a windowed one
    bias: bool = False
    cross: bool = False
    latent: bool = False
    shared: bool = False  # it makes only queries, and reads the keys and values that another layer has cached
    cap: float | None = None
    sinks: bool = False
    axes: bool = False  # each pair turns by one of three coordinates, which in every other span are just an offset
    groups: tuple[tuple[int, int], ...] = ()  # of positions, in each span that has room for them


class Scene:
    """A token's row of `qkv` is its embedding. The cache starts full of NaN, its null block included.

    The sequences begin with the same `prefix` tokens, and share the blocks that these fill.
    """

    def __init__(
        self, backend: Backend, precision: Precision, layer: Layer, lengths: Sequence[int], prefix: int = 0
    ) -> None:
        self._backend, self._layer, size = backend, layer, layer.block_size
        self._encoded = len(lengths) if layer.cross else 0  # so many encoder inputs follow the sequences
        lengths = [*lengths, *(5 + 18 * number for number in range(self._encoded))]
        drawn = [np.random.default_rng(n).integers(1, _VOCABULARY, end).tolist() for n, end in enumerate(lengths)]
        self._tokens = [drawn[0][:prefix] + tokens[prefix:] for tokens in drawn]
        counts = [prefix // size, *(-(-length // size) - prefix // size for length in lengths)]
        order = 1 + np.random.default_rng(0).permutation(sum(counts))
        shared, *tails = (table.tolist() for table in np.split(order, np.cumsum(counts)[:-1]))
        self._tables = [shared + tail for tail in tails]
        blocks, slots = len(order) + 1, (len(order) + 1) * size
        self._batch = batch = Batch(
            Capacity(slots, len(lengths), 1, slots, size, _VOCABULARY, layer.axes or bool(layer.groups))
        )
        self._cache = backend.new_cache(
            blocks, size, layer.kv_heads, layer.head_dim, precision, windowed=layer.window_table, latent=layer.latent
        )
        self._load(slots)

        self._write, self._attend = backend.capture(batch, self._cache_only), backend.capture(batch, self._forward)
        batch.fill([Span([_NAN_TOKEN] * slots, 0, slots, range(blocks))])
        self._write()
        self.write((0, 0, len(shared) * size))
        self.write(*((number, 0, lengths[number]) for number in range(len(lengths) - self._encoded, len(lengths))))

    def write(self, *parts: Part) -> None:
        """Cache the keys and values of each part that is not empty."""
        if spans := [self._span(number, start, end) for number, start, end in parts if start < end]:
            self._batch.fill(spans)
            self._write()

    def attend(self, *parts: Part) -> np.ndarray:
        self._batch.fill([self._span(*part) for part in parts])
        return self._backend.get(self._attend())

    def queries(self, *parts: Part) -> np.ndarray:
        step = self._backend.capture(self._batch, self._queries)
        self._batch.fill([self._span(*part) for part in parts])
        return self._backend.get(step())

    def _load(self, positions: int) -> None:
        backend, layer = self._backend, self._layer
        qkv = normal(0, _VOCABULARY, (layer.heads + (1 if layer.latent else 2) * layer.kv_heads) * layer.head_dim)
        qkv[_NAN_TOKEN] = np.nan
        parts = qkv, *np.split(qkv, [layer.heads * layer.head_dim], axis=1)
        self._qkv, self._q, self._kv = (backend.load_linear(part, FLOAT32) for part in parts)
        half = (layer.head_dim if layer.rotated is None else layer.rotated) // 2
        angles = np.arange(positions)[:, None] * np.geomspace(1, 0.01, half)
        self._rope = backend.load_table(np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)) if half else None
        self._axes = backend.load_table(np.arange(half)[None] * 5 // 2 % 3) if layer.axes else None
        query, key = (backend.load_norm(1 + normal(seed, layer.head_dim) / 4, 1e-6, FLOAT32) for seed in (1, 2))
        self._norms = (query, key) if layer.head_norms else None
        bias = backend.load_table(normal(3, layer.heads, 13)) if layer.bias else None
        sinks = backend.load_table(np.array([_SINKS[: layer.heads]], np.float32)) if layer.sinks else None
        scale = layer.head_dim**-0.5
        self._attention = Attention(
            scale, layer.causal, layer.window, bias, layer.cross, layer.cap, sinks, bool(layer.groups)
        )

    def _rotated(self, table: Linear, queries_only: bool = False) -> Rows:
        rows = self._backend.embed(table, self._batch)
        settings = (self._rope, self._norms, queries_only, self._axes)
        return self._backend.rotate_and_cache(rows, self._cache, self._batch, *settings)

    def _cache_only(self) -> None:
        self._rotated(self._kv)

    def _queries(self) -> Rows:
        if self._layer.cross:
            return self._backend.embed(self._q, self._batch)
        if self._layer.shared:
            self._cache_only()
            return self._rotated(self._q, queries_only=True)
        return self._rotated(self._qkv)

    def _forward(self) -> Rows:
        return self._backend.attend(self._queries(), self._cache, self._batch, self._attention)

    def _span(self, number: int, start: int, end: int) -> Span:
        span, layer = Span(self._tokens[number], start, end, self._tables[number]), self._layer
        if number < self._encoded:
            span.source_blocks = self._tables[self._encoded + number]
            span.source_length = len(self._tokens[self._encoded + number])
        if layer.axes and number % 2:
            span.coordinate_offset = 1
        elif layer.axes:
            span.coordinates = np.arange(start, end)[:, None] // [1, 2, 3] % [5, 7, 11]
        if layer.groups:
            span.groups = np.zeros((end - start, 2), np.int32)
            for first, last in layer.groups:
                if start <= first and last <= end:
                    span.groups[first - start : last - start] = first, last
        if layer.window and layer.window_table:  # blocks that the window has passed are null, or another sequence's
            passed = max(start + 1 - layer.window, 0) // layer.block_size
            stale = [self._tables[number - 1][-1] if place % 2 else NULL_BLOCK for place in range(passed)]
            span.blocks, span.window_blocks = [NULL_BLOCK] * len(span.blocks), [*stale, *span.blocks[passed:]]
        return span
