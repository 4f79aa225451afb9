"""Equal requests are computed once, and only equal ones."""

import random
from dataclasses import fields, replace

import numpy as np
import pytest

from paddlewheel.models.special_tokens import Thinking
from paddlewheel.models.vision.tile import Tile
from paddlewheel.runner.engine.request import Output, Request, Result
from paddlewheel.runner.job import duplicates
from paddlewheel.runner.job.duplicates import Duplicates
from paddlewheel.runner.settings.sampling import SamplingParams
from tests.reruns import fresh
from tests.thinkers import thinker

UNPLANNED = {"scheduler__plan": False}
GREEDY = Request("a", [1, 2], SamplingParams(), noise_key="a")


class Echo:
    """An engine that finishes some samples in each step. A result's text tells all that it may depend on."""

    def __init__(self, seed=0, room=4):
        self.computed, self._room = 0, room
        self._rng, self._handle, self._open = random.Random(seed), 0, {}

    wants_more = property(lambda self: len(self._open) < self._room)
    busy = property(lambda self: bool(self._open))

    def add(self, request):
        self._handle += 7
        self._open[self._handle] = request, list(request.samples)
        self.computed += len(request.samples)
        return self._handle

    def step(self):
        handle = self._rng.choice(list(self._open))
        request, samples = self._open[handle]
        sample = samples.pop(self._rng.randrange(len(samples)))
        if not samples:
            del self._open[handle]
        return [Output(handle, Result(sample, text=echo(request, sample), token_ids=[1]), not samples)]


def echo(request, sample):
    return repr((request.prompt, request.sampling.temperature and (request.noise_key, sample)))


def computed(*requests):
    queue = Duplicates(engine := Echo(), 4)
    for request in requests:
        queue.add(request)
    return engine.computed


@pytest.mark.parametrize("memory", [0, 2000, 1 << 20])
@pytest.mark.parametrize("seed", range(3))
def test_each_sample_gets_its_own_answer_once_and_the_last_says_so(seed, memory, monkeypatch):
    monkeypatch.setattr(duplicates, "REMEMBERED_BYTES", memory)
    rng, queue = random.Random(seed), Duplicates(engine := Echo(seed), 2)
    owed, distinct, results = {}, set(), 0
    for number in range(300):
        sampling, samples = SamplingParams(temperature=rng.choice([0, 1])), rng.sample(range(3), rng.randint(1, 3))
        request = Request(number, [rng.randrange(9)], sampling, noise_key=rng.choice([None, number]), samples=samples)
        owed[queue.add(request)] = {sample: echo(request, sample) for sample in samples}
        distinct.update(echo(request, sample) for sample in samples)
        results += len(samples)
        while queue.busy and (number == 299 or not queue.wants_more):
            for handle, result, last in queue.step():
                assert (result.text, result.token_ids) == (owed[handle].pop(result.sample), [1])
                assert last == (not owed[handle])
                result.token_ids.clear()  # as a caller may
    assert not any(owed.values())
    assert queue.copied == results - engine.computed > 0
    assert engine.computed == len(distinct) if memory > 2000 else engine.computed > len(distinct)


def test_requests_are_equal_only_if_all_that_decides_an_answer_is():
    parts = {
        "prompt": [1, 3],
        "continuation": [],
        "first_part": 1,
        "adapter": "x",
        "choices": [[1]],
        "attempt": 1,
        "tiles": (Tile.of(np.zeros((2, 2, 3)), (1, 1)),),
        "dimensions": 2,
        "thinking": Thinking("<", ">"),
    }
    harmless = {"id": "b", "noise_key": None, "samples": [1], "begun": {1: None}}
    assert {key.name for key in fields(Request)} == {*parts, *harmless, "sampling"}
    others = [replace(GREEDY, **{name: value}) for name, value in parts.items()]
    settings = [{key.name: [7]} for key in fields(SamplingParams)]
    settings += [{"json_schema": it} for it in ({"const": 1}, {"const": True}, {"a": 1, "b": 1}, {"b": 1, "a": 1})]
    others += [replace(GREEDY, sampling=SamplingParams(**it)) for it in settings]
    assert computed(GREEDY, *others) == 1 + len(others)
    assert computed(GREEDY, replace(GREEDY, **harmless), replace(GREEDY, sampling=SamplingParams())) == 1


