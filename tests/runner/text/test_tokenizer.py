import json

import pytest

from paddlewheel.models.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.checkpoints import END, START, VOCABULARY, tiny_checkpoint


def tokenizer_of(folder, family="llama", change=lambda definition: {}, **config):
    file = tiny_checkpoint(folder, family, **config) / "tokenizer.json"
    definition = json.loads(file.read_text())
    file.write_text(json.dumps(definition | change(definition)))
    return Tokenizer(Checkpoint.open(folder))


@pytest.mark.parametrize("text", ["", " in the end ", "naïve 你好 🙂\r\n\u2028\0"])
def test_text_comes_back_from_its_tokens(tmp_path, text):
    tokenizer = tokenizer_of(tmp_path)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_truncation_and_padding_in_the_file_are_turned_off(tmp_path):
    limits = {
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 20},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<|pad|>",
        },
    }
    tokenizer = tokenizer_of(tmp_path, change=lambda definition: limits)
    assert tokenizer.encode("0123456789") == [3 + byte for byte in b"0123456789"]
    assert [json.loads(tokenizer.to_str())[key] for key in limits] == [None, None]


def test_special_tokens_are_added_and_shown_only_on_request(tmp_path):
    tokenizer, x = tokenizer_of(tmp_path, "t5"), 3 + ord("x")
    assert tokenizer.encode("x", add_special_tokens=True) == [x, END]
    assert tokenizer.encode("<|start|>x", add_special_tokens=False) == [START, x]
    assert tokenizer.decode((x, END), skip_special_tokens=True) == "x"
    assert tokenizer.decode((x, END), skip_special_tokens=False) == "x<|end|>"


def test_the_size_counts_tokens_and_not_the_embeddings_rows(tmp_path):
    assert tokenizer_of(tmp_path, vocab_size=300).size == VOCABULARY


def test_tokenizers_are_the_same_if_their_ids_mean_the_same(tmp_path):
    def swap(definition):
        vocabulary = definition["model"]["vocab"]
        vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
        return {}

    tokenizer = tokenizer_of(tmp_path / "target")
    assert tokenizer.same_tokens(tokenizer_of(tmp_path / "padded", "t5", vocab_size=320))
    assert not tokenizer.same_tokens(tokenizer_of(tmp_path / "swapped", change=swap))


def test_half_a_character_is_a_value_error_that_names_it(tmp_path):
    with pytest.raises(ValueError, match=r"ud83d.*position 1"):
        tokenizer_of(tmp_path).encode("a\ud83d")


def test_a_broken_file_is_named(tmp_path):
    (tiny_checkpoint(tmp_path) / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(SetupError, match=r"tokenizer.json cannot be read"):
        Tokenizer(Checkpoint.open(tmp_path))
