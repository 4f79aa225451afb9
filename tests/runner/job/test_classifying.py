"""A classifier's job is like one with choices: its gold, tables, reports, queries and vLLM's `classify`."""

import csv

import numpy as np
import pytest

from paddlewheel import vllm
from tests.embedders import LABELS, classifier, texts
from tests.jobs import read_lines

ROWS = [{"id": n, "prompt": text[:24], "pet": LABELS[n % 3].upper()} for n, text in enumerate(texts(9))]


@pytest.fixture
def jobs(jobs):
    jobs.model = classifier(jobs.folder / "classifier")
    return jobs


def test_gold_judges_the_likeliest_label_and_each_label_gets_its_column(jobs):
    outcome = jobs.run(ROWS, input__gold="pet", output__format="csv", output__parse=True, output__report=True)
    lines = jobs.results()
    right = [max(it["choice_probs"], key=it["choice_probs"].get).upper() == it["input"]["pet"] for it in lines]
    assert [line["correct"] for line in lines] == right and 0 < sum(right) < len(ROWS)
    assert outcome.summary["accuracy"] == pytest.approx(sum(right) / len(ROWS), abs=1e-4)
    assert outcome.summary["generated_tokens"] == 0 and "a fish" in (jobs.out / "report.html").read_text("utf-8")
    with (jobs.out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [float(row["choice_probs.a fish"]) for row in table] == [it["choice_probs"]["a fish"] for it in lines]
    assert [row["text"] for row in table] == [line["text"] for line in lines]


def test_npy_has_a_column_for_each_label_and_nan_for_a_failure(jobs):
    jobs.run([ROWS[0], {"prompt": "a", "choices": ["x", "y"]}, {"prompt": "a", "temperature": 2}], output__format="npy")
    array, (first, failed, warm) = np.load(jobs.out / "results.npy"), jobs.results()
    np.testing.assert_array_equal(array[0], np.float32([first["choice_probs"][label] for label in LABELS]))
    assert np.isnan(array[1]).all() and "choices is set" in failed["error"]
    assert warm["choice_probs"] == first["choice_probs"]


def test_a_later_step_queries_its_labels(jobs):
    sql = 'SELECT id, text, choice_probs."a fish" AS fish, confidence FROM labelled'
    jobs.run(ROWS, steps={"labelled": {}, "fish": {"sql": sql}})
    lines = read_lines(jobs.out / "labelled/results.jsonl")
    expected = [(it["text"], it["choice_probs"]["a fish"], it["confidence"]) for it in lines]
    assert [(it["text"], it["fish"], it["confidence"]) for it in jobs.results()] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampling__choices": ["x", "y"]}, "makes labels and no text"),
        ({"input__system": "Be brief."}, "input.system is set"),
        ({"model__dimensions": 2}, "makes no embeddings"),
        (
            {"input__column": "prompt", "input__query_column": "pet"},
            "gives one text, and input.query_column one of a pair",
        ),
    ],
)
def test_what_a_classifier_cannot_do_is_refused(jobs, capsys, settings, message):
    jobs.run(ROWS, **settings)
    assert message in capsys.readouterr().err and jobs.loads == 0


def test_vllms_classify_gives_the_jobs_probabilities(jobs):
    jobs.run(ROWS)
    llm = vllm.LLM(str(jobs.model), runner="pooling")
    outputs = llm.classify([row["prompt"] for row in ROWS], use_tqdm=False, pooling_params=vllm.PoolingParams())
    assert [it.outputs.probs for it in outputs] == [list(it["choice_probs"].values()) for it in jobs.results()]
    assert outputs[0].outputs.num_classes == len(LABELS)
    with pytest.raises(ValueError, match="makes no scores"):
        llm.score("a", "b")
    with pytest.raises(ValueError, match="use_activation"):
        vllm.PoolingParams(use_activation=False)
