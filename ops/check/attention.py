"""Checks of RoPE, attention, and the KV cache in each of its forms: plain, windowed, latent, shared and 8-bit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TypeAlias, get_args

import numpy as np

from ..backend import Attention, Backend, CacheRounding, Precision, Rows
from ..batch import Batch, Capacity, Span
from .attention_scene import Layer, Part, Scene
from .case import BFLOAT16, FLOAT32, Case, normal, promise, run_steps, twin

Spans: TypeAlias = list[tuple[int, int]]  # for each sequence, how many of its tokens are cached, and how many are new

_MIXED, _LATE, _FEW = [(0, 19), (37, 1), (14, 5)], [(0, 19), (70, 1), (30, 5)], [(14, 5), (2, 1)]
_CROSS = Layer(heads=2, rotated=0, causal=False, cross=True)
_LONG = Layer(2, 1, head_dim=8, block_size=128, sinks=True)
_WINDOWED = Layer(rotated=8, window=11, window_table=True)
_IMAGES = Layer(groups=((2, 9), (20, 65), (65, 69)))
_PATCH_WINDOWS = Layer(2, 2, 40, causal=False, axes=True, groups=((0, 16), (16, 20), (20, 84), (84, 90)))
_WIDE_LATENT = Layer(3, 1, 576, rotated=64, latent=True)


def cases() -> Iterator[Case]:
    yield from _against_the_reference()
    yield from _promises()
    yield from _in_8_bit_caches()


def _against_the_reference() -> Iterator[Case]:
    in_both_dtypes: list[tuple[str, Layer, Spans]] = [
        ("decoding, 3 heads of 64 on 1", Layer(heads=3, kv_heads=1, head_dim=64), [(16, 1), (0, 1), (31, 1), (70, 1)]),
        ("a prompt, a decode and a draft", Layer(), _MIXED),
        ("normed heads of 128", Layer(2, 1, head_dim=128, block_size=32, head_norms=True), [(30, 7)]),
        ("a window", Layer(window=11), _LATE),
        ("a bias, no rotation", Layer(rotated=0, bias=True), _MIXED),
        ("not causal, with a bias", Layer(heads=2, rotated=0, bias=True, causal=False), [(0, 21), (0, 1), (0, 7)]),
        ("not causal, with a window", Layer(2, 2, causal=False, window=9), [(0, 75), (0, 1), (0, 7)]),
        ("groups that attend both ways", _IMAGES, [(0, 75), (69, 1), (14, 55)]),
        ("not causal, in groups, with three axes", _PATCH_WINDOWS, [(0, 90), (0, 20)]),
        ("cross", _CROSS, [(0, 3), (20, 1)]),
        ("a window table", _WINDOWED, _LATE),
        ("a cap and sinks", Layer(6, 2, rotated=8, cap=1.5, sinks=True), _LATE),
        ("normed heads of 256", Layer(4, 1, 256, rotated=64, head_norms=True), _FEW),
        ("normed heads of 512", Layer(2, 1, 512, head_norms=True), _FEW),
        ("a latent cache of 576", _WIDE_LATENT, _FEW),
    ]
    in_float32: list[tuple[str, Layer, Spans]] = [
        ("a first token, heads of 8", Layer(heads=2, head_dim=8), [(0, 1)]),
        ("across position 512", Layer(2, 1, head_dim=8, block_size=128), [(509, 7), (3, 1)]),
        ("a window across position 512", Layer(2, 1, head_dim=8, block_size=64, window=300), [(530, 1), (3, 1)]),
        ("decoding by a window table", replace(_WINDOWED, window=18), [(48, 1), (49, 1), (0, 1)]),
        ("another layer's windowed cache", replace(_WINDOWED, window=16, shared=True, head_norms=True), _LATE),
        ("sinks across position 1024", _LONG, [(1022, 4), (0, 1)]),
        ("sinks and a window, past position 512", replace(_LONG, window=128, window_table=True), [(700, 1), (3, 1)]),
        ("groups and a window table", replace(_IMAGES, window=11, window_table=True), [(0, 75), (14, 55)]),
        ("a group across position 512", Layer(2, 1, 8, 128, groups=((505, 520),)), [(500, 22), (3, 1)]),
        ("three axes, on a part of normed heads", Layer(rotated=12, head_norms=True, axes=True), _MIXED),
        ("a latent cache", Layer(5, 1, head_dim=40, rotated=8, latent=True), _LATE),
    ]
    for precision, scenes in ((FLOAT32, in_both_dtypes + in_float32), (BFLOAT16, in_both_dtypes)):
        for detail, layer, spans in scenes:
            yield twin("attend", detail, _attend, precision, layer=layer, spans=spans)
    sharing = partial(_attend, layer=Layer(), spans=[(140, 1), (133, 4), (150, 1)], prefix=130)
    yield twin("attend", "decodes and a draft after one prefix", sharing, BFLOAT16)
    yield twin("rotate_and_cache", "normed and rotated queries", _queries, FLOAT32)


def _promises() -> Iterator[Case]:
    narrow = replace(_WINDOWED, heads=2, kv_heads=1)
    for detail, layer, precision in (
        ("with a plain cache", Layer(2, 1), FLOAT32),
        ("with a plain cache", Layer(2, 1), BFLOAT16),
        ("with a window table, a cap and sinks", replace(narrow, cap=1.5, sinks=True), FLOAT32),
        ("with a window table and heads of 256", replace(narrow, head_dim=256, window=18), BFLOAT16),
        ("with groups and three axes", Layer(2, 1, axes=True, groups=((2, 17), (19, 34))), BFLOAT16),
        ("with a latent cache", Layer(3, 1, head_dim=40, rotated=8, latent=True), BFLOAT16),
    ):
        yield promise("attend", f"however split, {detail}", partial(_in_parts, layer=layer, start=0, end=37), precision)
    for detail, layer in (
        ("sinks", _LONG),
        ("sinks and a window table", replace(_LONG, window=600, window_table=True)),
    ):
        run = partial(_in_parts, layer=layer, start=1021, end=1027)
        yield promise("attend", f"across position 1024, with {detail}", run, BFLOAT16)
    yield promise("attend", "drafted and decoded across position 512", _drafted_and_decoded, BFLOAT16)
    yield promise("attend", "alone and in a crowd after one prefix, in every GPU tile", _crowd, BFLOAT16)


def _in_8_bit_caches() -> Iterator[Case]:
    """Attention's limit allows for a rotated key that lies between two bytes, and goes to either."""
    for rounding in get_args(CacheRounding):
        full, half = replace(FLOAT32, cache=rounding), replace(BFLOAT16, cache=rounding)
        yield twin("rotate_and_cache", f"the nearest values in an {rounding} cache", _stored_values, full)
        for detail, layer, spans, precision in (
            ("cross", _CROSS, [(0, 3), (20, 1)], half),
            ("a prompt, a decode and a draft", Layer(rotated=8), _LATE, full),
            ("a window table, a cap and sinks", replace(_WINDOWED, cap=1.5, sinks=True), _LATE, half),
            ("latent heads of 576", _WIDE_LATENT, _FEW, half),
        ):
            yield twin(
                "attend", f"{detail}, in an {rounding} cache", _attend, precision, 2e-2, layer=layer, spans=spans
            )
        run = partial(_in_parts, layer=replace(_WINDOWED, heads=2, kv_heads=1, window=18), start=0, end=37)
        yield promise("attend", f"however split, in an {rounding} cache", run, half)


