"""The half of the CUDA backend that captures steps and runs them."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from ..backend import Step
from ..batch import Batch
from ..sampling import Picks
from .memory import Memory
from .program import DeviceBatch, Program, Recording, Stopwatch
from .sampling import Sampling
from .tensors import FLOAT32, Rows


class Steps:
    """Operations add their launches to `_program`, which is a recording while a step is captured."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._stopwatch = Stopwatch()
        self._program = Program(self._memory, self._stopwatch)
        self._batches: WeakKeyDictionary[Batch, DeviceBatch] = WeakKeyDictionary()
        self._samplings: WeakKeyDictionary[Rows, Sampling] = WeakKeyDictionary()

    def capture(self, batch: Batch, forward: Callable[[], Rows | None]) -> Step:
        if batch not in self._batches:
            self._batches[batch] = DeviceBatch(self._memory, batch)
        memory, words = self._memory, self._batches[batch].words.lease.buffer
        immediate, recording = self._program, Recording(memory, self._stopwatch, batch.capacity.tokens)
        self._program = recording
        try:
            result = forward()
        finally:
            self._program = immediate
        recording.finish()

        def step() -> Rows | None:
            memory.upload(words, batch.used.view(np.uint8))
            recording.replay(batch.count("tokens"))
            return result

        return step

    def sample(self, logits: Rows, batch: Batch) -> Picks:
        if logits.start.dtype != FLOAT32:
            raise ValueError(f"sample needs float32 logits, not {logits.start.dtype}")
        if logits not in self._samplings:
            self._samplings[logits] = Sampling(self._program, logits.data, logits.width, self._batches[batch])
        return self._samplings[logits](batch.count("picks"))

    def time_kernels(self, enabled: bool) -> None:
        self._stopwatch.on = enabled
        self._stopwatch.seconds.clear()

    def kernel_seconds(self) -> dict[str, float]:
        return dict(self._stopwatch.seconds)
