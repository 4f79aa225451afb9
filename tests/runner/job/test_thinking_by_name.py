"""Only its name tells whether an LFM2.5 thinks, and a job must not change when the model is moved."""

import pytest

from tests.checkpoints import CHAT_TEMPLATE, tiny_checkpoint
from tests.runner.verify.conftest import verify  # noqa: F401

ROWS = [{"prompt": text, "choices": ["Yes", "No"]} for text in ("the river?", "an other?")]


@pytest.fixture
def jobs(jobs):
    jobs.model = tiny_checkpoint(jobs.folder / "LFM2.5-1.2B-Thinking", "lfm2")
    (jobs.model / "chat_template.jinja").write_text("{# cuts earlier turns at </think> #}" + CHAT_TEMPLATE)
    return jobs


def test_a_renamed_copy_is_another_job_until_the_key_says_that_it_thinks(jobs, verify, capfd):  # noqa: F811
    jobs.run(ROWS, jobs.folder / "whole")
    jobs.run(ROWS[:1])
    jobs.model = jobs.model.rename(jobs.folder / "renamed")
    assert verify(jobs.out, f"model.path={jobs.model}")[0] == 0
    assert jobs.run(ROWS).status and "model.thinks was true, and is now false" in capfd.readouterr().err
    jobs.run(model__thinks=True)
    assert (len(jobs.requests), jobs.bytes()) == (1, jobs.bytes(jobs.folder / "whole"))
    jobs.run(out=jobs.folder / "plain")
    assert jobs.results(jobs.folder / "plain")[0]["prompt_tokens"] < jobs.results()[0]["prompt_tokens"]
