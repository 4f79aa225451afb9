"""A conversation's messages, in the form that chat templates expect."""

import json
import re
from contextlib import suppress
from typing import Any


def plain_turns(messages: Any) -> list[dict[str, Any]]:
    """Checked turns, each with its content as one string, which is all that a text model's template expects."""
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list with at least one turn, not {messages!r:.80}")
    return [_plain_turn(message, f"messages[{number}]") for number, message in enumerate(messages)]


def _plain_turn(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{where} must be an object with a "role" and a "content", not {message!r:.80}')
    if message.get("images"):  # as Ollama gives them
        raise _not_text(f"{where}.images", "images")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "\n".join(_text_of(part, where) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where}.content must be text or a list of text parts, not {content!r:.80}")
    return message | {"content": content}


def _text_of(part: Any, where: str) -> str:
    if isinstance(part, dict) and (medium := re.search("image|audio|video", str(part.get("type")))):
        raise _not_text(f"{where}.content", f"{medium[0]} (a part of type {part['type']!r:.40})")
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError(f'{where}.content may hold only parts like {{"type": "text", "text": "…"}}, not {part!r:.80}')
    return text


def _not_text(where: str, medium: str) -> ValueError:
    return ValueError(f"{where} holds {medium}, but only a model's text part is run: give text alone")


def with_parsed_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    """OpenAI gives a tool call's arguments as JSON text. Text that is no object stays as it is."""
    calls = turn.get("tool_calls")
    return turn | {"tool_calls": list(map(_parsed_call, calls))} if isinstance(calls, list) else turn


def _parsed_call(call: Any) -> Any:
    match call:
        case {"function": dict(function)}:
            return call | {"function": _parsed_call(function)}
        case {"arguments": str(text)}:
            with suppress(ValueError, RecursionError):
                if isinstance(arguments := json.loads(text.strip() or "{}"), dict):
                    return call | {"arguments": arguments}
    return call