def _cached(
    backend: Backend, precision: Precision, layer: Layer, spans: Spans, prefix: int
) -> tuple[Scene, list[Part]]:
    """A scene that holds each sequence's cached tokens, and the parts that are new."""
    scene = Scene(backend, precision, layer, [cached + new for cached, new in spans], prefix)
    scene.write(*((number, prefix - prefix % layer.block_size, cached) for number, (cached, _) in enumerate(spans)))
    return scene, [(number, cached, cached + new) for number, (cached, new) in enumerate(spans)]


def _attend(backend: Backend, precision: Precision, layer: Layer, spans: Spans, prefix: int = 0) -> np.ndarray:
    scene, parts = _cached(backend, precision, layer, spans, prefix)
    return scene.attend(*parts)


def _queries(backend: Backend, precision: Precision) -> np.ndarray:
    return Scene(backend, precision, Layer(head_norms=True), [6, 30]).queries((0, 0, 6), (1, 29, 30))


def _crowd(backend: Backend, precision: Precision) -> list[np.ndarray]:
    """So many sequences that a GPU gains by reading their prefix once. It ends inside the second segment of keys."""
    spans = [(700, 90), (1020, 7), *((700 + number, 1 + number % 3) for number in range(46))]
    scene, parts = _cached(backend, precision, Layer(16, 8, head_dim=128), spans, 700)
    return [np.concatenate([scene.attend(part) for part in parts]), scene.attend(*parts)]


def _in_parts(backend: Backend, precision: Precision, layer: Layer, start: int, end: int) -> list[np.ndarray]:
    """One span alone; then, in smaller blocks, as a chunk alone, a chunk beside another span, and a decoded token."""
    whole = _attend(backend, precision, replace(layer, block_size=128), [(start, end - start)])
    scene, middle = Scene(backend, precision, replace(layer, block_size=16), [end, 4]), (start + end) // 2 - 1
    scene.write((0, 0, start))
    chunks = [
        scene.attend((0, start, middle)),
        scene.attend((1, 0, 3), (0, middle, end - 1))[3:],
        scene.attend((1, 3, 4), (0, end - 1, end))[1:],
    ]
    return [whole, np.concatenate(chunks)]


def _drafted_and_decoded(backend: Backend, precision: Precision) -> list[np.ndarray]:
    results = []
    for block_size, edges in ((128, [510, 514]), (16, [510, 511, 512, 513, 514])):
        scene = Scene(backend, precision, Layer(2, 1, head_dim=8, block_size=block_size), [514])
        scene.write((0, 0, 510))
        results.append(np.concatenate([scene.attend((0, start, end)) for start, end in pairwise(edges)]))
    return results


def _stored_values(backend: Backend, precision: Precision) -> np.ndarray:
    """A first token sees only itself, so attention gives its value back. Heads differ in size, and one is all zeros."""
    tokens, head_dim = 12, 22
    sizes = np.geomspace(1e-6, 1e6, 2 * tokens, dtype=np.float32).reshape(tokens, 2, 1)
    noise = normal(1, tokens, 2, head_dim)
    qkv = np.concatenate([normal(0, tokens, 4, head_dim), noise * noise * noise * sizes], axis=1)
    qkv[0, 3:5] = 0
    table = backend.load_linear(qkv.reshape(tokens, -1), FLOAT32)
    batch = Batch(Capacity(tokens, tokens, 1, 16, 16, tokens))
    cache = backend.new_cache(1 + tokens, 16, 2, head_dim, precision)

    def forward() -> Rows:
        queries = backend.rotate_and_cache(backend.embed(table, batch), cache, batch)
        return backend.attend(queries, cache, batch, Attention(1.0))

    spans = [Span([token], 0, 1, [1 + token]) for token in range(tokens)]
    return run_steps(backend, batch, forward, spans)[0].reshape(tokens, 2, head_dim) / sizes
