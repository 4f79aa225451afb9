"""The half of the CUDA backend that captures steps and runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from ..backend import BlockCopy, Pending, Step
from ..batch import Batch
from ..sampling import Picks
from .attention.cache import Cache
from .block_copy import capture_copy
from .memory import Memory
from .program import DeviceBatch, Program, Recording, Stopwatch
from .sampling import Sampling, feed, new_results, picks_of, result_words
from .tensors import FLOAT32, Rows, Table


class Steps:
    """Operations add their launches to `_program`. It runs them at once, or records them while a step is captured."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self.gpu = memory, memory.gpu
        self._stopwatch = Stopwatch()
        self._program = Program(self._memory, self._stopwatch)
        self._batches: WeakKeyDictionary[Batch, DeviceBatch] = WeakKeyDictionary()
        self._samplings: WeakKeyDictionary[Rows, Sampling] = WeakKeyDictionary()

    def capture(self, batch: Batch, forward: Callable[[], Rows | None]) -> Step:
        words = self._on_device(batch).words.lease.buffer
        with self._recording(batch) as recording:
            result = forward()

        def step() -> Rows | None:
            self._memory.upload(words, batch.used.view(np.uint8))
            recording.replay(batch.count("tokens"))
            return result

        return step

    def capture_queued(self, batch: Batch, forward: Callable[[], Rows]) -> Callable[[], Pending]:
        on_device = self._on_device(batch)
        results = new_results(self._program, on_device)  # not from the step's workspace: the next step reads it
        with self._recording(batch) as recording:
            feed(recording, results, on_device)
            logits = _checked(forward())
            Sampling(recording, logits.data, logits.width, on_device, results).record()

        def step() -> Pending:
            shape = batch.count("picks"), batch.most_candidates
            wait = self._memory.enqueue(
                on_device.words.lease.buffer,
                batch.used.view(np.uint8),
                partial(recording.replay, batch.count("tokens")),
                results.lease.buffer,
                4 * result_words(*shape),
            )

            def pending() -> tuple[Picks, float]:
                data, seconds = wait()
                return picks_of(data, *shape), seconds

            return pending

        return step

    def capture_copy(self, caches: Sequence[Cache | Table], block_size: int, most: int) -> BlockCopy:
        return capture_copy(Recording(self._memory, self._stopwatch, 1), caches, block_size, most)

    def sample(self, logits: Rows, batch: Batch) -> Picks:
        _checked(logits)
        if logits not in self._samplings:
            self._samplings[logits] = Sampling(self._program, logits.data, logits.width, self._batches[batch])
        return self._samplings[logits](batch.count("picks"), batch.most_candidates)

    def time_kernels(self, enabled: bool) -> None:
        self._stopwatch.on = enabled
        self._stopwatch.seconds.clear()

    def kernel_seconds(self) -> dict[str, float]:
        return dict(self._stopwatch.seconds)

    def _on_device(self, batch: Batch) -> DeviceBatch:
        if batch not in self._batches:
            self._batches[batch] = DeviceBatch(self._memory, batch)
        return self._batches[batch]

    @contextmanager
    def _recording(self, batch: Batch) -> Iterator[Recording]:
        immediate, recording = self._program, Recording(self._memory, self._stopwatch, batch.capacity.tokens)
        self._program = recording
        try:
            yield recording
        finally:
            self._program = immediate
        recording.finish()


def _checked(logits: Rows) -> Rows:
    if logits.start.dtype != FLOAT32:
        raise ValueError(f"sample needs float32 logits, not {logits.start.dtype}")
    return logits
