"""Which worker gets which request, and what becomes of those of a worker that dies. It knows nothing of Ray.

Requests come in the order of their prompts, so those with a common prefix are neighbours. Each joins the backlog that
holds the one before it. A worker that has run out steals the end of another's, cut where neighbours share least.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import ceil
from typing import Generic, TypeVar

from ..engine.request import Handle, Output, Request

CALLS_AHEAD = 2  # a worker finds its next call waiting, and so never idles for a round trip
DEATHS_BEFORE_ISOLATION = 2  # a request that was on this many workers as they died gets one to itself, for a last try
_SMOOTHING = 0.05
_BACKLOG = 128  # requests for each worker, at least, so that one can see past another's group to the next
_PREFIX_UNIT = 32  # tokens: a shorter prefix is not worth keeping together


@dataclass(slots=True)
class _OpenRequest:
    handle: Handle
    request: Request
    missing: set[int]  # samples
    shared: int  # the prefix that it has in common with the request before it, in `_PREFIX_UNIT`s
    deaths: int = 0


@dataclass(eq=False)
class Assignment:
    """The requests that one worker has been given, and how many more it can take."""

    ready: bool = False
    max_sequences: int = 0  # which a worker reports once it has loaded
    requests: dict[Handle, _OpenRequest] = field(default_factory=dict)
    backlog: deque[_OpenRequest] = field(default_factory=deque)  # its next requests, unless another steals them
    latest: Request | None = None  # the last that it was given, whose prompt is in its prefix cache
    unsent: list[tuple[Handle, Request]] = field(default_factory=list)
    load: int = 0  # samples still to come
    results_per_call: float = 0.0  # a moving average
    isolating: bool = False  # its one request is suspected of killing workers

    @property
    def room(self) -> int:
        """A worker holds a full batch, and the samples that it will finish while its next requests travel."""
        return self.max_sequences + ceil(CALLS_AHEAD * self.results_per_call) - self.load

    def give(self, entry: _OpenRequest) -> None:
        self.requests[entry.handle] = entry
        self.unsent.append((entry.handle, entry.request))
        self.load += len(entry.missing)
        self.latest = entry.request

    def record(self, outputs: list[Output]) -> None:
        """Take note of what one call to the worker brought back."""
        for handle, result, last in outputs:
            self.requests[handle].missing.remove(result.sample)
            if last:
                del self.requests[handle]
        self.load -= len(outputs)
        self.results_per_call += _SMOOTHING * (len(outputs) - self.results_per_call)
        self.isolating &= bool(self.requests)


Worker = TypeVar("Worker", bound=Assignment)


class Dispatcher(Generic[Worker]):
    """Requests wait here until a worker has room, so that a slow worker never holds what a quick one could do."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._handles = count()
        self._waiting = 0  # requests in the backlogs
        self._newest: _OpenRequest | None = None
        self._newest_owner: Assignment = workers[0]
        self._lost: deque[_OpenRequest] = deque()  # with a worker that died
        self._suspects: deque[_OpenRequest] = deque()

    @property
    def max_sequences(self) -> int:
        return sum(worker.max_sequences for worker in self.workers)

    @property
    def wants_more(self) -> bool:
        return self._waiting + len(self._lost) < max(CALLS_AHEAD * self.max_sequences, _BACKLOG * len(self.workers))

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._lost or self._suspects) or any(worker.requests for worker in self.workers)

    def add(self, request: Request) -> Handle:
        shared = _common_prefix(request, self._newest.request if self._newest else None)
        self._newest = _OpenRequest(next(self._handles), request, set(request.samples), shared)
        self._newest_owner.backlog.append(self._newest)
        self._waiting += 1
        return self._newest.handle

    def assign(self) -> None:
        """Move waiting requests to the `unsent` of the workers with the most room."""
        for worker in self.workers:
            if self._suspects and worker.ready and not worker.requests:
                worker.give(self._suspects.popleft())
                worker.isolating = True
        takers = [worker for worker in self.workers if worker.ready and not worker.isolating]
        if self._suspects and takers and not any(worker.isolating for worker in self.workers):
            takers.remove(min(takers, key=lambda worker: worker.load))  # it runs empty, to take a suspect
        roomiest = sorted((-worker.room, at) for at, worker in enumerate(takers))  # a heap
        while (self._waiting or self._lost) and roomiest and roomiest[0][0] < 0:
            at = heapq.heappop(roomiest)[1]
            if entry := self._next_for(takers[at]):
                takers[at].give(entry)
                heapq.heappush(roomiest, (-takers[at].room, at))

    def _next_for(self, worker: Assignment) -> _OpenRequest | None:
        if self._lost:
            return self._lost.popleft()
        if not worker.backlog and not self._steal(worker):
            return None
        self._waiting -= 1
        return worker.backlog.popleft()

    def _steal(self, thief: Assignment) -> bool:
        """Take whole groups if there are any. A split costs the prefix again, so only a far less busy worker splits."""
        cuts = []
        for victim in sorted((it for it in self.workers if it.backlog), key=lambda it: -len(it.backlog)):
            first = victim.backlog[at := _cheapest_cut(victim.backlog)]
            if _common_prefix(first.request, thief.latest) >= first.shared:
                cuts = [(victim, at)]
                break
            if 2 * thief.load < victim.load + len(victim.backlog):
                cuts.append((victim, at))
        if not cuts:
            return False
        victim, at = cuts[0]
        thief.backlog.extendleft(victim.backlog.pop() for _ in range(len(victim.backlog) - at))
        if thief.backlog[-1] is self._newest:
            self._newest_owner = thief
        return True

    def take_back(self, worker: Assignment) -> list[Output]:
        """Put a dead worker's requests ahead of all others. Returns the failures of one that is given up."""
        entries, worker.requests, worker.unsent = worker.requests, {}, []
        worker.ready, worker.isolating, worker.load, worker.latest = False, False, 0, None
        failures: list[Output] = []
        for entry in reversed(entries.values()):
            entry.deaths += 1
            entry.request = replace(entry.request, samples=sorted(entry.missing))
            if entry.deaths > DEATHS_BEFORE_ISOLATION:
                error = (
                    f"{entry.deaths} workers died with this row, the last with no other. If they ran out of memory, "
                    "shorten it or lower cluster.workers; running the job again tries it again"
                )
                failures += entry.request.failures(entry.handle, error, retry=True)
            elif entry.deaths == DEATHS_BEFORE_ISOLATION:
                self._suspects.appendleft(entry)
            else:
                self._lost.appendleft(entry)
        return failures


def _cheapest_cut(backlog: deque[_OpenRequest]) -> int:
    """The place of the request that shares least with the one before it, and of several the nearest to the middle."""
    middle = len(backlog) // 2
    return min((entry.shared, abs(at - middle), at) for at, entry in enumerate(backlog))[2]


def _common_prefix(request: Request, other: Request | None) -> int:
    """How many `_PREFIX_UNIT`s the two prompts begin alike. Other adapters or images give other keys and values."""
    if other is None or other.adapter != request.adapter or other.tiles[:1] != request.tiles[:1]:
        return 0
    units = min(len(request.prompt), len(other.prompt)) // _PREFIX_UNIT
    parts = (slice(unit * _PREFIX_UNIT, (unit + 1) * _PREFIX_UNIT) for unit in range(units))
    return next((unit for unit, part in enumerate(parts) if request.prompt[part] != other.prompt[part]), units)
