"""`output.reuse`: copies the results that this job would compute to the same bytes, and goes on from cut-off ones.

A result is a function of its row, its sample's number, `Manifest.settings`, the date and the backend. Two settings may
differ: `n` only says which samples there are, and `max_tokens` only where an answer is cut, or a long prompt.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from loguru import logger

from ...ops import SetupError
from ..engine.request import Beginning, Request
from ..input.prompts import Prompter
from ..input.reading import own_settings
from ..input.rows import Row, Rows
from ..input.settings import InputSettings
from ..input.task import Task
from ..output.answers import Answer
from ..output.folder import Folder
from ..output.journal import Journal
from .config import JobConfig
from .manifest import Manifest
from .source import Source

_LINES_AT_ONCE = 256


def reused_folders(config: JobConfig, own: Folder) -> list[Folder]:
    """The job that `output.reuse` names, or each job of the sweep that it names. The job's own folder comes first."""
    if config.output.reuse is None:
        return []
    path = Path(config.output.reuse).expanduser()
    folders = [Folder(file.parent) for file in [*path.glob("job.json")] or sorted(path.glob("*/job.json"))]
    if not folders and not (path.is_dir() and (path.samefile(own.path) or path.samefile(own.path.absolute().parent))):
        raise SetupError(f"output.reuse is {path}, which holds no job. Name the output.dir of an earlier job or sweep.")
    others = [folder for folder in folders if not folder.path.samefile(own.path)]
    if len(others) == len(folders):
        return others
    if config.output.overwrite:
        raise SetupError(f"output.overwrite=true would discard what output.reuse={path} is to keep. Leave one out.")
    return [own, *others]


def folders_to_draw_on(named: list[Folder], own: Folder, resuming: bool, overwrite: bool) -> list[Folder]:
    """With the jobs that each has set aside. The job's own were meant for it, so they count even if it names none."""
    folders = [] if overwrite else own.earlier() if resuming or own not in named else [own, *own.earlier()]
    folders += [each for folder in named if folder is not own for each in (folder, *folder.earlier())]
    return [it for it in folders if it.has_results and (it.journal.exists() or it.results.exists())]


def refuse_to_shrink(settings: InputSettings, count: int, earlier: Manifest, own: Folder) -> None:
    """A trial on a few rows must not take the place of a whole job."""
    for key, most in (("limit", settings.limit), ("sample", settings.sample)):
        if most == count < earlier.rows:
            raise SetupError(
                f"input.{key} is {most}, so this job would drop the other results of the {earlier.rows:,} rows in"
                f" {own.path}. Keep output.reuse, and choose another output.dir."
            )


