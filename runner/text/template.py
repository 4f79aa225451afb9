"""A checkpoint's chat template, rendered in a sandbox, with the names that transformers gives to templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...models.checkpoint import Checkpoint
from ...models.config import Config
from ...ops import SetupError

_PROBE = "<the user's text>"


class ChatTemplate:
    """Turns messages into the text of a prompt that ends where the assistant is about to speak."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` has keys such as `bos_token`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, "raise_exception": _raise}
        self._template = environment.from_string(source, globals={**defaults, **special_tokens})
        self._template.globals = dict(self._template.globals)  # Jinja's ChainMap would be walked for every row

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ChatTemplate | None":
        """None if the checkpoint has no template."""
        settings = Config.read(checkpoint.folder / "tokenizer_config.json")
        file = checkpoint.folder / "chat_template.jinja"
        try:
            source = file.read_text("utf-8-sig") if file.is_file() else _default_source(settings)
            if not source:
                return None
            return cls(source, _special_tokens(Config.read(checkpoint.folder / "special_tokens_map.json"), settings))
        except (TemplateSyntaxError, UnicodeError, OSError) as error:
            line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise SetupError(
                f"The chat template of {checkpoint.name} cannot be read{line}: {error} "
                "Repair it, or set input.chat=false."
            ) from error

    def render(self, messages: Any, variables: Mapping[str, Any] | None, today: date) -> str:
        """`today` is what the template gets when it asks for the time. ValueError says why messages do not fit."""
        turns = plain_turns(messages)
        try:
            return self._template.render({**(variables or {}), "messages": turns, "strftime_now": today.strftime})
        except Exception as error:  # a template is a program, and may fail in any way on what it did not expect
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def is_applied_to(self, text: str) -> bool:
        """Whether the text has been through this template already, going by what stands around a user's turn."""
        opening, closing = self._markers
        squeezed = "".join(text.split())
        return bool(opening and opening in squeezed) or bool(closing and squeezed.endswith(closing))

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


def _default_source(settings: Config) -> str | None:
    """`chat_template` is a string, or a list of named ones."""
    source = settings.get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template", source)
    if source and not isinstance(source, str):
        settings.refuse("chat_template", "Name one of the templates default, or set input.chat=false.")
    return source


def _special_tokens(*files: Config) -> dict[str, str]:
    """A token is a string, or an object with its `content`. Later files win."""
    entries = [(key, value) for file in files for key, value in file.items() if key.endswith("_token")]
    texts = [(key, value.get("content") if isinstance(value, dict) else value) for key, value in entries]
    return {key: text for key, text in texts if isinstance(text, str)}


def plain_turns(messages: Any) -> list[dict[str, Any]]:
    """Checked turns, each with its content as one string, which is all that a text model's template expects."""
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list with at least one turn, not {messages!r:.80}")
    return [_plain_turn(message, f"messages[{number}]") for number, message in enumerate(messages)]


def _plain_turn(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{where} must be an object with a "role" and a "content", not {message!r:.80}')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "\n".join(_text_of(part, where) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where}.content must be text or a list of text parts, not {content!r:.80}")
    return message | {"content": content}


def _text_of(part: Any, where: str) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError(f'{where}.content may hold only parts like {{"type": "text", "text": "…"}}, not {part!r:.80}')
    return text


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
