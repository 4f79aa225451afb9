"""Turns a row into a request for an embedding model or a cross-encoder, as sentence-transformers would tokenize it."""

from collections.abc import Collection
from dataclasses import fields
from datetime import date
from functools import cached_property
from typing import Any

from ...models.checkpoint import Checkpoint
from ...models.pipeline import Pipeline
from ...ops import SetupError
from ..engine.request import CONSTRAINTS, Request, SamplingParams
from . import openai_batch
from .fitting import Fitter
from .prompts import Prompter
from .records import RowError, listed, shown
from .rows import Row
from .settings import InputSettings
from .templates import Pieces
from .wording import Wording, Writer

_NO_ANSWER = SamplingParams(max_tokens=0)
# These ask for something of generated tokens. The other sampling keys only steer them, and are passed over.
_OF_TOKENS = (*CONSTRAINTS, "n", "logprobs", "top_logprobs", "prompt_logprobs", "reasoning_tokens")
_CHARACTERS_PER_TOKEN = 16  # a text that is longer than this allows is tried in part, before all of it is tokenized


class PairSettings(InputSettings):
    """A cross-encoder's, whose prompt is two fields."""

    @cached_property
    def pieces(self) -> Pieces:
        return [("", "query"), ("\n", "document")]

    @property
    def prompt_setting(self) -> str:
        return "This cross-encoder"


def settings_for(checkpoint: Checkpoint, settings: InputSettings) -> InputSettings:
    """The settings by which this model's rows are read."""
    if checkpoint.pipeline is None or checkpoint.pipeline.field != "score" or isinstance(settings, PairSettings):
        return settings
    if settings.prompt_columns or settings.prompt is not None:
        given = settings.prompt_setting if settings.prompt_columns else "input.prompt"
        raise SetupError(f"{given} is set, but {checkpoint.name} scores pairs. Give rows with query and document.")
    return PairSettings(**{key.name: getattr(settings, key.name) for key in fields(settings)})


def prompter_for(
    checkpoint: Checkpoint,
    fitter: Fitter,
    settings: InputSettings,
    sampling: SamplingParams,
    today: date,
    parse: bool,
    adapters: Collection[str] = (),
) -> Prompter:
    if checkpoint.pipeline:
        return EmbeddingPrompter(checkpoint, checkpoint.pipeline, fitter, settings, sampling, today)
    if settings.prompt_name is not None:
        raise SetupError(f"input.prompt_name is set, but {checkpoint.name} is no embedding model. Leave it null.")
    return Prompter(checkpoint, fitter, settings, sampling, today, parse, adapters)


class _PlainWriter(Writer):
    _template = None  # a decoder may have kept that of the model that it was made from


class EmbeddingPrompter(Prompter):
    """A text that is too long loses its end, whatever `input.overlong` says, as that is part of the model."""

    thinking = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        pipeline: Pipeline,
        fitter: Fitter,
        settings: InputSettings,
        sampling: SamplingParams,
        today: date,
    ) -> None:
        self._makes = f"{checkpoint.name} makes {pipeline.field}s and no text"
        unfit = [f"input.{key}" for key in ("system", "gold") if getattr(settings, key) is not None]
        if unfit := unfit + [f"sampling.{key}" for key in _asked_of_tokens(sampling)]:
            raise SetupError(f"{unfit[0]} is set, but {self._makes}. Leave it out.")
        super().__init__(checkpoint, fitter, settings, sampling, today)
        self._writer = _PlainWriter(checkpoint, settings, today)
        self._pipeline, self._length = pipeline, fitter.context
        self._prefix = _prompt(checkpoint.name, pipeline, settings.prompt_name)
        self._start, self._middle, self._end, self._second_type = self._frame()
        self._room = self._length - len(self._start + self._middle + self._end)
        if self._room < 1:
            raise SetupError(f"model.max_length is {self._length}, which the special tokens alone fill. Raise it.")
        self._skipped = len(self._start + self._tokens(self._prefix)) if self._prefix else 0

    def _read(self, fields: dict[str, Any]) -> tuple[Wording | list[int], dict[str, Any]]:
        if openai_batch.is_batch_line(fields, self._settings):
            raise RowError(f"this is a line of an OpenAI batch, but {self._makes}: give the text as prompt")
        return super()._read(fields)

    def _request(
        self, row: Row, source: Wording | list[int], own: dict[str, Any], samples: list[int]
    ) -> tuple[Request, bool]:
        if own and (unfit := [*own.keys() & {"continuation"}, *_asked_of_tokens(self._row_sampling(own))]):
            raise RowError(f"{unfit[0]} is set, but {self._makes}: remove it")
        if not isinstance(source, Wording):
            tokens, first_part, truncated = source[: self._length], 0, len(source) > self._length
        elif self._pipeline.field == "score":
            tokens, first_part, truncated = self._pair(*source.parts)
        else:
            own_tokens = self._enough_tokens(self._prefix + source.render(source.parts))
            tokens = self._start + own_tokens[: self._room] + self._end
            first_part, truncated = self._skipped, len(own_tokens) > self._room
        return Request(row.id, tokens, _NO_ANSWER, samples=samples, first_part=first_part), truncated

    def _pair(self, query: str, document: str) -> tuple[list[int], int, bool]:
        """The longer text is cut first. If both must be, it has the odd token."""
        first, second, room = self._tokens(self._prefix + query), self._tokens(document), self._room
        shorter = min(len(first), len(second), room // 2)
        kept = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
        tokens = self._start + first[: kept[0]] + self._middle + second[: kept[1]] + self._end
        first_part = len(tokens) - (0 if self._second_type is None else len(second[: kept[1]]) + self._second_type)
        return tokens, first_part, len(first) + len(second) > room

    def _frame(self) -> tuple[list[int], list[int], list[int], int | None]:
        """The special tokens before, between and after the texts, and how many have the second token type, if any."""
        raw, pair = self.fitter.tokenizer.raw, self._pipeline.field == "score"
        framed = raw.encode("a", "a") if pair else raw.encode("a")
        ids, own = framed.ids, [place for place, special in enumerate(framed.special_tokens_mask) if not special]
        half, seconds = len(own) // 2, sum(framed.type_ids)
        middle = ids[own[half - 1] + 1 : own[half]] if pair else []
        return ids[: own[0]], middle, ids[own[-1] + 1 :], seconds - half if seconds else None

    def _enough_tokens(self, text: str) -> list[int]:
        """Those of the whole text, or of a start that reaches well past the limit."""
        length = self._length * _CHARACTERS_PER_TOKEN
        while len(tokens := self._tokens(text[:length])) < 2 * self._length + 64 and length < len(text):
            length *= 4
        return tokens

    def _tokens(self, text: str) -> list[int]:
        if self._pipeline.lower_case:  # letter by letter, as the tokenizers library does: a final Σ stays σ
            text = "".join(map(str.lower, text))
        return self.fitter.tokenizer.encode(text, False)


def _asked_of_tokens(sampling: SamplingParams) -> list[str]:
    return [key for key in _OF_TOKENS if getattr(sampling, key) != getattr(_NO_ANSWER, key)]


def _prompt(model: str, pipeline: Pipeline, name: str | None) -> str:
    if name is None:
        return pipeline.prompts.get(pipeline.default_prompt or "", "")
    if name and name not in pipeline.prompts:
        cure = f"Use one of {listed(pipeline.prompts)}" if pipeline.prompts else "Put the text in input.template"
        raise SetupError(f"input.prompt_name is {shown(name)}, and {model} has no such prompt. {cure}.")
    return pipeline.prompts.get(name, "")
