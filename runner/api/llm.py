"""A model that is loaded once, and generates from any iterable."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import count, starmap
from os import PathLike
from typing import Any, cast

from ...ops import Backend, SetupError
from ..cluster.launch import Launch
from ..engine.runner import Runner
from ..job.duplicates import Duplicates
from ..job.loop import answer
from ..job.sharing import SharedRunner
from ..job.sight import Sight
from ..prompts.cutting import ImageCutter
from ..prompts.embedding import settings_for
from ..prompts.prompter import prompter_for
from ..prompts.row_spec import RowParser, RowSpec
from ..quoting import shown
from ..readers.images.pinning import Pinner
from ..readers.images.stash import Stash
from ..readers.rows import count_samples, make_row
from ..readers.splitting import RowSplitter
from ..results.derived import Deriver
from ..settings.config import build, check_sampling
from ..settings.engine import LoggingSettings
from ..settings.files import is_file_name
from ..settings.input import InputSettings
from ..settings.keys import Affects
from ..settings.output import OutputSettings
from ..settings.sampling import SamplingParams
from ..settings.validators import Validators
from ..speculation import SpeculationSettings
from ..text.tokenizer import Tokenizer
from .keywords import DEFAULT_MODEL, Keywords
from .logs import log_only_warnings_by_default
from .order import InputOrder
from .rows import image_field, record_of, rows_of


class LLM:
    """A loaded model.

    >>> llm = LLM("smollm2-360m", max_batch_size=64)
    >>> for result in llm.generate(["Name a river.", "Name a lake."], max_tokens=32):
    ...     print(result["id"], result["text"])

    `path` is a folder, a preset or a hub name.
    `settings` are `entropy`, `entropy_of` and the keys of the config's model, device, scheduler, cache and prefill
    sections, with `cache_dtype` for the cache's. What cannot be used raises SetupError.
    """

    def __init__(
        self,
        path: str = DEFAULT_MODEL,
        *,
        device: str | Backend = "auto",
        threads: int | None = None,
        speculation: str | SpeculationSettings = "suffix",
        **settings: Any,
    ) -> None:
        log_only_warnings_by_default()
        keywords = Keywords(settings)
        launch = keywords.launch(path, device, threads, speculation)
        model, launch = launch.model, replace(launch, logging=keywords.section(LoggingSettings, Affects.ANSWERS))
        keywords.refuse_the_rest()

        self.checkpoint = model.open()
        self.context_length = model.context_length(self.checkpoint)
        self._adapters, self._plans = list(model.adapters), launch.scheduler.plan
        self.tokenizer = Tokenizer(self.checkpoint)
        self._launch, self._sight, self._loading_tower = launch, Sight(model, self.checkpoint), threading.Lock()
        self._runner = SharedRunner(partial(_runner_of, launch))
        self.checkpoint.check_unchanged()

    def generate(self, rows: Any, *, ordered: bool = True, **settings: Any) -> Iterator[dict[str, Any]]:
        """The results in the order of the rows and their samples, or with `ordered=False` as they finish.

        Each has the fields of a line of `results.jsonl`. A bad row gets an `error`.
        `rows` is a table or any iterable, from which rows are drawn only as there is room for them. A row is a prompt,
        a PIL image, or a mapping with the fields of an input row.
        `settings` are `parse`, `extract`, `messages`, `gold`, the sampling keys, and input keys that shape a prompt.
        Calls may overlap or nest. They share the batch, and each gives the results that it would give alone.
        """
        if isinstance(rows, PathLike) or (isinstance(rows, str) and is_file_name(rows)):
            raise SetupError(
                f"rows is {shown(rows)}, which is a file's name, but generate reads no file. "
                "Give the file to paddlewheel.run. If this is a prompt, put it in a list."
            )
        keywords = Keywords(settings)
        sampling = keywords.section(SamplingParams)
        access = keywords.take(["fetch_images", "image_folder"])
        inputs = keywords.section(InputSettings, Affects.ANSWERS, Affects.DERIVED, **access)
        inputs = settings_for(self.checkpoint, replace(inputs, image=inputs.image or image_field(rows)))
        output = build(OutputSettings, keywords.take(["parse", "extract", "messages"]), "output")
        parse = output.parse or sampling.reasoning_tokens is not None
        if output.extract is not None and self.checkpoint.pipeline:
            raise SetupError(f"extract is set, but {self.checkpoint.name} makes no text. Leave it out.")
        keywords.refuse_the_rest()
        check_sampling(sampling)
        given_rows = rows_of(rows, inputs)
        self._sight.require_for(inputs)
        parser, stash = RowParser(self.checkpoint, inputs, sampling, self._adapters), Stash()
        pinned = Pinner(inputs, stash, self._can_see, is_stream=True)
        cutter = ImageCutter(inputs, stash, lambda: self._sight.checkpoint)
        prompter = prompter_for(
            parser,
            self.tokenizer,
            context=self.context_length,
            today=date.today(),
            parse=parse,
            wants_reasoning=parse,
            cutter=cutter,
        )

        validators = Validators(settings.get("json_schema"))
        derive = Deriver(prompter, parse, inputs.gold, validators, output.extract, output.messages)
        order = InputOrder(self._runner.max_sequences)
        split, numbers = RowSplitter(inputs, self.checkpoint, lambda: self.tokenizer), count()
        owed: dict[int, int] = {}  # by a given row's place, from 1: how many of its results have yet to finish
        places: dict[int, list[int]] = {}  # by a row's number: that place, once for each result that it still owes

        def specs() -> Iterator[tuple[RowSpec, range]]:
            for place, given in enumerate(given_rows, 1):
                stash.clear()  # the cutter has taken the last row's images
                parts = split(pinned(record_of(place, given, inputs, validators)))
                made = [make_row(next(numbers), part, inputs) for part in parts]
                samples = count_samples(made[0], inputs, None if self.checkpoint.pipeline else sampling.n)
                owed[place] = samples * len(made)
                for row in made:
                    places[row.number] = [place] * samples
                    if ordered:
                        order.expect(samples)
                    yield parser.parse(row), range(samples)

        def settle(number: int) -> None:
            """Count one of a row's results. A given row's validators are dropped after the last of all its parts."""
            place = places[number].pop()
            owed[place] -= 1
            if not places[number]:
                del places[number]
            if not owed[place]:
                del owed[place]
                validators.of_rows.pop(place, None)

        def results() -> Iterator[dict[str, Any]]:
            with self._runner.client() as client:
                queue = Duplicates(client, self._runner.max_sequences) if self._plans else client
                tasks = starmap(prompter.task, cutter.ahead(specs(), lambda it: it[0]))
                for answers in answer(queue, tasks, derive, order.has_room, rejected_answer=derive.rejected_answer):
                    for number, _ in answers:
                        settle(number)
                    yield from order.release(answers) if ordered else (line for _, line in answers)

        return results()

    def _can_see(self) -> bool:
        """The first image loads the model again, with its vision tower. Rows that are under way start over."""
        with self._loading_tower:
            if self._sight.can_see() and not self._launch.model.sees_images:
                launch = replace(self._launch, model=self._sight.model)
                self._runner.reload(partial(_runner_of, launch))
                self._launch = launch
                self.checkpoint.check_unchanged()
            return self._launch.model.sees_images


def _runner_of(launch: Launch) -> Runner:
    return cast(Runner, launch.runner())  # keywords cannot name another loader
