"""A job from start to end: read the rows, go on from what the folder holds, answer the rest, and write it up."""

import gc
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property
from time import perf_counter
from typing import Any, Protocol

from loguru import logger

from ...models.checkpoint import Checkpoint
from ...ops import SetupError
from ..engine.request import Request
from ..engine.worker import Worker
from ..input.embedding import prompter_for, settings_for
from ..input.fitting import Fitter
from ..input.prompts import Prompter
from ..input.readers import read_records
from ..input.records import Record, shown
from ..input.rows import Rows
from ..input.sample import sampled
from ..interrupts import interruptible
from ..output.copies import write_responses
from ..output.folder import Folder, replacing
from ..output.journal import Journal
from ..output.summary import closing_lines, mean_entropy, rows_per_second, summarize
from ..report.job import job_page
from ..report.timeline import Timeline
from ..text.tokenizer import Tokenizer
from .config import JobConfig
from .console import JobLog, Pace, progress, show_answers
from .dry_run import dry_run
from .idle import Idle
from .launch import Launch
from .loop import answer
from .manifest import Manifest, fills_system
from .outcome import Invocation, Outcome, Status
from .precedent import earlier_instruction_set
from .reuse import Reuse, folders_to_draw_on, refuse_to_shrink, reused_folders
from .write_up import WriteUp

_FAILURES_LOGGED = 10


class Launcher(Protocol):
    """Makes the worker. It is called only if something is left to do."""

    def check(self, checkpoint: Checkpoint) -> None: ...

    def __call__(self) -> AbstractContextManager[Worker]: ...


def run_job(config: JobConfig, launch: Launcher, invocation: Invocation) -> Outcome:
    """Run or resume a job. It leaves no log sink, signal handler or model behind, however it ends."""
    go_on = f"Finished rows are kept. To go on, run:\n  {invocation.resume_command}"
    with closing(JobLog(config.logging)) as log:
        try:
            with interruptible(), ExitStack() as resources:
                return _Job(config, launch, invocation, log, resources).run()
        except KeyboardInterrupt:
            logger.warning("Interrupted. {}", go_on)
            return Outcome(Status.INTERRUPTED)
        except SetupError as error:
            message = str(error)
        except OSError as error:
            where = error.filename or invocation.folder
            message = f"{where} cannot be written: {error.strerror or error}. Make room, or fix that first.\n{go_on}"
        except MemoryError:
            message = f"Memory ran out. Lower scheduler.max_batch_size or cache.num_blocks.\n{go_on}"
        except Exception as error:  # raised further, it would end a sweep, and its traceback would keep the model
            logger.opt(exception=True).error("paddlewheel has a fault. {}", go_on)
            return Outcome(Status.CRASHED, error=repr(error))
        finally:
            gc.collect()
        logger.error("{}", message)
        return Outcome(Status.UNUSABLE, error=message)


