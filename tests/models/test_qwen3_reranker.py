"""Qwen3-Reranker as a language model, as a classifier with one label, and with sentence-transformers' files."""

import json

import numpy as np
import pytest

from paddlewheel import LLM, vllm
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.presets import preset
from paddlewheel.ops import SetupError
from paddlewheel.runner.settings.model import ModelSettings
from tests.checkpoints import PUBLISHED, write_tokenizer
from tests.embedders import edit, qwen3_reranker

# As the model's card writes them.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
ROWS = [
    {"query": "the river", "document": "It bends.", "task": "Find water"},
    {"query": "{{ an }} other?", "document": "水 {task}\n", "task": "Find {query}"},
]
BY_ROLES = "{% for turn in messages %}<|start|>{{ turn.role }}: {{ turn.content }}\n{% endfor %}Answer:"


def written_out(row, instruction=INSTRUCTION):
    return f"{PREFIX}<Instruct>: {instruction}\n<Query>: {row['query']}\n", f"<Document>: {row['document']}{SUFFIX}"


def load(folder, **settings):
    return LLM(str(folder), device="cpu", threads=1, dtype="float32", **settings)


def scores(llm, rows=ROWS, **settings):
    return [line["score"] for line in llm.generate(rows, **settings)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def llm(folder):
    return load(folder, reranker="qwen3")


@pytest.mark.slow
def test_a_score_is_the_share_of_yes_that_transformers_gives_after_the_cards_prompt(folder, llm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def share(pair):
        logits = model(**tokenizer("".join(pair), return_tensors="pt")).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()

    assert scores(llm) == pytest.approx([share(written_out(row)) for row in ROWS], abs=2e-5)
    own = [share(written_out(row, f"{row['task']}!")) for row in ROWS]
    assert scores(llm, system="{task}!") == pytest.approx(own, abs=2e-5)


def test_the_conversion_to_a_classifier_and_a_prompt_that_is_written_out_give_the_same_scores(tmp_path, llm):
    converted, expected = qwen3_reranker(tmp_path, converted=True), scores(llm)
    whole = [dict(zip(("query", "document"), written_out(row), strict=True)) for row in ROWS]
    assert scores(llm, whole) == expected and len(set(expected)) == len(ROWS)
    assert all("no place for input.system" in line["error"] for line in llm.generate(whole, system="Find"))
    assert scores(load(converted, reranker="qwen3")) == pytest.approx(expected, abs=1e-6)
    assert scores(load(converted), whole) == pytest.approx(expected, abs=1e-6)


def test_a_long_pair_loses_the_end_of_its_longer_text_and_keeps_the_prompts(llm):
    rows = [{"query": "a", "document": "x" * 900}, {"query": "q" * 900, "document": "x" * 900}]
    assert all("input.overlong=truncate" in line["error"] for line in llm.generate(rows))
    room = llm.context_length - len(llm.tokenizer.encode("".join(written_out({"query": "", "document": ""}))))
    kept = [{"query": "a", "document": "x" * room}, {"query": "q" * (room // 2), "document": "x" * (room // 2)}]
    assert scores(llm, rows, overlong="truncate") == scores(llm, kept)  # " a" is one token, as " " alone is


@pytest.mark.parametrize("false_token", ["no", None])
@pytest.mark.slow
def test_scores_by_a_chat_template_and_logits_are_those_of_sentence_transformers(tmp_path, false_token):
    from sentence_transformers import CrossEncoder

    (qwen3_reranker(tmp_path / "plain") / "chat_template.jinja").write_text(BY_ROLES)
    theirs = CrossEncoder(str(tmp_path / "plain"), device="cpu", prompts={"query": "Find"}, default_prompt_name="query")
    if not false_token:
        theirs[1].false_token_id = None
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    expected = theirs.predict([(row["query"], row["document"]) for row in ROWS])
    np.testing.assert_allclose(scores(load(tmp_path / "saved")), expected, atol=2e-5)

    (tmp_path / "saved/chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(SetupError, match="takes the roles query and document"):
        scores(load(tmp_path / "saved"))


def test_vllms_recipe_gives_the_same_scores(folder, llm):
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    port = vllm.LLM(str(folder), runner="pooling", dtype="float32", hf_overrides=overrides)
    outputs = port.score(*map(list, zip(*map(written_out, ROWS), strict=True)), use_tqdm=False)
    assert [it.outputs.score for it in outputs] == scores(llm)
    (output,) = port.score("a", "b", chat_template=BY_ROLES, use_tqdm=False)
    assert output.prompt_token_ids == llm.tokenizer.encode("<|start|>query: a\n<|start|>document: b\nAnswer:")


def test_the_language_model_scores_only_by_the_key_or_its_preset_whatever_it_is_called(folder, tmp_path, monkeypatch):
    with pytest.raises(SetupError, match=r"set model\.reranker=qwen3"):
        load(folder).generate(ROWS, query_column="query")
    monkeypatch.chdir(tmp_path)
    section = preset("qwen3-reranker-0.6b")
    qwen3_reranker(tmp_path / section["path"])
    assert ModelSettings(**section).open().pipeline.field == "score"
    assert ModelSettings(section["path"]).open().pipeline is None


def test_the_conversion_is_known_by_its_name_only_on_the_hub_where_it_cannot_be_moved(tmp_path, monkeypatch):
    name = "tomaarsen/Qwen3-Reranker-4B-seq-cls"
    checkpoint = Checkpoint.open(qwen3_reranker(tmp_path, converted=True))
    monkeypatch.setattr(Checkpoint, "open", lambda *_, **__: checkpoint)
    assert not ModelSettings(name).open().pipeline.templated
    checkpoint.source.commit = "a" * 40
    assert ModelSettings(name).open().pipeline.templated


def test_another_model_is_refused(tmp_path):
    write_tokenizer(qwen3_reranker(tmp_path))
    with pytest.raises(SetupError, match="no token for yes"):
        load(tmp_path, reranker="qwen3")
    edit(tmp_path / "config.json", model_type="llama")
    with pytest.raises(SetupError, match=r"model_type.*model\.reranker=qwen3 needs"):
        load(tmp_path, reranker="qwen3")


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not at hand")
def test_the_published_config_scores_by_two_rows_of_its_embedding(tmp_path):
    config = json.loads((PUBLISHED / "Qwen--Qwen3-Reranker-0.6B/config.json").read_text())
    (qwen3_reranker(tmp_path) / "config.json").write_text(json.dumps(config))
    embedder = ModelSettings(str(tmp_path), reranker="qwen3").open().embedder
    (head,) = embedder.pipeline.head.modules
    assert (head.tied, head.vocab_size, head.inputs, embedder.splits) == (True, 151_669, 1024, True)
