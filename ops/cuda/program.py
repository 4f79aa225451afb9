"""Where an operation's buffers and launches go: straight to the GPU, or into the graphs of a step."""

import weakref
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
from .memory import Memory, empty, needing_room, stored
from .tensors import INT32, Count, Pointer, Rows

Launcher = Callable[[int], Launch | None]


class DeviceBatch:
    """A `Batch`'s copy on the device."""

    def __init__(self, memory: Memory, batch: Batch) -> None:
        self.capacity = capacity = batch.capacity
        self.words = empty(memory, INT32, batch.buffer.size)
        sections = ("counts", "tokens", "spans", "picks", "heap")
        counts, self.tokens, self.spans, self.picks, self.heap = (self.words.plus(batch.offsets[s]) for s in sections)
        word = {name: counts.plus(number) for number, name in enumerate(batch.counts.dtype.names or ())}
        self.token_count = Count(word["tokens"], capacity.tokens, partial(min, capacity.tokens))
        self.span_count = Count(word["spans"], capacity.spans, partial(min, capacity.spans))
        self.pick_count = Count(word["picks"], capacity.picks, partial(min, capacity.picks))

    @classmethod
    def holding(cls, memory: Memory, batch: Batch) -> "DeviceBatch":
        """A new copy, with the batch's present contents uploaded."""
        copy = cls(memory, batch)
        memory.upload(copy.words.lease.buffer, batch.used.view(np.uint8))
        return copy


class Bound(NamedTuple):
    """A launch whose kernel is loaded."""

    operation: str
    queue: Callable[[int], None]
    launch: Launch  # keeps the buffers alive


class _Replacement(NamedTuple):
    """A fusion that waits to see whether the model drops the rows that it leaves unwritten."""

    since: int
    bounds: list[Bound | None]  # for each padded size
    unwritten: weakref.ref | None


class Stopwatch:
    """Times operations. While it is on, launches run one by one and are waited for."""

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
        self.added = 0  # how many times `add` has been called
        self.latest: object = None  # the last `add`'s note, by which `fusions` recognizes what it may replace

    def allocate(self, dtype: np.dtype, elements: int) -> Pointer:
        return empty(self.memory, dtype, elements)

    def rows(self, count: Count, width: int, dtype: np.dtype) -> Rows:
        return Rows(self.allocate(dtype, count.limit * width), count, width)

    def fixed_count(self, rows: int) -> Count:
        return Count(stored(self.memory, np.array([rows]), INT32), rows, lambda tokens: rows)

    def add(self, operation: str, count: Count, launch: Launcher, note: object = None) -> None:
        """Add an operation. `launch(n)` says what to run, if anything, when at most n of `count`'s rows are live."""
        if bound := self._bind_for(operation, launch, count.limit):
            self.run(bound)

    def replace(self, since: int, operation: str, count: Count, launch: Launcher, skips: Rows | None = None) -> None:
        """Fuse: at each size for which `launch` gives a launch, run it in place of all added since `added` was `since`.

        `skips` are intermediate rows that the fused launch does not write. If the model still holds them at the next
        operation, nothing is replaced.
        """
        raise NotImplementedError("Launches that have run cannot be replaced")

    def run(self, bound: Bound) -> None:
        if self._stopwatch.on:
            self._stopwatch.run(self.memory, bound)
        else:
            bound.queue(self.memory.stream())

    def bind(self, operation: str, launch: Launch) -> Bound:
        with needing_room():
            return Bound(operation, self.memory.bind(launch), launch)

    def _bind_for(self, operation: str, launch: Launcher, rows: int) -> Bound | None:
        return self.bind(operation, made) if rows and (made := launch(rows)) else None


class Recording(Program):
    """Collects a step's launches for each padded size, then replays them as graphs.

    Padding only sizes the grids. Programs read the live counts and leave at once if they have no row, so there are no
    padding rows to compute or to write anywhere.
    """

    def __init__(self, memory: Memory, stopwatch: Stopwatch, most_tokens: int) -> None:
        super().__init__(memory, stopwatch)
        self._sizes = padded_sizes(most_tokens)
        self._launches: list[list[tuple[int, Bound]]] = [[] for _ in self._sizes]  # each with its `added`
        self._replacement: _Replacement | None = None
        self._graphs: list[Callable[[], None]] = []
        self._workspace = Workspace(memory.allocate)

    def allocate(self, dtype: np.dtype, elements: int) -> Pointer:
        with needing_room():
            return Pointer(self._workspace.lease(max(elements, 1) * dtype.itemsize), dtype)

    def add(self, operation: str, count: Count, launch: Launcher, note: object = None) -> None:
        self._settle()
        for launches, bound in zip(self._launches, self._bind_sizes(operation, count, launch), strict=True):
            if bound:
                launches.append((self.added, bound))
        self.added, self.latest = self.added + 1, note

    def replace(self, since: int, operation: str, count: Count, launch: Launcher, skips: Rows | None = None) -> None:
        self._settle()
        unwritten = weakref.ref(skips.start.lease) if skips else None
        self._replacement = _Replacement(since, self._bind_sizes(operation, count, launch), unwritten)

    def _bind_sizes(self, operation: str, count: Count, launch: Launcher) -> list[Bound | None]:
        bind = cache(partial(self._bind_for, operation, launch))
        return [bind(count.most(size)) for size in self._sizes]

    def _settle(self) -> None:
        change, self._replacement = self._replacement, None
        if change and not (change.unwritten and change.unwritten()):
            for launches, bound in zip(self._launches, change.bounds, strict=True):
                if bound:
                    while launches and launches[-1][0] >= change.since:
                        launches.pop()
                    launches.append((self.added - 1, bound))

    def launches(self, size: int) -> list[Bound]:
        """The launches for the padded size with this index."""
        self._settle()
        return [bound for _, bound in self._launches[size]]

    def finish(self) -> None:
        self.latest = None
        with needing_room():
            lists = map(self.launches, range(len(self._sizes)))
            self._graphs = [self.memory.record(partial(_queue, self.memory, launches)) for launches in lists]

    def replay(self, tokens: int) -> None:
        size = bisect_left(self._sizes, tokens)
        if self._stopwatch.on:
            for bound in self.launches(size):
                self.run(bound)
        else:
            self._graphs[size]()


def padded_sizes(most_tokens: int) -> list[int]:
    """1, 2, 4 and so on, then `most_tokens`. From 128 on, also the sizes halfway between, for better tiles."""
    powers = [1 << bits for bits in range((most_tokens - 1).bit_length())]
    return sorted([*powers, *(3 * size // 2 for size in powers if 128 <= size < 2 * most_tokens / 3), most_tokens])


def _queue(memory: Memory, launches: list[Bound]) -> None:
    stream = memory.stream()
    for bound in launches:
        bound.queue(stream)
