"""Writes a row's prompt as the text that the model reads: within `input.system` and the model's chat template."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..quoting import listed
from ..readers.field_paths import ABSENT, field_at, names_along
from ..readers.records import RowError
from ..settings.input import InputSettings
from ..settings.row_keys import TEMPLATE_FIELDS
from ..settings.templates import as_prompt_text, filled
from ..text.chat_format import ChatFormat
from ..text.template import THINKING_SWITCHES, ChatTemplate
from ..text.turns import IMAGE, MARKS, Turn, plain_turns
from .row_images import with_image_parts
from .row_settings import cannot_honour
from .row_spec import Conversation, Fill, RowSpec, Text

_NEED_TURNS = ("tools", "documents")  # variables that only a template can put in a prompt

TurnsOf = Callable[[Sequence[str]], list[Turn]]  # a conversation, from the parts that truncation may shorten


class PromptText(NamedTuple):
    """A prompt's text is `render(parts, at_once)`. Truncation may shorten a part, but nothing that `render` adds.

    With `at_once` the text ends where the answer starts, even if the model would think first.
    """

    parts: list[str]
    render: Callable[[Sequence[str], bool], str]
    templated: bool = False  # it is in the chat format, which brings its own special tokens
    started: str | None = None  # the last turn's text, if the answer goes on with it
    wants_thinking: bool | None = None  # None unless the user has said
    answer_space: str | None = None  # what the chat template writes before an answer; None in running text


class PromptWriter:
    """Writes the prompts of one job. Without `uses_template`, the model counts as having no chat template."""

    def __init__(
        self, checkpoint: Checkpoint, settings: InputSettings, today: date, uses_template: bool = True
    ) -> None:
        self._checkpoint, self._settings, self._today, self._uses_template = checkpoint, settings, today, uses_template
        self._warned_of_switch = False
        self._unfilled: set[str] = set()  # the names in input.system that have had their warning
        if uses_template and settings.chat and self._chat is None and settings.system is not None:
            raise SetupError(
                f"input.system is set, but {checkpoint.name} has no chat template. Put that text in input.template."
            )

    @cached_property
    def _chat(self) -> ChatFormat | None:
        """With input.chat=false it is read only if a row has messages, so a broken one stops no job of plain text."""
        return ChatFormat.of(self._checkpoint) if self._uses_template else None

    @cached_property
    def _chat_for_images(self) -> ChatFormat | None:
        return ChatFormat.of(self._checkpoint, ChatTemplate.of(self._checkpoint, for_images=True))

    def _chat_for(self, spec: RowSpec) -> ChatFormat | None:
        return self._chat_for_images if spec.images else self._chat

    def write(self, spec: RowSpec) -> PromptText | list[int]:
        """The row's prompt. Token ids stay as they are. ValueError says why the row is no good."""
        if spec.prompt is None:
            raise RowError(spec.error)
        prompt: PromptText | list[int]
        if isinstance(spec.prompt, Text):
            prompt = self._text(spec, *spec.prompt)
        elif isinstance(spec.prompt, Conversation):
            prompt = self._conversation(spec, spec.prompt.messages)
        elif spec.ask is not None:
            raise RowError("a question cannot follow prompt_token_ids: give the row a prompt or messages")
        else:
            prompt = spec.prompt
        if spec.own and not (isinstance(prompt, PromptText) and prompt.templated):
            for name, nothing in TEMPLATE_FIELDS.items():
                if spec.own.get(name, nothing) != nothing:
                    raise RowError(
                        f"{name} is for a chat template, and this prompt goes through none: remove it, "
                        "or give messages to a model that has one"
                    )
        if spec.error is not None:  # a fault of the prompt itself is named first
            raise RowError(spec.error)
        return prompt

    def turns(self, spec: RowSpec) -> list[Turn] | None:
        """The conversation that a row's answer belongs to, as any model could be given it. None if there is none."""
        if isinstance(spec.prompt, Conversation):
            given = plain_turns(spec.prompt.messages)
        elif isinstance(spec.prompt, Text) and not self._is_formatted(spec, spec.prompt):
            given = [{"role": "user", "content": spec.prompt.fill(spec.prompt.parts)}]
            if given[0]["content"].count(IMAGE) != len(spec.images):  # it spells the model's own markers
                return None
        else:
            return None
        parts, turns_of = self._with_settings(spec, [], lambda _: given)
        if spec.continuation is not None:
            return None
        return with_image_parts(turns_of(parts), (it.name for it in spec.images)) if spec.images else turns_of(parts)

    def _text(self, spec: RowSpec, parts: list[str], fill: Fill, as_turn: bool) -> PromptText:
        if not as_turn or (chat := self._chat_for(spec)) is None:
            return _untemplated(spec, parts, fill)
        if self._is_formatted(spec, Text(parts, fill, as_turn)):
            return self._formatted(spec, chat, parts, fill, self._is_bare(spec, parts, fill))
        return self._templated(spec, chat, parts, lambda parts: [{"role": "user", "content": fill(parts)}])

    def _is_formatted(self, spec: RowSpec, text: Text) -> bool:
        """Where the settings put text around a field, that text decides: a field that quotes a chat is mere content."""
        parts, fill, as_turn = text
        if not as_turn or self._chat is None:
            return False
        return bool(self._chat.formatted(fill(parts if self._is_bare(spec, parts, fill) else ["?"] * len(parts))))

    def _is_bare(self, spec: RowSpec, parts: list[str], fill: Fill) -> bool:
        is_asked_about = spec.ask is not None and self._settings.prompt_columns
        return fill(parts).strip() == parts[0].strip() and not is_asked_about

    def _conversation(self, spec: RowSpec, messages: Any) -> PromptText:
        chat = self._chat_for(spec)
        turns = chat.turns(messages) if chat else plain_turns(messages)
        parts = [turn["content"] for turn in turns]
        if chat is None:
            if [turn["role"] for turn in turns] != ["user"]:
                raise RowError("the model has no chat template, so messages may hold one user turn and no more")
            return _untemplated(spec, parts, "".join)

        def turns_of(parts: Sequence[str]) -> list[Turn]:
            return [turn | {"content": part} for turn, part in zip(turns, parts, strict=True)]

        return self._templated(spec, chat, parts, turns_of)

    def _templated(self, spec: RowSpec, chat: ChatFormat, parts: list[str], turns_of: TurnsOf) -> PromptText:
        """The turns `turns_of(parts)`, through the chat template."""
        parts, turns_of = self._with_settings(spec, parts, turns_of)
        turns, variables, today = turns_of(parts), spec.template_args, self._today
        if variables:
            self._check_variables(spec, chat)
        chat.refuse_omissions(turns, variables, today)
        started = turns[-1]["content"] if variables.get("continue_final_message") else None

        def render(parts: Sequence[str], at_once: bool) -> str:
            return chat.render(turns_of(parts), variables, today, at_once)

        wish = chat.wants_thinking(turns, variables)
        return PromptText(parts, render, True, started, wish, None if started else chat.answer_space)

    def _with_settings(self, spec: RowSpec, parts: list[str], turns_of: TurnsOf) -> tuple[list[str], TurnsOf]:
        """Add `input.ask` and `input.system` to a row's own turns."""
        if spec.ask is not None:
            if spec.template_args.get("continue_final_message"):
                raise RowError("continue_final_message leaves no place for a question after the last turn: remove it")
            turns_of = _asking(turns_of, spec.ask)
        if self._settings.system is not None and turns_of(parts)[0]["role"] != "system":
            return self.with_system(spec, parts, turns_of)
        return parts, turns_of

    def with_system(self, spec: RowSpec, parts: list[str], turns_of: TurnsOf) -> tuple[list[str], TurnsOf]:
        """Put `input.system` before the turns. The fields that it names become further parts."""
        settings, fields, count = self._settings, spec.own if spec.is_batch_line else spec.fields, len(parts)
        texts = {}
        for name in settings.system_fields:
            if (value := field_at(fields, name)) is not ABSENT:
                texts[name] = as_prompt_text(value)
            elif name not in self._unfilled:
                self._unfilled.add(name)
                logger.warning(
                    "input.system keeps {{{}}} as text in rows without that field. The first has {}.",
                    name,
                    listed(names_along(fields, [name])),
                )
        braced = (f"{{{name}}}" for name in settings.system_escapes if field_at(fields, name) is not ABSENT)
        escapes = {text: text for text in braced}

        def all_turns(parts: Sequence[str]) -> list[Turn]:
            system = filled(settings.system_pieces, escapes | dict(zip(texts, parts[count:], strict=True)))
            return [{"role": "system", "content": system}, *turns_of(parts[:count])]

        return [*parts, *texts.values()], all_turns

    def _formatted(self, spec: RowSpec, chat: ChatFormat, parts: list[str], fill: Fill, is_bare: bool) -> PromptText:
        """Text that has been through the chat template already."""
        unusable = [name for name, value in spec.template_args.items() if value and name in _NEED_TURNS]
        if spec.own.get("reasoning_effort") not in (None, "", "none"):
            unusable.append("reasoning_effort")
        if spec.ask is not None:
            unusable.append("a question")
        if unusable or self._settings.system is not None:
            raise RowError(
                f"the prompt is in the model's chat format already, which leaves no place for"
                f" {unusable[0] if unusable else 'input.system'}: remove that, or give messages"
            )
        turns, ending = chat.formatted(fill(parts)) or ("", "")
        if is_bare and len(parts) == 1:  # truncation must spare the ending, which opens the assistant's turn
            parts, fill = [turns], lambda parts: parts[0] + ending
        started = chat.started_in(ending)
        wish = chat.wants_thinking([], spec.template_args, started)

        def render(parts: Sequence[str], at_once: bool) -> str:
            text = "".join(chat.formatted(fill(parts)) or fill(parts))
            return chat.past_thinking(text, at_once) if at_once or wish is False else text

        return PromptText(parts, render, True, started, wish, None if started else chat.answer_space)

    def _check_variables(self, spec: RowSpec, chat: ChatFormat) -> None:
        """Refuse a row's own effort, and warn of a switch for thinking, if the template would ignore it."""
        variables, switch = spec.template_args, chat.template.thinking_switch
        effort = spec.own.get("reasoning_effort")
        is_the_rows = effort not in (None, "none", self._settings.template_args.get("reasoning_effort"))
        if is_the_rows and not chat.template.reads("reasoning_effort"):
            raise cannot_honour(
                "reasoning_effort", effort, "this model's chat template has no such setting, so remove it"
            )
        if switch and switch not in variables and not self._warned_of_switch:
            for name in filter(variables.get, THINKING_SWITCHES):
                self._warned_of_switch = True
                logger.warning("This model's chat template does not read {}. Its switch is called {}.", name, switch)


def _untemplated(spec: RowSpec, parts: list[str], fill: Fill) -> PromptText:
    """No template writes the markers of its images, so the text itself must spell them."""

    def render(parts: Sequence[str], _: bool) -> str:
        text = _followed_by(fill(parts), spec.ask)
        return text.translate(dict.fromkeys(map(ord, MARKS))) if spec.images else text

    return PromptText(parts, render)


def _followed_by(text: str, ask: str | None) -> str:
    """After text comes a blank line, but not after images alone."""
    if ask is None:
        return text
    return text + ask if text and not text.strip(IMAGE) else f"{text}\n\n{ask}"


def _asking(turns_of: TurnsOf, ask: str) -> TurnsOf:
    """The question ends the user's last turn. After anyone else's, it is a turn of its own."""

    def with_question(parts: Sequence[str]) -> list[Turn]:
        *earlier, last = turns_of(parts)
        if last["role"] == "user":
            return [*earlier, last | {"content": _followed_by(last["content"], ask)}]
        return [*earlier, last, {"role": "user", "content": ask}]

    return with_question
