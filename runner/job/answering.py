"""Draws the missing rows of one or more jobs in one order, steps the engine, and journals each result."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from loguru import logger

from ..engine.protocol import Engine
from ..engine.request import Request
from ..interrupts import deferred_interrupts
from ..prompts.row_spec import RowSpec
from ..prompts.task import Task
from ..quoting import shown
from ..results.report.timeline import Timeline
from ..store.journal import Journal
from ..store.lines import Answer, failed_answers
from ..store.request_digest import request_digest
from ..store.reuse import Reuse
from .duplicates import Duplicates
from .loop import Source, answer_together
from .open import Job
from .order import plan_order
from .progress import Progress, Workload, showing

_FAILURES_LOGGED = 10


@dataclass
class Unfinished:
    """A job whose journal is open."""

    job: Job
    reuse: Reuse
    journal: Journal
    _logged_rows: set[int] = field(default_factory=set)

    def task(self, spec: RowSpec) -> Task:
        """The row's task, for the samples that it lacks."""
        job = self.job
        task = job.prompter.task(spec, self.journal.missing_samples(spec.number))
        self.journal.expect(spec.number, request_digest(task))
        if self.reuse.sources:
            self.reuse.add_known_tokens(job.prompter, task)
        return task

    def save(self, answers: list[Answer]) -> None:
        self.journal.append(answers)
        logged = self._logged_rows
        for number, line in answers:
            if "error" in line and number not in logged and len(logged) < _FAILURES_LOGGED:
                logged.add(number)
                logger.warning("Row {} failed{} at {}", shown(line["id"]), self.job.in_label, line["error"])


class Answered(NamedTuple):
    timeline: Timeline
    duplicates: int


def answer_missing(parts: Sequence[Unfinished], engine: Engine | None) -> Answered:
    """Step the engine until every journal is complete. Without one, only rows that fail are left."""
    config = parts[0].job.config
    done, total = _count_done(parts), sum(part.job.rows.first_slots[-1] for part in parts)
    duplicates = None
    rows: Iterable[tuple[int, int]]
    if engine and config.scheduler.plan:
        missing = [(part.job, part.journal.missing()) for part in parts]
        rows, workload = plan_order(missing, total - done, engine.max_sequences)
        duplicates = Duplicates(engine, engine.max_sequences)
    else:
        rows, workload = _in_input_order(parts), Workload.even(total - done)
    progress, timeline = Progress(done, total, workload), Timeline()
    tasks = _drawn(parts, rows, progress)
    if engine:
        sources = [Source(rejected_answer=part.job.deriver.rejected_answer) for part in parts]
        steps = answer_together(duplicates or engine, tasks, sources)
    else:
        steps = ({at: failed_answers(task, str(task.request))} for at, task in tasks)

    tokens_before = engine.statistics.generated_tokens if engine else 0
    # A signal waits, so that the step under way can end and be saved.
    with deferred_interrupts() as interrupted, showing(done, total, config.logging.progress) as show:
        for answers in steps:
            for at, own in answers.items():
                with engine.profiler.phase("save") if engine else nullcontext():
                    parts[at].save(own)
                progress.done += len(own)
            progress.tokens = engine.statistics.generated_tokens - tokens_before if engine else 0
            show(progress.done, progress.describe)
            timeline.note(progress.done - done, progress.tokens)
            if interrupted.is_set():
                raise KeyboardInterrupt
    return Answered(timeline, duplicates.copied if duplicates else 0)


def specs_of(jobs: Sequence[Job], rows: Iterable[tuple[int, int]]) -> Iterator[tuple[int, RowSpec]]:
    """Each job's index and row's number as that index and the parsed row, whose images are being cut by then."""
    specs = ((at, jobs[at].parser.parse(jobs[at].rows[number])) for at, number in rows)
    return jobs[0].cutter.ahead(specs, itemgetter(1)) if jobs[0].checkpoint.vision else specs


def _count_done(parts: Sequence[Unfinished]) -> int:
    return sum(part.journal.totals.results for part in parts)


def _in_input_order(parts: Sequence[Unfinished]) -> Iterator[tuple[int, int]]:
    """Pairs of a job and a row's number, with the jobs' versions of one row side by side."""

    def missing(at: int) -> Iterator[tuple[int, int]]:
        return ((at, number) for number, _ in parts[at].journal.missing())

    return heapq.merge(*map(missing, range(len(parts))), key=lambda row: row[1])


def _drawn(
    parts: Sequence[Unfinished], rows: Iterable[tuple[int, int]], progress: Progress
) -> Iterator[tuple[int, Task]]:
    for at, spec in specs_of([part.job for part in parts], rows):
        task = parts[at].task(spec)
        progress.rows_drawn += 1
        progress.samples_drawn += len(task.samples)
        if isinstance(task.request, Request):
            progress.max_tokens_drawn += len(task.samples) * task.request.sampling.max_tokens
        yield at, task