class Reuse:
    def __init__(self, config: JobConfig, rows: Rows, resources: ExitStack) -> None:
        self.copied = self.continued = 0  # results
        self.sources: list[Source] = []
        self._config, self._rows, self._resources = config, rows, resources

    def draw_on(self, folder: Folder, manifest: Manifest, has_date: bool) -> None:
        """Unless its settings or its date differ. A job that has no date yet takes that of its first source."""
        try:
            source = Source(folder, self._rows, self._config.input, self._resources)
        except SetupError as error:
            raise SetupError(f"output.reuse cannot draw on {folder.path}: {error}") from None
        obstacles, day = manifest.obstacles_to_reuse(source.manifest), source.manifest.start.date()
        if not (obstacles or has_date or self.sources):
            manifest.started = source.manifest.started
        if not obstacles and day != manifest.start.date():
            obstacles = [f"it began on {day}, a date that the chat template may have printed"]
        if not obstacles and source.manifest.format_version == 1:
            logger.info("{} is of 0.1. If it met a fault that docs/upgrading.md lists, do not reuse it.", folder.path)
        self._keep_unless(source, "; ".join(obstacles))

    def require(self, backend: str, exact: bool) -> None:
        """Drop the sources whose bits this backend would not give."""
        sources, self.sources = self.sources, []
        for source in sources:
            self._keep_unless(source, source.other_bits(backend, exact))

    def copy(self, prompter: Prompter, journal: Journal) -> None:
        """Add to the journal what needs no model."""
        if self.sources:
            answers = self._finished(prompter, journal.missing())
            while batch := list(islice(answers, _LINES_AT_ONCE)):
                journal.append(batch)
                self.copied += len(batch)
            logger.info("Reused {:,} of {:,} results", self.copied, self._rows.first_slots[-1])

    def begun(self, prompter: Prompter, task: Task) -> Task:
        """The task, with the tokens that are known of its answers."""
        if isinstance(task.request, Request) and self.sources:
            lines = (it for source in self.sources for it in self._lines(source, prompter, task.row, task.samples))
            longest_last = sorted((line for line, _ in lines if line["token_ids"]), key=lambda it: len(it["token_ids"]))
            task.request.begun = {line["sample"]: _beginning(line) for line in longest_last}
            self.continued += len(task.request.begun)
        return task

    def _keep_unless(self, source: Source, obstacle: str | None) -> None:
        if obstacle:
            logger.warning("Nothing is reused from {}: {}.", source.path, obstacle)
        else:
            self.sources.append(source)

    def _finished(self, prompter: Prompter, missing: Iterable[tuple[int, list[int]]]) -> Iterator[Answer]:
        for number, samples in missing:
            row = self._rows[number]
            for source in () if row.error else self.sources:
                for line, is_whole in self._lines(source, prompter, row, tuple(samples)):
                    if is_whole:
                        samples.remove(line["sample"])
                        line["id"] = row.id
                        line.pop("input", None)
                        if data := prompter.data_of(row):
                            line["input"] = data
                        yield Answer(number, line)

    def _lines(
        self, source: Source, prompter: Prompter, row: Row, samples: Sequence[int]
    ) -> list[tuple[dict[str, Any], bool]]:
        """The stored lines whose tokens this job would pick too, each with whether it would end where they do."""
        lines = [line for sample in samples if (line := source.answer(row, sample))]
        then, now = source.manifest.settings["sampling.max_tokens"], self._config.sampling.max_tokens
        if not lines or not self._is_the_row(source, prompter, row, lines[0]):
            return []
        if not self._asks_the_same(source, prompter, row, lines[0], then):
            return []
        if then != now:  # unless the row has its own
            then, now = (it.sampling_of(row).max_tokens for it in (prompter.with_max_tokens(then), prompter))
        return [(line, then == now or _fits(line, then, now)) for line in lines]

    def _is_the_row(self, source: Source, prompter: Prompter, row: Row, line: dict[str, Any]) -> bool:
        """If it was edited: with the line's data put back, the job must have had it, and the request be the same."""
        data, settings = prompter.data_of(row), self._config.input
        if source.has(row.number):  # unless an earlier release took one of its settings for data
            return bool(line.get("input", {}).keys() <= data.keys())
        rest = {name: value for name, value in row.fields.items() if name not in data}
        former = row._replace(fields=rest | line.get("input", {}))
        if source.manifest.format_version == 1 or "truncated" in line or not source.had(former):
            return False
        then, now = prompter.task(former, ()), prompter.task(row, ())
        alike = then.request == now.request and own_settings(former, settings) == own_settings(row, settings)
        return alike and isinstance(now.request, Request) and not (then.truncated or now.truncated)

    def _asks_the_same(self, source: Source, prompter: Prompter, row: Row, line: dict[str, Any], limit: int) -> bool:
        """Whether the row still has the prompt and the noise of that line. Most are spared the tokenizing."""
        now = self._config.sampling.max_tokens
        other_noise = line["id"] != row.id and prompter.sampling_of(row).temperature > 0
        may_cut = limit != now and self._config.input.overlong == "truncate"
        # A lower limit may fall below the row's own min_tokens, and 0.1 made some prompts wrongly.
        if not (other_noise or may_cut or now < limit or source.manifest.format_version == 1):
            return True
        task = prompter.task(row, ())
        request = task.request
        if isinstance(request, str) or len(request.prompt) != line["prompt_tokens"]:
            return False
        if other_noise and not request.own_seed and request.continuation is None:
            return False
        if may_cut and (task.truncated or "truncated" in line):
            former = prompter.with_max_tokens(limit).task(row, ())
            return former.truncated == task.truncated and getattr(former.request, "prompt", None) == request.prompt
        return True


def _fits(line: dict[str, Any], then: int, now: int) -> bool:
    """Whether it ended by itself or at the context's end, and within the new limit."""
    tokens = len(line["token_ids"])
    return tokens <= now and (line["finish_reason"] == "stop" or tokens < then)


def _beginning(line: dict[str, Any]) -> Beginning:
    top = [[(entry["id"], entry["logprob"]) for entry in entries] for entries in line.get("top_logprobs", ())]
    return Beginning(line["token_ids"], line.get("logprobs", []), top, line.get("entropy", []))
