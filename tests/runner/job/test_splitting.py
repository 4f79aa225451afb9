"""Jobs whose rows are split: into chunks, into a reranker's pairs, and into the inputs of an embeddings request."""

import base64
import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from openai.types import CreateEmbeddingResponse

import paddlewheel
from paddlewheel.runner.job.outcome import Status
from paddlewheel.runner.readers import documents, rows
from tests.embedders import LENGTH, WIDTH, cross_encoder, embedder
from tests.jobs import read_lines, write_rows

SIZE = 30  # tokens of the tiny models: room for one paragraph, and not for two
PARAGRAPHS = [f"River {number} is far away." for number in range(10, 19)]
ROWS = [{"text": "\n\n".join(PARAGRAPHS[first:last]), "tag": "t"} for first, last in ((0, 3), (3, 4), (4, 6), (6, 9))]
IDS = ["0#0", "0#1", "0#2", "1#0", "2#0", "2#1", "3#0", "3#1", "3#2"]
CHUNKED = {"input__column": "text", "input__chunk_tokens": SIZE}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def ids(jobs, out=None):
    return [result["id"] for result in jobs.results(out)]


def test_chunks_get_the_answers_of_such_rows_made_by_hand(jobs):
    settings = {"input__template": "Part {chunk} of {source_id}: {text}", "sampling__temperature": 1.0}
    jobs.run(ROWS, input__chunk_tokens=SIZE, **settings)
    data = [result["input"] for result in jobs.results()]
    assert [fields["text"].strip() for fields in data] == PARAGRAPHS and ids(jobs) == IDS
    by_hand = [
        {"id": id, "text": fields["text"], "tag": "t", "source_id": int(id[0]), "chunk": int(id[2])}
        for id, fields in zip(IDS, data, strict=True)
    ]
    jobs.run(by_hand, out=jobs.folder / "by hand", **settings)
    assert jobs.bytes() == jobs.bytes(jobs.folder / "by hand")

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), parquet := jobs.folder / "rows.parquet")
    for path in (parquet, write_csv(jobs.folder / "rows.csv", ROWS)):
        jobs.run(input__path=path, input__chunk_tokens=SIZE, out=(out := jobs.folder / path.suffix[1:]), **settings)
        assert jobs.bytes(out) == jobs.bytes()


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": ROWS[0]["text"], "max_tokens": 2}, {}),
        ({"messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": ROWS[0]["text"]}]}, {}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ROWS[0]["text"]}]}]}, {}),
        ({"a": "Hi", "b": {"c": ROWS[0]["text"]}, "unused": "x" * 999}, {"input__template": "{a} {b.c}"}),
        ({"prompt": "Hi", "context": ROWS[0]["text"]}, {"input__system": "{context}"}),
    ],
)
def test_the_longest_text_of_the_prompt_is_cut_wherever_it_stands(jobs, row, settings):
    assert jobs.run([row], input__chunk_tokens=SIZE, **settings).status is Status.DONE
    assert [[text in json.dumps(result["input"]) for text in PARAGRAPHS[:3]] for result in jobs.results()] == [
        [True, False, False],
        [False, True, False],
        [False, False, True],
    ]


@pytest.mark.parametrize("part", [{"input__limit": 3}, {"input__sample": 2}, {"input__shard": "1/2"}])
def test_a_part_of_the_input_has_whole_documents_with_the_whole_jobs_results(jobs, part):
    jobs.run(ROWS, sampling__temperature=1.0, **CHUNKED)
    jobs.run(out=jobs.folder / "part", sampling__temperature=1.0, **CHUNKED, **part)
    sources = {result["input"]["source_id"] for result in jobs.results(jobs.folder / "part")}
    assert len(sources) == part.get("input__limit", 2)
    assert jobs.results(jobs.folder / "part") == [it for it in jobs.results() if it["input"]["source_id"] in sources]


def test_a_trial_on_a_few_documents_does_not_replace_the_whole_job(jobs):
    jobs.run(ROWS, **CHUNKED)
    assert "would drop the other results" in jobs.run(input__limit=1, output__reuse=jobs.out, **CHUNKED).error


def test_an_interrupted_job_resumes_and_an_edit_computes_only_the_chunks_that_changed(jobs):
    def interrupt(step):
        if step == 9:
            raise KeyboardInterrupt

    assert jobs.run(ROWS, on_step=interrupt, scheduler__max_batch_size=2, **CHUNKED).status is Status.INTERRUPTED
    assert 0 < jobs.run(**CHUNKED).summary["resumed"] < len(IDS)
    first, *rest = ROWS
    for text, computed in [
        (first["text"].replace("11", "77"), ["0#1"]),
        (f"{PARAGRAPHS[0].replace('10', '88')}\n\n{first['text'].replace('11', '77')}", ["0#0"]),  # the others move
    ]:
        jobs.run([first | {"text": text}, *rest], output__reuse=jobs.out, **CHUNKED)
        assert [request.id for request in jobs.requests] == computed
        jobs.run(out=jobs.folder / "fresh", output__overwrite=True, **CHUNKED)
        assert jobs.bytes() == jobs.bytes(jobs.folder / "fresh")


