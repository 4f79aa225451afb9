"""The loop: requests go in through `add`, and results come out of `step`."""

from collections import deque
from collections.abc import Iterator

from loguru import logger

from ...ops import Backend, Entropy
from .drafting import Drafter
from .executor import Executor
from .language import Language
from .profiler import Profiler
from .request import MAX_SAMPLES, Request, Result
from .row import Row, samples_of
from .scheduler import Scheduler
from .sequence import Sequence
from .speculator import Speculator


class Runner:
    """Continuous batching over one loaded model. `load_runner` builds one."""

    def __init__(
        self,
        backend: Backend,
        language: Language,
        scheduler: Scheduler,
        executor: Executor,
        profiler: Profiler,
        drafter: Drafter | None = None,
        entropy: Entropy = Entropy.OFF,
    ) -> None:
        self.backend_name = backend.name
        self.exact = backend.exact
        self.statistics = scheduler.statistics
        self.profiler = profiler
        self._language = language
        self._scheduler = scheduler
        self._executor = executor
        self._speculator = Speculator(drafter, self.statistics)
        self._entropy = entropy
        self._arrivals: deque[tuple[Row, Iterator[Sequence]]] = deque()  # rows with sequences not yet queued
        self._row_of: dict[Sequence, Row] = {}
        self._results: list[Result] = []

    @property
    def wants_more(self) -> bool:
        """Whether the next step could use another row. Adding only while this holds keeps memory bounded."""
        return not self._arrivals and self._has_room()

    @property
    def busy(self) -> bool:
        """Whether any result is still to come."""
        return bool(self._results or self._arrivals or self._row_of)

    def add(self, request: Request) -> None:
        """Queue a request. One that cannot run comes back from `step` as error results."""
        try:
            row = Row(request, self._language, self._entropy, self.statistics)
        except ValueError as error:
            self._results += _refusals(request, str(error))
        else:
            self._arrivals.append((row, row.sequences()))
            self._queue_arrivals()

    def step(self) -> list[Result]:
        """Run one batch, and return the results that are now complete."""
        if self._scheduler.busy:
            self._run_batch()
        results, self._results = self._results, []
        self._queue_arrivals()
        return results

    def clear(self) -> None:
        """Drop every request, and empty the prefix cache. Safe after an exception has cut a step short."""
        self._speculator.release(self._row_of, finished=False)
        self._scheduler = Scheduler(self._scheduler.pool.emptied(), self._scheduler.budget, self.statistics)
        self._arrivals.clear()
        self._row_of.clear()
        self._results.clear()

    def _run_batch(self) -> None:
        scheduler, phase = self._scheduler, self.profiler.phase
        with phase("draft"):
            drafts = self._speculator.propose(scheduler)
        with phase("schedule"):
            plan = scheduler.plan(drafts)
        picks = self._executor.execute(plan.spans, plan.sources)
        with phase("update"):
            finished = scheduler.commit(plan, picks)
            self._speculator.observe(plan, finished, self._executor.seconds)
            for sequence in finished:
                self._finish(sequence)
        self.profiler.end_step(len(plan.sequences), scheduler.pool.free)

    def _has_room(self) -> bool:
        return max(len(self._scheduler.waiting), len(self._results)) < self._scheduler.budget.sequences

    def _queue_arrivals(self) -> None:
        while self._arrivals and self._has_room():
            row, sequences = self._arrivals[0]
            sequence = next(sequences, None)
            if sequence is None:
                self._arrivals.popleft()
                continue
            self._row_of[sequence] = row
            self._scheduler.add(sequence)
            if sequence.finished:  # it had nothing to compute, or can never fit
                self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        for result in self._row_of.pop(sequence).finish(sequence):
            self._results.append(result)
            if result.mean_entropy is not None:
                id = str(result.id)
                logger.info("req_id: {}, entropy: {}", id if id.isprintable() else repr(id), result.mean_entropy)


def _refusals(request: Request, error: str) -> list[Result]:
    n = request.sampling.n
    countable = request.samples is not None or (type(n) is int and 1 <= n <= MAX_SAMPLES)
    return [
        Result(request.id, sample, finish_reason="error", prompt_tokens=len(request.prompt), error=error)
        for sample in (samples_of(request) if countable else [0])
    ]
