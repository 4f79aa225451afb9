import json
import random
import re

import numpy as np
import pytest
from llguidance import LLExecutor, LLMatcher, LLTokenizer

from paddlewheel.runner.text.grammar import MAX_WHITESPACE, Grammars
from paddlewheel.runner.text.grammar_state import MaskRequest, prepare_masks
from tests.checkpoints import END, VOCABULARY
from tests.runner.text.vocabularies import byte_fallback, byte_level, byte_tokens, edited, unigram


@pytest.fixture
def grammars(tmp_path):
    return Grammars(byte_level(tmp_path), VOCABULARY, [END])


def allowed(masks):
    return [set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()) for mask in masks]


def test_a_draft_gets_masks_for_as_long_as_it_is_legal_and_leaves_no_trace(grammars):
    grammar, bits = grammars.start("regex", "[01]{1,2}"), set(byte_tokens("01"))
    for draft in (byte_tokens("10x1"), [*byte_tokens("10"), END, END]):
        assert allowed(grammar.masks(draft, held=0)) == [bits, bits | {END}, {END}]
    assert allowed(grammar.masks(byte_tokens("10"), held=9)) == [bits, bits, {END}]


def in_company(tmp_path, monkeypatch, cores):
    """60 sequences of two grammars, each at its own place in a text, with its own draft and end token."""
    monkeypatch.setattr("paddlewheel.runner.text.grammar.usable_cores", lambda: cores)
    grammars, draw = Grammars(byte_level(tmp_path), VOCABULARY, [END]), random.Random(0)
    texts = {("regex", "[a-c]{2,6}"): "abcabc", ("json_schema", "{}"): '{"a": [1, "b"]}'}
    for (kind, source), text in draw.choices(list(texts.items()), weights=[3, 1], k=60):
        grammar, place = grammars.start(kind, source, [draw.choice([31, 255])]), draw.randrange(len(text) + 1)
        for token in byte_tokens(text[:place]):
            grammar.push(token)
        yield MaskRequest(
            grammar, byte_tokens(text[place:][: draw.randrange(5)] + draw.choice(["", "?"])), draw.randrange(3)
        )


def test_masks_that_are_prepared_together_are_those_of_each_sequence_alone(tmp_path, monkeypatch):
    together, alone = (list(in_company(tmp_path, monkeypatch, cores)) for cores in (3, 1))
    together[7].grammar._matcher.consume_token(0)  # it must be rebuilt, and then takes no draft
    alone[7] = alone[7]._replace(draft=[])
    prepare_masks(together)
    for number, (ours, theirs) in enumerate(zip(together, alone, strict=True)):
        kept = number % 6  # the scheduler may cut a draft short
        expected = theirs.grammar.masks(theirs.draft[:kept], theirs.held)
        np.testing.assert_array_equal(ours.grammar.masks(ours.draft[:kept], ours.held), expected)


def test_each_core_gets_a_thread_and_a_lexer_that_no_other_waits_for(tmp_path, monkeypatch):
    requests, started = list(in_company(tmp_path, monkeypatch, cores=3)), []
    monkeypatch.setattr(
        "paddlewheel.runner.text.grammar_state.LLExecutor", lambda n: started.append(n) or LLExecutor(n)
    )
    prepare_masks(requests)
    assert started == [3]
    assert len({request.grammar._lexer for request in requests}) == 3 + 2  # the schema has too few sequences for 3


def test_a_matcher_that_broke_on_a_draft_is_rebuilt(grammars):
    grammar = grammars.start("regex", "[xy][01]")
    grammar.push(*byte_tokens("x"))
    grammar._matcher.consume_token(*byte_tokens("?"))
    assert allowed(grammar.masks(byte_tokens("0"), held=0)) == [set(byte_tokens("01"))]


def test_the_short_way_past_a_token_leaves_ends_and_errors_to_push(grammars):
    grammar = grammars.start("regex", "x[01]y")
    assert grammar.goes_on_with(*byte_tokens("x"))
    grammar._matcher.consume_token(*byte_tokens("?"))  # as when another sequence breaks their lexer
    for token in byte_tokens("0y"):
        assert not grammar.goes_on_with(token) and not grammar.push(token)
    assert not grammar.goes_on_with(END) and grammar.push(END)


def test_a_draft_that_is_too_much_work_fails_neither_its_row_nor_any_other(grammars):
    pattern, bits = "xx(a?){300}a{300}|[xy][01]{2}", set(byte_tokens("01"))
    drafted, beside, hopeless = (grammars.start("regex", pattern) for _ in range(3))
    beside.push(*byte_tokens("y"))
    assert allowed(drafted.masks(byte_tokens("xxaaaaaaaa"), held=0))[0] == set(byte_tokens("xy"))
    later = grammars.start("regex", pattern)
    for grammar in (drafted, later):
        grammar.push(*byte_tokens("y"))
    for grammar in (drafted, beside, later):
        assert allowed(grammar.masks((), held=0)) == [bits]
    with pytest.raises(ValueError, match="too many expressions"):
        for token in byte_tokens("xxaaaaaaaa"):
            hopeless.masks((), held=0), hopeless.push(token)