def test_a_document_may_exceed_a_rows_limit_and_a_dry_run_counts_its_chunks(jobs, monkeypatch, capfd):
    for module in (documents, rows):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 150)
    (file := jobs.folder / "a.md").write_text("\n\n".join(PARAGRAPHS))
    assert "set input.chunk_tokens" in jobs.run(input__path=file, input__format="files", dry_run=True).error
    assert jobs.run(input__path=file, input__chunk_tokens=SIZE, dry_run=True).status is Status.DONE
    assert "9 rows: 9 ready" in capfd.readouterr().out


def test_a_row_that_cannot_be_cut_fails_alone(jobs):
    odd = [{"prompt": ROWS[2]["text"]}, "not JSON", {"prompt_token_ids": [5]}, {"id": 1, "prompt": "a\ud800"}, {}]
    assert jobs.run(odd, input__chunk_tokens=SIZE).status is Status.ROWS_FAILED
    assert ids(jobs) == ["0#0", "0#1", "line 2", 2, "1#0", "4#0"]
    causes = ("not valid JSON", "input.chunk_tokens cuts text", "half of a character", "needs one of prompt")
    assert all(cause in result["error"] for cause, result in zip(causes, jobs.results()[2:], strict=True))


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"prompt": "a", "chunk": 3}, {}, 'gain "chunk", but it has such a field'),
        ({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}, {}, "OpenAI batch"),
        ({"prompt": "a"}, {"input__id_column": "key"}, 'input.id_column is "key"'),
        ({"body": "a"}, {"input__column": "text"}, 'names "text", which the input lacks'),
    ],
)
def test_an_input_that_cannot_be_cut_is_refused(jobs, row, settings, cause):
    assert cause in jobs.run([row], input__chunk_tokens=SIZE, **settings).error


@pytest.mark.parametrize("keys", [{"chunk_overlap": 1}, {"chunk_tokens": 4, "chunk_overlap": 4}])
def test_the_overlap_is_less_than_a_chunk(jobs, keys):
    with pytest.raises(paddlewheel.SetupError, match=r"input\.chunk_overlap is"):
        jobs.run(ROWS, **{f"input__{key}": value for key, value in keys.items()})


def test_an_embedder_takes_chunks_up_to_its_limit_less_its_special_tokens(jobs):
    jobs.model = embedder(jobs.folder / "embedder", transformer={"do_lower_case": True})
    long = [{"prompt": "İ" * 200}]  # which gains bytes in lower case
    assert f"has room for {LENGTH - 2} tokens" in jobs.run(long, input__chunk_tokens=LENGTH).error
    assert jobs.run(input__chunk_tokens=LENGTH - 2).status is Status.DONE
    assert "".join(result["input"]["prompt"] for result in jobs.results()) == long[0]["prompt"]


@pytest.mark.parametrize("make", [embedder, cross_encoder])
def test_a_model_that_makes_no_text_refuses_the_keys_for_answers(jobs, make):
    jobs.model, rows = make(jobs.folder / "other"), [{"prompt": "a", "query": "a", "document": "b"}]
    for key, value in {"output.extract": "a", "sampling.retries": 1, "sampling.stop_on_repeat": 4}.items():
        error = jobs.run(rows, **{key.replace(".", "__"): value}).error
        assert error.startswith(f"{key} is set, but") and "no text" in error
    assert jobs.loads == 0


def test_python_splits_as_a_job_does(jobs):
    jobs.run(ROWS, sampling__n=2, sampling__temperature=1.0, **CHUNKED)
    llm = paddlewheel.LLM(str(jobs.model), threads=1)
    assert (
        list(llm.generate(ROWS, column="text", chunk_tokens=SIZE, max_tokens=6, n=2, temperature=1.0)) == jobs.results()
    )


DOCUMENTS = ["the river", "an other", "in 42"]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"query": "why", "documents": DOCUMENTS}, {}),
        ({"query": "why", "document": DOCUMENTS}, {}),
        ({"q": "why", "hits": {"top": DOCUMENTS}}, {"input__query_column": "q", "input__document_column": "hits.top"}),
        (
            {"Question": "why", "hits": json.dumps(DOCUMENTS)},
            {"input__query_column": "question", "input__document_column": "hits"},
        ),
    ],
)
def test_each_document_of_a_list_gets_the_score_of_its_pair_alone(jobs, row, settings):
    jobs.model = cross_encoder(jobs.folder / "reranker")
    jobs.run([{"query": "why", "document": text} for text in DOCUMENTS], out=jobs.folder / "pairs")
    scores = [result["score"] for result in jobs.results(jobs.folder / "pairs")]
    jobs.run([row], **settings)
    assert [(it["id"], it["input"]["source_id"], it["input"]["list_index"], it["score"]) for it in jobs.results()] == [
        (f"0#{place}", 0, place, score) for place, score in enumerate(scores)
    ]
    assert len(set(scores)) == 3


