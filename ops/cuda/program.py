"""Where an operation's buffers and launches go: straight to the GPU, or into the graphs of a step."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..batch import Batch
from ..workspace import Workspace
from .launch import Launch
from .memory import Memory, empty, room_on, stored
from .tensors import INT32, Count, Pointer, Rows


class DeviceBatch:
    """A `Batch`'s twin on the device."""

    def __init__(self, memory: Memory, batch: Batch) -> None:
        self.capacity = capacity = batch.capacity
        self.words = empty(memory, INT32, batch.buffer.size)
        sections = ("counts", "tokens", "spans", "picks", "heap")
        counts, self.tokens, self.spans, self.picks, self.heap = (self.words.plus(batch.offsets[s]) for s in sections)
        word = {name: counts.plus(number) for number, name in enumerate(batch.counts.dtype.names or ())}
        self.token_count = Count(word["tokens"], capacity.tokens, partial(min, capacity.tokens))
        self.span_count = Count(word["spans"], capacity.spans, partial(min, capacity.spans))
        self.pick_count = Count(word["picks"], capacity.picks, partial(min, capacity.picks))


class Bound(NamedTuple):
    """A launch whose kernel is loaded."""

    operation: str
    queue: Callable[[int], None]
    launch: Launch  # keeps the buffers alive


class Stopwatch:
    """While it is on, launches run one by one and are waited for."""

    def __init__(self) -> None:
        self.on = False
        self.seconds: dict[str, float] = defaultdict(float)

    def run(self, memory: Memory, bound: Bound) -> None:
        memory.synchronize()
        start = perf_counter()
        bound.queue(memory.stream())
        memory.synchronize()
        self.seconds[bound.operation] += perf_counter() - start


class Program:
    """Runs each operation at once, in buffers of its own."""

    def __init__(self, memory: Memory, stopwatch: Stopwatch) -> None:
        self.memory = memory
        self._stopwatch = stopwatch

    def allocate(self, dtype: np.dtype, elements: int) -> Pointer:
        return empty(self.memory, dtype, elements)

    def rows(self, count: Count, width: int, dtype: np.dtype) -> Rows:
        return Rows(self.allocate(dtype, count.limit * width), count, width)

    def fixed_count(self, rows: int) -> Count:
        return Count(stored(self.memory, np.array([rows]), INT32), rows, lambda tokens: rows)

    def add(self, operation: str, count: Count, launch: Callable[[int], Launch | None]) -> None:
        """`launch` says what to run, if anything, when at most so many of `count`'s rows are live."""
        if bound := self._bind_for(operation, launch, count.limit):
            self.run(bound)

    def run(self, bound: Bound) -> None:
        if self._stopwatch.on:
            self._stopwatch.run(self.memory, bound)
        else:
            bound.queue(self.memory.stream())

    def bind(self, operation: str, launch: Launch) -> Bound:
        with room_on(self.memory):
            return Bound(operation, self.memory.bind(launch), launch)

    def _bind_for(self, operation: str, launch: Callable[[int], Launch | None], rows: int) -> Bound | None:
        return self.bind(operation, made) if rows and (made := launch(rows)) else None


class Recording(Program):
    """Collects a step's launches for each padded size, then replays them as graphs.

    Padding only sizes the grids. Programs read the live counts and leave at once if they have no row, so there are no
    padding rows to compute or to write anywhere.
    """

    def __init__(self, memory: Memory, stopwatch: Stopwatch, most_tokens: int) -> None:
        super().__init__(memory, stopwatch)
        self._sizes = padded_sizes(most_tokens)
        self._launches: list[list[Bound]] = [[] for _ in self._sizes]
        self._graphs: list[Callable[[], None]] = []
        self._workspace = Workspace(memory.allocate)

    def allocate(self, dtype: np.dtype, elements: int) -> Pointer:
        with room_on(self.memory):
            return Pointer(self._workspace.lease(max(elements, 1) * dtype.itemsize), dtype)

    def add(self, operation: str, count: Count, launch: Callable[[int], Launch | None]) -> None:
        bind = cache(partial(self._bind_for, operation, launch))
        for size, launches in zip(self._sizes, self._launches, strict=True):
            if bound := bind(count.most(size)):
                launches.append(bound)

    def finish(self) -> None:
        with room_on(self.memory):
            self._graphs = [self.memory.record(partial(_queue, self.memory, launches)) for launches in self._launches]

    def replay(self, tokens: int) -> None:
        size = bisect_left(self._sizes, tokens)
        if self._stopwatch.on:
            for bound in self._launches[size]:
                self.run(bound)
        else:
            self._graphs[size]()


def padded_sizes(most_tokens: int) -> list[int]:
    """1, 2, 4 and so on, then `most_tokens`."""
    return [1 << bits for bits in range((most_tokens - 1).bit_length())] + [most_tokens]


def _queue(memory: Memory, launches: list[Bound]) -> None:
    stream = memory.stream()
    for bound in launches:
        bound.queue(stream)
