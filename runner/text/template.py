"""A checkpoint's chat template, rendered in a sandbox, with the names that transformers gives to templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...models.checkpoint import Checkpoint
from ...models.config import Config
from ...ops import SetupError
from .turns import describes, with_parsed_arguments, with_tools, with_written_calls
from .turns import plain_turns as plain_turns  # released under this path

_PROBE = "<the user's text>"
_MARK = "7305186492"  # shows where a turn's text went. Digits pass through every filter as they are.


class ChatTemplate:
    """Turns messages into the text of a prompt that ends where the assistant is about to speak."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """`special_tokens` has keys such as `bos_token`. `tool_source` is used instead where there are tools."""
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._environment.filters["tojson"] = _to_json
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, "raise_exception": _raise}
        self._environment.globals |= {**defaults, **special_tokens}
        self.source = source
        self._template = self._compile(source)
        self._tool_source = tool_source

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ChatTemplate | None":
        """None if the checkpoint has no template."""
        settings = Config.read(checkpoint.folder / "tokenizer_config.json")
        file = checkpoint.folder / "chat_template.jinja"
        try:
            source, tool_source = (file.read_text("utf-8-sig"), None) if file.is_file() else _sources(settings)
            return cls(source, checkpoint.special_tokens, tool_source) if source else None
        except (TemplateSyntaxError, UnicodeError, OSError) as error:
            line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise SetupError(
                f"The chat template of {checkpoint.name} cannot be read{line}: {error} "
                "Repair it, or set input.chat=false."
            ) from error

    def render(self, messages: Any, variables: Mapping[str, Any] | None, today: date) -> str:
        """`today` is what the template gets when it asks for the time. ValueError says why messages do not fit.

        With the variable `continue_final_message`, the text ends where that of the last turn does.
        """
        turns, variables = plain_turns(messages), variables or {}
        if not variables.get("continue_final_message"):
            return self._render(turns, variables, today)
        if variables.get("add_generation_prompt"):
            raise ValueError("continue_final_message and add_generation_prompt are both true: keep one")
        marked = [*turns[:-1], _with_ending(turns[-1], f"{_MARK} ")]
        text, found, rest = self._render(marked, {**variables, "add_generation_prompt": False}, today).rpartition(_MARK)
        if not found:
            raise ValueError("continue_final_message is true, but the model's chat template leaves out the last turn")
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its turns

    def refuse_omissions(self, messages: Any, variables: Mapping[str, Any], today: date) -> None:
        """Raise ValueError if a turn, the tool calls or the tools would not reach the prompt."""
        turns = plain_turns(messages)
        marked = [_with_ending(turn, f"{_MARK}{place}{_MARK}") for place, turn in enumerate(turns)]
        text = self._render(marked, variables, today)
        printed = set(text.split(_MARK))
        for place, turn in enumerate(turns):
            # Beside a tool call, many templates drop the turn's text by design.
            if str(place) not in printed and turn["content"].strip() and not turn.get("tool_calls"):
                raise _omission(f"the {turn['role']!r:.40} turn {turn['content']!r:.40}", "put its text in a user turn")

        def is_same_with(turns: list[dict[str, Any]], variables: Mapping[str, Any]) -> bool:
            with suppress(ValueError):
                return self._render(turns, variables, today) == text
            return False

        tools = variables.get("tools")
        if tools and not describes(turns[0], tools) and is_same_with(marked, {**variables, "tools": None}):
            raise _omission("tools", "describe each by its name in a system turn")
        if any(turn.get("tool_calls") for turn in turns):
            without = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in marked]
            if is_same_with(without, variables):
                raise _omission("tool_calls", "write them as the turn's text")

    def is_applied_to(self, text: str) -> bool:
        """Whether the text has been through this template already, going by what stands around a user's turn."""
        opening, closing = self._markers
        squeezed = "".join(text.split())
        return bool(opening and opening in squeezed) or bool(closing and squeezed.endswith(closing))

    def _compile(self, source: str) -> Template:
        template = self._environment.from_string(source)
        template.globals = dict(template.globals)  # Jinja's ChainMap would be walked for every row
        return template

    @cached_property
    def _tool_template(self) -> Template:
        """Compiled late, so that a broken one stops no row without tools."""
        return self._compile(self._tool_source) if self._tool_source else self._template

    def _render(self, turns: list[dict[str, Any]], variables: Mapping[str, Any], today: date) -> str:
        try:
            template = self._tool_template if variables.get("tools") else self._template
            if any(turn.get("tool_calls") for turn in turns) and not _takes_arguments_as_text(template):
                turns = list(map(with_parsed_arguments, turns))
                if not self._tool_source and "tool_calls" not in self.source:
                    turns = [with_written_calls(turn, self.source) for turn in turns]
            if variables.get("tools") and "<|/tool|>" in self.source:
                turns = with_tools(turns, variables["tools"])
            return template.render({**variables, "messages": turns, "strftime_now": today.strftime})
        except Exception as error:  # a template is a program, and may fail in any way on what it did not expect
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    @cached_property
    def _markers(self) -> tuple[str, str]:
        """The line before a user's text, and all that follows it, without the white space that saving may change."""
        with suppress(ValueError):
            before, found, after = self.render([{"role": "user", "content": _PROBE}], None, date.min).partition(_PROBE)
            if found:
                return "".join(before.rstrip().rpartition("\n")[2].split()), "".join(after.split())
        return "", ""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@lru_cache(maxsize=8)
def _takes_arguments_as_text(template: Template) -> bool:
    """Whether a tool call's JSON text comes out as it went in. Most templates want an object, which they encode."""
    function = {"name": "f", "arguments": '{"key":"value"}'}
    call = {"id": "123456789", "type": "function", "function": function, **function}
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    with suppress(Exception):
        text = template.render(messages=turns, strftime_now=date.min.strftime)
        # A template that puts braces of its own around the text would double them.
        return function["arguments"] in text and "{" + function["arguments"] not in text
    return False


def _with_ending(turn: dict[str, Any], ending: str) -> dict[str, Any]:
    return turn | {"content": turn["content"] + ending}


def _omission(what: str, cure: str) -> ValueError:
    return ValueError(f"the model's chat template leaves out {what}: {cure}, or use another model")


def _sources(settings: Config) -> tuple[str | None, str | None]:
    """The default template, and the one for tools. `chat_template` is a string, or a list of named ones."""
    source, named = settings.get("chat_template"), {}
    if isinstance(source, list):
        named = {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
        source = named.get("default", source)
    if source and not isinstance(source, str):
        settings.refuse("chat_template", "Name one of the templates default, or set input.chat=false.")
    return source, named.get("tool_use")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
