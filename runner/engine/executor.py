"""Runs spans through one model: one flat batch, one forward pass, sampled on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...models.embedders.embedder import EmbeddingModel
from ...models.model import Model
from ...models.vision.tile import Tile
from ...ops import Backend, Batch, Capacity, Pending, Picks, Span, Step
from .profiler import Profiler

_EMPTY = np.empty(0)


class StepOutput(NamedTuple):
    """What a step gives for each of its picks: a sampled token or, from an embedding model, a vector."""

    picks: Picks = Picks(*[_EMPTY] * len(Picks._fields))
    vectors: np.ndarray = _EMPTY  # [picks, width]


PendingStep = Callable[[], tuple[StepOutput, float]]  # waits for a step, and gives the device's seconds too


class Executor:
    """A model with its KV cache and its captured step. The target model has one, and so has each draft model."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        capacity: Capacity,
        num_blocks: int,
        profiler: Profiler | None = None,
        window_blocks: int = 0,
        slots: int = 0,
        copies: bool = False,
    ) -> None:
        """Blocks 1 to `num_blocks` are for sequences, and 0 is the null block. Likewise for windows and state slots.

        `copy` works only with `copies`.
        """
        self.seconds = 0.0  # that the device took for the last step collected, without the encoder
        self._phase = (profiler or Profiler(backend)).phase
        self._batch, self._tower = Batch(capacity), model.tower
        self._latest: PendingStep | None = None
        if backend.info.preallocates:  # or a cache could be cut from a dropped step's buffer, and strand the rest of it
            backend.free_memory()
        windows = window_blocks + 1 if window_blocks else None
        caches = model.new_caches(num_blocks + 1, capacity.block_size, windows, slots + 1)
        self._copiers = [
            backend.capture_copy(paged, capacity.block_size, capacity.spans) if copies and paged else None
            for paged in (model.paged(caches, windowed=False), model.paged(caches, windowed=True))
        ]
        forward = partial(model.forward, self._batch, caches)
        pools = isinstance(model, EmbeddingModel)
        self.queues = backend.info.queues and not pools  # whether `submit` returns before its step has run
        if pools:
            self._start = partial(_start_pooled, backend, backend.capture(self._batch, forward))
        else:
            self._start = partial(_start_sampled, backend.capture_queued(self._batch, forward))
        if model.encoder:
            self._encode = backend.capture(self._batch, partial(model.encoder.encode, self._batch, caches))

    def copy(self, blocks: Sequence[tuple[int, int]], window_blocks: Sequence[tuple[int, int]]) -> None:
        """Copy blocks, each from a source to a target, before the step that goes on writing them."""
        with self._phase("forward"):
            for copy, pairs in zip(self._copiers, (blocks, window_blocks), strict=True):
                if copy and pairs:
                    copy(pairs)

    def encode(self, spans: Sequence[Span]) -> None:
        """Run an encoder-decoder's encoder on whole inputs, before the step that attends to them."""
        with self._phase("prepare"):
            self._batch.fill(spans)
        with self._phase("forward"):
            self._encode()

    def encode_tiles(self, tiles: Sequence[tuple[Tile, np.ndarray]]) -> None:
        """Run the vision tower, before the step that gathers the tiles' rows from these slots."""
        assert self._tower, "only a model with a tower takes requests with tiles"
        with self._phase("forward"):
            self._tower.encode(tiles)

    def submit(self, spans: Sequence[Span]) -> PendingStep:
        """Start a step. If the executor `queues`, one earlier step may still be uncollected."""
        with self._phase("prepare"):
            self._batch.fill(spans)
        with self._phase("forward"):
            self._latest = self._start()
        return self._latest

    def collect(self, pending: PendingStep) -> StepOutput:
        with self._phase("sample"):
            output, self.seconds = pending()
        if pending is not self._latest:  # the batch holds the next step, which was planned without these tokens
            self._batch.feed(output.picks.tokens)
        return output

    def execute(self, spans: Sequence[Span]) -> Picks:
        """Run a step, and wait for its tokens."""
        return self.collect(self.submit(spans)).picks


def _start_sampled(start: Callable[[], Pending]) -> PendingStep:
    pending = start()

    def wait() -> tuple[StepOutput, float]:
        picks, seconds = pending()
        return StepOutput(picks), seconds

    return wait


def _start_pooled(backend: Backend, forward: Step) -> PendingStep:
    start = perf_counter()
    output = StepOutput(vectors=backend.get(forward()))
    return lambda: (output, perf_counter() - start)
