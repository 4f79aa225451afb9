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


def with_written_calls(turn: dict[str, Any], template: str) -> dict[str, Any]:
    """SmolLM3's and Granite 3's templates tell the model how to write a call, and expect past ones as text."""
    functions = [call.get("function", call) for call in turn.get("tool_calls") or ()]
    calls = [_json({key: function.get(key) for key in ("name", "arguments")}) for function in functions]
    if calls and "<|tool_call|>" in template:
        written = [f"<|tool_call|>[{', '.join(calls)}]"]
    elif calls and "<tool_call>" in template:
        written = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    else:
        return turn
    return turn | {"content": "\n".join(filter(None, [turn["content"], *written]))}


def with_tools(turns: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Phi-4-mini's template takes the tools as text in the system turn."""
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": ""}, *turns]
    return [{"tools": _json([tool.get("function", tool) for tool in tools])} | turns[0], *turns[1:]]


def describes(turn: dict[str, Any], tools: Any) -> bool:
    """Whether it is a system turn that names every tool, as some models want in place of a template's list."""
    words = set(re.findall(r"\w+(?:[.-]\w+)*", turn["content"])) if turn["role"] == "system" else ()
    return bool(words) and isinstance(tools, list) and all(_name(tool) in words for tool in tools)


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
