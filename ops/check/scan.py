"""Checks of recurrent layers. Every slot of state that can be written starts full of NaN."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ..backend import Backend, Precision
from ..batch import NULL_BLOCK, NULL_SLOT, Batch, Capacity, Recurrence, Span
from ..scan import ScanShape, ScanWeights
from .case import FLOAT32, Case, normal, promise, twin

_NAN_TOKEN = 0
_TOKENS, _LENGTH, _SLOTS = 41, 12, 5
_AWKWARD = ScanShape(key_heads=2, key_dim=24, value_heads=4, value_dim=20, taps=4)
_USUAL = ScanShape(key_heads=1, key_dim=128, value_heads=2, value_dim=128, taps=4)
_MAMBA = ScanShape(key_heads=2, key_dim=24, value_heads=6, value_dim=40, taps=4, rule="mamba")
_CONVOLUTION = ScanShape(key_heads=2, key_dim=0, value_heads=2, value_dim=44, taps=3, rule="convolution")
_FIRST, _SECOND, _THIRD = np.random.default_rng(0).integers(1, _TOKENS, (3, _LENGTH)).tolist()


def cases() -> Iterator[Case]:
    yield twin("scan", "4 heads of 24 × 20 on 2", _in_steps, FLOAT32, shape=_AWKWARD)
    yield twin("scan", "2 heads of 128 × 128 on 1", _in_steps, FLOAT32, shape=_USUAL)
    yield twin("scan", "3 heads of 8 × 8, 2 taps", _in_steps, FLOAT32, shape=ScanShape(3, 8, 3, 8, taps=2))
    yield promise("scan", "whole, in chunks and in company", partial(_in_chunks, shape=_USUAL), FLOAT32)
    yield promise("scan", "from a snapshot, and after a draft", partial(_resumed, shape=_AWKWARD), FLOAT32)
    for name, shape in (("Mamba-2", _MAMBA), ("a convolution alone", _CONVOLUTION)):
        yield twin("scan", name, _in_steps, FLOAT32, shape=shape)
        yield promise("scan", f"{name}, in chunks", partial(_in_chunks, shape=shape), FLOAT32)
        yield promise("scan", f"{name}, resumed", partial(_resumed, shape=shape), FLOAT32)


def _span(
    tokens: Sequence[int],
    start: int,
    end: int,
    state_from: int = NULL_SLOT,
    to: tuple[int, int] = (NULL_SLOT, 0),
    snapshot: tuple[int, int] = (NULL_SLOT, 0),
) -> Span:
    """`to` and `snapshot` are each a slot, and the position up to which it is to hold the state."""
    return Span(tokens, start, end, [NULL_BLOCK], recurrence=Recurrence(state_from, *to, *snapshot))


class _Scene:
    """One recurrent layer. A token's row of `x` is its embedding."""

    def __init__(self, backend: Backend, shape: ScanShape) -> None:
        rows = normal(0, _TOKENS, shape.inputs)
        rows[_NAN_TOKEN] = np.nan
        rate, bias = np.square(normal(1, shape.value_heads)) / 4 + 0.05, normal(2, shape.value_heads)
        rate[0], bias[0] = 1e-3, 100  # a plain softplus overflows
        table = backend.load_linear(rows, FLOAT32)
        convolution, skip = normal(3, shape.channels, shape.taps) / 2, normal(5, shape.value_heads)
        weights = ScanWeights.of(shape, convolution, normal(4, shape.channels) / 2, rate, bias, skip)
        layer = backend.load_scan(shape, weights)
        state, batch = backend.new_state(_SLOTS, shape), Batch(Capacity(20, _SLOTS, 1, 16, 16, _TOKENS))
        self._backend, self._batch = backend, batch
        self._step = backend.capture(batch, lambda: backend.scan(backend.embed(table, batch), layer, state, batch))
        self.scan(*(_span([_NAN_TOKEN], 0, 1, to=(slot, 1)) for slot in range(1, _SLOTS)))
        self.scan(_span([_NAN_TOKEN], 0, 1, to=(NULL_SLOT, 1), snapshot=(NULL_SLOT, 1)))

    def scan(self, *spans: Span) -> np.ndarray:
        self._batch.fill(spans)
        return self._backend.get(self._step())


def _in_steps(backend: Backend, precision: Precision, shape: ScanShape) -> np.ndarray:
    """Prompts; then a draft, a decode and a prefix hit; then each of them goes on from what it stored."""
    scene = _Scene(backend, shape)
    steps = [
        [_span(_SECOND, 0, 1, to=(2, 1)), _span(_FIRST, 0, 6, to=(1, 6), snapshot=(3, 2)), _span(_THIRD, 0, 2)],
        [_span(_FIRST, 6, 9, 1, to=(1, 7)), _span(_SECOND, 1, 2, 2, to=(2, 2)), _span(_THIRD, 2, 4, 3, to=(4, 4))],
        [_span(_FIRST, 7, 8, 1), _span(_SECOND, 2, 3, 2), _span(_THIRD, 4, 5, 4), _span(_SECOND, 2, 3, 3)],
    ]
    return np.concatenate([scene.scan(*spans) for spans in steps])


def _in_chunks(backend: Backend, precision: Precision, shape: ScanShape) -> list[np.ndarray]:
    scene = _Scene(backend, shape)
    chunks = [
        scene.scan(_span(_FIRST, 0, 2, to=(1, 2))),  # fewer tokens than the convolution remembers
        scene.scan(_span(_SECOND, 0, 3, to=(2, 3)), _span(_FIRST, 2, 8, 1, to=(3, 8)))[3:],
        scene.scan(_span(_SECOND, 3, 4, 2, to=(2, 4)), _span(_FIRST, 8, 9, 3, to=(3, 9)))[1:],
    ]
    return [scene.scan(_span(_FIRST, 0, 9)), np.concatenate(chunks)]


def _resumed(backend: Backend, precision: Precision, shape: ScanShape) -> list[np.ndarray]:
    """The last tokens: after a snapshot, a state that stopped short of a wrong draft, and a snapshot beside it."""
    scene = _Scene(backend, shape)
    whole = scene.scan(_span(_FIRST, 0, 10, to=(1, 10), snapshot=(2, 4)))
    scene.scan(_span(_FIRST[:7] + _SECOND[7:], 4, 10, 2, to=(3, 7), snapshot=(4, 7)))
    return [whole[-3:], *(scene.scan(_span(_FIRST, start, 10, slot))[-3:] for start, slot in ((4, 2), (7, 3), (7, 4)))]
