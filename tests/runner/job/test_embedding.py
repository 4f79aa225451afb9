"""Jobs that embed or score: their files, resuming, reuse, and the settings that they refuse."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import paddlewheel
from paddlewheel import vllm
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.runner.job.outcome import Status
from tests.checkpoints import tiny_checkpoint
from tests.embedders import LENGTH, PROMPTS, WIDTH, cross_encoder, embedder, texts
from tests.runners import make_runner, request, run

ROWS = [{"id": f"r{n}", "prompt": text[:24]} for n, text in enumerate(texts(9))]
WITH_A_BAD_ROW = [*ROWS[:2], {"id": "bad", "prompt": 5, "embedding": [1.0]}, *ROWS[2:]]


@pytest.fixture
def jobs(jobs):
    jobs.model = embedder(jobs.folder / "embedder")
    return jobs


def vectors(jobs, out=None):
    return np.array([line.get("embedding", [np.nan] * WIDTH) for line in jobs.results(out)], np.float32)


def test_a_line_holds_the_vector_exactly_in_its_shortest_digits(jobs):
    jobs.run([{"prompt_token_ids": [1, 50, 60, 2]}])
    exact = np.frombuffer(run(make_runner(jobs.model), [request(0, [1, 50, 60, 2])])[0].embedding, np.float32)
    assert jobs.results()[0]["embedding"] == [float(str(value)) for value in exact]
    assert len(jobs.bytes()) < 110 + 13 * WIDTH


def test_npy_and_parquet_hold_the_vectors_in_input_order_with_nan_for_a_failure(jobs):
    assert jobs.run(WITH_A_BAD_ROW, output__format="npy", output__report=True).status is Status.ROWS_FAILED
    array = np.load(jobs.out / "results.npy")
    assert array.dtype == np.float32 and np.isnan(array).all(axis=1).tolist() == [n == 2 for n in range(10)]
    np.testing.assert_array_equal(array, vectors(jobs))
    assert f"({WIDTH} numbers)" in (jobs.out / "report.html").read_text("utf-8")

    before = jobs.bytes()
    jobs.run(output__format="parquet", output__parse=True)
    table = pyarrow.parquet.read_table(jobs.out / "results.parquet")
    assert jobs.loads == 1 and jobs.bytes() == before and "token_ids" not in table.column_names
    name = "embedding"  # the input's column of that name gives way
    assert table[name].type == pa.list_(pa.float32(), WIDTH) and f"input.{name}" in table.column_names
    np.testing.assert_array_equal(np.array(table[name].to_pylist(), np.float32), array)


def test_an_interrupted_job_and_one_that_reuses_end_with_the_bytes_of_a_fresh_one(jobs):
    fresh, again = jobs.folder / "fresh", jobs.folder / "again"
    jobs.run(ROWS, out=fresh, speculation="suffix")

    def interrupt(step):
        if step == 3:
            raise KeyboardInterrupt

    assert jobs.run(on_step=interrupt, scheduler__max_batch_size=2).status is Status.INTERRUPTED
    assert 0 < jobs.run().summary["resumed"] < len(ROWS) and jobs.bytes() == jobs.bytes(fresh)

    changed = [*ROWS[:4], {"id": "new", "prompt": "other"}, *ROWS[5:]]
    assert jobs.run(changed, out=again, output__reuse=fresh, sampling__max_tokens=3).summary["reused"] == 8
    jobs.run(output__overwrite=True)
    assert jobs.bytes(again) == jobs.bytes()


def test_a_named_prompt_goes_before_each_text_and_makes_another_job(jobs):
    named, spelt = jobs.folder / "named", jobs.folder / "spelt"
    jobs.run(ROWS)
    assert "input.prompt_name was null" in jobs.run(input__prompt_name="query").error
    assert jobs.run(out=named, input__prompt_name="query", output__reuse=jobs.out).summary["reused"] == 0
    jobs.run(out=spelt, input__template=PROMPTS["query"] + "{prompt}")
    np.testing.assert_array_equal(vectors(jobs, named), vectors(jobs, spelt))


def test_other_pooling_in_the_same_folder_is_another_model(jobs):
    jobs.run(ROWS)
    (jobs.model / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    assert "the model was" in jobs.run().error


def test_a_cross_encoder_reads_pairs_from_a_table_however_its_header_is_spelt(jobs):
    jobs.model = cross_encoder(jobs.folder / "scorer")
    jobs.run([{"query": "a river", "document": "é, the other"}, {"query": "in", "document": "an"}, {"query": "x"}])
    assert 'no field "document"' in jobs.results()[2]["error"]
    table = jobs.folder / "pairs.csv"
    table.write_text('Document;Query\r\n"é, the other";a river\r\nan;in\r\n', "utf-8-sig")
    jobs.run(out=jobs.folder / "csv", input__path=table, output__format="npy", output__report=True)
    expected = np.array([line["score"] for line in jobs.results()[:2]], np.float32)
    np.testing.assert_array_equal(np.load(jobs.folder / "csv/results.npy"), expected)
    assert 'names "query", "document", which the input lacks' in jobs.run(ROWS).error
    assert "scores pairs" in jobs.run(input__column="prompt").error


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("sampling__n", 2),
        ("sampling__choices", ["a", "b"]),
        ("sampling__logprobs", True),
        ("input__system", "Be kind."),
        ("input__gold", "id"),
        ("input__prompt_name", "absent"),
        ("model__max_length", 2),
        ("model__max_length", 81),
    ],
)
def test_a_setting_that_makes_no_sense_for_vectors_is_refused_by_name(jobs, key, value):
    assert key.replace("__", ".") in jobs.run(ROWS, **{key: value}).error and not jobs.loads


def test_a_row_that_asks_for_tokens_fails_alone_and_a_temperature_is_harmless(jobs):
    turn = [{"role": "user", "content": "a"}]
    jobs.run([{"prompt": "a"}, {"messages": turn, "temperature": 2}, {"prompt": "a", "continuation": "b"}])
    first, second, third = jobs.results()
    assert first["embedding"] == second["embedding"] and "continuation is set" in third["error"]


def test_a_model_that_makes_text_refuses_the_keys_of_embeddings(jobs):
    jobs.model = tiny_checkpoint(jobs.folder / "text")
    assert "output.format is npy" in jobs.run(ROWS, output__format="npy").error
    assert "input.prompt_name is set" in jobs.run(input__prompt_name="query").error


@pytest.mark.slow
def test_the_command_prints_one_vector_dry_runs_and_sweeps(main, tmp_path):
    def embedding(*arguments):
        return main(
            f"model.path={embedder(tmp_path / 'embedder')}", "device=cpu", "device.threads=1", *arguments, tiny=False
        )

    cut = "input.overlong=truncate"
    status, output, _ = embedding("input.prompt=river")
    assert status == 0 and np.linalg.norm(json.loads(output)) == pytest.approx(1, abs=1e-6)
    status, output, _ = embedding("input.prompt=" + "x" * 99, "dry_run=true", "speculation=draft", cut)
    assert status == 0 and "1 truncated" in output and f"{LENGTH} in the longest" in output
    assert embedding("-m", "input.path=rows.jsonl", "output.dir=sweep", "prefill.chunk_size=8,512")[0] == 0
    first, second = (file.read_bytes() for file in tmp_path.glob("sweep/*/results.jsonl"))
    assert first == second


@pytest.mark.slow
def test_run_and_vllms_embed_and_score_give_the_jobs_results(jobs):
    jobs.run(ROWS[:3])
    expected, given = vectors(jobs), [row["prompt"] for row in ROWS[:3]]
    table = paddlewheel.run(given, jobs.folder / "api", model=jobs.model, device="cpu")
    np.testing.assert_array_equal(np.array(table["embedding"].to_pylist(), np.float32), expected)

    llm = vllm.LLM(str(jobs.model), runner="pooling")
    outputs = llm.embed(given, use_tqdm=False)
    np.testing.assert_array_equal(np.array([it.outputs.embedding for it in outputs], np.float32), expected)
    assert [len(it.prompt_token_ids) for it in outputs] == [line["prompt_tokens"] for line in jobs.results()]
    cosines = [it.outputs.score for it in llm.score(given[0], given, use_tqdm=False)]
    assert cosines == pytest.approx(expected @ expected[0], abs=1e-6)
    with pytest.raises(ValueError, match="call embed, classify or score"):
        llm.generate("a")

    jobs.model = cross_encoder(jobs.folder / "scorer")
    jobs.run([{"query": "a", "document": text} for text in given], output__overwrite=True)
    scorer = vllm.LLM(str(jobs.model))
    assert [it.outputs.score for it in scorer.score("a", given, use_tqdm=False)] == [
        it["score"] for it in jobs.results()
    ]
    with pytest.raises(ValueError, match="makes no embeddings"):
        scorer.embed("a")


@pytest.mark.slow
def test_a_parcel_for_ray_workers_holds_the_folders_of_the_modules(tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from paddlewheel.runner.cluster.transfer import FolderTransfer

    for name in ("put", "get"):
        monkeypatch.setattr(ray, name, bytes)
    folder = embedder(tmp_path / "model", dense=True)
    transfer = FolderTransfer(str(folder), Checkpoint.open(folder).fingerprint)
    transfer.pack()
    assert Checkpoint.open(transfer.unpack(tmp_path / "copy")).fingerprint == transfer.fingerprint
