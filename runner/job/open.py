"""The first stage of a job: find the model, read the whole input, and lock the output folder."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property
from time import perf_counter
from typing import Any

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..prompts.cutting import ImageCutter
from ..prompts.embedding import settings_for
from ..prompts.prompter import Prompter, prompter_for
from ..prompts.row_spec import RowParser
from ..readers.formats import read_records
from ..readers.images.pinning import Pinner
from ..readers.images.stash import Stash
from ..readers.records import Record
from ..readers.rows import Rows
from ..readers.sample import sampled
from ..readers.share import dealt
from ..readers.splitting import split_rows
from ..results.accuracy import Tally
from ..results.derived import Deriver
from ..results.preflight import has_gold
from ..settings.config import JobConfig
from ..settings.input import InputSettings
from ..store.folder import Folder
from ..store.manifest import Manifest
from ..store.migrations import MakeRows, rows_of_finished_job
from ..store.no_floor import goes_on_without_floor, without_floor
from ..store.origin import Origin, absolute, origin_of
from ..store.reused_folders import reused_folders
from ..text.tokenizer import Tokenizer
from .outcome import Invocation
from .sight import Sight


class Stopwatch:
    """Splits a job's time into loading and all the rest, from which its speed is computed."""

    def __init__(self) -> None:
        self.load_seconds = 0.0
        self._start = perf_counter()

    @property
    def work_seconds(self) -> float:
        return perf_counter() - self._start - self.load_seconds

    @contextmanager
    def loading(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self.load_seconds += perf_counter() - start


@dataclass(frozen=True)
class Job:
    """What every later stage needs. The costly parts are made on first use, as a finished job may need none."""

    config: JobConfig
    invocation: Invocation
    folder: Folder
    reused_folders: list[Folder]  # those that `output.reuse` names
    checkpoint: Checkpoint
    rows: Rows
    parser: RowParser
    make_rows: MakeRows
    stopwatch: Stopwatch
    resources: ExitStack  # closed when the job ends
    tokenizer: Callable[[], Tokenizer]  # cached
    whole_input_rows: int | None  # about how many rows the job would have without `input.sample`, if that is set
    predates_floor: bool  # it goes on with a job or a sweep from before `sampling.choice_floor`
    origin: Origin
    cutter: ImageCutter  # jobs that run together share it
    label: str = ""  # names it among jobs that run together

    @property
    def in_label(self) -> str:
        """What a message adds to say which job it is about."""
        return f" in {self.label}" if self.label else ""

    @property
    def reuses_itself(self) -> bool:
        """Whether `output.reuse` names the job's own folder, which allows it to replace the results there."""
        return self.folder in self.reused_folders

    @cached_property
    def manifest(self) -> Manifest:
        with self.stopwatch.loading():  # a local checkpoint's weights are hashed
            manifest = Manifest.of(self.config, self.checkpoint, self.rows, self.predates_floor)
        own = {"folder": absolute(self.folder.path), "wants_reasoning": self.config.wants_reasoning}
        return replace(manifest, origin=self.origin | own)

    @cached_property
    def prompter(self) -> Prompter:
        """Chat templates may print the job's start date, so `plan_job` settles that date before it uses this."""
        config, checkpoint = self.config, self.checkpoint
        today = date.today() if config.dry_run else self.manifest.start.date()
        with self.stopwatch.loading():
            return prompter_for(
                self.parser,
                self.tokenizer(),
                context=config.model.context_length(checkpoint),
                today=today,
                parse=config.parses,
                wants_reasoning=config.wants_reasoning,
                cutter=self.cutter,
            )

    @cached_property
    def deriver(self) -> Deriver:
        config = self.config
        return Deriver(
            self.prompter,
            config.parses,
            config.input.gold,
            config.validators,
            config.output.extract,
            config.output.messages,
        )

    def tally(self) -> Tally | None:
        """Compare `results.jsonl` with `input.gold`, whatever its lines say under `correct`."""
        gold = self.config.input.gold
        if gold is None or not has_gold(self.rows, gold):  # a shard's rows may have none
            return None
        return self.deriver.tally(self.rows, self.folder.results, gold)

    def has_derived_fields(self, summary: dict[str, Any]) -> bool:
        """Whether a finished job has the fields that the settings derive. A validator may have been edited."""
        return summary.get("derived_with", {}) == self.config.derived_with and not self.config.validators


@contextmanager
def open_job(config: JobConfig, invocation: Invocation) -> Iterator[Job]:
    """No result in the folder is changed yet. A dry run does not lock it."""
    stopwatch, folder = Stopwatch(), Folder(invocation.folder)
    folder.refuse_to_hold(config.input)
    folder.path.mkdir(parents=True, exist_ok=True)
    reused = reused_folders(config, folder)
    with stopwatch.loading():
        checkpoint = config.model.open()
        config.model.context_length(checkpoint)  # refuses a `model.max_length` that is too long
    may_change = config.output.overwrite or bool(reused)
    stash, sight = (
        config.input.stash or Stash(),
        Sight(config.model, checkpoint, folder.predates_images and not may_change),
    )
    config = replace(config, input=settings_for(checkpoint, replace(config.input, spill=folder.path, stash=stash)))
    with stopwatch.loading():
        sight.require_for(config.input)
    tokenizer, read = cache(lambda: Tokenizer(checkpoint)), 0

    def counted(records: Iterable[Record]) -> Iterator[Record]:
        nonlocal read
        for record in records:
            read += 1
            yield record

    with ExitStack() as resources:

        def make_rows(records: Iterable[Record], settings: InputSettings) -> Rows:
            spool = resources.enter_context(tempfile.TemporaryFile(dir=folder.path))
            with stopwatch.loading():  # `input.sample` reads the whole input, which says nothing of the job's speed
                drawn = sampled(counted(records) if settings.sample else records, settings)
                pinned = Pinner(settings, stash, sight.can_see).each(dealt(drawn, settings))
                chosen = split_rows(pinned, settings, checkpoint, tokenizer)
            return Rows(chosen, settings, None if checkpoint.pipeline else config.sampling.n, spool)

        rows = _read_input(config, folder, make_rows, may_change)
        config, checkpoint = replace(config, model=sight.model), sight.checkpoint
        if not config.dry_run:
            resources.enter_context(folder.locked())
        if predates_floor := goes_on_without_floor(config, folder, invocation.sweep, invocation.typed):
            config = without_floor(config)
        parser = RowParser(checkpoint, config.input, config.sampling, config.model.adapters)
        whole = round(len(rows) * read / sample) if (sample := config.input.sample) and sample < read else None
        yield Job(
            config,
            invocation,
            folder,
            reused,
            checkpoint,
            rows,
            parser,
            make_rows,
            stopwatch,
            resources,
            tokenizer,
            whole,
            predates_floor,
            origin_of(config, folder.path),
            ImageCutter(config.input, stash, lambda: checkpoint),
        )


def _read_input(config: JobConfig, folder: Folder, make_rows: MakeRows, may_change: bool) -> Rows:
    """An input that is refused today is let through for a finished job of an earlier format, which must still open."""
    try:
        with closing(read_records(config.input)) as records:
            return make_rows(records, config.input)
    except SetupError as error:
        if not may_change and (summary := folder.final_summary()):
            with suppress(SetupError):
                if rows := rows_of_finished_job(Manifest.read(folder), summary, config.input, make_rows):
                    logger.warning("This job is finished, and opens as it is. A new job would be refused: {}", error)
                    return rows
        raise
