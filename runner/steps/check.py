"""Checks every step before any weight loads, by opening its job on a row that stands in for those to come."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ...ops import Entropy, SetupError
from ..engine.model_info import ModelInfo
from ..engine.request import Request
from ..engine.runner import start_request
from ..engine.statistics import Statistics
from ..job.dry_run import shown_prompt
from ..job.open import Job, open_job
from ..job.outcome import Invocation
from ..questions.open import about, open_questions
from ..quoting import listed, shown
from ..readers.document_files import with_default_column
from ..readers.field_paths import names_along
from ..readers.query import Table, check_query, example_of, tables_read
from ..readers.splitting import CHUNK, SOURCE_ID
from ..results.preflight import check_outputs
from ..settings.config import JobConfig
from ..settings.input import InputSettings
from ..settings.questions import question_configs
from ..store.journal import json_line
from .columns import Example, example_result, may_have, stand_in
from .config import INPUT, OF_CHUNKS, OF_THE_FILE, Source, Step, naming_step
from .query import ANSWER_COLUMNS
from .tables import file_table


@dataclass(frozen=True)
class Checked:
    step: Step  # with the root's `input.gold` only if its rows have that field
    result: Example  # a line of its `results.jsonl`
    reads: list[str]  # where its rows come from: earlier steps, and `input` for its file
    prompts: list[str]  # of a row whose values are their own names: one, or one for each question


def check_steps(steps: list[Step], root: JobConfig, spill: Path) -> list[Checked]:
    checker = _Checker(steps, root.input.path, spill)
    for step in steps:
        with naming_step(step.name):
            checker.add(step)
    checked = list(checker.checked.values())
    if (gold := root.input.gold) is not None and not any(it.step.config.input.gold for it in checked):
        raise SetupError(f"input.gold is {shown(gold)}, but no step has that field in its rows, so none is judged.")
    return checked


class _Checker:
    def __init__(self, steps: list[Step], root_path: str | None, spill: Path) -> None:
        self.checked: dict[str, Checked] = {}
        self._names, self._root_path, self._spill = [step.name for step in steps], root_path, spill

    def add(self, step: Step) -> None:
        row, reads = self._row_of(step)
        if step.config.input.chunk_tokens and row:
            row = row | {SOURCE_ID: row.get("id"), CHUNK: 0}
        step = _with_checked_gold(step, row)
        if step.launch is None:
            if step.config.output.format == "chat":
                _require(row, "output.format=chat", "messages")
            result = row | {"correct": False} if row and step.config.input.gold else row
            self.checked[step.name] = Checked(step, result, reads, [])
        else:
            self.checked[step.name] = Checked(step, *_rehearsed(step, row, reads))

    def _row_of(self, step: Step) -> tuple[Example, list[str]]:
        """An example of the step's rows, and the tables that they come from."""
        settings = step.config.input
        if step.source is Source.FILE:
            return self._row_of_file(settings), [INPUT]
        if step.source is Source.JOB_BEFORE:
            before = list(self.checked)[-1]
            return self.checked[before].result, [before]
        assert settings.sql is not None
        named = tables_read(settings.sql, [INPUT, *self._names])
        if ahead := [name for name in named if name not in (INPUT, *self.checked)]:
            cause = "its own results" if ahead[0] == step.name else f"{ahead[0]}, which comes later"
            raise SetupError(f"The query reads {cause}. It may read {', '.join([INPUT, *self.checked])}.")
        if INPUT not in named and step.file.path != self._root_path:
            raise SetupError(f"input.path is set, but the query does not read it. That file is the table {INPUT}.")
        tables = {name: Table(None, checked.result) for name, checked in self.checked.items()}
        if INPUT in named:
            tables[INPUT] = Table(None, self._row_of_file(step.file, settings.sql))
        try:
            return check_query(settings.sql, tables), named
        except SetupError as error:
            raise SetupError(f"{error}{self._hint(settings.sql, named)}") from None

    def _row_of_file(self, settings: InputSettings, query: str | None = None) -> Example:
        row = example_of(file_table(settings, self._spill, query))
        return row if len(row) > 1 else None  # an empty file or share has only `id`

    def _hint(self, sql: str, named: list[str]) -> str:
        """Which key would give a step's results a column that the query names."""
        results = [it.result for name, it in self.checked.items() if name in named and it.step.launch]
        for column, key in (("parsed", "parse: true"), ("messages", "messages: true"), ("answer", "extract: REGEX")):
            is_named = re.search(rf"(?<!AS )\b{column}\b", sql, re.IGNORECASE)
            if is_named and results and not any(may_have(result, column) for result in results):
                return f"\nA step's results have {column} if it has output: {{{key}}}."
        return ""


