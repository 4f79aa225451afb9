"""Puts a conversation's tools and earlier tool calls into the form that one chat template takes."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import Any

from jinja2 import Template

from .turns import Turn

_PROBE_NAME = "7305186492"  # of a tool. Digits pass through every filter as they are.
_PROBE_ARGUMENTS = '{"key":"value"}'


class CallStyle:
    """How a template wants a turn that calls tools, as trial renderings show."""

    def __init__(self, template: Template) -> None:
        def rendered(**fields: Any) -> tuple[str, str]:
            """A call whose arguments are JSON text, and one whose arguments are an object."""
            return _probe(template, _PROBE_ARGUMENTS, fields), _probe(template, json.loads(_PROBE_ARGUMENTS), fields)

        def prints_call(**fields: Any) -> bool:
            return _PROBE_NAME in "".join(rendered(**fields))

        self._null_content = not prints_call(content="") and prints_call(content=None)  # DeepSeek-R1
        self._text_or_thinking = prints_call(content="?") and not prints_call(content="?", thinking="?")  # gpt-oss
        of_text, of_object = rendered(content=None if self._null_content else "")
        # Most templates would encode JSON text a second time, or put braces of their own around it.
        self._takes_text = _PROBE_ARGUMENTS in of_text and "{" + _PROBE_ARGUMENTS not in of_text
        self._takes_objects = _PROBE_NAME in of_object  # DeepSeek's take only text

    def with_arguments(self, turn: Turn) -> Turn:
        """The turn, with each call's arguments as text or as an object, if the template takes only one of these."""
        if self._takes_text and self._takes_objects:
            return turn
        convert = _written if self._takes_text else _parsed
        return turn | {"tool_calls": [_converted(call, convert) for call in turn["tool_calls"]]}

    def with_content(self, turn: Turn) -> Turn:
        """The turn, with its text where the template will still print the calls."""
        if self._text_or_thinking and turn["content"] and turn.get("thinking"):
            return turn | {"content": "", "thinking": f"{turn['thinking']}\n\n{turn['content']}"}
        return turn | {"content": None} if self._null_content else turn


def with_text_arguments(turn: Turn) -> Turn:
    """The turn, with each call's arguments as JSON text, as OpenAI has them."""
    return turn | {"tool_calls": [_converted(call, _written) for call in turn["tool_calls"]]}


def _probe(template: Template, arguments: Any, fields: dict[str, Any]) -> str:
    function = {"name": _PROBE_NAME, "arguments": arguments}
    call = {"id": "123456789", "type": "function", "function": function, **function}
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call], **fields}]
    with suppress(Exception):
        return template.render(messages=turns, strftime_now=date.min.strftime)
    return ""


def _converted(call: Any, convert: Callable[[Any], Any]) -> Any:
    match call:
        case {"function": dict(function)}:
            return call | {"function": _converted(function, convert)}
        case {"arguments": arguments}:
            return call | {"arguments": convert(arguments)}
    return call


def _parsed(arguments: Any) -> Any:
    """OpenAI gives arguments as JSON text. Text that is no object stays as it is."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments, str) and isinstance(parsed := json.loads(arguments.strip() or "{}"), dict):
            return parsed
    return arguments


def _written(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else _json(arguments)


def with_written_calls(turn: Turn, source: str) -> Turn:
    """The templates of SmolLM3, Granite 3 and LFM2 expect past calls as text, in the form that the model writes."""
    functions = [call.get("function", call) for call in turn["tool_calls"]]
    calls = [_json({key: function.get(key) for key in ("name", "arguments")}) for function in functions]
    if "<|tool_call|>" in source:
        written = [f"<|tool_call|>[{', '.join(calls)}]"]
    elif "<tool_call>" in source:
        written = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    elif "List of tools: " in source and all(isinstance(function.get("arguments"), dict) for function in functions):
        written = [f"<|tool_call_start|>[{', '.join(map(_in_python, functions))}]<|tool_call_end|>"]
    else:
        return turn
    return turn | {"content": "\n".join(filter(None, [turn["content"], *written]))}


def _in_python(function: dict[str, Any]) -> str:
    pairs = function["arguments"].items()
    keywords = (f"{key}={_json(value) if isinstance(value, str) else repr(value)}" for key, value in pairs)
    return f"{function.get('name')}({', '.join(keywords)})"


def with_tools(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """Phi-4-mini's template takes the tools as text in the system turn."""
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": ""}, *turns]
    return [{"tools": _json([tool.get("function", tool) for tool in tools])} | turns[0], *turns[1:]]


def describes(turn: Turn, tools: Any) -> bool:
    """Whether the turn is a system turn that names every tool, as some models want in place of a template's list."""
    words = set(re.findall(r"\w+(?:[.-]\w+)*", turn["content"])) if turn["role"] == "system" else ()
    return bool(words) and isinstance(tools, list) and all(_name(tool) in words for tool in tools)


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
