"""Finds the tool calls in an answer, in any family's syntax. One that is malformed, or names no tool, stays text.

The syntaxes cannot be mistaken for each other, so there is no parser to choose, and a fine-tune may use any of them.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .json_schema import Schema, keyword

# Special tokens that a result's text may leave out, but that a call is known by.
MARKS = (
    *("<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "<function_calls>", "</function_calls>"),
    *("<|tool_call_start|>", "<|tool_call_end|>", "<TOOLCALL>", "</TOOLCALL>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")),
)
_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = MARKS[-5:]
_NAME = r"(?P<name>[\w.-]+)"
_JSON_WORDS = {"true": True, "false": False, "null": None}
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
_TYPE_NAMES = {str: "string", type(None): "null"}  # the two that decide how a bare value is read

Tools = Mapping[str, Any]  # the schema of each function's parameters, by name
_Read = tuple[list[tuple[Any, Any]], int]  # each call's name and arguments, and where the last one ends


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class _Found(NamedTuple):
    start: int
    end: int
    calls: list[Call]


def split_calls(text: str, tools: Tools) -> tuple[list[Call], str]:
    """The calls, and the text around them."""
    calls: list[Call] = []
    rest, done = "", 0
    for found in _find_calls(text, tools):
        calls += found.calls
        rest, done = rest + text[done : found.start], found.end
    return calls, (rest + text[done:]).strip() if calls else text


def split_last_calls(text: str, tools: Tools) -> tuple[list[Call], str]:
    """The calls with which the text ends, and the text before them."""
    calls: list[Call] = []
    for found in reversed(list(_find_calls(text, tools))):
        if text[found.end :].strip():
            break
        calls, text = found.calls + calls, text[: found.start]
    return calls, text.rstrip()


def _find_calls(text: str, tools: Tools) -> Iterator[_Found]:
    openings = [(found, syntax) for syntax in _SYNTAXES for found in re.finditer(rf"(?:{syntax.opening})\s*", text)]
    done = 0
    for opening, syntax in sorted(openings, key=lambda pair: pair[0].start()):
        if opening.start() < done:
            continue
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):  # the last, from Python's parser
            read, end = syntax.read(opening, tools)
            if read and (closing := re.compile(rf"\s*(?:{syntax.closing})").match(text, end)):
                yield _Found(opening.start(), closing.end(), [_call(name, it, tools) for name, it in read])
                done = closing.end()


def _call(name: Any, arguments: Any, tools: Tools) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
        raise ValueError
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # JSON can spell half of a surrogate pair
    return Call(name, text)


_json_at = json.JSONDecoder(strict=False).raw_decode  # models write line breaks in strings as they are


def _json_calls(opening: re.Match[str], tools: Tools) -> _Read:
    """Objects with a name and arguments: one, a list, or several with semicolons between."""
    text, at, items = opening.string, opening.end(), []
    while True:
        value, at = _json_at(text, at)
        items += value if isinstance(value, list) else [value]
        if not (more := re.compile(r"\s*;\s*(?=\{)").match(text, at)):
            break
        at = more.end()
    if not all(
        isinstance(item, dict) and item.keys() <= {"name", "arguments", "parameters", "id", "type"} for item in items
    ):
        raise ValueError
    return [(item.get("name"), item.get("arguments", item.get("parameters", {}))) for item in items], at


def _json_arguments(opening: re.Match[str], tools: Tools) -> _Read:
    arguments, end = _json_at(opening.string, opening.end())
    return [(opening["name"], arguments)], end


def _tagged_arguments(pair: str, opening: re.Match[str], tools: Tools) -> _Read:
    """Arguments that each match `pair`. Strings stand bare in these, so only a parameter's schema tells 7 from "7"."""
    arguments, at, schema = {}, opening.end(), tools.get(opening["name"])
    while found := re.compile(pair + r"\s*", re.S).match(opening.string, at):
        key, text, at = found[1].strip(), found[2], found.end()
        kinds = _parameter_types(schema, key)
        arguments[key] = text
        if "string" not in kinds or ("null" in kinds and text in ("null", "None")):
            arguments[key] = _value(text)
    return [(opening["name"], arguments)], at