def test_lists_pairs_and_chunks_mix_and_a_bad_list_fails_its_row(jobs):
    jobs.model = cross_encoder(jobs.folder / "reranker")
    lists = [["a", ROWS[2]["text"]], "b", [], ["a", None], "['a', 'b']"]
    jobs.run([{"query": "why", "hits": it} for it in lists], input__document_column="hits", input__chunk_tokens=SIZE)
    assert ids(jobs) == ["0#0#0", "0#1#0", "0#1#1", "1#0", 2, 3, 4]
    assert ["use a JSON list" in result.get("error", "") for result in jobs.results()] == [False] * 4 + [True] * 3
    jobs.run([{"query": "why", "document": it} for it in (DOCUMENTS, "b")], output__overwrite=True)
    assert ids(jobs) == ["0#0", "0#1", "0#2", 1]


def test_shards_of_lists_and_pairs_without_ids_merge_with_no_model(jobs):
    jobs.model, array = cross_encoder(jobs.folder / "reranker"), jobs.folder / "array"
    jobs.run([{"query": "why", "document": it} for it in ("a", DOCUMENTS, "b", "c", "d")], out=jobs.folder / "whole")
    for index in range(2):
        jobs.run(out=array / str(index), input__shard=f"{index}/2")
    loads = jobs.loads
    jobs.run(output__reuse=array)
    assert (jobs.bytes(), jobs.loads) == (jobs.bytes(jobs.folder / "whole"), loads)


def test_a_rerankers_columns_are_refused_for_another_model_and_named_when_they_are_missing(jobs):
    assert "is no reranker" in jobs.run(ROWS, input__query_column="text").error
    jobs.model = cross_encoder(jobs.folder / "reranker")
    assert "input.query_column and input.document_column" in jobs.run().error


def embeddings_request(id, input, **body):
    return {"custom_id": id, "method": "POST", "url": "/v1/embeddings", "body": {"model": "m", "input": input, **body}}


def test_a_batch_of_embeddings_requests_gets_openais_responses(jobs):
    jobs.model, tokens = embedder(jobs.folder / "embedder"), [[1, 50, 2], [1, 60, 61, 2]]
    jobs.run(
        [*({"prompt": it} for it in DOCUMENTS), *({"prompt_token_ids": it} for it in tokens)], out=jobs.folder / "a"
    )
    plain = jobs.results(jobs.folder / "a")
    inputs = {"text": ("the river", [0]), "texts": (DOCUMENTS, [0, 1, 2]), "one": (DOCUMENTS[1:2], [1])}
    inputs |= {"ids": (tokens[0], [3]), "lists": (tokens, [3, 4])}
    batch = [embeddings_request(id, given, dimensions=WIDTH, user="u") for id, (given, _) in inputs.items()]
    jobs.run([*batch, embeddings_request("packed", DOCUMENTS, encoding_format="base64")])

    *lines, packed = read_lines(jobs.out / "batch_output.jsonl")
    assert [line["custom_id"] for line in lines] == list(inputs)
    for line, (_, places) in zip(lines, inputs.values(), strict=True):
        response = CreateEmbeddingResponse.model_validate(line["response"]["body"], strict=True)
        assert [(it.index, it.embedding) for it in response.data] == list(
            enumerate(plain[n]["embedding"] for n in places)
        )
        assert (
            response.usage.total_tokens
            == response.usage.prompt_tokens
            == sum(plain[n]["prompt_tokens"] for n in places)
        )
    vectors = [np.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in packed["response"]["body"]["data"]]
    np.testing.assert_array_equal(vectors, np.float32([result["embedding"] for result in plain[:3]]))


def test_an_embeddings_request_that_cannot_be_answered_fails_whole_and_by_name(jobs):
    faults = {
        "body.dimensions is 800": embeddings_request("a", ["a", "b"], dimensions=800),
        "body.encoding_format": embeddings_request("b", "a", encoding_format="int8"),
        "body.truncate_prompt_tokens": embeddings_request("c", "a", truncate_prompt_tokens=4),
        "body.input has []": embeddings_request("d", []),
        "body.input[1]": embeddings_request("e", ["a", "", "b"]),
        "longer than the model's limit": embeddings_request("f", ["a", "x" * 99]),
        "half of a character": embeddings_request("h", ["a", "b\ud800"]),
        "use /v1/embeddings": embeddings_request("g", "a") | {"url": "/v1/completions"},
    }
    write_rows(jobs.input, faults.values())
    jobs.run(out=jobs.folder / "generated")
    assert "or an embedding model" in read_lines(jobs.folder / "generated/batch_output.jsonl")[0]["error"]["message"]
    jobs.model = embedder(jobs.folder / "embedder")
    jobs.run()
    for line, (cause, request) in zip(read_lines(jobs.out / "batch_output.jsonl"), faults.items(), strict=True):
        assert (line["custom_id"], line["response"]) == (request["custom_id"], None)
        assert cause in line["error"]["message"]
