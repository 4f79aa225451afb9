"""`output.reuse`: copies the results that this job would compute to the same bytes, and goes on from cut-off ones.

A result is a function of its request, its sample's number, `Manifest.settings` and the backend. Some settings may
differ: `n` only says which samples there are, `max_tokens` only where an answer or a long prompt is cut, and what the
size of chunks or the choice floor changes shows in a request's digest.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import islice

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..engine.request import Beginning, Request
from ..prompts.prompter import Prompter
from ..prompts.task import Task
from ..readers.images.pinning import DIGESTS
from ..readers.records import Record
from ..readers.rows import Rows
from ..settings.config import JobConfig
from .directory import Directory
from .folder import Folder
from .journal import Journal
from .lines import Answer, IsRejudged, Line, as_result_of
from .manifest import Manifest
from .request_digest import has_same_noise, request_digest
from .reused_job import ReusedJob, rounded_differently
from .stored import StoredJob

_LINES_AT_ONCE = 256


class Reuse:
    """The stored jobs that a job draws on. `draw_on` adds each, and `require` drops those of another arithmetic."""

    def __init__(
        self, config: JobConfig, checkpoint: Checkpoint, rows: Rows, resources: ExitStack, is_rejudged: IsRejudged
    ) -> None:
        self.sources: list[ReusedJob] = []
        self.continued = 0  # results that went on from stored tokens
        self._config, self._checkpoint, self._rows, self._resources = config, checkpoint, rows, resources
        self._is_rejudged = is_rejudged
        self._named: set[Folder] = set()  # the user is told if these are of no use
        self._of_other_days: list[ReusedJob] = []
        self._has_served: dict[ReusedJob, bool] = {}  # for each source that had lines for a missing row

    def draw_on(self, folder: Folder, is_named: bool, manifest: Manifest, has_date: bool) -> None:
        """Add the folder's job, unless its settings differ. A new job takes the date of its first source.

        Another date matters only where a prompt shows it. Request digests tell.
        """
        try:
            stored = StoredJob(folder, manifest, self._config, self._checkpoint)
            if stored.older:  # every earlier format had another arithmetic
                if is_named:
                    logger.warning("Nothing is reused from {}: {}.", folder.path, rounded_differently(stored.manifest))
                return
            source = ReusedJob(stored, self._rows, self._config, self._resources, self._is_rejudged)
        except (SetupError, OSError) as error:
            if not is_named:
                return
            cause = f"{error.filename} cannot be read: {error.strerror}." if isinstance(error, OSError) else error
            raise SetupError(f"output.reuse cannot draw on {folder.path}: {cause}") from None
        if is_named:
            self._named.add(folder)
        obstacles = manifest.obstacles_to_reuse(stored.manifest)
        if not (obstacles or has_date or self.sources):
            manifest.started = stored.manifest.started
        if not obstacles and stored.manifest.start.date() != manifest.start.date():
            self._of_other_days.append(source)
        self._add_unless(source, "; ".join(obstacles))

    def require(self, backend: str, exact: bool) -> None:
        """Drop the sources whose bits this backend would not give."""
        sources, self.sources = self.sources, []
        for source in sources:
            self._add_unless(source, source.other_arithmetic(backend, exact))

    def copy(self, prompter: Prompter, journal: Journal) -> int:
        """Add to the journal each missing result that a source has whole. Gives their number."""
        if not self.sources:
            return 0
        answers, copied = self._whole_answers(prompter, journal), 0
        while batch := list(islice(answers, _LINES_AT_ONCE)):
            journal.append(batch)
            copied += len(batch)
        for source in self._of_other_days:
            if self._has_served.get(source) is False:
                self._warn(source, _other_day(source))
        if copied or self._named:
            logger.info("Reused {:,} of {:,} results", copied, self._rows.first_slots[-1])
        return copied

    def add_known_tokens(self, prompter: Prompter, task: Task) -> None:
        """Give the task's request the longest beginning that a source has of each of its answers."""
        if isinstance(task.request, Request):
            row = self._rows[task.row.number]
            sources = self._directory.sources_for(row, task.samples)
            usable = (source.usable(prompter, task, row, source.candidates(row, task.samples)) for source in sources)
            lines = [line for found in usable for line, _ in found if line["token_ids"]]
            lines.sort(key=lambda line: len(line["token_ids"]))
            task.request.begun = {line["sample"]: _beginning(line) for line in lines}
            self.continued += len(task.request.begun)

    def _add_unless(self, source: ReusedJob, obstacle: str | None) -> None:
        if obstacle:
            self._warn(source, obstacle)
        else:
            self.sources.append(source)

    def _warn(self, source: ReusedJob, obstacle: str) -> None:
        if source.stored.folder in self._named:
            logger.warning("Nothing is reused from {}: {}.", source.stored.folder.path, obstacle)

    @cached_property
    def _directory(self) -> Directory:
        """It is made on first use, when the sources are settled."""
        return Directory(self.sources, self._rows)

    def _whole_answers(self, prompter: Prompter, journal: Journal) -> Iterator[Answer]:
        for number, samples in journal.missing():
            row, task = self._rows[number], None
            if row.error:
                continue
            for source in self._directory.sources_for(row, samples):
                if candidates := source.candidates(row, samples):
                    task = task or _expected(prompter, row, journal)  # only now, so that no new row is tokenized twice
                    usable = source.usable(prompter, task, row, candidates)
                    self._has_served[source] = self._has_served.get(source) or bool(usable)
                    yield from _taken(task, usable, samples)
                if not samples:
                    break
            if samples and self._may_be_renumbered(row):
                yield from self._renumbered(prompter, task or _expected(prompter, row, journal), samples)

    def _may_be_renumbered(self, row: Record) -> bool:
        """Whether it is a part such as `a.md#6`, which an edit above it may have made of `a.md#5`, or an image,
        whose file may have been renamed.

        Under a template no row has a `max_tokens` of its own, so an equal digest then means an equal request.
        """
        settings = self._config.input
        return (settings.format == "images" and settings.sql is None) or (
            bool(settings.prompt_columns) and ("#" in str(row.id) or DIGESTS in row.fields)
        )

    def _renumbered(self, prompter: Prompter, task: Task, samples: list[int]) -> Iterator[Answer]:
        if isinstance(task.request, Request) and has_same_noise(task.request, None):
            for source in self._directory.sources_with(request_digest(task)):
                yield from _taken(task, source.answers_to(task, samples), samples)
                if not samples:
                    break


def _expected(prompter: Prompter, row: Record, journal: Journal) -> Task:
    task = prompter.task(prompter.parser.parse(row), ())
    journal.expect(row.number, request_digest(task))
    return task


def _taken(task: Task, usable: list[tuple[Line, bool]], samples: list[int]) -> Iterator[Answer]:
    """The lines that are whole, as the task's answers. Their samples are struck off the list."""
    for line, is_whole in usable:
        if is_whole:
            samples.remove(line["sample"])
            yield Answer(task.row.number, as_result_of(task, line))


def _other_day(source: ReusedJob) -> str:
    return f"it began on {source.stored.manifest.start.date()}, a date that the chat template may have printed"


def _beginning(line: Line) -> Beginning:
    top = [[(entry["id"], entry["logprob"]) for entry in entries] for entries in line.get("top_logprobs", ())]
    return Beginning(line["token_ids"], line.get("logprobs", []), top, line.get("entropy", []))