def test_the_masks_along_an_accepted_draft_are_those_of_one_token_at_a_time(grammars):
    tokens = byte_tokens('{"a": [1, "b"]}')
    drafted, plain = (grammars.start("json_schema", "{}") for _ in range(2))
    for start in range(0, len(tokens), 3):
        for token, mask in zip(tokens[start : start + 3], drafted.masks(tokens[start:], held=0), strict=False):
            assert allowed([mask]) == allowed(plain.masks((), held=0))
            drafted.push(token), plain.push(token)


ADDED = [{"content": "<think>"}, {"content": "<file>", "special": True, "lstrip": True, "rstrip": True}]


def only_answer(grammar):
    tokens = []
    while not grammar.push(token := max(allowed(grammar.masks((), held=0))[0])):
        tokens.append(token)
    return tokens


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@pytest.mark.parametrize("text", ["<think>a", "<|start|>", "é <file> <file><|end|>!"])
def test_a_grammar_spells_out_added_tokens(tmp_path, kind, text):
    tokenizer = edited(kind, tmp_path, ADDED)
    grammars = Grammars(tokenizer, tokenizer.size, [END])
    assert tokenizer.decode(only_answer(grammars.start("regex", re.escape(text)))) == text
    schema = json.dumps({"const": text})
    assert json.loads(tokenizer.decode(only_answer(grammars.start("json_schema", schema)))) == text


@pytest.mark.parametrize(
    "parts",
    [
        {"normalizer": {"type": "NFC"}},
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}},
    ],
)
def test_a_grammar_spells_what_the_tokenizer_would_alter(tmp_path, parts):
    tokenizer, text = edited(byte_level, tmp_path, **parts), "Cafe\u0301 in the"
    assert tokenizer.decode(only_answer(Grammars(tokenizer, VOCABULARY, [END]).start("regex", text))) == text


def test_a_token_that_the_model_has_no_row_for_is_spelled_out(tmp_path):
    tokenizer = edited(byte_level, tmp_path, [{"content": "xyz"}])
    assert only_answer(Grammars(tokenizer, VOCABULARY, [END]).start("regex", "xyz")) == byte_tokens("xyz")


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_masks_are_llguidances_own_wherever_it_has_any(tmp_path, kind):
    tokenizer, rng = edited(kind, tmp_path, [*ADDED, {"content": "xyz"}]), random.Random(0)
    size = tokenizer.size + 2
    trie, grammars = LLTokenizer(tokenizer.to_str(), size, END), Grammars(tokenizer, size, [END])
    for pattern in [".{1,9}", "(<think>|b) in the end", "xyz(é|語)+ the", "[<x]file>"] * 5:
        own = LLMatcher(trie, LLMatcher.grammar_from_regex(pattern), log_level=0)
        grammar, token = grammars.start("regex", pattern), None
        while token != END:
            (expected,) = allowed([np.frombuffer(own.compute_bitmask(), np.uint32)])
            assert allowed(grammar.masks((), held=0)) == [expected]
            own.consume_token(token := rng.choice(sorted(expected)))
            grammar.push(token)


def test_a_grammar_that_no_answer_can_start_is_refused_before_any_token(grammars):
    with pytest.raises(ValueError, match="json_schema cannot be used: it cannot go on from its start"):
        grammars.start("json_schema", '{"$ref": "#"}')


def test_a_dead_end_is_an_error_and_not_a_finished_text(grammars):
    grammar = grammars.start("regex", "x*")
    for token in (*byte_tokens("y"), END):
        with pytest.raises(ValueError, match="cannot go on"):
            grammar.push(token)


def test_whitespace_in_json_is_bounded_even_if_the_schema_asks_otherwise(grammars):
    schema = {"type": "array", "x-guidance": {"whitespace_pattern": " +"}}
    masks = grammars.start("json_schema", json.dumps(schema)).masks(byte_tokens("[" + " " * 200), held=0)
    assert len(masks) == 1 + 1 + MAX_WHITESPACE


def test_a_tokenizer_of_t5s_kind_is_refused_in_so_many_words(tmp_path):
    with pytest.raises(ValueError, match="byte-level or byte-fallback tokenizer"):
        Grammars(unigram(tmp_path), 9, [END]).start("regex", "a")


@pytest.mark.parametrize("schema", [{"city": "string"}, {"name": "answer", "schema": {"type": "integer"}}])
def test_what_is_no_schema_is_refused_instead_of_allowing_anything(grammars, schema):
    with pytest.raises(ValueError, match="would allow any JSON"):
        grammars.start("json_schema", json.dumps(schema))
    assert allowed(grammars.start("json_schema", "{}").masks((), held=0))[0] >= set(byte_tokens('{["1'))
