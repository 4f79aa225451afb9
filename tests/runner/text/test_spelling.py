import pytest

from paddlewheel.runner.text.spelling import Speller
from tests.checkpoints import END
from tests.runner.text.vocabularies import byte_fallback, byte_level, edited, unigram


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
def test_every_byte_token_has_its_byte(tmp_path, kind):
    spell = Speller(kind(tmp_path))
    for byte in range(256):
        assert spell(3 + byte) == (bytes([byte]).decode(errors="replace"), bytes([byte]), False)


@pytest.mark.parametrize("kind", [byte_fallback, unigram])
def test_a_token_has_its_space_unless_it_opens_the_text(tmp_path, kind):
    tokenizer = kind(tmp_path)
    spell, ids = Speller(tokenizer), list(map(tokenizer.raw.token_to_id, ["▁Hello", "▁", "wor"]))
    assert [spell(id).text for id in ids] == [" Hello", " ", "wor"]
    assert [spell(id, opens=True).data for id in ids] == [b"Hello", b"", b"wor"]


def test_a_byte_level_token_keeps_its_space_even_where_it_opens_the_text(tmp_path):
    tokenizer = byte_level(tmp_path)
    assert Speller(tokenizer)(*tokenizer.encode(" the"), opens=True).text == " the"


@pytest.mark.parametrize("kind", [byte_level, byte_fallback, unigram])
def test_added_tokens_read_as_they_are_written(tmp_path, kind):
    tokenizer = edited(kind, tmp_path, [{"content": "<think>"}, {"content": "\ufffd"}])
    spell = Speller(tokenizer)
    assert spell(END) == ("<|end|>", b"<|end|>", True)
    assert spell(tokenizer.size - 2) == ("<think>", b"<think>", False)
    assert spell(tokenizer.size - 1).data == "\ufffd".encode()
