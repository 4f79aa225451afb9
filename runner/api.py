"""paddlewheel from Python: load a model once, and generate from any iterable."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from loguru import logger

from ..models.presets import preset
from ..models.settings import ModelSettings
from ..ops import Backend, SetupError
from ..ops.devices import open_device
from .engine.load import load_runner
from .engine.request import SamplingParams
from .engine.settings import CacheSettings, LoggingSettings, PrefillSettings, SchedulerSettings
from .input.digests import as_text
from .input.field_names import respelled
from .input.fitting import Fitter
from .input.prompts import Prompter
from .input.records import TOO_DEEP, Record, shown
from .input.rows import count_samples, make_row
from .input.settings import SHAPING_KEYS, InputSettings
from .input.task import Task
from .job.config import build, settle, unknown_key
from .job.loop import answer
from .job.sharing import SharedRunner
from .speculation import SpeculationSettings
from .text.tokenizer import Tokenizer

T = TypeVar("T")

_MODEL_KEYS = tuple(field.name for field in fields(ModelSettings) if field.name != "path")


class LLM:
    """A loaded model.

    >>> llm = LLM("smollm2-360m", max_batch_size=64)
    >>> for result in llm.generate(["Name a river.", "Name a lake."], max_tokens=32):
    ...     print(result["id"], result["text"])

    `path` is a folder, a preset or a hub name.
    `settings` are `entropy`, `entropy_of` and the keys of the config's model, scheduler, cache and prefill sections.
    What cannot be used raises SetupError.
    """

    def __init__(
        self,
        path: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
        *,
        device: str | Backend = "auto",
        threads: int | None = None,
        speculation: str | SpeculationSettings = "suffix",
        **settings: Any,
    ) -> None:
        _log_only_warnings_by_default()
        keywords = _Keywords(settings)
        named = None if Path(path).is_dir() else preset(str(path))
        model = build(ModelSettings, (named or {"path": str(path)}) | keywords.take(_MODEL_KEYS), "model")
        scheduler = keywords.section(SchedulerSettings, "scheduler")
        cache = keywords.section(CacheSettings, "cache")
        prefill = keywords.section(PrefillSettings, "prefill")
        logging = build(LoggingSettings, keywords.take(("entropy", "entropy_of")), "logging")
        keywords.refuse_the_rest()
        drafts = SpeculationSettings(speculation) if isinstance(speculation, str) else speculation

        self.checkpoint = model.open()
        self.context_length = model.context_length(self.checkpoint)
        self.tokenizer = Tokenizer(self.checkpoint)
        backend = open_device(device, threads) if isinstance(device, str) else device
        self._runner = SharedRunner(load_runner(backend, model, scheduler, cache, prefill, drafts, logging))

    def generate(self, rows: str | Iterable[str | Mapping[str, Any]], **settings: Any) -> Iterator[dict[str, Any]]:
        """Each result as it finishes, with the fields of a line of `results.jsonl`. A bad row gets an `error`.

        A row is a prompt, or a mapping with the fields of an input row. Rows are drawn only as there is room for them.
        `settings` are the keys of the config's sampling section, and those of its input section that shape a prompt.
        Calls may overlap or nest. They share the batch, and each gives the results that it would give alone.
        """
        if hasattr(rows, "columns"):  # iterating over it would give the columns, and their names would be the prompts
            raise SetupError('rows is a table. Give its rows, as in frame.to_dict("records").')
        keywords = _Keywords(settings)
        sampling = keywords.section(SamplingParams, "sampling")
        shaping = build(InputSettings, keywords.take(SHAPING_KEYS), "input")
        keywords.refuse_the_rest()
        settle(sampling)
        fitter = Fitter(self.tokenizer, self.checkpoint, self.context_length, shaping.overlong)
        prompter = Prompter(self.checkpoint, fitter, shaping, sampling, date.today())

        def tasks() -> Iterator[Task]:
            for number, given in enumerate([rows] if isinstance(rows, str | Mapping) else rows):
                row = make_row(number, _record(number + 1, given, shaping), shaping)
                yield prompter.task(row, range(count_samples(row.fields, shaping, sampling.n)))

        return self._results(tasks())

    def _results(self, tasks: Iterable[Task]) -> Iterator[dict[str, Any]]:
        with self._runner.share() as share:
            for answers in answer(share, tasks):
                yield from (line for _, line in answers)


def _log_only_warnings_by_default() -> None:
    """loguru's ready-made sink shows every level. A program that has removed it, or set its level, has chosen.

    No public call changes a sink, and replacing it would make the program's own `logger.remove(0)` fail.
    """
    if "LOGURU_LEVEL" not in os.environ:
        with suppress(KeyError, AttributeError):
            logger._core.handlers[0]._filter = _is_not_our_detail  # type: ignore[attr-defined]


def _is_not_our_detail(record: Any) -> bool:
    return record["level"].no >= logger.level("WARNING").no or not str(record["name"]).startswith("paddlewheel.")


class _Keywords:
    """Deals keyword arguments out to the sections of the config."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._known: list[str] = []

    def take(self, names: Iterable[str]) -> dict[str, Any]:
        names = list(names)
        self._known += names
        return {name: _plain(self._given[name]) for name in names if name in self._given}

    def section(self, kind: type[T], name: str) -> T:
        return build(kind, self.take(kind.__annotations__), name)

    def refuse_the_rest(self) -> None:
        for name in self._given:
            if name not in self._known:
                raise unknown_key(name, self._known, f"Choose from {', '.join(self._known)}.")


def _record(place: int, given: object, settings: InputSettings) -> Record:
    try:
        row = _plain(given)
    except RecursionError:
        return Record(place, {}, TOO_DEEP)
    if isinstance(row, str):
        return Record(place, {settings.text_field: row})
    if not isinstance(row, dict):
        return Record(place, {}, f"a row is a prompt or a mapping of fields, but this is {shown(row)}")
    record = respelled(Record(place, row), settings)
    for name in record.fields.keys() & settings.prompt_columns:  # dates and decimals, which a prompt holds as text
        record.fields[name] = json.loads(json.dumps(record.fields[name], default=as_text))
    return record


def _plain(value: Any) -> Any:
    """A notebook's tuples, arrays, NumPy numbers and empty cells, as the lists, numbers and nulls of a file."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return None if _is_empty_cell(value) else value


def _is_empty_cell(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")  # its markers exist only where the caller has imported it
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
