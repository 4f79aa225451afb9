"""Parses an input row into a `RowSpec`, which is all that later stages need to know about it."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.vision.cutters import Cut
from ..quoting import listed, shown
from ..readers.field_names import folded
from ..readers.field_paths import ABSENT, field_at, names_along
from ..readers.images.naming import VLLM_FIELD
from ..readers.images.pinning import DIGESTS
from ..readers.records import Record, RowError, as_whole
from ..settings.input import PROMPT_FIELDS, InputSettings
from ..settings.row_keys import HONOURED, OUR_NAMES, TOOL_STEERING, setting_names
from ..settings.sampling import CONSTRAINTS, SamplingParams
from ..settings.templates import as_prompt_text, filled
from ..text.turns import IMAGE
from . import openai_batch
from .history import earlier_tools, earlier_turns
from .row_images import RowImage, RowImages, default_instruction
from .row_settings import asks_nothing, row_settings, sampling_with, template_variables
from .tools import ToolUse

Fill = Callable[[Sequence[str]], str]


class Text(NamedTuple):
    """A prompt given as text: `fill(parts)`. Truncation may shorten a part, but nothing that `fill` adds."""

    parts: list[str]
    fill: Fill
    chat: bool  # whether to make it a user's turn, if the model has a chat template


class Conversation(NamedTuple):
    messages: Any  # checked later, as what is valid depends on the chat template


@dataclass(slots=True)
class RowSpec:
    """One input row, parsed. A row with an `error` has no request, and the parts that failed keep the job's values."""

    number: int  # from 0
    line: int
    id: str | int
    fields: dict[str, Any]  # the row as it was read
    error: str | None
    is_batch_line: bool  # a request in OpenAI's batch format
    own: dict[str, Any]  # the settings that the row itself gives, under our names
    data: dict[str, Any]  # its other fields, which come back under `input`
    sampling: SamplingParams
    template_args: dict[str, Any]  # the chat template's variables
    tools: ToolUse | None
    prompt: Text | Conversation | list[int] | None = None
    continuation: str | list[int] | None = None  # to be scored after the prompt, in place of generating
    adapter: str | None = None  # None for the base model
    ask: str | None = None  # `input.ask` with the row's fields in it, which follows the prompt and is never cut
    images: Sequence[RowImage] = ()  # in the order in which the prompt shows them
    cuts: "Sequence[Future[Cut]]" = ()  # of those, once `ImageCutter` has begun on them

    @property
    def implies_parse(self) -> bool:
        """Whether the row's settings ask for its answers to be parsed, even without `output.parse`.

        Tools alone do so only in a batch line. A plain row may want them just in its prompt.
        """
        own = self.own
        steers_calls = own.get("tools") and (self.is_batch_line or own.keys() & TOOL_STEERING)
        return bool(steers_calls) or "reasoning_tokens" in own

    def with_max_tokens(self, max_tokens: int) -> "RowSpec":
        """The row as a job with another `sampling.max_tokens` has it. A row's own limit stays."""
        if "max_tokens" in self.own:
            return self
        return replace(self, sampling=replace(self.sampling, max_tokens=max_tokens))