def _parameter_types(parameters: Any, name: str) -> set[str]:
    """The JSON types that any branch of a tool's schema names for one parameter. Empty if none does."""
    schema = Schema(parameters)
    objects = schema.parts([parameters])
    listed = [part["properties"][name] for part in objects if name in keyword(part, "properties", dict)]
    branches = schema.parts(listed or [part.get("additionalProperties") for part in objects])
    types: set[str] = set()
    for branch in branches:
        values = keyword(branch, "enum", list) + ([branch["const"]] if "const" in branch else [])
        types.update(_TYPE_NAMES.get(type(value), "other") for value in values)
        types.update(map(str, keyword(branch, "type", list) or filter(None, [branch.get("type")])))
    return types or {"string" for branch in branches if not branch.keys().isdisjoint(_STRING_KEYWORDS)}


def _value(text: str) -> Any:
    """A bare argument's value, which templates write as JSON or as Python prints it."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


def _gemma_arguments(opening: re.Match[str], tools: Tools) -> _Read:
    """JSON with bare keys, and with strings between two marks instead of quotes."""
    end = opening.string.index("<tool_call|>", opening.end())
    pieces = opening.string[opening.end() : end].split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    for place in range(0, len(pieces), 2):
        keyed = re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: json.dumps(key[1].strip()) + ":", pieces[place])
        pieces[place] = re.sub(r"\bNone(?=\s*[,}\]])", "null", keyed)
    return [(opening["name"], json.loads("".join(pieces)))], end


def _python_calls(closing: str, opening: re.Match[str], tools: Tools) -> _Read:
    """A call on each line, or a list of calls. The keywords' values are Python's or JSON's literals. Nothing is run."""
    end = opening.string.index(closing, opening.end())
    calls = []
    for statement in ast.parse(opening.string[opening.end() : end]).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List) else [value]:
            match call:
                case ast.Call(function, [], keywords) if all(keyword.arg for keyword in keywords):
                    calls.append(
                        (ast.unparse(function), {keyword.arg: _literal(keyword.value) for keyword in keywords})
                    )
                case _:
                    raise ValueError
    return calls, end


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(items) | ast.Tuple(items):
            return list(map(_literal, items))
        case ast.Dict(keys, values):
            return {str(_literal(key)): _literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.Constant(str() | int() | float() | None) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return ast.literal_eval(node)
    raise ValueError


class _Syntax(NamedTuple):
    opening: str  # a pattern, like `closing`
    read: Callable[[re.Match[str], Tools], _Read]
    closing: str = ""


_QWEN_PAIR = r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>"
_GLM_PAIR = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
_SYNTAXES = (
    # Hermes' (Qwen2.5, Qwen3, SmolLM3, ERNIE), or a list (SmolLM2, Granite, Phi, older Mistral), or Llama's
    _Syntax(r"<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>|functools", _json_calls, "</tool_call>|"),
    _Syntax(r"\A", _json_calls, r"\Z"),
    # Qwen3.5 and Nemotron 3, GLM
    _Syntax(
        rf"<tool_call>\s*<function={_NAME}>", partial(_tagged_arguments, _QWEN_PAIR), r"</function>\s*</tool_call>"
    ),
    _Syntax(rf"<tool_call>\s*{_NAME}", partial(_tagged_arguments, _GLM_PAIR), "</tool_call>"),
    # Mistral
    _Syntax(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", _json_arguments),
    # DeepSeek-V3 and V3.1
    _Syntax(
        rf"(?:{_CALLS_BEGIN})?{_CALL_BEGIN}(?:function{_SEPARATOR})?{_NAME}(?:{_SEPARATOR}|\s*```json)",
        _json_arguments,
        rf"(?:```)?{_CALL_END}\s*(?:{_CALLS_END})?",
    ),
    # gpt-oss, whose header names the tool before or after the channel
    _Syntax(
        rf"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}[\w <|>]*?<\|message\|>",
        _json_arguments,
        r"<\|end\|>|\Z",
    ),
    # Gemma 4, OLMo 3
    _Syntax(rf"<\|tool_call>call:{_NAME}", _gemma_arguments, r"<tool_call\|>"),
    _Syntax("<function_calls>", partial(_python_calls, "</function_calls>"), "</function_calls>"),
    # LFM2, which writes JSON if the system turn asks for it; Nemotron Nano 2
    _Syntax(r"<\|tool_call_start\|>", partial(_python_calls, "<|tool_call_end|>"), r"<\|tool_call_end\|>"),
    _Syntax(r"<\|tool_call_start\|>|<TOOLCALL>", _json_calls, r"<\|tool_call_end\|>|</TOOLCALL>"),
)
