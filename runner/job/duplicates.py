"""Computes equal requests once, and the samples of a request that draws no noise, and copies the results."""

import marshal
import pickle
from collections import OrderedDict
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import count

from ..engine.protocol import RequestQueue
from ..engine.request import Handle, Output, Request, Result
from ..engine.runner import log_entropy

WAITING_PER_SEQUENCE = 16  # copies that may wait for their originals, for each sequence that the engine has room for
REMEMBERED_BYTES = 16 << 20  # of finished results
_ENTRY_BYTES = 256  # what remembering a result takes beside the result

# One result that the engine computes: the digest of its request, or the handle of a request that can have no equal,
# and its sample, or 0 if all samples are alike.
_Work = tuple[bytes | Handle, int]


@dataclass(slots=True)
class _OpenRequest:
    handle: Handle
    id: str | int
    digest: bytes | None
    draws: bool
    results_left: int

    def work(self, sample: int) -> _Work:
        return self.digest or self.handle, sample if self.draws else 0


class Duplicates:
    """A `RequestQueue` over another, which gets only what is neither under way nor among the latest results."""

    def __init__(self, engine: RequestQueue, max_sequences: int) -> None:
        self.copied = 0  # results, not counting failures
        self._engine, self._most_waiting = engine, WAITING_PER_SEQUENCE * max_sequences
        self._handles = count()
        self._sent: dict[Handle, _OpenRequest] = {}  # by the engine's handle
        self._under_way: dict[_Work, list[tuple[_OpenRequest, int]]] = {}  # each with the samples that wait to copy it
        self._waiting = 0
        self._remembered: OrderedDict[_Work, bytes] = OrderedDict()  # pickled, and least recently used first
        self._remembered_bytes = 0
        self._outputs: list[Output] = []

    @property
    def wants_more(self) -> bool:
        return self._waiting + len(self._outputs) < self._most_waiting and self._engine.wants_more

    @property
    def busy(self) -> bool:
        return bool(self._outputs) or self._engine.busy

    def add(self, request: Request) -> Handle:
        draws = request.sampling.temperature != 0 and request.continuation is None
        digest = None if draws and request.noise_key is not None else _digest(request)
        entry = _OpenRequest(next(self._handles), request.id, digest, draws, len(request.samples))
        new = []
        for sample in request.samples:
            if (work := entry.work(sample)) in self._under_way:
                self._under_way[work].append((entry, sample))
                self._waiting += 1
            elif work in self._remembered:
                self._remembered.move_to_end(work)
                self._copy(self._remembered[work], entry, sample)
            else:
                self._under_way[work] = []
                new.append(sample)
        if new:
            is_whole = len(new) == len(request.samples)
            self._sent[self._engine.add(request if is_whole else replace(request, samples=new))] = entry
        return entry.handle

    def step(self) -> list[Output]:
        for handle, result, last in self._engine.step() if self._engine.busy else ():
            entry = self._sent.pop(handle) if last else self._sent[handle]
            self._put_out(entry, result)
            waiting = self._under_way.pop(work := entry.work(result.sample))
            if waiting or entry.digest:
                pickled = pickle.dumps(result)  # compact, and safe from whatever the caller does to the result
                for other, sample in waiting:
                    self._copy(pickled, other, sample)
                self._waiting -= len(waiting)
                if entry.digest and not result.retry:
                    self._remember(work, pickled)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _copy(self, pickled: bytes, entry: _OpenRequest, sample: int) -> None:
        result: Result = pickle.loads(pickled)
        result.sample = sample
        self.copied += result.error is None
        log_entropy(entry.id, result)
        self._put_out(entry, result)

    def _put_out(self, entry: _OpenRequest, result: Result) -> None:
        entry.results_left -= 1
        self._outputs.append(Output(entry.handle, result, last=not entry.results_left))

    def _remember(self, work: _Work, pickled: bytes) -> None:
        self._remembered[work] = pickled
        self._remembered_bytes += len(pickled) + _ENTRY_BYTES
        while self._remembered_bytes > REMEMBERED_BYTES:
            self._remembered_bytes -= len(self._remembered.popitem(last=False)[1]) + _ENTRY_BYTES


def _digest(request: Request) -> bytes | None:
    """128 bits of all that decides a sample's result. Values that only compare equal, as 1 and true do, differ."""
    parts = vars(request) | {"sampling": vars(request.sampling), "thinking": repr(request.thinking)}
    parts["tiles"] = [tile.digest for tile in request.tiles]
    del parts["id"], parts["noise_key"], parts["samples"], parts["begun"]
    try:
        # Later versions of the format depend on which values are the same object.
        return blake2b(marshal.dumps(parts, 2), digest_size=16).digest()
    except ValueError:  # a caller's own type among the settings, such as an enum
        return None
