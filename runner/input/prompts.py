"""Turns a row into a request: its prompt's tokens, and its own sampling settings."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from loguru import logger

from ...models.checkpoint import Checkpoint
from ...ops import SetupError
from ..engine.request import Request, SamplingParams
from ..text.template import ChatTemplate, plain_turns
from . import openai_batch
from .fitting import Fitter
from .records import RowError, as_whole, listed, shown
from .rows import Row
from .settings import PROMPT_FIELDS, SAMPLING_KEYS, InputSettings
from .task import Task

_CONSTRAINTS = ("json_schema", "regex", "choices")
_NOT_DATA = frozenset({*PROMPT_FIELDS, *SAMPLING_KEYS, "continuation", "response_format"})


class Wording(NamedTuple):
    """A prompt's text, as the row's parts (which may be shortened) and what is put around them (which may not)."""

    parts: list[str]
    render: Callable[[Sequence[str]], str]
    templated: bool  # by the chat template, which brings its own special tokens


class Prompter:
    def __init__(
        self, checkpoint: Checkpoint, fitter: Fitter, settings: InputSettings, sampling: SamplingParams, today: date
    ) -> None:
        self.fitter = fitter
        self._settings = settings
        self._sampling = sampling
        self._today = today
        self._checkpoint = checkpoint
        self._warned_of_templated_text = False
        if settings.chat and self._template is None and settings.system is not None:
            raise SetupError(
                f"input.system is set, but {checkpoint.name} has no chat template. Put that text in input.template."
            )

    @cached_property
    def _template(self) -> ChatTemplate | None:
        """With input.chat=false it is read only if a row has messages, so a broken one stops no job of plain text."""
        return ChatTemplate.of(self._checkpoint)

    def task(self, row: Row, samples: Sequence[int]) -> Task:
        if row.error is not None:
            return Task(row, samples, row.error, {})
        data = self._data(row.fields)
        try:
            request, truncated = self._request(row, list(samples))
        except ValueError as error:
            return Task(row, samples, str(error), data)
        return Task(row, samples, request, data, truncated)

    def _data(self, fields: dict[str, Any]) -> dict[str, Any]:
        """What comes back under `input`."""
        if openai_batch.is_batch_line(fields, self._settings):
            return {key: value for key, value in fields.items() if key not in ("custom_id", "method", "url", "body")}
        used = () if self._settings.prompt_columns else _NOT_DATA
        return {key: value for key, value in fields.items() if key not in used and key != self._settings.id_field}

    def _request(self, row: Row, samples: list[int]) -> tuple[Request, bool]:
        fields, chat, variables = row.fields, self._settings.chat, self._settings.template_args
        source: Wording | list[int]
        if self._settings.prompt_columns:
            source, fields = self._from_columns(fields), {}
        else:
            if openai_batch.is_batch_line(fields, self._settings):
                fields, own_variables = openai_batch.row_fields(fields)
                chat, variables = False, variables | own_variables
            source = self._from_prompt_field(fields, chat, variables)
        sampling = self._own_sampling(fields)
        continuation = fields.get("continuation")
        if continuation is not None:
            sampling = replace(sampling, n=1, json_schema=None, regex=None, choices=None)
            continuation = continuation if isinstance(continuation, str) else _token_ids("continuation", continuation)
        if isinstance(source, Wording):
            fitted = self.fitter.fit_text(source.parts, source.render, not source.templated, continuation, sampling)
        else:
            fitted = self.fitter.fit_tokens(source, continuation, sampling)
        own_seed = fields.get("seed") is not None
        return Request(row.id, fitted.prompt, sampling, own_seed, fitted.continuation, samples), fitted.truncated

    def _own_sampling(self, fields: dict[str, Any]) -> SamplingParams:
        own = {key: as_whole(value) for key, value in fields.items() if key in SAMPLING_KEYS and value is not None}
        if fields.get("response_format") is not None:
            if "json_schema" in own:
                raise RowError("the row has both json_schema and response_format: keep one")
            own["json_schema"] = openai_batch.response_schema(fields["response_format"])
        if not own:
            return self._sampling
        if not own.keys().isdisjoint(_CONSTRAINTS):  # the row's constraint takes the place of the config's
            own = dict.fromkeys(_CONSTRAINTS) | own
        sampling = replace(self._sampling, **own)
        sampling.check()
        return sampling

    def _from_columns(self, fields: dict[str, Any]) -> Wording:
        settings = self._settings
        for name in settings.prompt_columns:
            if name not in fields:
                raise RowError(f"the row has no field {shown(name)}; it has {listed(fields)}")
        values = [fields[name] for name in settings.prompt_columns]
        if settings.column is not None and isinstance(values[0], list):
            return self._conversation(values[0], settings.template_args)
        parts = ["" if value is None else value if isinstance(value, str) else _json(value) for value in values]
        if not any(map(str.strip, parts)):
            raise RowError(f"the row has no text in {listed(settings.prompt_columns)}")

        def fill(parts: Sequence[str]) -> str:
            texts: dict[str | None, str] = dict(zip(settings.prompt_columns, parts, strict=True))
            return "".join(literal + texts.get(name, "") for literal, name in settings.pieces)

        return self._user_text(parts, fill, settings.chat, settings.template_args)

    def _from_prompt_field(self, fields: dict[str, Any], chat: bool, variables: dict[str, Any]) -> Wording | list[int]:
        given = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
        if len(given) != 1:
            filled = [name for name, value in fields.items() if value is not None]
            raise RowError(
                f"a row needs one of prompt, messages and prompt_token_ids; it has {listed(given or filled)}"
            )
        name, value = given[0], fields[given[0]]
        if name == "prompt_token_ids":
            return _token_ids(name, value)
        if name == "messages":
            return self._conversation(value, variables)
        if not isinstance(value, str):
            raise RowError(f"prompt is {shown(value)}: use text, or else messages or prompt_token_ids")
        return self._user_text([value], "".join, chat, variables)

    def _user_text(
        self, parts: list[str], fill: Callable[[Sequence[str]], str], chat: bool, variables: dict[str, Any]
    ) -> Wording:
        template = self._template if chat else None
        if template is None:
            return Wording(parts, fill, templated=False)
        if not self._warned_of_templated_text and template.is_applied_to(fill(parts)):
            self._warned_of_templated_text = True
            logger.warning(
                "A prompt is in the model's chat format already, and is wrapped again. Set input.chat=false."
            )

        def render(parts: Sequence[str]) -> str:
            return template.render(
                self._with_system([{"role": "user", "content": fill(parts)}]), variables, self._today
            )

        return Wording(parts, render, templated=True)

    def _conversation(self, messages: Any, variables: dict[str, Any]) -> Wording:
        turns = [turn | {"role": turn["role"].strip().lower()} for turn in plain_turns(messages)]
        parts = [turn["content"] for turn in turns]
        template = self._template
        if template is None:
            if [turn["role"] for turn in turns] != ["user"]:
                raise RowError("the model has no chat template, so messages may hold one user turn and no more")
            return Wording(parts, "".join, templated=False)

        def render(parts: Sequence[str]) -> str:
            shortened = [turn | {"content": part} for turn, part in zip(turns, parts, strict=True)]
            return template.render(self._with_system(shortened), variables, self._today)

        return Wording(parts, render, templated=True)

    def _with_system(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if turns[0]["role"] == "developer":  # OpenAI's newer name, which open models do not know
            return [turns[0] | {"role": "system"}, *turns[1:]]
        if self._settings.system is None or turns[0]["role"] == "system":
            return turns
        return [{"role": "system", "content": self._settings.system}, *turns]


def _token_ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(id) is int for id in value):
        raise RowError(f"{name} is {shown(value)}: use {'text or ' * (name == 'continuation')}a list of token ids")
    return value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
