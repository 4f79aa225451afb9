"""Lets several loops use one runner at once. Their requests share its batches, and each gets its own results."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from ..engine.request import Handle, Output, Request
from ..engine.runner import Runner


class SharedRunner:
    """A runner for any number of clients, on any threads. It recovers from a client that fails or leaves early."""

    def __init__(self, load: Callable[[], Runner]) -> None:
        self._load, runner = load, load()
        self.max_sequences = runner.max_sequences
        self.routes: dict[Handle, tuple[Client, Handle]] = {}  # from the runner's handle to the client's
        self._runner: Runner | None = runner
        self._lock = threading.Lock()
        self._clients: set[Client] = set()
        self._cut_short = False  # by an exception, so that the runner's state is unknown
        self._abandoned = False  # the runner holds a request of a client that has left

    @contextmanager
    def client(self) -> Iterator["Client"]:
        """Leaving takes no lock and leaves the runner alone: the garbage collector may do it in the midst of a step."""
        client = Client(self)
        self._clients.add(client)
        try:
            yield client
        finally:
            self._clients.remove(client)
            if client.busy:
                self._abandoned = True

    def reload(self, load: Callable[[], Runner]) -> None:
        """Take another runner, which does the clients' requests again. The old one is freed first.

        If that fails, the old one is loaded again when it is next needed.
        """
        with self._lock:
            self._runner, self._cut_short = None, True
            gc.collect()
            self._runner = load()
            self._load = load

    @contextmanager
    def borrowed(self) -> Iterator[Runner]:
        """The runner, under the lock. It is cleared first if a step was cut short, or if nobody wants what it holds.

        The clients' requests are then added again, which gives the same results, under new handles.
        """
        with self._lock:
            runner = self._runner = self._load() if self._runner is None else self._runner
            clients = self._clients.copy()
            unwanted = self._abandoned and runner.busy and not any(client.busy for client in clients)
            must_clear, self._cut_short = self._cut_short or unwanted, True
            if must_clear or not runner.busy:
                self._abandoned = False
            if must_clear:
                runner.clear()
                self.routes = {runner.add(it): (client, own) for client in clients for own, it in client.to_redo()}
            yield runner
            self._cut_short = False


class Client:
    """One loop's `RequestQueue`, which shows only that loop's requests."""

    def __init__(self, shared: SharedRunner) -> None:
        self._shared, self._handles = shared, count()
        self._unanswered: dict[Handle, tuple[Request, set[int]]] = {}  # each with the samples still to come
        self._arrived: list[Output] = []  # they count as unanswered until `step` returns them

    @property
    def busy(self) -> bool:
        return bool(self._unanswered)

    @property
    def wants_more(self) -> bool:
        with self._shared.borrowed() as runner:
            return runner.wants_more

    def add(self, request: Request) -> Handle:
        with self._shared.borrowed() as runner:
            self._shared.routes[runner.add(request)] = self, (handle := next(self._handles))
            self._unanswered[handle] = request, set(request.samples)
        return handle

    def step(self) -> list[Output]:
        with self._shared.borrowed() as runner:
            routes = self._shared.routes
            for handle, result, last in () if self._arrived else runner.step():
                owner, own_handle = routes.pop(handle) if last else routes[handle]
                owner._arrived.append(Output(own_handle, result, last))
            outputs, self._arrived = self._arrived, []
            for handle, result, last in outputs:
                self._unanswered[handle][1].remove(result.sample)
                if last:
                    del self._unanswered[handle]
        return outputs

    def to_redo(self) -> Iterator[tuple[Handle, Request]]:
        """Its requests, each for only the samples that have not come out of the runner."""
        arrived = {(handle, result.sample) for handle, result, _ in self._arrived}
        for handle, (request, samples) in self._unanswered.items():
            if missing := sorted(sample for sample in samples if (handle, sample) not in arrived):
                yield handle, replace(request, samples=missing)
