"""gpt-oss's harmony turns: where a prompt ends, what ends an answer, and what its text holds."""

import json

import pytest

from paddlewheel.models.checkpoint import Checkpoint
from paddlewheel.runner.text.decoding import decode_after
from paddlewheel.runner.text.grammar_vocabulary import token_trie
from paddlewheel.runner.text.stops import StopStrings
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.checkpoints import PAD, VOCABULARY, tiny_checkpoint
from tests.runner.input.prompting import Model

ADDED = {text: id for id, text in enumerate(["<|channel|>", "<|message|>", "<|call|>", "<|return|>"], VOCABULARY)}
TEMPLATE = (
    "{% for turn in messages %}<|start|>{{ turn.role }}<|message|>{{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
OPEN, FINAL = "<|start|>user<|message|>Hi<|end|><|start|>assistant", "<|channel|>final<|message|>"
TURN = f"<|channel|>analysis<|message|>A greeting.<|end|><|start|>assistant{FINAL}Hello!"


def harmony(folder, family="gpt_oss"):
    file = tiny_checkpoint(folder, family, eos_token_id=PAD) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": ADDED[text], "content": text} for text in ADDED]
    file.write_text(json.dumps(tokenizer))
    settings = {"eos_token": "<|return|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Checkpoint.open(folder)


def test_a_return_or_a_call_ends_an_answer_and_the_end_of_a_message_does_not(tmp_path):
    assert harmony(tmp_path).end_tokens == (ADDED["<|return|>"], ADDED["<|call|>"], PAD)


@pytest.mark.parametrize(("family", "text"), [("gpt_oss", TURN), ("llama", "analysisA greeting.assistantfinalHello!")])
def test_the_text_keeps_the_marks_of_its_own_family(tmp_path, family, text):
    tokenizer = Tokenizer(harmony(tmp_path, family))
    prompt, tokens = tokenizer.encode(OPEN), tokenizer.encode(f"{TURN}<|pad|>")
    assert tokens == Model(tmp_path).oracle.encode(f"{TURN}<|pad|>").ids
    assert decode_after(tokenizer, prompt, tokens) == text
    stops = StopStrings(tokenizer, prompt, ["!"])
    assert next(filter(None, map(stops.push, tokens))) == text[:-1]


def test_a_grammar_takes_no_mark_for_text(tmp_path):
    trie = token_trie(Tokenizer(harmony(tmp_path)), VOCABULARY + len(ADDED), [PAD])
    assert trie.is_special_token(ADDED["<|channel|>"])


@pytest.mark.parametrize(
    ("fields", "keys", "prompt"),
    [
        ({}, {}, OPEN),
        ({}, {"template_args": {"enable_thinking": False}}, OPEN + FINAL),
        ({"regex": "a+"}, {"template_args": {"enable_thinking": False}}, OPEN + FINAL),
        ({"json_schema": {}}, {}, OPEN + FINAL),
        ({"choices": ["a", "b"]}, {}, OPEN + FINAL),
        ({"continuation": "Hello"}, {}, OPEN + FINAL),
        ({"prompt": OPEN, "regex": "a+"}, {"chat": False}, OPEN),
    ],
)
def test_a_prompt_opens_the_final_channel_where_no_reasoning_is_to_come(tmp_path, fields, keys, prompt):
    assert Model(harmony(tmp_path).folder).prompt({"prompt": "Hi"} | fields, **keys) == prompt
