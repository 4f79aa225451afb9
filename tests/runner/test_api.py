import itertools
import subprocess
import sys

import numpy as np
import pyarrow
import pytest

from paddlewheel.ops import SetupError
from paddlewheel.runner.api import LLM
from tests.checkpoints import tiny_checkpoint
from tests.jobs import Jobs, prompts


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return LLM(tiny_checkpoint(tmp_path_factory.mktemp("model")), device="cpu", threads=1, max_batch_size=4)


def test_results_equal_the_lines_of_a_job(llm, tmp_path):
    jobs, rows = Jobs(tmp_path), [*prompts(5), {"id": "r5", "prompt": "x", "top_p": 9, "tag": 1}]
    jobs.run(rows, sampling__temperature=0.7, sampling__n=2, sampling__top_logprobs=2, input__system="S")
    results = llm.generate(iter(rows), max_tokens=6, temperature=0.7, n=2, top_logprobs=2, system="S")
    assert sorted(results, key=lambda result: (result["id"], result["sample"])) == jobs.results()


def test_results_come_as_they_finish(llm):
    rows = [{"prompt": "a", "max_tokens": 9}, {"prompt": "b", "max_tokens": 2}]
    assert [result["id"] for result in llm.generate(rows, ignore_eos=True)] == [1, 0]


def test_an_endless_iterable_can_be_abandoned_and_the_next_call_starts_clean(llm):
    expected = list(llm.generate("hi", max_tokens=5))
    endless = llm.generate((f"row {n}" for n in itertools.count()), max_tokens=5)
    assert len(list(itertools.islice(endless, 10))) == 10
    assert list(llm.generate(["hi"], max_tokens=5)) == expected
    with pytest.raises(RuntimeError, match="later call"):
        next(endless)


def test_a_bad_row_gets_an_error_and_the_others_an_answer(llm):
    rows = [{"id": "a", "prompt": "x"}, 7, {"id": "a", "prompt": "y"}, "\ud83d"]
    errors = sorted(result.get("error", "")[:6] for result in llm.generate(rows, max_tokens=2))
    assert errors == ["", "line 2", "line 3", "line 4"]


def test_numpys_numbers_and_arrays_count_as_plain_ones(llm):
    plain = {"id": 3, "prompt_token_ids": [5, 6], "stop_token_ids": [7], "top_k": 9}
    row = {"id": np.int64(3), "prompt_token_ids": np.array([5, 6]), "stop_token_ids": (np.int32(7),), "top_k": 9}
    (result,) = llm.generate([row], temperature=np.float64(0.5), max_tokens=np.int64(4))
    assert "error" not in result
    assert [result] == list(llm.generate([plain], temperature=0.5, max_tokens=4))


def test_a_table_is_refused_since_its_columns_would_pass_for_rows(llm):
    with pytest.raises(SetupError, match="records"):
        llm.generate(pyarrow.table({"prompt": ["hi"]}))


def test_a_wrong_setting_is_refused_at_the_call(llm):
    with pytest.raises(SetupError, match=r"Did you mean temperature\?"):
        llm.generate(["hi"], temprature=1)
    with pytest.raises(SetupError, match=r"sampling\.top_p"):
        llm.generate(["hi"], top_p=2)
    with pytest.raises(SetupError, match="max_batch_size"):
        LLM("unused", batch=2)


def test_the_api_needs_no_hydra():
    check = "import sys, paddlewheel.runner.api; sys.exit('hydra' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
