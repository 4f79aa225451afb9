import json

import numpy as np
import pytest

from paddlewheel.runner.text.grammar import MAX_WHITESPACE, Grammars
from tests.checkpoints import END, VOCABULARY
from tests.runner.text.vocabularies import byte_level, byte_tokens, unigram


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


def test_a_matcher_that_broke_on_a_draft_is_rebuilt(grammars):
    grammar = grammars.start("regex", "[xy][01]")
    grammar.push(*byte_tokens("x"))
    grammar._matcher.consume_token(*byte_tokens("?"))
    assert allowed(grammar.masks(byte_tokens("0"), held=0)) == [set(byte_tokens("01"))]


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
