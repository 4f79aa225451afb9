"""One job's folder as the next job's input."""

from itertools import pairwise

import pytest

from paddlewheel.runner.job.outcome import Status
from tests.jobs import prompts

JUDGE = {"input__template": "Judge: {text}", "input__chat": False}


def test_a_job_on_a_folder_answers_as_it_would_on_a_file_of_the_texts(jobs):
    first = jobs.folder / "first"
    jobs.run(prompts(3), out=first, sampling__logprobs=True, sampling__prompt_logprobs=True, sampling__regex="[a-z]+")
    assert jobs.run(input__path=first, **JUDGE).status == Status.DONE
    earlier, chained = jobs.results(first), jobs.results()
    assert [{"id": result["id"]} | result.pop("input") for result in chained] == earlier

    plain = [{"id": result["id"], "prompt": f"Judge: {result['text']}"} for result in earlier]
    jobs.run(plain, input__chat=False, output__overwrite=True)
    assert chained == jobs.results()  # so `logprobs` and `prompt_logprobs` were no settings


def test_ids_gain_the_sample_only_if_that_job_had_several_and_failures_pass_through(jobs):
    folders = [jobs.folder / name for name in "abc"]
    rows = [{"id": "x", "prompt": "hi"}, {"id": "bad", "prompt": 7}, {"prompt": "ho", "n": 2}]
    jobs.run(rows, out=folders[0], sampling__regex="[a-z]+")
    for source, target in pairwise(folders):
        assert jobs.run(input__path=source, out=target, sampling__regex="[a-z]+", **JUDGE).summary["failed"] == 1
        results = jobs.results(target)
        assert [result["id"] for result in results] == ["x/0", "bad/0", "2/0", "2/1"]
        assert "it failed in the earlier job, at line 2: prompt is 7" in results[1]["error"]


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_folder_that_cannot_be_chained_is_refused_with_the_cure(jobs, unfinished):
    def interrupt(step):
        raise KeyboardInterrupt

    jobs.run(prompts(2), out=jobs.folder / "first", on_step=interrupt if unfinished else None)
    error = jobs.run(input__path=jobs.folder / "first").error
    assert ("a job that is not finished" if unfinished else "input.column=NAME") in error
