"""The last stage of a job: write `results.jsonl` and all that is made from it, and tell the user. It needs no model."""

import json
import shutil

from loguru import logger

from ..readers.records import Record
from ..results import accuracy
from ..results.chat import write_conversations
from ..results.copies import Table, write_npy
from ..results.openai_batch import write_responses
from ..results.report.job import job_page
from ..results.report.thumbnails import thumbnails
from ..results.report.timeline import Timeline
from ..results.summary import Summary, choice_figures, closing_lines, mean_entropy, run_summary, with_derived_figures
from ..store.folder import json_file
from ..store.journal import Journal
from ..store.own_files import replacing
from .console import show_answers
from .execute import Run
from .open import Job
from .outcome import Outcome, Status
from .plan import Finished


def finish_job(job: Job, ending: Run | Finished) -> Outcome:
    summary = _finish_run(job, ending) if isinstance(ending, Run) else _update_finished(job, ending.summary)
    status = Status.ROWS_FAILED if summary["failed"] else Status.DONE
    if isinstance(ending, Run):
        return Outcome(status, summary)
    return Outcome(status, summary, is_outdated=ending.is_outdated, was_finished=True)


def announce(job: Job, outcome: Outcome) -> None:
    """Give the closing lines of a job that is finished."""
    summary = dict(outcome.summary)
    if outcome.was_finished:
        logger.info("This job is already complete. These are the figures of the run that ended it.")
    if job.config.input.path is None:
        show_answers(job.rows, job.folder.results, with_prompts=job.config.input.prompt is None)
    logger.info("{}", "\n".join(closing_lines(summary, job.folder)))
    if summary["failed"]:
        logger.warning("Failed rows: {:,}. Each has its cause under `error` in the results.", summary["failed"])


def _finish_run(job: Job, run: Run) -> Summary:
    """The journal is removed after the summary is written. A kill before that leaves a job that resumes."""
    config, folder, stopwatch = job.config, job.folder, job.stopwatch
    sha256 = _write_results(job, run.journal)
    _write_copies(job, config.output.format)
    if config.logging.profile and run.profiler:
        folder.write(folder.profile, json.dumps(run.profiler.trace()).encode())
        logger.info("{}\n", run.profiler.table())
    summary = run_summary(run.figures, len(job.rows), stopwatch.load_seconds, stopwatch.work_seconds, sha256)
    summary |= choice_figures(folder.results)
    if config.logging.entropy:
        summary["mean_entropy"] = mean_entropy(folder.results)
    if job.manifest.mixed_bits:
        summary["mixed_bits"] = True
    summary = _write_summary(job, summary, tally := job.tally())
    if not summary["retryable"]:  # otherwise the next run may need the tokens in `.earlier/`
        folder.drop_earlier(keep_last=True)
    folder.journal.unlink()
    if config.output.report:
        _write_report(job, summary, tally, run.timeline)
    return summary


def _update_finished(job: Job, summary: Summary) -> Summary:
    """Give a finished job the derived fields, copies and report that the settings newly ask for."""
    if summary["samples"] != job.rows.first_slots[-1]:  # an earlier release's, whose results cannot be paired with rows
        return summary
    folder, outputs, tally = job.folder, job.folder.outputs(), None
    job.manifest.note_input_rows(folder, job.rows)
    if not job.has_derived_fields(summary):
        summary = _derive_again(job, summary)
        summary = _write_summary(job, summary, tally := job.tally())
    _write_copies(job, *(form for form, copy in folder.copies.items() if copy in outputs), job.config.output.format)
    if (folder.report in outputs or job.config.output.report) and folder.report not in folder.outputs():
        _write_report(job, summary, tally or job.tally(), None)
    return summary


def _write_results(job: Job, journal: Journal) -> str:
    """Write the journal's lines in the order of the rows, with their derived fields. Gives the file's SHA-256."""
    folder, draft = job.folder, job.folder.draft(job.folder.results)
    with replacing(draft) as file:
        sha256 = journal.copy_in_order(file)
    sha256, checks = job.deriver.rewrite(job.rows, draft) or (sha256, journal.checks)
    folder.files.install(draft, folder.results)
    folder.write(folder.checks, checks)
    with folder.files.writing(folder.requests) as file:
        journal.copy_requests(file)
    return sha256


def _derive_again(job: Job, summary: Summary) -> Summary:
    """Rewrite `results.jsonl` for another `output.parse` or `input.gold`, and discard what was made from it."""
    folder, draft = job.folder, job.folder.draft(job.folder.results)
    folder.files.discard(folder.report, folder.batch_output, *folder.copies.values())
    shutil.copyfile(folder.results, draft)
    if rewritten := job.deriver.rewrite(job.rows, draft):
        sha256, checks = rewritten
        # The other figures are still the old results'. Matching no settings makes a killed job compute them again.
        summary = summary | {"results_sha256": sha256, "derived_with": None}
        folder.revise(checks, summary)
    draft.unlink(missing_ok=True)
    return summary


def _write_summary(job: Job, summary: Summary, tally: accuracy.Tally | None) -> Summary:
    """Write `summary.json`, with the figures that come from derived fields made anew."""
    summary = with_derived_figures(summary, job.config, job.folder.results, tally)
    if tally is not None:
        tally.warn()
    job.folder.write(job.folder.summary, json_file(summary))
    return summary


def _write_copies(job: Job, *forms: str) -> None:
    """Write the results in these `output.format`s, and as an OpenAI batch's output, unless they are there already."""
    config, folder, rows, pipeline = job.config, job.folder, job.rows, job.checkpoint.pipeline
    if rows.has_batch_lines and folder.batch_output not in folder.outputs():
        model, created = job.manifest.model, int(job.manifest.start.timestamp())
        with folder.files.writing(folder.batch_output) as file:
            write_responses(file, rows, folder.results, model, created, job.checkpoint)
    for form in (it for it in forms if it in folder.copies and folder.copies[it] not in folder.outputs()):
        with folder.files.writing(folder.copies[form]) as file:
            if form == "npy" and pipeline:
                width = () if pipeline.field == "score" else (pipeline.width,)
                write_npy(file, folder.results, pipeline.field, (rows.first_slots[-1], *width))
            elif form == "chat":
                write_conversations(file, job.deriver.conversations(rows, folder.results))
            else:
                table = Table(rows, folder.results, job.parser if config.parses else None, config.output.columns)
                (table.write_csv if form == "csv" else table.write_parquet)(file)


def _write_report(job: Job, summary: Summary, tally: accuracy.Tally | None, timeline: Timeline | None) -> None:
    name, settings, tokenizer = job.checkpoint.name, job.config.input, job.tokenizer()

    def images(row: Record) -> list[str]:
        return thumbnails(job.parser.parse(row), job.cutter) if job.checkpoint.vision else []

    with job.folder.files.writing(job.folder.report) as file:
        file.write(job_page(name, summary, job.rows, job.folder.results, settings, tokenizer, timeline, tally, images))
