import random

import pytest

from paddlewheel.runner.text.decoding import Decoder, decode_after
from paddlewheel.runner.text.stops import StopStrings
from tests.checkpoints import START
from tests.runner.text.vocabularies import byte_fallback, byte_level, byte_tokens, unigram


def stop(tokenizer, prompt, tokens, *stops):
    """How many tokens it took, and the text."""
    strings = StopStrings(tokenizer, prompt, stops)
    return next(((n, text) for n, token in enumerate(tokens, 1) if (text := strings.push(token)) is not None), None)


@pytest.mark.parametrize("kind", [byte_fallback, unigram])
def test_a_leading_space_survives_after_a_prompt_and_not_after_a_mere_start_token(tmp_path, kind):
    tokenizer = kind(tmp_path)
    hello, world = (tokenizer.raw.token_to_id(word) for word in ("▁Hello", "▁world"))
    assert decode_after(tokenizer, [START, hello], [world]) == " world"
    assert decode_after(tokenizer, [START], [hello, world]) == "Hello world"
    assert stop(tokenizer, [hello], [world, world], " w") == (1, "")


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_a_character_that_spans_tokens_comes_whole_and_once(tmp_path, kind):
    tokenizer = kind(tmp_path)
    decoder = Decoder(tokenizer, byte_tokens("日本語"))
    assert [decoder.push(token) for token in byte_tokens("é🙂!")] == ["", "é", "", "", "", "🙂", "!"]


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_broken_characters_in_the_prompt_or_the_output_spoil_only_themselves(tmp_path, kind):
    tokenizer, half = kind(tmp_path), byte_tokens("é")[:1]
    assert decode_after(tokenizer, byte_tokens("a") + half, byte_tokens("b")) == "b"
    assert decode_after(tokenizer, byte_tokens("a"), half) == "\ufffd"


def test_a_stop_string_may_span_tokens_or_end_inside_one(tmp_path):
    tokenizer = byte_level(tmp_path)
    tokens = tokenizer.encode("in the end")  # "in", " the", " ", "e", "n", "d"
    assert stop(tokenizer, [], tokens, "n t") == (2, "i")
    assert stop(tokenizer, [], tokens, "end", "he e") == (4, "in t")
    assert stop(tokenizer, [], tokens, "he", "th") == (2, "in ")


def test_a_stop_string_never_matches_in_the_prompt_or_across_its_end(tmp_path):
    assert stop(byte_level(tmp_path), byte_tokens("ab a"), byte_tokens("b cab"), "ab") == (5, "b c")


def test_a_stop_string_may_spell_a_special_token_or_reach_across_one(tmp_path):
    tokenizer = byte_level(tmp_path)
    tokens = tokenizer.encode("a<|pad|>b<|start|>user")
    assert stop(tokenizer, [], tokens, "<|start|>") == (4, "ab")
    assert stop(tokenizer, [], tokens, "b<|start|>u") == (5, "a")
    assert stop(tokenizer, [], tokens, "start") == (4, "ab")
    assert stop(tokenizer, [], tokens, "bu") == (5, "a")


def test_random_texts_stop_where_a_search_of_the_whole_text_does(tmp_path):
    tokenizer, rng = byte_level(tmp_path), random.Random(0)
    pieces = ["the", " ", "a", "n", "é", "語", "🙂", "\n"]
    for _ in range(200):
        tokens = tokenizer.encode("".join(rng.choices(pieces, k=25)))
        stops = ["".join(rng.choices(pieces, k=2))[rng.randint(0, 1) :] for _ in range(2)]
        texts = ((n, tokenizer.decode(tokens[:n])) for n in range(1, len(tokens) + 1))
        found = (
            (n, text[: min(starts)]) for n, text in texts if (starts := [text.find(s) for s in stops if s in text])
        )
        assert stop(tokenizer, [], tokens, *stops) == next(found, None)
