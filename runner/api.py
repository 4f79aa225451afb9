"""paddlewheel from Python: load a model once, and generate from any iterable."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from datetime import date
from typing import Any, TypeVar

import numpy as np

from ..models.settings import ModelSettings
from ..ops import Backend, SetupError
from ..ops.devices import open_device
from .engine.load import load_runner
from .engine.request import SamplingParams
from .engine.settings import CacheSettings, LoggingSettings, PrefillSettings, SchedulerSettings
from .input.fitting import Fitter
from .input.prompts import Prompter
from .input.records import Record, shown
from .input.rows import count_samples, make_row
from .input.settings import SHAPING_KEYS, InputSettings
from .input.task import Task
from .job.config import build, unknown_key
from .job.loop import answer
from .speculation import SpeculationSettings
from .text.tokenizer import Tokenizer

T = TypeVar("T")

_MODEL_KEYS = tuple(field.name for field in fields(ModelSettings) if field.name != "path")


class LLM:
    """A loaded model.

    >>> llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", max_batch_size=64)
    >>> for result in llm.generate(["Name a river.", "Name a lake."], max_tokens=32):
    ...     print(result["id"], result["text"])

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
        keywords = _Keywords(settings)
        model = build(ModelSettings, {"path": str(path), **keywords.take(_MODEL_KEYS)}, "model")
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
        self._runner = load_runner(backend, model, scheduler, cache, prefill, drafts, logging)
        self._current_call: object = None

    def generate(self, rows: str | Iterable[str | Mapping[str, Any]], **settings: Any) -> Iterator[dict[str, Any]]:
        """Each result as it finishes, with the fields of a line of `results.jsonl`. A bad row gets an `error`.

        A row is a prompt, or a mapping with the fields of an input row. Rows are drawn only as there is room for them.
        `settings` are the keys of the config's sampling section, and those of its input section that shape a prompt.
        One call runs at a time: reading from a new one drops what an earlier one had not finished.
        """
        if hasattr(rows, "columns"):  # iterating over it would give the columns, and their names would be the prompts
            raise SetupError('rows is a table. Give its rows, as in frame.to_dict("records").')
        keywords = _Keywords(settings)
        sampling = keywords.section(SamplingParams, "sampling")
        shaping = build(InputSettings, keywords.take(SHAPING_KEYS), "input")
        keywords.refuse_the_rest()
        try:
            sampling.check()
        except ValueError as error:
            raise SetupError(str(error)) from None
        fitter = Fitter(self.tokenizer, self.checkpoint, self.context_length, shaping.overlong)
        prompter = Prompter(self.checkpoint, fitter, shaping, sampling, date.today())

        def tasks() -> Iterator[Task]:
            for number, given in enumerate([rows] if isinstance(rows, str | Mapping) else rows):
                row = make_row(number, _record(number + 1, given, shaping), shaping)
                yield prompter.task(row, range(count_samples(row.fields, shaping, sampling.n)))

        return self._results(tasks())

    def _results(self, tasks: Iterable[Task]) -> Iterator[dict[str, Any]]:
        if self._current_call is not None:  # it was abandoned, or interrupted in the middle of a step
            self._runner.clear()
        call = self._current_call = object()
        for answers in answer(self._runner, tasks):
            for _, line in answers:
                yield line
                if self._current_call is not call:
                    raise RuntimeError("A later call of generate() has dropped the rest of this one.")
        self._current_call = None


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
    if isinstance(given, str):
        return Record(place, {settings.text_field: given})
    if isinstance(given, Mapping):
        return Record(place, {name: _plain(value) for name, value in given.items()})
    return Record(place, {}, f"a row is a prompt or a mapping of fields, but this is {shown(given)}")


def _plain(value: Any) -> Any:
    """A notebook's tuples, arrays and NumPy numbers, as the lists and numbers that a file would bring."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
