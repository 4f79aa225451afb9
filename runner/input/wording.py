"""A row's prompt as text: its own words, within `input.template` and the model's chat template."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from loguru import logger

from ...models.checkpoint import Checkpoint
from ...ops import SetupError
from ..text.template import ChatTemplate
from ..text.turns import plain_turns
from .nested import ABSENT, field_at, names_along
from .records import RowError, listed, shown
from .settings import InputSettings
from .templates import as_prompt_text, filled

Fill = Callable[[Sequence[str]], str]


class Wording(NamedTuple):
    """A prompt's text, as the row's parts (which may be shortened) and what is put around them (which may not)."""

    parts: list[str]
    render: Fill
    templated: bool  # by the chat template, which brings its own special tokens
    started: str | None = None  # the last turn's text, if the answer goes on with it


class Writer:
    """`variables` are for the chat template."""

    def __init__(self, checkpoint: Checkpoint, settings: InputSettings, today: date) -> None:
        self._checkpoint = checkpoint
        self._settings = settings
        self._today = today
        self._warned_of_templated_text = False
        self._unfilled: set[str] = set()  # of the system text's names, those that have had their warning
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
        values = [field_at(fields, name) for name in settings.prompt_columns]
        for name, value in zip(settings.prompt_columns, values, strict=True):
            if value is ABSENT:
                raise RowError(f"the row has no field {shown(name)}; it has {listed(names_along(fields, [name]))}")
        if settings.column is not None and isinstance(values[0], list):
            return self.conversation(values[0], settings.template_args, fields)
        parts = list(map(as_prompt_text, values))
        if not any(map(str.strip, parts)):
            raise RowError(f"the row has no text in {listed(settings.prompt_columns)}")

        def fill(parts: Sequence[str]) -> str:
            return filled(settings.pieces, dict(zip(settings.prompt_columns, parts, strict=True)))

        return self.text(parts, fill, settings.chat, settings.template_args, fields)

    def text(
        self, parts: list[str], fill: Fill, chat: bool, variables: dict[str, Any], fields: dict[str, Any]
    ) -> Wording:
        """`fill(parts)`, as a user's turn if the model and `chat` allow."""
        template = self._template if chat else None
        if template is None:
            return Wording(parts, fill, templated=False)
        if not self._warned_of_templated_text and template.is_applied_to(fill(parts)):
            self._warned_of_templated_text = True
            logger.warning(
                "A prompt is in the model's chat format already, and is wrapped again. Set input.chat=false."
            )
        return self._templated(
            template, parts, lambda parts: [{"role": "user", "content": fill(parts)}], variables, fields
        )

    def conversation(self, messages: Any, variables: dict[str, Any], fields: dict[str, Any]) -> Wording:
        turns = [turn | {"role": _role(turn["role"])} for turn in plain_turns(messages)]
        parts = [turn["content"] for turn in turns]
        if self._template is None:
            if [turn["role"] for turn in turns] != ["user"]:
                raise RowError("the model has no chat template, so messages may hold one user turn and no more")
            return Wording(parts, "".join, templated=False)

        def shortened(parts: Sequence[str]) -> list[dict[str, Any]]:
            return [turn | {"content": part} for turn, part in zip(turns, parts, strict=True)]

        return self._templated(self._template, parts, shortened, variables, fields)

    def _templated(
        self,
        template: ChatTemplate,
        parts: list[str],
        turns_of: Callable[[Sequence[str]], list[dict[str, Any]]],
        variables: dict[str, Any],
        fields: dict[str, Any],
    ) -> Wording:
        own, settings = len(parts), self._settings
        adds_system = settings.system is not None and turns_of(parts)[0]["role"] != "system"
        in_system = self._system_texts(fields) if adds_system else {}
        parts = [*parts, *in_system.values()]
        braced = (f"{{{name}}}" for name in settings.system_escapes if field_at(fields, name) is not ABSENT)
        escapes = {text: text for text in braced}

        def all_turns(parts: Sequence[str]) -> list[dict[str, Any]]:
            if not adds_system:
                return turns_of(parts)
            system = filled(settings.system_pieces, escapes | dict(zip(in_system, parts[own:], strict=True)))
            return [{"role": "system", "content": system}, *turns_of(parts[:own])]

        def render(parts: Sequence[str]) -> str:
            text = template.render(all_turns(parts), variables, self._today)
            return self._checkpoint.marks.answering(text) if variables.get("enable_thinking") is False else text

        turns = all_turns(parts)
        if len(turns) > 1 or turns[0]["role"] != "user" or variables.get("tools"):  # most rows are spared the cost
            template.refuse_omissions(turns, variables, self._today)
        started = turns[-1]["content"] if variables.get("continue_final_message") else None
        return Wording(parts, render, templated=True, started=started)

    def _system_texts(self, fields: dict[str, Any]) -> dict[str, str]:
        texts = {}
        for name in self._settings.system_fields:
            if (value := field_at(fields, name)) is not ABSENT:
                texts[name] = as_prompt_text(value)
            elif name not in self._unfilled:
                self._unfilled.add(name)
                logger.warning(
                    "input.system keeps {{{}}} as text in rows without that field. The first has {}.",
                    name,
                    listed(names_along(fields, [name])),
                )
        return texts


def _role(given: str) -> str:
    role = given.strip().lower()
    return "system" if role == "developer" else role  # OpenAI's newer name, which open models do not know
