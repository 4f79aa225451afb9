import json
import re

import jsonschema
import pytest

from paddlewheel.runner.text.grammar import Grammars
from paddlewheel.runner.text.grammar_state import MaskThreads
from tests.checkpoints import END
from tests.runners import make_runner, random_prompt, request, run

PROMPT = random_prompt(9)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "b", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def runner(folder):
    return make_runner(folder)


@pytest.mark.slow
def test_of_200_sampled_rows_every_one_that_stops_is_valid(runner):
    results = run(
        runner, [request(id, PROMPT, json_schema=SCHEMA, temperature=1.0, max_tokens=150) for id in range(200)]
    )
    stopped = [result.text for result in results if result.finish_reason == "stop"]
    assert len(set(stopped)) > 150 and not any(result.error for result in results)
    for text in stopped:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_each_row_keeps_its_own_constraint_and_each_is_compiled_once(folder, monkeypatch):
    compiled, compile = [], Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda self, *key: compiled.append(key) or compile(self, *key))
    patterns = ["[0-9]{4}", "(yes|no)!", "("] * 3
    results = run(make_runner(folder), [request(id, PROMPT, regex=regex, n=2) for id, regex in enumerate(patterns)])
    for result in results:
        regex = patterns[result.id]
        assert "sampling.regex" in result.error if regex == "(" else re.fullmatch(regex, result.text)
    assert len(results) == 18 and len(compiled) == 3


def test_a_decoding_step_computes_all_of_its_masks_in_one_call(folder, monkeypatch):
    sizes, fill = [], MaskThreads.fill
    monkeypatch.setattr(
        MaskThreads, "fill", lambda self, masks, rows: sizes.append(len(rows)) or fill(self, masks, rows)
    )
    run(make_runner(folder, prefix=False), [request(id, PROMPT, regex="[0-9]{4}") for id in range(5)])
    assert sizes == [1] * 5 + [5] * 4  # the first tokens, the other digits, and the end


def test_min_tokens_lengthens_a_text_that_may_go_on_and_yields_to_one_that_may_not(runner):
    rows = [request(regex, PROMPT, regex=regex, min_tokens=12, temperature=50.0) for regex in ("x*", "x{3}")]
    open_ended, closed = run(runner, rows)
    assert len(open_ended.text) >= 12 and (closed.text, closed.finish_reason) == ("xxx", "stop")


def test_no_stop_setting_ends_json_early_or_keeps_it_from_ending(runner):
    quote, brace = 3 + ord('"'), 3 + ord("}")
    stops = {"stop": ['"', "a"], "stop_token_ids": [quote, brace], "ignore_eos": True, "min_tokens": 400}
    (result,) = run(runner, [request(0, PROMPT, json_schema=SCHEMA, temperature=1.0, **stops)])
    jsonschema.validate(json.loads(result.text), SCHEMA)
    assert result.finish_reason == "stop" and result.token_ids[-1] in (END, quote, brace)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ("{not json", "json_schema"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "minimum"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_a_bad_schema_fails_every_sample_of_its_row_with_the_reason(runner, schema, reason):
    results = run(runner, [request(0, PROMPT, json_schema=schema, n=2)])
    assert [reason in result.error for result in results] == [True, True]


def test_a_schema_that_nothing_satisfies_fails_its_row_instead_of_ending_it(runner):
    (result,) = run(runner, [request(0, PROMPT, json_schema={"$ref": "#"})])
    assert result.finish_reason == "error" and "cannot go on" in result.error
