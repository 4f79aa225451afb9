"""One autotuning run of a candidate kernel on made-up inputs (a probe), which gives its bits and its time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from sys import maxsize
from time import perf_counter
from typing import Any

import numpy as np

from ..errors import SetupError
from .launch import Extent, Launch, tiles
from .memory import Memory, empty, fetched, stored
from .program import Bound, Recording, Stopwatch
from .tensors import INT32, Count, Pointer, Rows

_BLOCK = 4096
_REPEATS, _REPLAYS = 6, 4
_EVICTING_WORDS = 1 << 18  # for each multiprocessor: more than its share of any GPU's L2 cache


class Trial(Recording):
    """Holds back the launches that are added to it. New buffers are full of NaN, so an unwritten output shows."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory, Stopwatch(), 1)
        self._sizes = [maxsize]  # one, in which every count is at its limit

    def allocate(self, dtype: np.dtype, elements: int) -> Pointer:
        words = tiles(elements * dtype.itemsize, 16) * 4
        out = empty(self.memory, INT32, words)
        self._over("poison", words, out=out, words=Extent(words)).queue(self.memory.stream())
        return replace(out, dtype=dtype)

    def noise(self, count: Count, width: int, dtype: np.dtype, seed: int = 0, size: float = 1.0) -> Rows:
        """Rows that are the same in every trial, with values between ±`size`."""
        out, elements = self.rows(count, width, dtype), count.limit * width
        fill = self._over("noise", elements, out=out.start, elements=elements, seed=seed, size=float(size))
        fill.queue(self.memory.stream())
        return out

    def start(self) -> None:
        for bound in self.launches(0):
            bound.queue(self.memory.stream())

    def same_bits(self, first: Sequence[Rows], second: Sequence[Rows]) -> bool:
        """Compare whole buffers from `allocate`, so that a write past the live rows counts too."""
        differ = stored(self.memory, np.zeros(1), INT32)
        for one, other in zip(first, second, strict=True):
            words = tiles(one.count.limit * one.width * one.start.dtype.itemsize, 16) * 4
            self._compare(one.start, other.start, differ, words).queue(self.memory.stream())
        return not fetched(self.memory, differ, 1)[0]

    def seconds(self, work: Callable[[], object] | None = None) -> float:
        """Time the launches, or other work, in a graph. L2 is emptied between repeats, as other layers would."""
        words = self.memory.gpu.processors * _EVICTING_WORDS
        filler = self.allocate(INT32, words)
        evict = self._compare(filler, filler, filler, words)
        return (self._replayed(evict, work or self.start) - self._replayed(evict, lambda: None)) / _REPEATS

    def _replayed(self, first: Bound, work: Callable[[], object]) -> float:
        def queue() -> None:
            for _ in range(_REPEATS):
                first.queue(self.memory.stream())
                work()

        try:
            replay, least = self.memory.record(queue), inf
        except Exception as error:  # the stream may still be capturing, so nothing can follow, not even the default
            raise SetupError(
                f"device.tune=true: a kernel's graph could not be captured. Set it to false. {error}"
            ) from error
        for _ in range(_REPLAYS):
            self.memory.synchronize()
            start = perf_counter()
            replay()
            self.memory.synchronize()
            least = min(least, perf_counter() - start)
        return least

    def _compare(self, first: Pointer, second: Pointer, differ: Pointer, words: int) -> Bound:
        first, second = replace(first, dtype=INT32), replace(second, dtype=INT32)
        return self._over("compare", words, first=first, second=second, differ=differ, words=Extent(words))

    def _over(self, kernel: str, items: int, **arguments: Any) -> Bound:
        grid = (max(tiles(items, _BLOCK), 1),)
        return self.bind("probe", Launch(f"probes.{kernel}", grid, warps=8, **arguments, BLOCK=_BLOCK))
