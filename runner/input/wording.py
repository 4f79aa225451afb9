"""A row's prompt as text: its own words, within `input.template` and the model's chat template."""

import json
from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from loguru import logger

from ...models.checkpoint import Checkpoint
from ...ops import SetupError
from ..text.template import ChatTemplate
from ..text.turns import plain_turns
from .records import RowError, listed, shown
from .settings import InputSettings

Fill = Callable[[Sequence[str]], str]


class Wording(NamedTuple):
    """A prompt's text, as the row's parts (which may be shortened) and what is put around them (which may not)."""

    parts: list[str]
    render: Fill
    templated: bool  # by the chat template, which brings its own special tokens


class Writer:
    """`variables` are for the chat template."""

    def __init__(self, checkpoint: Checkpoint, settings: InputSettings, today: date) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._today = today
        self._warned_of_templated_text = False
        if settings.chat and self._template is None and settings.system is not None:
            raise SetupError(
                f"input.system is set, but {checkpoint.name} has no chat template. Put that text in input.template."
            )

    @cached_property
    def _template(self) -> ChatTemplate | None:
        """With input.chat=false it is read only if a row has messages, so a broken one stops no job of plain text."""
        return ChatTemplate.of(self._checkpoint)

    def columns(self, fields: dict[str, Any]) -> Wording:
        """The prompt that `input.column` or `input.template` makes of a row."""
        settings = self._settings
        for name in settings.prompt_columns:
            if name not in fields:
                raise RowError(f"the row has no field {shown(name)}; it has {listed(fields)}")
        values = [fields[name] for name in settings.prompt_columns]
        if settings.column is not None and isinstance(values[0], list):
            return self.conversation(values[0], settings.template_args)
        parts = ["" if value is None else value if isinstance(value, str) else _json(value) for value in values]
        if not any(map(str.strip, parts)):
            raise RowError(f"the row has no text in {listed(settings.prompt_columns)}")

        def fill(parts: Sequence[str]) -> str:
            texts: dict[str | None, str] = dict(zip(settings.prompt_columns, parts, strict=True))
            return "".join(literal + texts.get(name, "") for literal, name in settings.pieces)

        return self.text(parts, fill, settings.chat, settings.template_args)

    def text(self, parts: list[str], fill: Fill, chat: bool, variables: dict[str, Any]) -> Wording:
        """`fill(parts)`, as a user's turn if the model and `chat` allow."""
        template = self._template if chat else None
        if template is None:
            return Wording(parts, fill, templated=False)
        if not self._warned_of_templated_text and template.is_applied_to(fill(parts)):
            self._warned_of_templated_text = True
            logger.warning(
                "A prompt is in the model's chat format already, and is wrapped again. Set input.chat=false."
            )
        return self._templated(template, parts, lambda parts: [{"role": "user", "content": fill(parts)}], variables)

    def conversation(self, messages: Any, variables: dict[str, Any]) -> Wording:
        turns = [turn | {"role": _role(turn["role"])} for turn in plain_turns(messages)]
        parts = [turn["content"] for turn in turns]
        if self._template is None:
            if [turn["role"] for turn in turns] != ["user"]:
                raise RowError("the model has no chat template, so messages may hold one user turn and no more")
            return Wording(parts, "".join, templated=False)

        def shortened(parts: Sequence[str]) -> list[dict[str, Any]]:
            return [turn | {"content": part} for turn, part in zip(turns, parts, strict=True)]

        return self._templated(self._template, parts, shortened, variables)

    def _templated(
        self,
        template: ChatTemplate,
        parts: list[str],
        turns_of: Callable[[Sequence[str]], list[dict[str, Any]]],
        variables: dict[str, Any],
    ) -> Wording:
        def render(parts: Sequence[str]) -> str:
            text = template.render(self._with_system(turns_of(parts)), variables, self._today)
            return self._checkpoint.marks.answering(text) if variables.get("enable_thinking") is False else text

        turns = self._with_system(turns_of(parts))
        if len(turns) > 1 or turns[0]["role"] != "user" or variables.get("tools"):  # most rows are spared the cost
            template.refuse_omissions(turns, variables, self._today)
        return Wording(parts, render, templated=True)

    def _with_system(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self._settings.system is None or turns[0]["role"] == "system":
            return turns
        return [{"role": "system", "content": self._settings.system}, *turns]


def _role(given: str) -> str:
    role = given.strip().lower()
    return "system" if role == "developer" else role  # OpenAI's newer name, which open models do not know


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
