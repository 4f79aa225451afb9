"""The third stage of a job: fill its journal with every missing result, by copying it or by running the model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from loguru import logger

from ..engine.protocol import Profile
from ..engine.request import Request
from ..engine.statistics import Statistics
from ..results.report.timeline import Timeline
from ..results.summary import RunFigures
from ..store.journal import Journal
from ..store.manifest import began_without_amx
from ..store.resume import reopen
from .answering import Unfinished, answer_missing
from .engine import LazyEngine
from .open import Job
from .plan import Plan


@dataclass(frozen=True)
class Run:
    journal: Journal  # complete, and closed
    figures: RunFigures
    timeline: Timeline
    profiler: Profile | None  # None if no model was needed


def execute_jobs(
    planned: Sequence[tuple[Job, Plan]], engine: LazyEngine, on_start: Callable[[], None] = lambda: None
) -> list[Run]:
    """Run jobs of one model together, so that what their rows share is computed once.

    That work is no one job's, so each `Run` has the engine's figures for all of them.
    `on_start` is called once the engine has started, and before any folder is changed.
    """
    for job, _ in planned:
        _ = job.prompter  # it may refuse a setting, so it is made before any weight loads
        if job.checkpoint.vision:
            engine.see_images()
    if began_without_amx(manifest for _, plan in planned for manifest in plan.goes_on_from):
        engine.pass_over_amx()
    arithmetics = [_start_engine(job, plan, engine) for job, plan in planned]
    on_start()
    with ExitStack() as journals:
        parts, stored = [], []
        for (job, plan), (backend, exact) in zip(planned, arithmetics, strict=True):
            _claim_folder(job, plan, backend, exact)  # only now, so that a job that cannot start loses nothing
            journal = journals.enter_context(closing(Journal(job.folder.journal, job.rows)))
            parts.append(Unfinished(job, plan.reuse, journal))
            stored.append(_take_stored(job, plan, journal))
        if engine.loaded is None and (needy := next(filter(_needs_model, parts), None)):
            _load_model(needy.job, engine)
        loaded = engine.loaded
        if loaded and parts[0].job.config.logging.profile:
            loaded.profiler.restart()
        before = loaded.statistics.snapshot() if loaded else Statistics()
        timeline, duplicates = answer_missing(parts, loaded)
    statistics, profiler = (loaded.statistics.since(before), loaded.profiler) if loaded else (before, None)
    runs = []
    for part, arithmetic, counts in zip(parts, arithmetics, stored, strict=True):
        totals, continued, whole_input_rows = part.journal.totals, part.reuse.continued, part.job.whole_input_rows
        figures = RunFigures(
            totals, statistics, *arithmetic, *counts, continued, duplicates, whole_input_rows, engine.isa
        )
        runs.append(Run(part.journal, figures, timeline, profiler))
    return runs


def _take_stored(job: Job, plan: Plan, journal: Journal) -> tuple[int, int, int]:
    """Copy what can be reused. Gives the rows that were done, the rows that copying finished, and the copies."""
    if resumed := journal.count_done():
        logger.info("Going on from {:,} rows that are done{}", resumed, job.in_label)
    reused = plan.reuse.copy(job.prompter, journal)
    return resumed, journal.count_done() - resumed if reused else 0, reused


def _needs_model(part: Unfinished) -> bool:
    job = part.job
    tasks = (job.prompter.task(job.parser.parse(job.rows[number]), ()) for number, _ in part.journal.missing())
    return any(isinstance(task.request, Request) for task in tasks)


def _start_engine(job: Job, plan: Plan, engine: LazyEngine) -> tuple[str, bool]:
    """Gives the engine's arithmetic. The model stays unloaded as long as stored results may answer every row."""
    reuse, may_have_all = plan.reuse, not job.rows or (bool(plan.resumed) and job.reuses_itself)
    with job.stopwatch.loading():
        if engine.is_local and (reuse.sources or may_have_all):
            engine.check(job.checkpoint)
            reuse.require(*engine.arithmetic())
            if reuse.sources or may_have_all:
                return engine.arithmetic()
    _load_model(job, engine)
    reuse.require(*engine.arithmetic())
    return engine.arithmetic()


def _load_model(job: Job, engine: LazyEngine) -> None:
    if engine.loaded is not None:
        return
    count = len(job.rows)
    logger.info("Loading {} for {:,} {}", job.checkpoint.name, count, "row" if count == 1 else "rows")
    with job.stopwatch.loading():
        engine.load()
    job.checkpoint.check_unchanged()  # since it was hashed for job.json


def _claim_folder(job: Job, plan: Plan, backend: str, exact: bool) -> None:
    """Make the folder that of this job, unfinished. Results that are not this job's leave before its manifest comes."""
    folder = job.folder
    if plan.resumed:
        with job.stopwatch.loading():
            reopen(plan.resumed, job.rows, job.prompter, job.deriver.is_rejudged)
    else:
        if job.config.output.overwrite:
            folder.drop_earlier()
        elif job.reuses_itself:
            folder.set_aside()
        folder.clear()
    job.manifest.note_backend(backend, exact)
    job.manifest.write(folder, job.rows)
    for name, text in job.invocation.files.items():
        folder.write(folder.path / name, text.encode())
