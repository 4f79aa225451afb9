"""Embedding models and cross-encoders against sentence-transformers, and what is refused."""

import json

import numpy as np
import pytest

from paddlewheel import LLM
from paddlewheel.ops import SetupError
from tests.embedders import LENGTH, WIDTH, cross_encoder, edit, embedder, embedding_gemma, texts

ALL_MODES = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
FLAGS = {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}
LAST = {"pooling_mode": "lasttoken"}
EMBEDDERS = {
    "bert, a mean": ({}, None),
    "bert, older flags, not normalized": ({"pooling": FLAGS, "normalize": False}, None),
    "bert, every mode without the prompt": ({"pooling": {"pooling_mode": ALL_MODES, "include_prompt": False}}, "query"),
    "roberta, dense, lower case": ({"family": "roberta", "dense": True, "transformer": {"do_lower_case": True}}, None),
    "xlm-roberta, the first token, a default prompt, fewer dimensions": (
        {
            "family": "xlm-roberta",
            "pooling": {"pooling_mode": "cls"},
            "model": {"default_prompt_name": "document", "truncate_dim": 24},
        },
        None,
    ),
    "mpnet": ({"family": "mpnet"}, None),
    "distilbert": ({"family": "distilbert", "pooling": {"pooling_mode": "cls"}}, None),
    "modernbert, a mean": ({"family": "modernbert"}, "query"),
    "modernbert, the first token": ({"family": "modernbert", "pooling": {"pooling_mode": "cls"}}, None),
    "embeddinggemma": (None, "query"),
    "qwen3, the last token": ({"family": "qwen3", "pooling": LAST}, "query"),
    "mistral, a weighted mean": ({"family": "mistral", "pooling": {"pooling_mode": "weightedmean"}}, None),
}


def ours(path, rows, field, device="cpu", prompt_name=None, **settings):
    llm = LLM(str(path), device=device, threads=1, **{"dtype": "float32"} | settings)
    lines = sorted(llm.generate(rows, prompt_name=prompt_name, overlong="truncate"), key=lambda line: line["id"])
    return np.array([line[field] for line in lines]), lines


def pairs(count):
    return list(zip(texts(count, 1), texts(count, 2)[::-1], strict=True))


def pair_rows(pairs):
    return [{"query": query, "document": document} for query, document in pairs]


