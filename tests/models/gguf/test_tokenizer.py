"""The tokenizer, the chat template and the end tokens that a GGUF file's metadata stands for."""

import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.gguf.header import read_header
from paddlewheel.models.checkpoints.gguf.tokenizer import Vocabulary
from paddlewheel.models.checkpoints.tokenizer_files import TokenizerFiles
from paddlewheel.models.special_tokens import SpecialTokens
from paddlewheel.ops import SetupError
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.checkpoints import CHAT_TEMPLATE, END, START, tiny_checkpoint
from tests.jobs import Jobs
from tests.models.gguf import tools

VOCABULARIES = ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "refact", "deepseek-coder"]
OTHER_SPLITS = ["tekken", "gpt-4o", "dbrx"]  # for which llama.cpp's source has no vocabulary
SEPARATOR = "\n__ggml_vocab_test__\n"
needs_peers = pytest.mark.skipif(not tools.HAS_PEERS, reason=tools.NO_PEERS)


def vocabulary_file(name):
    return tools.LLAMA_SOURCE / f"models/ggml-vocab-{name}.gguf"


def tokenizer_of(metadata):
    vocabulary = Vocabulary("tiny", metadata)
    files = TokenizerFiles(Path("tiny"), contents=vocabulary.settings() | vocabulary.definition())
    return Tokenizer(SimpleNamespace(tokenizer_files=files, family_tokens=SpecialTokens(), pipeline=None))


def split_as(name):
    return {"tokenizer.ggml.pre": name}


@cache
def llama_cpp_ids():
    calls = [("tokenize", vocabulary_file(name), tools.AWKWARD_TEXTS) for name in VOCABULARIES]
    calls += [("tokenize", vocabulary_file("gpt-2"), tools.AWKWARD_TEXTS, split_as(name)) for name in OTHER_SPLITS]
    return dict(zip(VOCABULARIES + OTHER_SPLITS, tools.in_llama_cpp(*calls), strict=True))


@pytest.mark.slow
@needs_peers
@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_real_vocabulary_gives_llama_cpps_ids_and_the_text_back(name):
    file = vocabulary_file(name)
    tokenizer = tokenizer_of(read_header(file).metadata)
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    recorded = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, False) for text in texts] == recorded
    assert [tokenizer.decode(ids) for ids in recorded] == texts
    assert [tokenizer.encode(text) for text in tools.AWKWARD_TEXTS] == llama_cpp_ids()[name]


@pytest.mark.slow
@needs_peers
@pytest.mark.parametrize("name", OTHER_SPLITS)
def test_the_other_pre_tokenizers_cut_as_llama_cpps_do(name):
    tokenizer = tokenizer_of(read_header(vocabulary_file("gpt-2")).metadata | split_as(name))
    assert [tokenizer.encode(text) for text in tools.AWKWARD_TEXTS] == llama_cpp_ids()[name]


def pieces(scores=None, **keys):
    """A SentencePiece vocabulary, in which `bc` scores better than `ab`."""
    letters = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, "<x>"]
    own = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[6] * 256, *[1] * len(letters), 4]}
    own["scores"] = [0.0] * 259 + (scores or [*map(float, letters.values())]) + [0.0]
    return tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in (own | keys).items()})


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "abc é", "<s> ▁a bc ▁ <0xC3> <0xA9>"),
        ({}, "a<x>a</s>", "<s> ▁a <x> ▁a </s>"),
        ({"metaspace.prepend_scheme": "first"}, "a<x>a a", "<s> ▁a <x> a ▁a"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "abc", "a bc"),
        ({"scores": [-1000.0] * 7}, "abc", "<s> ▁ ab c"),  # then the earlier token wins
    ],
)
def test_sentencepiece_joins_the_best_pair_first(keys, text, expected):
    tokenizer = pieces(**keys)
    assert [tokenizer.raw.id_to_token(id) for id in tokenizer.encode(text)] == expected.split()


@pytest.fixture
def tiny(tmp_path):
    folder = tiny_checkpoint(tmp_path / "source")
    return lambda **keys: tools.tiny_gguf(tmp_path / "tiny.gguf", folder, metadata=keys)


def test_a_byte_level_tokenizer_is_that_of_the_original(tiny, tmp_path):
    ours, original = (Tokenizer(Checkpoint.open(path)) for path in (tiny(), tmp_path / "source"))
    assert ours.same_tokens(original)
    for text in [*tools.AWKWARD_TEXTS, "<|start|>the [PAD270] inner<|end|>"]:
        assert (ids := ours.encode(text)) == original.encode(text)
        assert ours.decode(ids) == original.decode(ids)


def test_tokens_keep_their_ids_after_a_gap_in_the_vocabulary():
    keys = {"model": "gpt2", "pre": "gpt-4o", "merges": ["a b"], "token_type": [1, 1, 1, 5, 3, 5, 4]}
    keys["tokens"] = ["a", "b", "ab", "[PAD3]", "<|x|>", "[PAD5]", "<y>"]
    tokenizer = tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert (tokenizer.encode("ab<y><|x|>"), tokenizer.decode([2, 3, 4, 6])) == ([2, 6, 4], "ab<y>")


def test_text_is_normalized_only_if_the_file_says_so(tiny):
    for nfc in (True, False):
        tokenizer = Tokenizer(Checkpoint.open(tiny(**{"tokenizer.ggml.normalizer.nfc": nfc})))
        assert (tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")) == nfc


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ({"<|endoftext|>": 3, "<|im_start|>": 3, "<|im_end|>": 3}, ["<|im_end|>", "<|endoftext|>"]),
        ({"<|end|>": 3, "<|return|>": 3}, []),
        ({"<|end|>": 4, "</s>": 3}, ["<|end|>", "</s>"]),
        ({"</s>": 1, "<end_of_turn>": 1}, ["<end_of_turn>"]),
    ],
)
def test_the_files_end_token_comes_before_those_that_are_known_by_name(tokens, expected):
    names = [*tokens, "own"]
    keys = {"tokens": names, "token_type": [*tokens.values(), 3], "eos_token_id": len(tokens)}
    ends = Vocabulary("tiny", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}).end_tokens
    assert [names[id] for id in ends] == ["own", *expected]


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"])
def test_a_conversation_gets_the_start_token_once_whether_its_template_has_it_or_not(tiny, tmp_path, template):
    jobs, file = Jobs(tmp_path), tiny(**{"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": True})
    jobs.run([{"prompt": "a"}], model__path=file)
    assert list(jobs.requests[0].prompt) == [START, 3 + ord("a")]


def test_the_template_for_tools_is_read_too(tiny):
    files = Checkpoint.open(tiny(**{"tokenizer.chat_template.tool_use": "tools"})).tokenizer_files
    assert files.templates == {"default": CHAT_TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(("key", "value"), [("pre", "jais-2"), ("pre", None), ("model", "t5"), ("merges", None)])
def test_an_unknown_tokenizer_is_refused_by_name_until_another_is_given(tiny, tmp_path, key, value):
    file = tiny(**{f"tokenizer.ggml.{key}": value})
    found = f"tokenizer.ggml.{key} = {json.dumps(value)}" if value else f"no tokenizer.ggml.{key}"
    with pytest.raises(SetupError, match=f"{found}.*Set model.tokenizer"):
        Checkpoint.open(file)
    checkpoint = Checkpoint.open(file, tokenizer=str(tmp_path / "source"))
    assert (Tokenizer(checkpoint).encode("a<|end|>"), checkpoint.end_tokens) == ([3 + ord("a"), END], (END,))
