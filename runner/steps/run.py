"""Runs a job with steps: checks them all, runs each in turn in a folder of its own, and then sums them up."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from loguru import logger

from ..cluster.launch import Launch
from ..job.console import JobLog
from ..job.job import run_with
from ..job.outcome import Invocation, Outcome, Status
from ..job.terminal import say
from ..questions.run import run_questions
from ..readers.document_files import folder_of, with_default_column
from ..readers.images.stash import Stash
from ..readers.query import Table, results_table
from ..readers.shards import STANDARD_INPUT, find_shards
from ..readers.urls import is_remote
from ..readers.usability import NoRows
from ..settings.config import JobConfig
from ..store.folder import Folder
from ..store.manifest import began_without_amx
from .check import Checked, check_steps
from .config import INPUT, Source, naming_step, steps_of
from .engines import Engines
from .finish import finish_steps
from .folder import claim, manifests_in, refuse_other_rows, refuse_to_replace, stored_jobs, vacate
from .query import run_query, write_rows
from .tables import input_of, tables_of


def run_steps(root: JobConfig, launch: Launch, invocation: Invocation, log: JobLog, resources: ExitStack) -> Outcome:
    folder = Folder(invocation.folder)
    refuse_to_replace(root, steps_of(root, launch), folder)
    folder.path.mkdir(parents=True, exist_ok=True)
    resources.callback(_remove_if_empty, folder.path)
    scratch = Path(resources.enter_context(TemporaryDirectory(prefix="paddlewheel-")))
    root = _with_repeatable_input(_with_images(root), scratch)
    checked = check_steps(steps_of(root, launch), root, folder.path)
    readers = [it.step for it in checked if INPUT in it.reads and it.step.file.path]
    refuse_other_rows(root, readers, invocation)
    run = _Run(root, checked, invocation, log)
    resources.callback(run.engines.keep_for, [])
    if root.dry_run:
        return Outcome(run.dry(scratch))

    resources.enter_context(folder.locked())
    log.save_in(folder.log)
    before = None if folder.manifest.exists() else folder.final_summary()
    claim(root, run.steps, readers, invocation)
    return finish_steps(root, run.steps, run.each(), folder, before)


class _Run:
    def __init__(self, root: JobConfig, checked: list[Checked], invocation: Invocation, log: JobLog) -> None:
        self.steps, self.engines = [it.step for it in checked], Engines()
        self._root, self._checked, self._invocation, self._log = root, checked, invocation, log
        self._draws_on = stored_jobs(root, self.steps, invocation)
        self._began_without_amx = not root.output.overwrite and began_without_amx(manifests_in(invocation.folder))
        self._tables: dict[str, Table] = {}  # of the steps that have run

    def each(self) -> dict[str, Outcome]:
        outcomes = {}
        for place, checked in enumerate(self._checked, 1):
            step, folder = checked.step, Folder(self._invocation.folder / checked.step.name)
            logger.info("Step {} of {}: {}", place, len(self.steps), step.name)
            with naming_step(step.name):
                outcomes[step.name] = self._job(checked, folder) if step.launch else self._query(checked, folder)
            self._tables[step.name] = results_table(folder.results, checked.result)
            self.engines.keep_for(self.steps[place:])
        return outcomes

    def dry(self, scratch: Path) -> Status:
        """A step whose rows need no model gets a job's dry run. Of any other, the prompt is shown without a row."""
        status = Status.DONE
        for place, checked in enumerate(self._checked, 1):
            step, folder = checked.step, Folder(self._invocation.folder / checked.step.name)
            spare, model = Folder(scratch / step.name), step.config.model.path if step.launch else "a query"
            say("\n" * (place > 1) + f"Step {place} of {len(self.steps)}: {step.name}, {model}")
            with naming_step(step.name):
                if awaited := [name for name in checked.reads if name not in (INPUT, *self._tables)]:
                    _show_unknown(checked, awaited)
                elif step.launch:
                    status = max(status, self._job(checked, folder if folder.manifest.exists() else spare).status)
                else:
                    rows = self._query(checked, spare).summary["rows"]
                    self._tables[step.name] = results_table(spare.results, checked.result)
                    say(f"{rows:,} rows{_columns(checked)}")
        return status

    def _query(self, checked: Checked, folder: Folder) -> Outcome:
        tables = tables_of(checked.step, self._tables, folder.path)
        return Outcome(Status.DONE, run_query(checked.step, tables, checked.result, folder))

    def _job(self, checked: Checked, folder: Folder) -> Outcome:
        """The step's job, which reuses its own folder: that is what computes only the rows that have changed."""
        step, config = checked.step, checked.step.config
        assert step.launch is not None
        own = str(folder.path)
        config = replace(
            config,
            input=replace(input_of(step, self._tables, self._invocation.folder), image_folder=folder_of(step.file)),
            output=replace(config.output, dir=own, reuse=None if config.output.overwrite else own),
            draws_on=self._draws_on[step.name],
            rows_may_lack_gold=step.source is not Source.FILE,
        )
        invocation = replace(self._invocation, folder=folder.path, files={}, sweep=None, quiet=True)
        try:
            if step.source is Source.JOB_BEFORE and not Folder(Path(str(config.input.path))).results.stat().st_size:
                raise NoRows
            if not (config.dry_run or folder.manifest.exists()):  # it may hold a query's rows, or none
                vacate(folder)
            run = run_questions if config.questions else run_with
            engine = self.engines.of(step.launch)
            if self._began_without_amx:  # a new step may open the device that a stored one borrows later
                engine.pass_over_amx()
            return run(config, invocation, engine, self._log)
        except NoRows:
            if step.source is Source.FILE:
                raise
        if config.dry_run:
            say("No rows")
            return Outcome(Status.DONE)
        return Outcome(Status.DONE, write_rows([], step, checked.result, folder))


def _remove_if_empty(folder: Path) -> None:
    """A dry run or a refused one leaves no folder behind."""
    with suppress(OSError):
        folder.rmdir()


def _show_unknown(checked: Checked, awaited: list[str]) -> None:
    say(f"Its rows wait for {' and '.join(awaited)}{_columns(checked)}")
    for prompt in checked.prompts:
        say(f"The prompt, with a row's fields in angle brackets:\n{prompt}")


def _columns(checked: Checked) -> str:
    return f". Its columns: {', '.join(checked.result)}" if checked.result and not checked.step.launch else ""


def _with_images(root: JobConfig) -> JobConfig:
    """Later steps may ask about the file's images too, so all know their field, and share their stash."""
    settings = root.input
    return replace(
        root, input=replace(settings, image=with_default_column(settings).image, stash=settings.stash or Stash())
    )


def _with_repeatable_input(root: JobConfig, scratch: Path) -> JobConfig:
    """The input is read for the check and for each step that names it, so a pipe is saved first."""
    path = root.input.path
    if path is None or is_remote(path) or not (path == STANDARD_INPUT or Path(path).is_fifo()):
        return root
    (shard,), saved = find_shards(path), scratch / f"input{''.join(Path(path).suffixes)}"
    with shard.open() as pipe, saved.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return replace(root, input=replace(root.input, path=str(saved), image_folder=folder_of(root.input)))
