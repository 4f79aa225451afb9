"""Turns a row into a request: its prompt's tokens, and its own sampling settings."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import Any

from ...models.checkpoint import Checkpoint
from ..engine.request import Request, SamplingParams
from . import openai_batch
from .fitting import Fitter
from .near_misses import NearMisses
from .records import RowError, as_whole, listed, shown
from .row_settings import TEMPLATE_FIELDS, row_data, row_settings
from .rows import Row
from .settings import PROMPT_FIELDS, SAMPLING_KEYS, InputSettings
from .task import Task
from .wording import Fill, Writer
from .wording import Wording as Wording  # released under this path

_CONSTRAINTS = ("json_schema", "regex", "choices")


class Prompter:
    def __init__(
        self, checkpoint: Checkpoint, fitter: Fitter, settings: InputSettings, sampling: SamplingParams, today: date
    ) -> None:
        self.fitter = fitter
        self._settings = settings
        self._sampling = sampling
        self._marks = checkpoint.marks
        self._writer = Writer(checkpoint, settings, today)
        self._near_misses = NearMisses()

    def task(self, row: Row, samples: Sequence[int]) -> Task:
        if row.error is not None:
            return Task(row, samples, row.error, {})
        data = self.data_of(row)
        try:
            request, truncated = self._request(row, list(samples))
        except ValueError as error:
            return Task(row, samples, str(error), data)
        return Task(row, samples, request, data, truncated)

    def with_max_tokens(self, max_tokens: int) -> "Prompter":
        """That of a job which differs in nothing else."""
        other = copy.copy(self)
        other._sampling = replace(self._sampling, max_tokens=max_tokens)
        return other

    def sampling_of(self, row: Row) -> SamplingParams:
        """The row's settings, without the work of making its prompt. The job's, if the row's are no good."""
        with suppress(ValueError):
            if openai_batch.is_batch_line(row.fields, self._settings):
                return self._row_sampling(openai_batch.row_fields(row.fields)[0])
            if not self._settings.prompt_columns:
                return self._row_sampling(row_settings(row.fields))
        return self._sampling

    def data_of(self, row: Row) -> dict[str, Any]:
        """What comes back under `input`."""
        settings = self._settings
        if is_batch_line := openai_batch.is_batch_line(row.fields, settings):
            data = {key: row.fields[key] for key in row.fields if key not in ("custom_id", "method", "url", "body")}
        else:
            data = {key: value for key, value in row.fields.items() if key != settings.id_field}
            if settings.prompt_columns:
                return data
            data = row_data(data)
        self._near_misses.notice(data, row.line, is_batch_line)
        return data

    def _request(self, row: Row, samples: list[int]) -> tuple[Request, bool]:
        source, own = self._read(row.fields)
        sampling = self._row_sampling(own)
        continuation = own.get("continuation")
        if continuation is not None:
            continuation = continuation if isinstance(continuation, str) else _token_ids("continuation", continuation)
        if isinstance(source, Wording):
            constrained = any(getattr(sampling, name) is not None for name in _CONSTRAINTS)
            render = self._answering(source) if constrained or continuation is not None else source.render
            fitted = self.fitter.fit_text(source.parts, render, not source.templated, continuation, sampling)
        else:
            fitted = self.fitter.fit_tokens(source, continuation, sampling)
        request = Request(row.id, fitted.prompt, sampling, "seed" in own, fitted.continuation, samples)
        return request, fitted.truncated

    def _answering(self, wording: Wording) -> Fill:
        """A constraint or a continuation is about the answer, and leaves no room for a header or for reasoning."""
        return (lambda parts: self._marks.answering(wording.render(parts))) if wording.templated else wording.render

    def _read(self, fields: dict[str, Any]) -> tuple[Wording | list[int], dict[str, Any]]:
        """A row's prompt, and what the row sets for itself."""
        chat, variables = self._settings.chat, self._settings.template_args
        if self._settings.prompt_columns:
            return self._writer.columns(fields), {}
        if openai_batch.is_batch_line(fields, self._settings):
            fields, own_variables = openai_batch.row_fields(fields)
            own, chat, variables = fields, False, variables | own_variables
        else:
            own = row_settings(fields)
        source = self._prompt(fields, chat, variables | _template_variables(own))
        if not (isinstance(source, Wording) and source.templated):
            for name, nothing in TEMPLATE_FIELDS.items():
                if own.get(name, nothing) != nothing:
                    raise RowError(
                        f"{name} is for a chat template, and this prompt goes through none: remove it, "
                        "or give messages to a model that has one"
                    )
        return source, own

    def _prompt(self, fields: dict[str, Any], chat: bool, variables: dict[str, Any]) -> Wording | list[int]:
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
            return self._writer.conversation(value, variables, fields)
        if not isinstance(value, str):
            raise RowError(f"prompt is {shown(value)}: use text, or else messages or prompt_token_ids")
        return self._writer.text([value], "".join, chat, variables, fields)

    def _row_sampling(self, own: dict[str, Any]) -> SamplingParams:
        sampling = self._own_sampling(own)
        if own.get("continuation") is None:
            return sampling
        return replace(sampling, n=1, json_schema=None, regex=None, choices=None)

    def _own_sampling(self, given: dict[str, Any]) -> SamplingParams:
        own = {key: as_whole(value) for key, value in given.items() if key in SAMPLING_KEYS}
        if "response_format" in given:
            if "json_schema" in own:
                raise RowError("the row has both json_schema and response_format: keep one")
            own["json_schema"] = openai_batch.response_schema(given["response_format"])
        if not own.keys().isdisjoint(_CONSTRAINTS):  # the row's constraint takes the place of the config's
            own = dict.fromkeys(_CONSTRAINTS) | own
        sampling = self._sampling
        if own:
            sampling = replace(sampling, **own)
            sampling.check()
        if "do_sample" in given and given["do_sample"] != (sampling.temperature > 0):
            raise RowError(
                f"do_sample is {shown(given['do_sample'])}, but the temperature is {sampling.temperature:g}, and "
                "that alone decides: use 0 for greedy decoding, and more to sample"
            )
        return sampling


def _template_variables(own: dict[str, Any]) -> dict[str, Any]:
    flags = {name: own[name] for name in ("add_generation_prompt", "continue_final_message") if name in own}
    return {**own.get("chat_template_kwargs", {}), **flags, **({"tools": own["tools"]} if own.get("tools") else {})}


def _token_ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(id) is int for id in value):
        raise RowError(f"{name} is {shown(value)}: use {'text or ' * (name == 'continuation')}a list of token ids")
    return value
