"""The engine's loop: requests go in through `add`, and results come out of `step`."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from time import perf_counter
from typing import NamedTuple

from loguru import logger

from ...ops import Backend, Entropy
from .drafting import Drafter
from .executor import Executor, PendingStep, StepOutput
from .model_info import ModelInfo
from .profiler import Profiler
from .request import Handle, Output, Request, Result
from .requests.choice_group import ChoiceGroup
from .requests.continuation_group import ContinuationGroup
from .requests.pooling import PoolingGroup
from .requests.reason_then_choose import ReasonThenChoose
from .requests.sample_group import SampleGroup
from .requests.state import RequestState
from .scheduler import Scheduler, StepPlan
from .sequence import Sequence
from .speculator import Speculator
from .statistics import Statistics


def start_request(request: Request, model_info: ModelInfo, entropy: Entropy, statistics: Statistics) -> RequestState:
    """The state that takes a request through the engine. Raises ValueError if the request cannot run."""
    if model_info.pipeline:
        model_info.check(request)
        return PoolingGroup(request, model_info.pipeline, statistics)
    if request.continuation is not None:
        return ContinuationGroup(request, model_info, statistics)
    if request.sampling.choices:
        return (ReasonThenChoose if request.thinking else ChoiceGroup)(request, model_info, statistics)
    return SampleGroup(request, model_info, entropy, statistics)


def log_entropy(id: str | int, result: Result) -> None:
    if result.mean_entropy is not None:
        logger.info("req_id: {}, entropy: {}", id if str(id).isprintable() else repr(id), result.mean_entropy)


@dataclass(slots=True)
class _OpenRequest:
    handle: Handle
    id: str | int
    state: RequestState
    results_left: int


class _FollowUps(NamedTuple):
    """An entry in a heap: the oldest request comes first, and then its newest follow-ups, so few forks are held."""

    handle: Handle
    age: int
    request: _OpenRequest
    sequences: Iterator[Sequence]


class _RunningStep(NamedTuple):
    plan: StepPlan
    pending: PendingStep


class Runner:
    """An `Engine` in this process: continuous batching over one loaded model. `load_runner` builds one."""

    def __init__(
        self,
        backend: Backend,
        model_info: ModelInfo,
        scheduler: Scheduler,
        executor: Executor,
        profiler: Profiler,
        drafter: Drafter | None = None,
        entropy: Entropy = Entropy.OFF,
        overlap: bool = False,
    ) -> None:
        """With `overlap`, a step is left running on the device, and the next is planned before it ends."""
        self.backend_name, self.exact, self.isa = backend.name, backend.exact, backend.info.isa
        self.statistics, self.profiler = scheduler.statistics, profiler
        self._model_info, self._scheduler, self._executor = model_info, scheduler, executor
        self._speculator = Speculator(drafter, self.statistics) if drafter else None
        self._entropy = entropy
        self._overlap = overlap and executor.queues
        self.max_sequences = scheduler.budget.sequences * (2 if self._overlap else 1)
        self._handles = count()
        self._running_step: _RunningStep | None = None
        # The sequences of these two are made once the scheduler's queues have room.
        self._unscheduled: deque[tuple[_OpenRequest, Iterator[Sequence]]] = deque()
        self._follow_ups: list[_FollowUps] = []  # a heap
        self._ages = count(0, -1)
        self._request_of: dict[Sequence, _OpenRequest] = {}
        self._outputs: list[Output] = []

    @property
    def wants_more(self) -> bool:
        waiting = self._scheduler.waiting
        if self._model_info.vision:  # pixels are large, so only two steps' worth of them wait
            image_tokens = sum(it.tile.tokens for sequence in waiting for it in sequence.images.placements)
            if image_tokens >= 2 * self._scheduler.budget.prompt_tokens:
                return False
        return not self._unscheduled and self._has_room(waiting)

    @property
    def busy(self) -> bool:
        return bool(self._outputs or self._unscheduled or self._follow_ups or self._request_of or self._running_step)

    def add(self, request: Request) -> Handle:
        handle = next(self._handles)
        try:
            if request.adapter is not None and request.adapter not in self._model_info.adapters:
                raise ValueError(f"adapter is {request.adapter!r}: add it to model.adapters.")
            state = start_request(request, self._model_info, self._entropy, self.statistics)
        except ValueError as error:
            self._outputs += request.failures(handle, str(error))
        else:
            self._unscheduled.append((_OpenRequest(handle, request.id, state, len(request.samples)), state.sequences()))
            self._feed_scheduler()
        return handle

    def step(self) -> list[Output]:
        """Run one batch, and return the results that are now complete."""
        run = self._run_overlapped if self._overlap else self._run_batch
        if (self._running_step or self._scheduler.busy) and (finished := run()):
            with self.profiler.phase("update"):
                for sequence in finished:
                    self._finish(sequence)
        outputs, self._outputs = self._outputs, []
        self._feed_scheduler()
        self._scheduler.forks.drop_unwanted()
        return outputs

    def clear(self) -> None:
        """Drop every request, and empty the prefix cache. Safe after an exception has cut a step short."""
        if self._speculator:
            self._speculator.release(self._request_of, finished=False)
        self._scheduler = Scheduler(self._scheduler.pool.emptied(), self._scheduler.budget, self.statistics)
        self._running_step = None  # it still runs, but before whatever writes to its blocks next
        self._unscheduled.clear()
        self._follow_ups.clear()
        self._request_of.clear()
        self._outputs.clear()

    # One step

    def _run_batch(self) -> list[Sequence]:
        """Plan, run and commit a step. Returns the sequences that have finished."""
        step = self._submit()
        assert step, "with no step running, a plan is never empty"
        return self._commit(step.plan, self._executor.collect(step.pending))

    def _run_overlapped(self) -> list[Sequence]:
        """Commit the running step, and leave the next on the device: if possible, queued before this one ended."""
        step, speculator = self._running_step or self._submit(), self._speculator
        assert step, "with no step running, a plan is never empty"
        with self.profiler.phase("schedule"):
            could_go_ahead = self._scheduler.may_plan_ahead()
        goes_ahead = could_go_ahead and (speculator is None or speculator.is_paused(self._scheduler))
        self._running_step = self._submit(drafting=False) if goes_ahead else None
        output, idle_since = self._executor.collect(step.pending), perf_counter()
        finished = self._commit(step.plan, output)
        if self._running_step is None and not any(it.fork for it in finished):  # their branches must be queued first
            self._running_step = self._submit()
            if could_go_ahead and speculator:
                speculator.charge_idle(perf_counter() - idle_since)
        return finished

    def _submit(self, drafting: bool = True) -> _RunningStep | None:
        """Plan a step, and start it unless it is empty."""
        with self.profiler.phase("draft"):
            drafts = self._speculator.propose(self._scheduler) if self._speculator and drafting else {}
        with self.profiler.phase("schedule"):
            plan = self._scheduler.plan(drafts)
        if plan.copies or plan.window_copies:
            self._executor.copy(plan.copies, plan.window_copies)
        if plan.encoder_spans:
            self._executor.encode(plan.encoder_spans)
        if plan.tiles:
            self._executor.encode_tiles(plan.tiles)
        return _RunningStep(plan, self._executor.submit(plan.spans)) if plan.spans else None

    def _commit(self, plan: StepPlan, output: StepOutput) -> list[Sequence]:
        with self.profiler.phase("update"):
            finished = self._scheduler.commit(plan, output)
            if self._speculator:
                self._speculator.observe(plan, finished, self._executor.seconds)
        self.profiler.end_step(len(plan.sequences), self._scheduler.pool.free)
        return finished

    # From requests to sequences, and back

    def _has_room(self, queue: deque[Sequence]) -> bool:
        return max(len(queue), len(self._outputs)) < self._scheduler.budget.sequences

    def _feed_scheduler(self) -> None:
        while True:
            if self._follow_ups and self._has_room(self._scheduler.follow_ups):
                if not self._schedule_next(*self._follow_ups[0][2:], follows_up=True):
                    heappop(self._follow_ups)
            elif self._unscheduled and self._has_room(self._scheduler.waiting):
                if not self._schedule_next(*self._unscheduled[0], follows_up=False):
                    self._unscheduled.popleft()
            else:
                return

    def _schedule_next(self, request: _OpenRequest, sequences: Iterator[Sequence], follows_up: bool) -> bool:
        """False if there is none left."""
        if (sequence := next(sequences, None)) is None:
            return False
        self._request_of[sequence] = request
        self._scheduler.add(sequence, follows_up)
        if sequence.finished:  # it had nothing to compute, or can never fit
            self._finish(sequence)
        return True

    def _finish(self, sequence: Sequence) -> None:
        request = self._request_of.pop(sequence)
        results, follow_ups = request.state.finish(sequence)
        if follow_ups:
            heappush(self._follow_ups, _FollowUps(request.handle, next(self._ages), request, iter(follow_ups)))
        for result in results:
            request.results_left -= 1
            self._outputs.append(Output(request.handle, result, last=not request.results_left))
            log_entropy(request.id, result)
