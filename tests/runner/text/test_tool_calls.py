"""Each family's calls, as its chat template writes them."""

import json
import random
from datetime import date

import pytest

from paddlewheel.runner.text.template import ChatTemplate
from paddlewheel.runner.text.tool_calls import split_calls
from paddlewheel.runner.text.turns import plain_turns

TOOLS = {"find": {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}, "ping": None}
ARGUMENTS = {"zip": "007", "n": -3, "near": {"é": [True, None, "a, b: }"]}, "exact": False}
JSON, NEAR = json.dumps(ARGUMENTS, ensure_ascii=False), json.dumps(ARGUMENTS["near"], ensure_ascii=False)
FIND, PING = f'{{"name": "find", "arguments": {JSON}}}', '{"name": "ping", "arguments": {}}'
CALLS, CALL, SEP, DONE, ALL_DONE = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
PAIRS = [("zip", "007"), ("n", "-3"), ("near", NEAR)]
WRITTEN = {
    "Hermes": f"<tool_call>\n{FIND}\n</tool_call>\n<tool_call>\n{PING}\n</tool_call>",
    "SmolLM2": f"<tool_call>[\n{FIND},\n{PING}\n]</tool_call>",
    "Granite": f"<|tool_call|>[{FIND}, {PING}]",
    "Phi": f"functools[{FIND}, {PING}]",
    "Llama": f"<|python_tag|>{FIND}; {PING}".replace("arguments", "parameters"),
    "Mistral Nemo": f'[TOOL_CALLS][{FIND[:-1]}, "id": "abcdefghi"}}, {PING}]',
    "Mistral": f"[TOOL_CALLS]find[ARGS]{JSON}[TOOL_CALLS]ping[CALL_ID]abcdefghi[ARGS]{{}}",
    "Qwen3.5": "<tool_call>\n<function=find>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in [*PAIRS, ("exact", "False")])
    + "</function>\n</tool_call>\n<tool_call>\n<function=ping>\n</function>\n</tool_call>",
    "GLM": "<tool_call>find\n"
    + "".join(
        f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in [*PAIRS, ("exact", "false")]
    )
    + "</tool_call>\n<tool_call>ping</tool_call>",
    "DeepSeek-V3": f"{CALLS}{CALL}function{SEP}find\n```json\n{JSON}\n```{DONE}\n"
    f"{CALL}function{SEP}ping\n```json\n{{}}\n```{DONE}{ALL_DONE}",
    "DeepSeek-V3.1": f"{CALLS}{CALL}find{SEP}{JSON}{DONE}{CALL}ping{SEP}{{}}{DONE}{ALL_DONE}",
    "gpt-oss": f" to=functions.find<|channel|>commentary json<|message|>{JSON}<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}",
    "Gemma 4": "<|tool_call>call:find{zip:'007',n:-3,near:{é:[true,None,'a, b: }']},exact:false}<tool_call|>"
    "<|tool_call>call:ping{}<tool_call|>".replace("'", '<|"|>'),
    "OLMo 3": f'<function_calls>find(zip="007", n=-3, near={NEAR}, exact=False)\nping()</function_calls>',
    "LFM2": f"<|tool_call_start|>[find(zip='007', n=-3, near={NEAR}, exact=False), ping()]<|tool_call_end|>",
    "LFM2 in JSON": f"<|tool_call_start|>[{FIND}, {PING}]<|tool_call_end|>",
    "Nemotron Nano 2": f"<TOOLCALL>[{FIND}, {PING}]</TOOLCALL>",
}
BOTH = [("find", ARGUMENTS), ("ping", {})]


def read(text, tools=TOOLS):
    calls, rest = split_calls(text, tools)
    return [(call.name, json.loads(call.arguments)) for call in calls], rest


@pytest.mark.parametrize("family", WRITTEN)
def test_calls_are_taken_out_of_the_text(family):
    assert read(f"Let me look.\n{WRITTEN[family]}") == (BOTH, "Let me look.")
    assert read(WRITTEN[family], {"other": None}) == ([], WRITTEN[family])


@pytest.mark.parametrize("family", WRITTEN)
def test_a_call_that_is_cut_off_is_whole_or_stays_text(family):
    for end in range(len(WRITTEN[family])):
        calls, rest = read(text := WRITTEN[family][:end])
        assert calls == BOTH[: len(calls)] and (calls or rest == text)


@pytest.mark.slow
def test_damaged_calls_never_raise():
    rng = random.Random(0)
    for text in [*WRITTEN.values()] * 60:
        at = rng.randrange(len(text))
        calls, _ = read(
            text[:at] + rng.choice(["", "\0", '"', "[", "1", "\\ud800", "*"]) + text[at + rng.randrange(9) :]
        )
        assert all(name in TOOLS and isinstance(arguments, dict) for name, arguments in calls)


