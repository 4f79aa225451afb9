"""Shorter embeddings, by `model.dimensions`, by a batch line's `dimensions`, and by vLLM's pooling parameters."""

import numpy as np
import pytest

from paddlewheel import vllm
from tests.embedders import WIDTH, embedder
from tests.jobs import read_lines

ROWS = [{"prompt": "the river"}, {"prompt": "an other"}]


@pytest.fixture
def jobs(jobs):
    jobs.model = embedder(jobs.folder / "embedder", normalize=False)
    return jobs


def vectors(jobs, name, rows=ROWS, **settings):
    jobs.run(rows, jobs.folder / name, **settings)
    return [line.get("embedding") or line["error"] for line in jobs.results(jobs.folder / name)]


def asking(*sizes):
    body = {"input": ROWS[0]["prompt"]}
    return [
        {"custom_id": str(n), "url": "/v1/embeddings", "body": body | {"dimensions": it}} for n, it in enumerate(sizes)
    ]


def test_the_first_dimensions_are_kept_at_length_one_and_make_another_job(jobs, capsys):
    whole = np.array(vectors(jobs, "whole"))[:, :5]
    vectors(jobs, "short", model__dimensions=5, output__format="npy")
    expected = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load(jobs.folder / "short/results.npy"), expected, atol=1e-7)
    jobs.run(out=jobs.folder / "whole", model__dimensions=5)
    assert "model.dimensions was null, and is now 5" in capsys.readouterr().err
    jobs.run(model__dimensions=WIDTH + 1)
    assert f"have {WIDTH}. Use that many or fewer" in capsys.readouterr().err


def test_reuse_takes_only_vectors_of_the_same_dimensions(jobs):
    vectors(jobs, "whole")
    short = vectors(jobs, "short", model__dimensions=5, output__reuse=jobs.folder / "whole")
    assert (len(jobs.requests), len(short[0])) == (len(ROWS), 5)
    assert vectors(jobs, "again", model__dimensions=5, output__reuse=jobs.folder / "short") == short
    assert not jobs.requests
    vectors(jobs, "asked", asking(5, 6))
    edited = vectors(jobs, "asked", asking(5, 7), output__reuse=jobs.folder / "asked")
    assert (len(jobs.requests), list(map(len, edited))) == (1, [5, 7])


def test_each_request_gets_its_own_number_with_the_bits_of_the_key(jobs):
    whole, short = vectors(jobs, "whole")[0], vectors(jobs, "short", model__dimensions=5)[0]
    found = vectors(jobs, "batch", asking(5, None, WIDTH, 5.0, 0, True, "5", WIDTH + 1))
    assert found[:4] == [short, whole, whole, short] and all("body.dimensions is" in it for it in found[4:])
    responses = read_lines(jobs.folder / "batch/batch_output.jsonl")
    assert responses[0]["response"]["body"]["data"][0]["embedding"] == short
    assert vectors(jobs, "both", asking(5), model__dimensions=9) == [short]

    llm, texts = vllm.LLM(str(jobs.model), hf_overrides={"is_matryoshka": True}), [ROWS[0]["prompt"]] * 2
    outputs = llm.embed(texts, pooling_params=[vllm.PoolingParams(dimensions=5), vllm.PoolingParams()], use_tqdm=False)
    assert [it.outputs.embedding for it in outputs] == [short, whole]
    with pytest.raises(ValueError, match=f"Use 1 to {WIDTH}"):
        llm.embed(texts, pooling_params=vllm.PoolingParams(dimensions=WIDTH + 1))


@pytest.mark.parametrize("form", ["npy", "parquet"])
def test_a_copy_with_one_width_refuses_requests_for_another_before_the_model_loads(jobs, capsys, form):
    jobs.run(asking(None, 5), output__format=form)
    assert "Line 2 asks for 5 dimensions" in capsys.readouterr().err and jobs.loads == 0
