"""A checkpoint's chat template, rendered in a sandbox, with the names that transformers gives to templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cache, cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.tokenizer_files import PROCESSOR_TEMPLATE, TEMPLATE
from ...models.config import Config
from ...ops import SetupError
from .tool_turns import CallStyle, describes, with_tools, with_written_calls
from .turns import Turn, as_parts, plain_turns, with_reasoning_names

THINKING_SWITCHES = ("enable_thinking", "thinking")
_MARK = "7305186492"  # shows where a turn's text went. Digits pass through every filter as they are.


class ChatTemplate:
    """Renders turns, as `plain_turns` gives them, into a prompt that ends where the assistant is about to speak."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        """`special_tokens` has keys such as `bos_token`. `tool_source` is used instead where there are tools."""
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._environment.filters["tojson"] = _to_json
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, "raise_exception": _raise}
        self._environment.globals |= {**defaults, **special_tokens}
        self.source, self.special_tokens = source, special_tokens
        self._template = self._compile(source)
        self._tool_source = tool_source
        self._call_style = cache(CallStyle)  # of each of the two templates

    @classmethod
    def of(cls, checkpoint: Checkpoint, for_images: bool = False) -> "ChatTemplate | None":
        """None if the checkpoint has no template. Older ones keep that for images in their processor's file."""
        files = checkpoint.tokenizer_files
        sources = files.templates
        if for_images and TEMPLATE not in files.contents and files.folder == checkpoint.folder:
            given = Config.read(checkpoint.folder / PROCESSOR_TEMPLATE).get("chat_template")
            sources = {"default": given} if isinstance(given, str) else sources
        if "default" not in sources:
            return None
        try:
            return cls(sources["default"], files.special_tokens, sources.get("tool_use"))
        except TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template of {checkpoint.name} cannot be read at line {error.lineno}: {error} "
                "Repair it, or set input.chat=false."
            ) from error

    def render(self, turns: list[Turn], variables: Mapping[str, Any], today: date) -> str:
        """`today` is what the template gets when it asks for the time. ValueError says why it refuses the turns.

        With the variable `continue_final_message`, the text ends where that of the last turn does.
        """
        if not variables.get("continue_final_message"):
            return self._render(turns, variables, today)
        if variables.get("add_generation_prompt"):
            raise ValueError("continue_final_message and add_generation_prompt are both true: keep one")
        marked = [*turns[:-1], _with_ending(turns[-1], f"{_MARK} ")]
        text, found, rest = self._render(marked, {**variables, "add_generation_prompt": False}, today).rpartition(_MARK)
        if not found:
            raise ValueError("continue_final_message is true, but the model's chat template leaves out the last turn")
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its turns

    def refuse_omissions(self, turns: list[Turn], variables: Mapping[str, Any], today: date) -> None:
        """Raise ValueError if a turn, the tool calls or the tools would not reach the prompt.

        A turn's text is marked and looked for. Tools and calls are left out, to see whether the prompt changes.
        """
        # Beside a tool call, many templates drop the turn's text by design.
        spoken = [place for place, turn in enumerate(turns) if turn["content"].strip() and "tool_calls" not in turn]
        marked = list(turns)
        for place in spoken:
            marked[place] = _with_ending(turns[place], f"{_MARK}{place}{_MARK}")
        text = self._render(marked, variables, today)
        printed = set(text.split(_MARK))
        for turn in (turns[place] for place in spoken if str(place) not in printed):
            raise _omission(f"the {turn['role']!r:.40} turn {turn['content']!r:.40}", "put its text in a user turn")

        def is_same_with(turns: list[Turn], variables: Mapping[str, Any]) -> bool:
            with suppress(ValueError):
                return self._render(turns, variables, today) == text
            return False

        tools = variables.get("tools")
        if tools and not describes(turns[0], tools) and is_same_with(marked, {**variables, "tools": None}):
            raise _omission("tools", "describe each by its name in a system turn")
        if any("tool_calls" in turn for turn in turns) and is_same_with(_with_calls_cut(marked, 0), variables):
            raise _omission("tool_calls", "write them as the turn's text")
        several = any(len(turn.get("tool_calls", ())) > 1 for turn in turns)
        if several and is_same_with(_with_calls_cut(marked, 1), variables):
            raise _omission("all but the first of a turn's tool_calls", "give each call a turn of its own")

    def reads(self, variable: str) -> bool:
        return variable in self._variables

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns thinking on and off, if the template has one."""
        return next(filter(self.reads, THINKING_SWITCHES), None)

    def prints(self, *roles: str) -> bool:
        """Whether the texts of turns with these roles all reach the prompt."""
        turns = [{"role": role, "content": f"{_MARK}{place}"} for place, role in enumerate(roles)]
        with suppress(ValueError):
            text = self._render(turns, {}, date.min)
            return all(turn["content"] in text for turn in turns)
        return False

    def text_around(self, *roles: str, **variables: Any) -> list[str]:
        """What the template writes before, between and after the texts of turns with these roles.

        This is how a model's chat format is learned. All the pieces are empty if the template refuses such turns.
        """
        pieces = []
        with suppress(ValueError):
            text = self._render([{"role": role, "content": _MARK} for role in roles], variables, date.min)
            pieces = text.split(_MARK, len(roles))
        return pieces + [""] * (len(roles) + 1 - len(pieces))

    @cached_property
    def _variables(self) -> set[str]:
        return {name.name for name in self._environment.parse(self.source).find_all(nodes.Name) if name.ctx == "load"}

    def _compile(self, source: str) -> Template:
        template = self._environment.from_string(source)
        template.globals = dict(template.globals)  # Jinja's ChainMap would be walked for every row
        return template

    @cached_property
    def _tool_template(self) -> Template:
        """The template for rows with tools. It is compiled late, so that a broken one stops no other row."""
        return self._compile(self._tool_source) if self._tool_source else self._template

    def _render(self, turns: list[Turn], variables: Mapping[str, Any], today: date) -> str:
        try:
            template = self._tool_template if variables.get("tools") else self._template
            turns = [self._adapted(turn, template) if len(turn) > 2 else turn for turn in turns]
            if variables.get("tools") and "<|/tool|>" in self.source:
                turns = with_tools(turns, variables["tools"])
            turns = [turn | {"content": self._content(turn["content"])} for turn in turns]
            return template.render({**variables, "messages": turns, "strftime_now": today.strftime})
        except Exception as error:  # a template is a program, and may fail in any way on what it did not expect
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def _content(self, content: Any) -> Any:
        """A turn's content as this template takes it: in parts if it has images, or if the template knows no other."""
        if isinstance(content, str) and not content.isascii():
            content = as_parts(content, iter(()))
        return [{"type": "text", "text": content}] if self._needs_parts and isinstance(content, str) else content

    @cached_property
    def _needs_parts(self) -> bool:
        def prints(content: Any) -> bool:
            with suppress(Exception):
                return _MARK in self._template.render(messages=[{"role": "user", "content": content}])
            return False

        return "image" in self.source and not prints(_MARK) and prints([{"type": "text", "text": _MARK}])

    def _adapted(self, turn: Turn, template: Template) -> Turn:
        """A turn that has more than a role and a text, with its reasoning and calls as this template takes them."""
        turn = with_reasoning_names(turn, self.source)
        if "tool_calls" not in turn:
            return turn
        style = self._call_style(template)
        if not self._tool_source and "tool_calls" not in self.source:
            return with_written_calls(style.with_arguments(turn), self.source)
        return style.with_content(style.with_arguments(turn))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _with_calls_cut(turns: list[Turn], most: int) -> list[Turn]:
    return plain_turns([turn | {"tool_calls": turn.get("tool_calls", [])[:most]} for turn in turns])


def _with_ending(turn: Turn, ending: str) -> Turn:
    return turn | {"content": turn["content"] + ending}


def _omission(what: str, cure: str) -> ValueError:
    return ValueError(f"the model's chat template leaves out {what}: {cure}, or use another model")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter of transformers. Jinja's own sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