class RowParser:
    """Parses rows under one job's settings. It needs no tokenizer and no chat template, and logs nothing."""

    def __init__(
        self, checkpoint: Checkpoint, settings: InputSettings, sampling: SamplingParams, adapters: Collection[str] = ()
    ) -> None:
        self.checkpoint, self.settings, self.sampling = checkpoint, settings, sampling
        self._adapters = () if checkpoint.pipeline else adapters
        labels = list(checkpoint.pipeline.labels) if checkpoint.pipeline else []
        self._row_sampling = replace(sampling, choices=labels) if labels else sampling  # a classifier's are its choices
        self._setting_names = setting_names(sampling)
        named = (name for _, name in settings.pieces if name not in (None, settings.image))
        self._text_fields = list(dict.fromkeys(map(str, named)))
        self._tools = None
        with suppress(RowError):  # a `tool_choice` among the variables is the template's own business
            self._tools = ToolUse.of(settings.template_args)

    def parse(self, row: Record) -> RowSpec:
        """The first fault becomes the spec's `error`. The other parts are still parsed, for the row's columns."""
        spec = RowSpec(
            row.number,
            row.line,
            row.id,
            row.fields,
            row.error,
            row.is_batch_line,
            own={},
            data={},
            sampling=self._row_sampling,
            template_args=self.settings.template_args,
            tools=self._tools,
        )
        if row.error is None:
            spec.data = self._data(row.fields, row.is_batch_line)
            for read in (self._read_own, self._read_prompt, self._read_sampling, self._read_tools, self._read_adapter):
                try:
                    read(spec)
                except ValueError as error:
                    spec.error = spec.error or str(error)
        return spec

    def _data(self, fields: dict[str, Any], is_batch_line: bool) -> dict[str, Any]:
        """A chunk's text is among them, since no line of the input has it."""
        if is_batch_line:
            return {name: value for name, value in fields.items() if name not in openai_batch.LINE_FIELDS}
        data = {name: value for name, value in fields.items() if name != self.settings.id_field}
        if self.settings.prompt_columns:
            return data
        return {
            name: value
            for name, value in data.items()
            if (name not in PROMPT_FIELDS or self.settings.chunk_tokens) and name not in OUR_NAMES
            if name not in HONOURED or asks_nothing(name, value)
        }

    def _read_own(self, spec: RowSpec) -> None:
        """With `input.column` or `input.template` every field is data, and so a row has no settings."""
        if spec.is_batch_line:
            spec.own, variables = openai_batch.row_fields(spec.fields, self.checkpoint.pipeline)
            spec.template_args = spec.template_args | variables | template_variables(spec.own)
        elif not self.settings.prompt_columns and not self._setting_names.isdisjoint(spec.fields):
            names = self._setting_names - {VLLM_FIELD} if DIGESTS in spec.fields else self._setting_names
            spec.own = row_settings(spec.fields, names)
            spec.template_args = spec.template_args | template_variables(spec.own)
        elif (history := self.settings.history) and (tools := earlier_tools(spec.fields, history)):
            spec.own = {"tools": spec.template_args.get("tools", tools)}  # the config's come first
            spec.template_args = spec.template_args | template_variables(spec.own)

    def _read_prompt(self, spec: RowSpec) -> None:
        if spec.error is not None:
            return
        if self.settings.image is not None or DIGESTS in spec.fields:
            spec.prompt = self._with_images(spec, images := RowImages(spec.fields, self.settings))
            spec.images = images.placed
        else:
            spec.prompt = self._prompt(spec)
        if self.settings.ask is not None:
            spec.ask = _question_about(spec.fields, self.settings)
        if (given := spec.own.get("continuation")) is not None:
            spec.continuation = given if isinstance(given, str) else _token_ids("continuation", given)

    def _prompt(self, spec: RowSpec, marks: str = "") -> Text | Conversation | list[int]:
        """`marks` stand for the images of `input.image`, where the template names that field."""
        if self.settings.history is not None:
            return self._going_on(spec.fields, self.settings.history, marks)
        if self.settings.prompt_columns:
            return self._from_columns(spec.fields, marks)
        if spec.is_batch_line:  # the prompt of /v1/completions goes through no chat template
            return _given_prompt(spec.own, chat=False)
        return _given_prompt(spec.fields, self.settings.chat)

    def _with_images(self, spec: RowSpec, images: RowImages) -> Text | Conversation | list[int]:
        """The images of `input.image` go where the template names their field, or else before the text."""
        settings = self.settings
        given = spec.own if spec.is_batch_line else spec.fields
        is_bare = not settings.prompt_columns and all(given.get(name) is None for name in PROMPT_FIELDS)
        is_placed = any(name is not None and name == settings.image for _, name in settings.pieces)
        if settings.image is not None and not images.own and (is_bare or is_placed or settings.template is not None):
            raise RowError(f"the row has no image in {shown(settings.image)}")
        if is_bare and images.own:
            prompt: Text | Conversation | list[int] = Text([self.instruction], "".join, settings.chat)
        else:
            prompt = self._prompt(spec, IMAGE * len(images.own))
        if isinstance(prompt, Conversation):
            new_from = len(earlier_turns(spec.fields, settings.history)) if settings.history else 0
            return Conversation(images.in_turns(prompt.messages, new_from))
        before = images.take_own() * (not is_placed)
        if not isinstance(prompt, Text):
            return prompt
        fill = prompt.fill
        return Text(prompt.parts, lambda parts: before + fill(parts), prompt.chat and not images.are_spelled)

    @cached_property
    def instruction(self) -> str:
        """The prompt of a row that is only images. A question takes its place."""
        return "" if self.settings.ask else default_instruction(self.checkpoint)

    def _read_sampling(self, spec: RowSpec) -> None:
        if own := spec.own:
            if "response_format" in own:
                if "json_schema" in own:
                    raise RowError("the row has both json_schema and response_format: keep one")
                own = own | {"json_schema": openai_batch.response_schema(own["response_format"])}
            spec.sampling = sampling_with(spec.sampling, own)

    def _read_tools(self, spec: RowSpec) -> None:
        if not (own := spec.own):
            return
        spec.tools = None
        try:
            spec.tools = ToolUse.of(self.settings.template_args | own.get("chat_template_kwargs", {}) | own)
        except RowError:
            if "tool_choice" in own:
                raise
        rivals = own.keys() & {*CONSTRAINTS, "response_format", "continuation"}
        if rivals and "tool_choice" in own and spec.tools and spec.tools.required:
            raise RowError(f"tool_choice demands a call, and {min(rivals)} another answer: keep one")

    def _read_adapter(self, spec: RowSpec) -> None:
        """In a job without `model.adapters`, a field called `adapter` is mere data."""
        if not self._adapters:
            return
        checkpoint = self.checkpoint
        spec.adapter = _adapter_named(spec.fields, spec.is_batch_line, self._adapters, checkpoint.name)
        if spec.adapter is None and checkpoint.tokenizer_files is not checkpoint.own_tokenizer_files:
            raise RowError(
                "the row asks for the base model, but model.adapters bring a tokenizer or chat template of their own:"
                f" name one of {listed(list(self._adapters))}, or run the row in a job without them"
            )

    def _going_on(self, fields: dict[str, Any], history: str, marks: str) -> Conversation:
        """The turns of `input.history`, and then the row's prompt as a new one."""
        turns = earlier_turns(fields, history)
        if not self.settings.pieces:
            if self.settings.ask is None and field_at(turns[-1:], "0.role") == "assistant":
                raise RowError("input.history ends with an answer, and no turn follows: write one in input.template")
            return Conversation(turns)
        prompt = self._from_columns(fields, marks)
        new = [{"role": "user", "content": prompt.fill(prompt.parts)}] if isinstance(prompt, Text) else prompt.messages
        return Conversation([*turns, *new])

    def _from_columns(self, fields: dict[str, Any], marks: str) -> Text | Conversation:
        """The prompt that `input.column` or `input.template` makes of a row."""
        settings, names, images = self.settings, self._text_fields, {str(self.settings.image): marks} if marks else {}
        values = [field_at(fields, name) for name in names]
        for name, value in zip(names, values, strict=True):
            if value is ABSENT:
                raise _no_field(fields, name)
        if settings.column is not None and values and isinstance(values[0], list):
            return Conversation(values[0])
        parts = list(map(as_prompt_text, values))
        if parts and not marks and not any(map(str.strip, parts)):
            raise RowError(f"the row has no text in {listed(names)}")

        def fill(parts: Sequence[str]) -> str:
            return filled(settings.pieces, dict(zip(names, parts, strict=False), **images))

        return Text(parts or [""], fill, settings.chat)