def test_a_request_with_a_callers_own_type_runs_by_itself():
    class Text(str): ...

    assert computed(*[replace(GREEDY, sampling=SamplingParams(regex=Text(it))) for it in "ab"]) == 2


def test_few_copies_are_held_however_many_rows_are_equal():
    queue, added = Duplicates(Echo(), 4), 0
    for _ in range(2):  # while the first is under way, and then while it is remembered
        before = added
        while queue.wants_more and added < 1000:
            queue.add(GREEDY)
            added += 1
        assert len(queue.step()) == added - before < 100


def test_a_failure_of_a_speed_setting_is_not_remembered():
    queue = Duplicates(engine := Echo(), 4)
    engine.step = lambda: GREEDY.failures(7, "the pool is too small", retry=True)
    queue.add(GREEDY)
    queue.add(GREEDY)
    assert [result.retry for _, result, _ in queue.step()] == [True, True]
    queue.add(GREEDY)
    assert (engine.computed, queue.copied) == (2, 0)


@pytest.mark.parametrize(
    ("row", "copies"),
    [
        ({}, 2),
        ({"n": 3}, 8),
        ({"choices": ["a", "b"]}, 2),
        ({"continuation": "a", "temperature": 1}, 2),
        ({"temperature": 1, "seed": 5, "n": 2}, 4),
        ({"temperature": 1, "n": 2}, 0),
        ({"temperature": 1, "choices": ["a", "b"]}, 0),
    ],
)
def test_a_job_copies_what_draws_no_noise_of_its_row_with_each_rows_own_id_and_data(jobs, row, copies):
    summary = jobs.run([row | {"id": id, "prompt": "the", "tag": id * 2} for id in "abc"]).summary
    assert summary["duplicates"] == copies == summary["samples"] - sum(len(it.samples) for it in jobs.requests)
    assert jobs.bytes() == fresh(jobs, **UNPLANNED)


def test_a_copied_tool_call_gets_an_id_of_its_own(jobs):
    jobs.model = thinker(jobs.folder / "thinker", "opened")
    tidy = {3 + ord(space): -99 for space in " \t\r\n"} | {3 + ord("]"): 20}  # keeps JSON short
    call = {"tools": [{"type": "function", "function": {"name": "ping"}}], "tool_choice": "required"}
    row = call | {"prompt": "Hi", "n": 2, "reasoning_tokens": 0, "max_tokens": 90, "logit_bias": tidy}
    assert jobs.run([row, row]).summary["duplicates"] == 3
    assert len({result["tool_calls"][0]["id"] for result in jobs.results()}) == 4
    assert jobs.bytes() == fresh(jobs, **UNPLANNED)


def test_without_the_plan_every_sample_is_computed(jobs):
    summary = jobs.run([{"prompt": "the", "n": 2}] * 2, **UNPLANNED).summary
    assert (summary["duplicates"], [list(it.samples) for it in jobs.requests]) == (0, [[0, 1]] * 2)


def test_equal_failures_name_their_own_lines_and_count_as_no_copies(jobs):
    summary = jobs.run([{"prompt": "x" * 600}] * 3).summary
    assert [it["error"][:7] for it in jobs.results()] == ["line 1:", "line 2:", "line 3:"]
    assert (summary["duplicates"], len(jobs.requests)) == (0, 1)


def test_a_row_is_marked_as_truncated_only_if_it_was_even_if_its_request_is_a_copy(jobs):
    settings = {"input__overlong": "truncate", "input__chat": False}
    assert jobs.run([{"prompt": "x" * length} for length in (999, 506)], **settings).summary["duplicates"] == 1
    assert [it.get("truncated") for it in jobs.results()] == [True, None]


def test_each_copy_logs_its_entropy(jobs):
    jobs.run([{"id": id, "prompt": "the"} for id in "ab"], logging__entropy=True)
    log = (jobs.out / "job.log").read_text()
    assert all(f"req_id: {it['id']}, entropy: {it['mean_entropy']}\n" in log for it in jobs.results())


def test_rows_with_many_copies_each_still_share_their_batches(jobs):
    rows = [{"prompt": f"row {n % 8}"} for n in range(8 * 100)]
    settings = {"scheduler__max_batch_size": 4, "sampling__max_tokens": 40, "sampling__ignore_eos": True}
    summary = jobs.run(rows, **settings).summary
    assert (summary["duplicates"], summary["steps"] < 3 * 40) == (8 * 99, True)
