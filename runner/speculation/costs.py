"""What a model's step costs, by its number of rows, learned from measurements."""

from collections import defaultdict, deque

import numpy as np

_BUCKETS = 512  # a bucket for each size below 32, then 16 for each doubling
_SAMPLES = 5  # kept for each bucket, whose point is their median
_LIFETIME = 40  # steps for which each of those samples keeps the point fresh
_FREE_ROWS = 8  # beyond all measurements, a step's fixed cost is taken to be that of so many rows
_FAR = 1 << 30


def _bucket(rows: int) -> int:
    shift = max(rows.bit_length() - 5, 0)
    return 16 * shift + (rows >> shift)


class CostCurve:
    """Assumes no shape: a CPU's is flat and then linear, a GPU's flat for long, and that of experts is concave.

    Seconds are a level times a point of the curve. The level follows what slows every size alike, such as a busy
    machine or longer contexts, so that points measured at different times stay comparable.
    """

    def __init__(self) -> None:
        self._samples: dict[int, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._rows = np.zeros(_BUCKETS)
        self._costs = np.zeros(_BUCKETS)
        self._fresh_until = np.zeros(_BUCKETS)
        self._level = 1.0
        self._steps = 0

    def record(self, rows: int, seconds: float) -> None:
        bucket, seconds = _bucket(rows), max(seconds, 1e-9)
        samples = self._samples[bucket]
        if len(samples) > 1:
            surprise = seconds / (self._level * self._costs[bucket])
            self._level *= min(max(surprise, 0.8), 1.25) ** 0.25
        samples.append((seconds / self._level, rows))
        # The lower median, since a disturbance only ever adds time.
        self._costs[bucket], self._rows[bucket] = sorted(samples)[(len(samples) - 1) // 2]
        self._steps += 1
        self._fresh_until[bucket] = self._steps + _LIFETIME * len(samples)

    def knows(self, rows: int) -> bool:
        """Whether steps of about this size were measured lately, and more than once."""
        bucket = _bucket(rows)
        return len(self._samples[bucket]) > 1 and bool(self._fresh_until[bucket] > self._steps)

    def seconds(self, rows: np.ndarray) -> np.ndarray:
        """Straight lines between the points, of which there must be one."""
        return np.interp(rows, *self._points(self._rows > 0))

    def least_seconds(self, rows: np.ndarray) -> np.ndarray:
        """The least that the fresh points allow. Acting on this hope is what gets new sizes measured.

        Between two points, a step costs as much as the smaller one at least, and a row as much as in the larger one.
        """
        trusted = self._fresh_until > self._steps
        trusted[self._rows.argmax()] = True
        sizes, costs = self._points(trusted)
        above = np.searchsorted(sizes, rows)
        bound = np.maximum(costs[above - 1], costs[above] * rows / sizes[above])
        return np.minimum(bound, np.interp(rows, sizes, costs))

    def fullness(self, rows: int) -> float:
        """The least that one more row adds to a step, over what its rows cost on average: near 1 for a full batch.

        Arithmetic takes a share u of the step, as the size with the cheapest rows shows. Memory never hides it wholly:
        steps take about the hypotenuse of the two, whose slope is u² times its mean.
        """
        sizes, costs = self._points(self._rows > 0)
        return min(float(np.min(costs[1:] / sizes[1:]) * rows / np.interp(rows, sizes, costs)), 1.0) ** 2

    def _points(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sizes, costs = self._rows[chosen], self._costs[chosen] * self._level
        far = costs[-1] * (_FAR + _FREE_ROWS) / (sizes[-1] + _FREE_ROWS)
        return np.concatenate(([0], sizes, [_FAR])), np.concatenate(([0], costs, [far]))