def test_bare_json_is_a_call_only_if_it_is_the_whole_answer():
    assert read(f"\n[{FIND}, {PING}]\n") == (BOTH, "")
    assert read(FIND.replace("arguments", "parameters")) == (BOTH[:1], "")
    for text in (f"Like this: {FIND}", f"{FIND} is how.", '{"name": "find", "age": 3}', "[]", '{"name": "ping"'):
        assert read(text) == ([], text)


@pytest.mark.parametrize("arguments", ['{"n": NaN}', "[1]", '{"zip": "\\ud800"}', "{'n': 1}", "[" * 5000])
def test_a_malformed_call_stays_text_beside_a_good_one(arguments):
    bad = f'<tool_call>{{"name": "find", "arguments": {arguments}}}</tool_call>'
    assert read(f"{bad}<tool_call>{PING}</tool_call>") == (BOTH[1:], bad)


def test_a_string_may_hold_the_marks_of_a_call():
    arguments = {"zip": f"</tool_call><tool_call>{PING}"}
    text = f"<tool_call>{json.dumps({'name': 'find', 'arguments': arguments})}</tool_call>"
    assert read(text) == ([("find", arguments)], "")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, " two\nlines\n", " two\nlines\n"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "number"}, "7", 7),
        ({}, "Oslo", "Oslo"),
        ({"type": "array"}, "['a', None]", ["a", None]),
    ],
)
def test_a_bare_value_gets_the_type_of_its_parameter(schema, text, value):
    written = f"<tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>"
    assert read(written, {"f": {"properties": {"x": schema}}}) == ([("f", {"x": value})], "")


TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
ASKED = [{"role": "user", "content": "Where?"}]
DESCRIBED = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOLS.items()]


@pytest.mark.parametrize("mark", ["<tool_call>", "<|tool_call|>"])
def test_past_calls_are_written_out_for_a_template_that_only_describes_them(mark):
    template = ChatTemplate(f"{{# {mark} #}}{TURNS}", {})
    calls = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in BOTH]
    messages = plain_turns([*ASKED, {"role": "assistant", "content": None, "tool_calls": calls}])
    template.refuse_omissions(messages, {}, date.min)
    assert template.render(messages, {}, date.min) == "Where?" + WRITTEN["Granite" if "|" in mark else "Hermes"]


def test_tools_go_into_the_system_turn_of_a_template_that_reads_them_there():
    template = ChatTemplate("{{ '<|tool|>' + messages[0].tools + '<|/tool|>' if messages[0].tools }}" + TURNS, {})
    template.refuse_omissions(ASKED, {"tools": DESCRIBED}, date.min)
    listed = json.dumps([tool["function"] for tool in DESCRIBED])
    assert template.render(ASKED, {"tools": DESCRIBED}, date.min) == f"<|tool|>{listed}<|/tool|>Where?"


def test_a_template_without_tools_needs_a_system_turn_that_names_each():
    def check(system):
        messages = [{"role": "system", "content": system}, *ASKED]
        ChatTemplate(TURNS, {}).refuse_omissions(messages, {"tools": DESCRIBED}, date.min)

    check('Call "find", or ping.')
    with pytest.raises(ValueError, match="leaves out tools"):
        check("Call find, without stopping.")


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        ({"properties": {"v": {"$ref": "#/$defs/V"}}, "$defs": {"V": {"type": "string"}}}, "1.10"),
        ({"properties": {"v": {"allOf": [{"$ref": "#/$defs/V"}]}}, "$defs": {"V": {"enum": ["1.10"]}}}, "1.10"),
        ({"properties": {"v": {"const": "1.10"}}}, "1.10"),
        ({"properties": {"v": {"pattern": "[0-9.]+"}}}, "1.10"),
        ({"$ref": "#/$defs/All", "$defs": {"All": {"properties": {"v": {"type": "string"}}}}}, "1.10"),
        ({"additionalProperties": {"type": "string"}}, "1.10"),
        ({"properties": {"v": {"$ref": "#/$defs/V"}}, "$defs": {"V": {"type": "number"}}}, 1.1),
        ({"properties": {"v": {"$ref": "#/properties/v"}}}, 1.1),
    ],
)
def test_a_bare_argument_is_a_string_wherever_its_schema_says_so(parameters, value):
    text = "<tool_call>pin<arg_key>v</arg_key><arg_value>1.10</arg_value></tool_call>"
    assert read(text, {"pin": parameters}) == ([("pin", {"v": value})], "")
