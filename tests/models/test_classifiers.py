"""Sequence classifiers against transformers, and BERT's tokenizer from vocab.txt."""

import json
import shutil

import pytest

from paddlewheel import LLM
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.checkpoints import END
from tests.embedders import LABELS, classifier, edit, texts

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BIASES = {f"{part}_bias": True for part in ("attention", "mlp", "norm", "classifier")}
CLASSIFIERS = {
    "bert": {},
    "roberta": {"problem_type": "multi_label_classification"},
    "distilbert": {},
    "mpnet": {},
    "modernbert": {"classifier_pooling": "mean", "classifier_activation": "silu"},
    "modernbert with biases": BIASES | {"hidden_activation": "silu"},
    "qwen3": {},
    "llama whose end token is its padding": {"pad_token_id": END},
}


def ours(path, rows, **settings):
    llm = LLM(str(path), device="cpu", threads=1, dtype="float32")
    return list(llm.generate(rows, overlong="truncate", **settings))


def assert_classified_alike(lines, path, rows, tolerance):
    from transformers import pipeline

    for line, ranked in zip(
        lines, pipeline("text-classification", str(path))(rows, top_k=None, truncation=True), strict=True
    ):
        assert line["choice_probs"] == pytest.approx({it["label"]: it["score"] for it in ranked}, abs=tolerance)
        assert (line["text"], line["confidence"]) == (ranked[0]["label"], max(line["choice_probs"].values()))


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.slow
def test_labels_and_probabilities_are_those_of_the_pipeline_of_transformers(tmp_path, name):
    folder, rows = classifier(tmp_path, name.split()[0], **CLASSIFIERS[name]), [*texts(6), "long " * 200]
    lines = ours(folder, rows)
    assert_classified_alike(lines, folder, rows, 2e-5)
    assert list(lines[0]["choice_probs"]) == LABELS


@pytest.mark.slow
def test_a_pair_is_classified_with_its_token_types(tmp_path):
    folder, rows = (
        classifier(tmp_path),
        [{"text": a, "text_pair": b} for a, b in zip(texts(6), texts(6, 1), strict=True)],
    )
    assert_classified_alike(ours(folder, rows, query_column="text", document_column="text_pair"), folder, rows, 2e-5)


@pytest.mark.slow
def test_distilbert_for_sentiment_is_within_a_ten_thousandth_of_transformers():
    rows = ["A fine, moving film!", "Dull.", "It is a film.", "Ça va, 水 [SEP] ÉTÉ 😀\x00 unaffable"]
    assert_classified_alike(ours(SST2, rows), SST2, rows, 1e-4)


def with_vocabulary(folder, **settings):
    classifier(folder)
    (folder / "tokenizer.json").unlink()
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "##re", "é", "e", "水", ",", "##s"]
    (folder / "vocab.txt").write_bytes("".join(f"{piece}\r\n" for piece in pieces).encode())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
@pytest.mark.slow
def test_a_vocabulary_alone_gives_the_tokens_of_transformers(tmp_path, settings):
    from transformers import AutoTokenizer

    edit(with_vocabulary(tmp_path, **settings) / "added_tokens.json", river=13)
    text = "There, thes É é水水 [MASK]x\tRiver rivers"
    assert Tokenizer(Checkpoint.open(tmp_path)).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_a_vocabulary_is_part_of_the_model_only_where_it_is_read(tmp_path):
    plain, full = with_vocabulary(tmp_path / "plain"), classifier(tmp_path / "full")
    before = [Checkpoint.open(it).fingerprint for it in (plain, full)]
    (plain / "vocab.txt").write_bytes((plain / "vocab.txt").read_bytes() + b"more\n")
    shutil.copy(plain / "vocab.txt", full)
    assert Checkpoint.open(plain).fingerprint != before[0] and Checkpoint.open(full).fingerprint == before[1]
    assert "vocab.txt" in Checkpoint.open(plain).source.small_files()


def test_the_vocabulary_of_another_kind_of_tokenizer_is_not_taken_for_berts(tmp_path):
    with pytest.raises(SetupError, match=r"no tokenizer\.json"):
        Checkpoint.open(with_vocabulary(tmp_path, tokenizer_class="BertJapaneseTokenizer"))


@pytest.mark.parametrize(
    "keys",
    [
        {"problem_type": "regression"},
        {"id2label": {"0": "same", "1": "same", "2": "other"}},
        {"id2label": {"1": "a", "2": "b", "3": "c"}},
    ],
)
def test_a_classifier_whose_outputs_are_no_labels_is_refused_by_name(tmp_path, keys):
    edit(classifier(tmp_path) / "config.json", **keys)
    with pytest.raises(SetupError, match=next(iter(keys))):
        Checkpoint.open(tmp_path)