class _Job:
    def __init__(
        self, config: JobConfig, launch: Launcher, invocation: Invocation, log: JobLog, resources: ExitStack
    ) -> None:
        self._start = perf_counter()
        self._load_seconds = 0.0
        self._config, self._launch, self._invocation, self._log = config, launch, invocation, log
        self._resources = resources
        self._timeline: Timeline | None = None
        self._folder = Folder(invocation.folder)
        self._folder.refuse_to_hold(config.input.path)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._reused = reused_folders(config, self._folder)
        with self._loading():
            self._checkpoint = config.model.open()
            self._context = config.model.context_length(self._checkpoint)
        given = settings_for(self._checkpoint, config.input)
        plain_system = not config.output.overwrite and Manifest.has_plain_system(self._folder, given.system)
        config = self._config = replace(config, input=given.with_plain_system() if plain_system else given)
        spool = resources.enter_context(tempfile.TemporaryFile(dir=self._folder.path))  # noqa: SIM115
        with closing(read_records(config.input)) as records:
            with self._loading():  # drawing a sample reads the whole input, which says nothing of the job's speed
                chosen = sampled(records, config.input)
            self._keys_as_spelled = False
            starts_anew = config.output.overwrite or self._folder in self._reused
            if not starts_anew and Manifest.reads_keys_as_spelled(self._folder):
                chosen = map(self._as_spelled, chosen)
            self._rows = Rows(chosen, config.input, config.sampling.n, spool)
        if plain_system and fills_system(self._rows, given):
            logger.warning(
                "This job began when the braces in input.system were mere text, and they stay so."
                " To have them filled, use output.overwrite=true."
            )
        self._reuse = Reuse(config, self._rows, resources)
        self._write_up = WriteUp(config, self._rows, self._folder, lambda: self._prompter, self._checkpoint.pipeline)

    def run(self) -> Outcome:
        config, folder = self._config, self._folder
        if not config.dry_run:
            self._resources.enter_context(folder.locked())
        resuming = folder.has_results and not config.output.overwrite
        earlier = None
        if resuming or (folder.manifest.exists() and not config.output.overwrite):
            earlier = Manifest.read(folder)  # a job.json that is not ours is refused, even with no results
            if resuming and folder in self._reused:
                refuse_to_shrink(config.input, len(self._rows), earlier, folder)
                resuming = not self._manifest.differences(earlier, folder, self._rows)
            if resuming:
                self._manifest.take_over(earlier, folder, self._rows, self._invocation.reuse_command)
        for source in folders_to_draw_on(self._reused, folder, resuming, config.output.overwrite):
            self._reuse.draw_on(source, self._manifest, has_date=resuming)
        self._write_up.check()
        if config.dry_run:
            self._launch.check(self._checkpoint)
            return Outcome(dry_run(self._rows, self._prompter, self._checkpoint, self._context))

        self._log.save_in(folder.log)
        summary = folder.final_summary() if resuming else None
        if summary and summary["rows"] == len(self._rows) and not summary["retryable"]:
            logger.info("This job is already complete. These are the figures of the run that ended it.")
            summary["rows_per_second"] = rows_per_second(summary)
            summary = self._write_up.refresh(summary)
            self._write_copies()
        else:
            summary = self._complete(earlier if resuming else None)
        if config.output.report and not folder.report.exists():
            self._write_report(summary)
        if config.input.path is None:
            show_answers(self._rows, folder.results, with_prompts=config.input.prompt is None)
        logger.info("{}", "\n".join(closing_lines(summary, folder)))
        if summary["failed"]:
            logger.warning("Failed rows: {:,}. Each has its cause under `error` in the results.", summary["failed"])
        return Outcome(Status.ROWS_FAILED if summary["failed"] else Status.DONE, summary)

    def _complete(self, earlier: Manifest | None) -> dict[str, Any]:
        folder, rows, prompter, reuse = self._folder, self._rows, self._prompter, self._reuse
        self._keep_instruction_set(earlier)
        worker = self._first_worker()
        # Only now is the folder changed, so that a job that cannot start loses nothing.
        with self._claimed(earlier, worker) as journal:
            if resumed := journal.count_done():
                logger.info("Going on from {:,} rows that are done", resumed)
            reuse.copy(prompter, journal)
            copied = journal.count_done() - resumed if reuse.copied else 0
            requests = (prompter.task(rows[number], samples).request for number, samples in journal.missing())
            if isinstance(worker, Idle) and any(isinstance(request, Request) for request in requests):
                worker = self._loaded()
            self._answer_missing(worker, prompter, journal)
            with replacing(folder.results) as file:
                sha256 = journal.copy_in_order(file)
        if not journal.totals.retryable:  # or the next run may need their tokens
            folder.drop_earlier()
        sha256, checks = self._write_up.deriver.rewrite(rows, folder.results) or (sha256, journal.checks)
        self._write_copies()
        if self._config.logging.profile:
            worker.profiler.write(folder.profile)
            logger.info("{}\n", worker.profiler.table())
        seconds = perf_counter() - self._start - self._load_seconds
        summary = summarize(worker, journal.totals, len(rows), resumed, self._load_seconds, seconds, sha256, copied)
        summary |= {"reused": reuse.copied, "continued": reuse.continued}
        if self._config.logging.entropy:
            summary["mean_entropy"] = mean_entropy(folder.results)
        if self._manifest.mixed_bits:
            summary["mixed_bits"] = True
        summary = self._write_up.write_summary(summary)
        folder.write_checks(checks)  # last, as lines of the journal may need those that it replaces
        folder.journal.unlink()
        return summary

    def _keep_instruction_set(self, earlier: Manifest | None) -> None:
        own = [earlier] if earlier else [source.manifest for source in self._reuse.sources]
        isa = earlier_instruction_set(own, None if self._config.output.overwrite else self._invocation.sweep)
        if isa and isinstance(self._launch, Launch):
            with self._loading():
                self._launch = self._launch.keeping_to(isa)

    def _first_worker(self) -> Worker:
        """While all might be reused, only the backend is needed. On Ray, it takes a worker to tell which that is."""
        launch, reuse = self._launch, self._reuse
        if reuse.sources and isinstance(launch, Launch) and self._config.cluster.kind == "none":
            with self._loading():
                launch.check(self._checkpoint)
                backend = launch.make_backend()
            self._launch = launch.on(lambda: backend)
            reuse.require(backend.name, backend.exact)
            if reuse.sources:
                return Idle(backend)
        worker = self._loaded()
        reuse.require(worker.backend_name, worker.exact)
        return worker

    def _loaded(self) -> Worker:
        count = len(self._rows)
        logger.info("Loading {} for {:,} {}", self._checkpoint.name, count, "row" if count == 1 else "rows")
        with self._loading():
            return self._resources.enter_context(self._launch())

    def _as_spelled(self, record: Record) -> Record:
        """A job goes on reading its rows as it began to, or its results would no longer be theirs."""
        spelled = record.as_spelled()
        if spelled is not record and not self._keys_as_spelled:
            self._keys_as_spelled = True
            logger.warning(
                "This job began when keys such as ID or Max_Tokens, as on line {}, were mere data, and they stay so."
                " To have them honoured, use output.overwrite=true.",
                record.line,
            )
        return spelled

    @contextmanager
    def _claimed(self, earlier: Manifest | None, worker: Worker) -> Iterator[Journal]:
        """Results that are not this job's leave before its manifest comes."""
        folder, manifest = self._folder, self._manifest
        unchecked = earlier is not None and earlier.format_version == 1
        if unchecked:
            logger.info("This job began under 0.1. If docs/upgrading.md lists a fault that it has met, start it again.")
        if unchecked and not folder.journal.exists() and folder.final_summary() is None:
            logger.warning(
                "{} is not as the job wrote it, and is too old to have check values. Its whole lines are kept as they"
                " are. To compute them again, use output.overwrite=true.",
                folder.results,
            )
        if self._config.output.overwrite:
            folder.drop_earlier()
        elif earlier is None and folder in self._reused:
            folder.set_aside()
        folder.reopen(keep_results=earlier is not None)
        with closing(Journal(folder.journal, self._rows, None if unchecked else folder.read_checks())) as journal:
            if unchecked:  # before job.json says that there are check values
                folder.write_checks(journal.checks)
            manifest.note_backend(worker.backend_name, worker.exact)
            manifest.keys_as_spelled = self._keys_as_spelled
            manifest.write(folder, self._rows)
            for name, text in self._invocation.files.items():
                (folder.path / name).parent.mkdir(exist_ok=True)
                (folder.path / name).write_text(text, "utf-8")
            if journal.damaged:
                logger.warning("Damaged results, which will be computed again: {:,}", journal.damaged)
            yield journal

    def _answer_missing(self, worker: Worker, prompter: Prompter, journal: Journal) -> None:
        rows, totals = self._rows, journal.totals
        pace = Pace(totals.results, rows.first_slots[-1])
        tasks = (prompter.task(rows[number], samples) for number, samples in journal.missing())
        tasks = (pace.watch(self._reuse.begun(prompter, task)) for task in tasks)
        shown_failures: set[int] = set()
        timeline = self._timeline = Timeline()
        with (
            interruptible(deferred=True) as interrupted,
            progress(pace, self._config.logging.progress) as update,
        ):
            for answers in answer(worker, tasks):
                if answers:
                    with worker.profiler.phase("save"):
                        journal.append(answers)
                for number, line in answers:
                    if "error" in line and number not in shown_failures and len(shown_failures) < _FAILURES_LOGGED:
                        shown_failures.add(number)
                        logger.warning("Row {} failed at {}", shown(line["id"]), line["error"])
                tokens = worker.statistics.generated_tokens
                update(totals.results, tokens)
                timeline.note(totals.results - pace.done_before, tokens)
                if interrupted.is_set():
                    raise KeyboardInterrupt

    def _write_copies(self) -> None:
        folder, rows, manifest = self._folder, self._rows, self._manifest
        if rows.has_batch_lines and not folder.batch_output.exists():
            model, created = manifest.model, int(manifest.start.timestamp())
            with replacing(folder.batch_output) as file:
                write_responses(file, rows, folder.results, model, created, self._checkpoint)
        self._write_up.write_table(self._config.output.format)

    def _write_report(self, summary: dict[str, Any]) -> None:
        name, settings, tokenizer = self._checkpoint.name, self._config.input, Tokenizer(self._checkpoint)
        results, tally = self._folder.results, self._write_up.tally
        with replacing(self._folder.report) as file:
            file.write(job_page(name, summary, self._rows, results, settings, tokenizer, self._timeline, tally))

    @cached_property
    def _manifest(self) -> Manifest:
        with self._loading():  # a folder's weights are hashed
            return Manifest.of(self._config, self._checkpoint, self._rows)

    @cached_property
    def _prompter(self) -> Prompter:
        config, checkpoint = self._config, self._checkpoint
        today = date.today() if config.dry_run else self._manifest.start.date()
        with self._loading():
            fitter = Fitter(Tokenizer(checkpoint), checkpoint, self._context, config.input.overlong)
            return prompter_for(
                checkpoint, fitter, config.input, config.sampling, today, config.parses, config.model.adapters
            )

    @contextmanager
    def _loading(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._load_seconds += perf_counter() - start