def _with_checked_gold(step: Step, row: Example) -> Step:
    settings = step.config.input
    if (gold := settings.gold) is None:
        return step
    has_answer = step.launch is not None or any(may_have(row, name) for name in ANSWER_COLUMNS)
    if step.inherits_gold and not (row and has_answer and may_have(row, gold)):
        return replace(step, config=replace(step.config, input=replace(settings, gold=None)))
    if not has_answer:
        raise SetupError("input.gold is set, but the query has no column to judge. Name one answer, with AS answer.")
    _require(row, "input.gold", gold)
    return step


def _require(row: Example, key: str, path: str) -> None:
    if row and not may_have(row, path):
        raise SetupError(
            f"{key} needs the field {shown(path)}, which its rows lack. Found: {listed(names_along(row, [path]))}."
        )


def _rehearsed(step: Step, row: Example, reads: list[str]) -> tuple[Example, list[str], list[str]]:
    """Open the step's job on a stand-in row, which refuses whatever the real rows would be refused for."""
    config, launch = step.config, step.launch
    assert launch is not None
    if step.source is Source.FILE:
        config = replace(config, input=with_default_column(config.input))
    questions = question_configs(config)
    for name, own in questions.items():
        if own.input.gold:
            _require(row, f"questions.{name}.gold", own.input.gold)
    wanted = [name for own in (config, *questions.values()) for name in own.input.ask_fields]
    wanted += config.input.prompt_columns or ([] if row else ["prompt", "query", "document"])
    if config.input.image:
        _require(row, "input.image", config.input.image)
    if config.input.history:
        wanted.append(config.input.history)
        _require(row, "input.history", config.input.history)
    with TemporaryDirectory() as folder:
        (file := Path(folder, "row.jsonl")).write_bytes(json_line(stand_in(row, wanted, config.input.image)))
        defaults = {key: getattr(InputSettings, key) for key in (*OF_THE_FILE, *OF_CHUNKS) if key != "path"}
        settings = replace(config.input, path=str(file), **defaults)
        output = replace(config.output, reuse=None, columns=config.output.columns if row else None)
        trial = replace(config, input=settings, output=output, dry_run=True)
        invocation = Invocation(Path(folder, "job"))
        if not questions:
            with open_job(trial, invocation) as job:
                launch.check(job.checkpoint)
                return example_result(job.config, job.checkpoint, row), reads, _checked_prompt(job)
        with open_questions(trial, invocation) as opened:
            launch.check(checkpoint := opened.whole.checkpoint)
            prompts = []
            for name, job in opened.jobs.items():
                with about(name):
                    prompts += _checked_prompt(job)
            return example_result(config, checkpoint, row), reads, prompts


def _checked_prompt(job: Job) -> list[str]:
    """Empty if the stand-in makes no request, as where rows bring token ids."""
    check_outputs(replace(job.config, input=replace(job.config.input, gold=None)), job.checkpoint, job.rows, job.parser)
    request = job.prompter.task(job.parser.parse(job.rows[0]), range(1)).request
    if not isinstance(request, Request):
        return []
    if job.config.input.prompt_columns and not request.tiles:  # rows then bring no settings, so a fault is the config's
        model_info = ModelInfo.of(job.checkpoint, job.tokenizer(), job.config.model.context_length(job.checkpoint))
        try:
            start_request(request, model_info, Entropy.OFF, Statistics())
        except ValueError as error:
            raise SetupError(f"Every row would fail: {error}") from None
    return [shown_prompt(job, request.prompt)]
