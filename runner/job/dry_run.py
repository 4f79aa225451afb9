"""`dry_run`: checks every row as the engine would, and predicts the work. It loads no weights."""

import heapq
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..engine.model_info import ModelInfo
from ..engine.protocol import RequestQueue
from ..engine.request import Request
from ..prompts.task import Task
from .answering import specs_of
from .duplicates import Duplicates
from .engine import LazyEngine
from .forecast import Forecast
from .open import Job
from .order import plan_order
from .outcome import Status
from .terminal import say

_FAILURES_SHOWN = 20


def dry_run(jobs: Sequence[Job], engine: LazyEngine) -> Status:
    """Print each job's first failures, counts and first prompt, and what the jobs would compute together."""
    first, config = jobs[0], jobs[0].config
    engine.check(first.checkpoint)
    model_info = ModelInfo.of(first.checkpoint, first.tokenizer(), config.model.context_length(first.checkpoint))
    forecast = Forecast(model_info, first.checkpoint, config.cache)
    duplicates = Duplicates(forecast, max_sequences=1)
    queue: RequestQueue = duplicates if config.scheduler.plan else forecast

    findings = [_Findings(job) for job in jobs]
    for at, spec in specs_of(jobs, _order(jobs)):
        task = jobs[at].prompter.task(spec, range(len(jobs[at].rows.slots(spec.number))))
        if isinstance(task.request, str):
            findings[at].add_failure(task, task.request)
            continue
        queue.add(task.request)
        if error := queue.step()[0].result.error:
            findings[at].add_failure(task, error)
        else:
            findings[at].add_ready(task, task.request)

    for found in findings:
        found.print()
    say(forecast.describe(duplicates.copied))
    return Status.ROWS_FAILED if any(found.failed for found in findings) else Status.DONE


def shown_prompt(job: Job, tokens: list[int]) -> str:
    """The prompt as text, with each run of an image's placeholders counted."""
    text, vision = job.tokenizer().decode(tokens, False), job.checkpoint.vision
    if vision is None or not (one := job.tokenizer().decode([vision.placeholder], False)):
        return text
    return re.sub(f"(?:{re.escape(one)})+", lambda run: f"{one}×{len(run[0]) // len(one)}", text)


def _order(jobs: Sequence[Job]) -> Iterable[tuple[int, int]]:
    """Pairs of a job and a row's number, in the order of a run from the start."""
    if not jobs[0].config.scheduler.plan:
        return ((at, number) for number in range(len(jobs[0].rows)) for at in range(len(jobs)))
    missing = [(job, enumerate(map(job.rows.slots, range(len(job.rows))))) for job in jobs]
    return plan_order(missing, sum(job.rows.first_slots[-1] for job in jobs), max_sequences=0).rows


@dataclass
class _Findings:
    """What a dry run finds in one job's rows, which come in any order."""

    job: Job
    failed: int = 0
    truncated: int = 0
    tokens: int = 0
    longest: int = 0
    first_failures: list[tuple[int, str]] = field(default_factory=list)  # a heap, by the row's number negated
    first_ready: tuple[int, list[int]] | None = None  # a row's number, and its prompt

    def add_failure(self, task: Task, error: str) -> None:
        self.failed += 1
        add = heapq.heappush if self.failed <= _FAILURES_SHOWN else heapq.heappushpop
        add(self.first_failures, (-task.row.number, f"line {task.row.line}: {error}"))

    def add_ready(self, task: Task, request: Request) -> None:
        self.truncated += task.truncated
        self.tokens += len(request.prompt)
        self.longest = max(self.longest, len(request.prompt))
        if self.first_ready is None or task.row.number < self.first_ready[0]:
            self.first_ready = task.row.number, request.prompt

    def print(self) -> None:
        job, failed = self.job, self.failed
        rows, results = len(job.rows), job.rows.first_slots[-1]
        if job.label:
            say(f"{job.label}:")
        for _, failure in sorted(self.first_failures, reverse=True):
            say(failure)
        if failed > _FAILURES_SHOWN:
            say(f"... and {failed - _FAILURES_SHOWN:,} more")
        say(f"{rows:,} rows: {rows - failed:,} ready, {failed:,} would fail, {self.truncated:,} truncated")
        say(f"{self.tokens:,} prompt tokens, {self.longest:,} in the longest prompt, {results:,} results to make")
        if self.first_ready:
            say(f"The first prompt:\n{shown_prompt(job, self.first_ready[1])}")