def asked_field(fields: dict[str, Any], name: str) -> Any:
    """The value of a field that `input.ask` names, in any case, or `ABSENT`.

    Unlike a template's, such fields are not respelled as the rows are read, so a new question changes no row.
    """
    if (value := field_at(fields, name)) is not ABSENT:
        return value
    alike = [key for key in fields if folded(str(key)) == folded(name)]
    return fields[alike[0]] if len(alike) == 1 else ABSENT


def _question_about(fields: dict[str, Any], settings: InputSettings) -> str:
    texts = {}
    for name in settings.ask_fields:
        if (value := asked_field(fields, name)) is ABSENT:
            raise _no_field(fields, name)
        texts[name] = as_prompt_text(value)
    return filled(settings.ask_pieces, texts)


def _no_field(fields: dict[str, Any], name: str) -> RowError:
    return RowError(f"the row has no field {shown(name)}; it has {listed(names_along(fields, [name]))}")


def _given_prompt(fields: dict[str, Any], chat: bool) -> Text | Conversation | list[int]:
    given = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
    if len(given) != 1:
        present = [name for name, value in fields.items() if value is not None]
        raise RowError(f"a row needs one of prompt, messages and prompt_token_ids; it has {listed(given or present)}")
    name, value = given[0], fields[given[0]]
    if name == "prompt_token_ids":
        return _token_ids(name, value)
    if name == "messages":
        return Conversation(value)
    if not isinstance(value, str):
        raise RowError(f"prompt is {shown(value)}: use text, or else messages or prompt_token_ids")
    return Text([value], "".join, chat)


def _token_ids(name: str, value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(id) is int for id in value):
        raise RowError(f"{name} is {shown(value)}: use {'text or ' * (name == 'continuation')}a list of token ids")
    return value


def _adapter_named(fields: dict[str, Any], is_batch_line: bool, names: Collection[str], model: str) -> str | None:
    """The name in the row's `adapter` field, or else in a batch line's `body.model`. None for the base model."""
    key = "adapter" if "adapter" in fields else next((key for key in fields if key.strip().lower() == "adapter"), "")
    given, base = fields.get(key) if key else None, "leave it empty"
    if given is None and is_batch_line and isinstance(body := fields["body"], dict):
        key, given, base = "body.model", body.get("model"), f"use {_last_part(model)}"
        if str(given) not in names and _last_part(str(given)).lower() == _last_part(model).lower():
            return None
    if not (name := "" if given is None else str(as_whole(given)).strip()):
        return None
    if name not in names:
        raise RowError(f"{key} is {shown(given)}, and model.adapters has {listed(list(names))}: for the base, {base}")
    return name


def _last_part(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]