@pytest.mark.parametrize("name", EMBEDDERS)
@pytest.mark.slow
def test_vectors_are_those_of_sentence_transformers(tmp_path, name):
    from sentence_transformers import SentenceTransformer

    (options, prompt), rows = EMBEDDERS[name], [*texts(12), "long " * 2000, ""]
    folder = embedding_gemma(tmp_path) if options is None else embedder(tmp_path, **options)
    expected = SentenceTransformer(str(folder), device="cpu").encode(rows[: -1 if prompt else None], prompt_name=prompt)
    found, lines = ours(folder, rows[: len(expected)], "embedding", prompt_name=prompt)
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert lines[12]["truncated"] and lines[12]["prompt_tokens"] == LENGTH and "truncated" not in lines[0]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {}),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("bert", {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}),
        ("xlm-roberta", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
    ],
)
@pytest.mark.slow
def test_scores_are_those_of_sentence_transformers_whichever_text_is_cut(tmp_path, family, config):
    from sentence_transformers import CrossEncoder

    folder = cross_encoder(tmp_path / "model", family, **config)
    theirs = CrossEncoder(str(folder), device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    for path in (folder, tmp_path / "saved"):
        np.testing.assert_allclose(ours(path, pair_rows(pairs(24)), "score")[0], theirs.predict(pairs(24)), atol=2e-5)


@pytest.mark.slow
def test_a_cross_encoder_made_of_modules_scores_as_in_sentence_transformers(tmp_path):
    import torch
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer

    torch.manual_seed(0)
    head = [
        Dense(WIDTH, 32, False, torch.nn.GELU()),
        LayerNorm(32),
        Dense(32, 1, True, torch.nn.Identity(), module_output_name="scores"),
    ]
    torch.nn.init.normal_(head[1].norm.bias)
    body = Transformer(str(embedder(tmp_path / "body", "modernbert")))
    theirs = CrossEncoder(modules=[body, Pooling(WIDTH, "cls"), *head], device="cpu")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    found = ours(tmp_path / "saved", pair_rows(pairs(6)), "score")[0]
    np.testing.assert_allclose(found, theirs.predict(pairs(6)), atol=2e-5)


@pytest.mark.slow
def test_fewer_dimensions_are_those_of_sentence_transformers_truncated_and_normalized(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = embedder(tmp_path, normalize=False)
    expected = SentenceTransformer(str(folder), device="cpu").encode(
        texts(4), truncate_dim=9, normalize_embeddings=True
    )
    np.testing.assert_allclose(ours(folder, texts(4), "embedding", dimensions=9)[0], expected, atol=2e-5)


@pytest.mark.slow
def test_a_checkpoint_that_sentence_transformers_saves_today_gives_the_same_vectors(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = embedder(tmp_path / "old", dense=True, model={"default_prompt_name": "query"})
    SentenceTransformer(str(folder), device="cpu").save(str(tmp_path / "new"), create_model_card=False)
    assert ours(tmp_path / "new", texts(6), "embedding")[1] == ours(folder, texts(6), "embedding")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "ibm-granite/granite-embedding-small-english-r2"]
)
def test_real_weights_are_within_a_ten_thousandth_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    rows = [*texts(4), "The river bends. " * 100]
    expected = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"}).encode(rows, batch_size=1)
    np.testing.assert_allclose(ours(name, rows, "embedding")[0], expected, atol=1e-4)


@pytest.mark.parametrize("device", ["portable", "cuda"])
@pytest.mark.slow
def test_the_other_backends_agree_with_the_cpu(tmp_path, device):
    def backend():
        if device == "portable":
            return device
        pytest.importorskip("triton")
        from paddlewheel.ops.cuda import CudaBackend
        from tests.ops.cuda.interpreter import InterpretedMemory

        return CudaBackend(InterpretedMemory())

    small = {"max_batch_size": 2, "chunk_size": 16, "num_blocks": 8}
    for folder, rows, field in (
        (embedder(tmp_path / "embedder", dense=True), ["a", "the other"], "embedding"),
        (embedder(tmp_path / "mpnet", "mpnet"), ["the other"], "embedding"),
        (embedding_gemma(tmp_path / "gemma"), ["river river"], "embedding"),
        (cross_encoder(tmp_path / "modern", "modernbert"), pair_rows([("a", "river river")]), "score"),
        (cross_encoder(tmp_path / "scorer"), pair_rows([("a", "the other")]), "score"),
    ):
        found = ours(folder, rows, field, backend(), **small)[0]
        np.testing.assert_allclose(found, ours(folder, rows, field)[0], atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
@pytest.mark.parametrize(("quantization", "least"), [(None, 0.999), ("int8", 0.99), ("int4", 0.9)])
def test_rounded_weights_keep_the_directions(tmp_path, family, quantization, least):
    folder = embedder(tmp_path, family)
    exact = ours(folder, texts(6), "embedding")[0]
    rounded = ours(folder, texts(6), "embedding", dtype="bfloat16", quantization=quantization)[0]
    assert (exact * rounded).sum(axis=1).min() > least and not np.array_equal(exact, rounded)


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"model_type": "deberta-v2"}, "deberta-v2.*To embed or classify, use bert"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode.*median"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.Mish"}, "activation_function"),
        ("2_Dense/config.json", {"module_output_name": "aside"}, "module_output_name"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"in_features": 9}, "takes vectors of 9, but gets 64"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "default_prompt_name"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, file, keys, message):
    edit(embedder(tmp_path, dense=True) / file, **keys)
    with pytest.raises(SetupError, match=message):
        LLM(str(tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "sentence_transformers.models.CNN"}, "the module CNN"),
        ({"type": "own_code.Pooling"}, "the module own_code.Pooling"),
        ({"path": "../elsewhere"}, "its Pooling at '../elsewhere'"),
        ({"type": "sentence_transformers.models.Normalize"}, "lists Transformer, Normalize, Normalize"),
    ],
)
def test_an_unknown_or_misplaced_module_is_refused_by_name(tmp_path, change, message):
    file = embedder(tmp_path) / "modules.json"
    first, second, third = json.loads(file.read_text())
    file.write_text(json.dumps([first, second | change, third]))
    with pytest.raises(SetupError, match=message):
        LLM(str(tmp_path), device="cpu")


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_checkpoint_with_code_of_its_own_is_refused(tmp_path, family):
    edit(embedder(tmp_path, family) / "config.json", auto_map={"AutoModel": "modeling.Bidirectional"})
    with pytest.raises(SetupError, match="auto_map"):
        LLM(str(tmp_path), device="cpu")


def test_the_length_limit_counts_under_its_older_file_name(tmp_path):
    folder = embedder(tmp_path, "roberta", transformer={"max_seq_length": 9})
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    assert LLM(str(folder), device="cpu").context_length == 9


@pytest.mark.parametrize("write", [embedder, embedding_gemma])
def test_a_bare_encoder_is_refused(tmp_path, write):
    (write(tmp_path / "bare") / "modules.json").unlink()
    with pytest.raises(SetupError, match=r"needs a modules\.json"):
        LLM(str(tmp_path / "bare"), device="cpu")
