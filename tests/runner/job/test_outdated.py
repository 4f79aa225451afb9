"""An answer to a prompt that has since been corrected is never mixed with new ones, and no other is computed again."""

import hashlib
import json
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.special_tokens import Thinking
from paddlewheel.models.vision.tile import Tile
from paddlewheel.ops import ARITHMETIC
from paddlewheel.runner.engine.request import Request
from paddlewheel.runner.job.outcome import Status
from paddlewheel.runner.prompts.generation import GenerationPrompter, PromptTokenizer
from paddlewheel.runner.prompts.task import Task
from paddlewheel.runner.settings.sampling import SamplingParams
from paddlewheel.runner.store.request_digest import request_digest
from paddlewheel.runner.text.chat_format import ChatFormat
from tests import older_jobs
from tests.checkpoints import CHAT_TEMPLATE, END
from tests.embedders import edit
from tests.jobs import prompts
from tests.kills import restore, states_of
from tests.reruns import fresh
from tests.runners import cpu_backend
from tests.thinkers import thinker

# The rows whose stored results a fix has touched.
OUTDATED = {
    "mixed": {"plain choices", "open schema"},
    "thinking": {"constrained", "cut", "asked for"},
    "longrope": {"short"},
    "parquet": {"padded"},
    "gold": set(),
}


def stored(jobs, name, more=False):
    """Put the older job in `jobs.out`, as if it had today's bits, and give its settings."""
    shutil.copytree(older_jobs.STORED / "format-2" / name, jobs.out)
    edit(jobs.out / "job.json", backends=[cpu_backend().name], arithmetic=[ARITHMETIC])
    return getattr(older_jobs, name)(jobs, more)


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in ("job.log", ".lock")}


def computed(jobs):
    return {request.id for request in jobs.requests}


def by_id(results):
    return {result["id"]: result for result in results}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTDATED)
def test_a_finished_older_job_opens_unchanged_and_says_how_to_redo_what_is_outdated(jobs, capsys, name):
    settings = stored(jobs, name)
    before = files(jobs.out)
    outcome = jobs.run(**settings)
    assert (outcome.status, outcome.is_outdated, jobs.loads, files(jobs.out)) == (Status.DONE, True, 0, before)
    error = capsys.readouterr().err
    assert "output.reuse set to its output.dir" in error
    assert not OUTDATED[name] or f"{len(OUTDATED[name])} of its results answer a prompt that has since" in error

    jobs.run(**settings, output__reuse=jobs.out)
    assert (computed(jobs), jobs.loads) == (OUTDATED[name], bool(OUTDATED[name]))
    capsys.readouterr()
    assert not jobs.run(**settings, output__reuse=jobs.out).is_outdated
    assert not jobs.requests
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTDATED)
@pytest.mark.parametrize("how", ["finished", "unfinished"])
def test_an_older_job_with_a_row_to_do_computes_just_that_and_what_is_outdated(jobs, name, how):
    settings = stored(jobs, name, more=True) | {"scheduler__plan": False}  # the new row may equal an outdated one
    old, old_bytes = by_id(jobs.results()), jobs.bytes()
    if how == "unfinished":
        (jobs.out / "results.jsonl").rename(jobs.out / "results.partial.jsonl")
    assert jobs.run(**settings).status == Status.DONE
    assert computed(jobs) == OUTDATED[name] | {"new"}
    assert not any(request.begun for request in jobs.requests)
    assert not OUTDATED[name] or old_bytes in (file.read_bytes() for file in jobs.out.rglob("results*.jsonl"))

    fresh(jobs, **settings)
    for id, result in by_id(jobs.results(jobs.folder / "fresh")).items():
        today = {key: result[key] for key in result.keys() & {"input", "correct"}}
        assert by_id(jobs.results())[id] == (old[id] | today if id in old.keys() - OUTDATED[name] else result)


def test_an_older_job_that_no_fix_touches_opens_without_a_word(jobs, capsys):
    shutil.copytree(older_jobs.STORED / "format-2/complete", jobs.out)
    shutil.copy(older_jobs.STORED / "format-1/rows.jsonl", jobs.input)
    model = older_jobs.STORED / "format-1/model"
    assert jobs.run(model__path=model, sampling__regex="ok", sampling__temperature=1.0, sampling__n=2).summary
    assert "earlier release" not in capsys.readouterr().err


def test_an_older_jobs_accuracy_is_shown_by_todays_rules(jobs):
    settings = stored(jobs, "gold")
    assert (jobs.run(**settings).summary["accuracy"], jobs.results()[0]["correct"]) == (1, False)
    assert (jobs.run(**settings, output__reuse=jobs.out).summary["accuracy"], jobs.results()[0]["correct"]) == (1, True)


def test_an_older_longrope_job_goes_on_if_it_is_given_the_context_that_it_had(jobs):
    jobs.run(**stored(jobs, "longrope", more=True), model__max_length=512)
    assert computed(jobs) == {"new"}


@pytest.mark.parametrize(("overlong", "failed"), [("error", ["cut", "n"]), ("truncate", ["n"])])
def test_an_older_embedding_job_opens_and_goes_on_whatever_it_is_to_do_with_long_texts(jobs, capsys, overlong, failed):
    settings = stored(jobs, "embeddings") | {"input__overlong": overlong}
    before = files(jobs.out)
    assert (jobs.run(**settings).status, jobs.loads, files(jobs.out)) == (Status.ROWS_FAILED, 0, before)
    assert "it has 5 results for 3" in capsys.readouterr().err
    jobs.run(**older_jobs.embeddings(jobs, more=True) | settings)
    assert (computed(jobs), len(jobs.results())) == ({"new"}, 4)
    assert [result["id"] for result in jobs.results() if "error" in result] == failed


def test_an_older_job_whose_table_was_edited_is_still_refused(jobs):
    import pyarrow.parquet

    settings = stored(jobs, "parquet")
    file = jobs.folder / "table/label=x/part-0.parquet"
    pyarrow.parquet.write_table(pyarrow.parquet.ParquetFile(file).read().take([1, 0]), file)
    assert "holds the results of another job" in jobs.run(**settings).error


def as_format_2(folder, **settings):
    """Make a job look as if a release had run it, with these settings in its job.json."""
    manifest = json.loads((folder / "job.json").read_text())
    manifest["settings"] |= {key.replace("__", "."): value for key, value in settings.items()}
    del manifest["settings"]["model.tokenizer"]
    (folder / "job.json").write_text(json.dumps(manifest | {"format_version": 2, "prompt_code": ""}))
    (folder / "requests.digests").unlink(missing_ok=True)


@pytest.mark.parametrize(("temperature", "redone"), [(0, set()), (1, {"a"})])
def test_a_frame_that_lost_its_index_keeps_the_answers_that_do_not_go_by_the_id(jobs, temperature, redone):
    jobs.run([{"prompt": "hi", "weight": 4.699999809265137}], sampling__temperature=temperature)
    as_format_2(jobs.out)
    rows = [{"id": "a", "prompt": "hi", "weight": 4.7}, {"id": "new", "prompt": "ho"}]
    expected = fresh(jobs, rows, sampling__temperature=temperature)
    jobs.run(sampling__temperature=temperature)
    assert (computed(jobs), jobs.bytes()) == (redone | {"new"}, expected)


def test_a_chained_job_whose_field_is_now_ambiguous_opens_under_either_name(jobs):
    jobs.run([{"text": "hi"}], out=jobs.folder / "first", input__column="text")
    chained = {"input__path": jobs.folder / "first"}
    jobs.run(**chained, input__template="Say {result.text}")
    as_format_2(jobs.out, input__template="Say {text}")
    for template in ("Say {text}", "Say {result.text}"):
        assert (jobs.run(**chained, input__template=template).status, jobs.loads) == (Status.DONE, 2)
    assert "another job" in jobs.run(**chained, input__template="Say {input.text}").error


def test_a_job_that_took_a_file_of_choices_for_a_choice_is_done_again(jobs):
    (labels := jobs.folder / "labels.json").write_text('["yes", "no"]')
    jobs.run(prompts(1), sampling__choices=labels)
    as_format_2(jobs.out, sampling__choices=[str(labels)])
    jobs.run(prompts(2), sampling__choices=labels)
    assert computed(jobs) == {"r0", "r1"}


def test_a_job_that_passed_over_a_file_of_its_tokenizer_is_done_again(jobs):
    jobs.run(prompts(1))
    shutil.copytree(jobs.out, jobs.folder / "newer")
    as_format_2(jobs.out)
    (jobs.model / "additional_chat_templates").mkdir()
    (jobs.model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert "model.tokenizer was null" in jobs.run(prompts(2), out=jobs.folder / "newer").error
    jobs.run()
    assert computed(jobs) == {"r0", "r1"}


@pytest.mark.parametrize(("gap", "redone"), [("\n\n", set()), ("", {"r0"})])
def test_an_answer_that_followed_its_thinking_after_another_gap_is_done_again(jobs, monkeypatch, gap, redone):
    settings = {"model__path": thinker(jobs.folder / "thinker", "opened"), "sampling__regex": "ok"}
    settings |= {"sampling__reasoning_tokens": 2, "sampling__max_tokens": 12}
    with monkeypatch.context() as earlier:
        earlier.setattr(GenerationPrompter, "thinking", Thinking("<think>", "</think>", gap))
        jobs.run(prompts(1), **settings)
    as_format_2(jobs.out)
    jobs.run(prompts(2), **settings)
    assert computed(jobs) == redone | {"r1"}


@pytest.mark.parametrize(
    ("row", "redone"),
    [
        ({"choices": ["yes", "no"]}, True),
        ({"continuation": "yes"}, True),
        ({"chat_template_kwargs": {"thinking": False}}, True),
        ({"regex": "ok", "chat_template_kwargs": {"enable_thinking": False}}, False),
        ({}, False),
    ],
)
def test_a_prompt_whose_thinking_is_switched_off_at_the_same_length_is_done_again(jobs, monkeypatch, row, redone):
    model = thinker(jobs.folder / "thinker")
    as_in_glm = "{{ '</think>' if enable_thinking is false else '<think>' }}"
    (model / "chat_template.jinja").write_text(CHAT_TEMPLATE + as_in_glm)
    rows = [{"id": "old", "prompt": "Well?", **row}, {"id": "new", "prompt": "hi"}]
    with monkeypatch.context() as earlier:
        earlier.setattr(ChatFormat, "render", lambda self, *arguments: self.template.render(*arguments[:3]))
        jobs.run(rows[:1], model__path=model)
    (then,) = (request.prompt for request in jobs.requests)
    as_format_2(jobs.out)
    expected = fresh(jobs, rows, model__path=model)
    assert (len(jobs.requests[0].prompt), jobs.requests[0].prompt != then) == (len(then), redone)
    jobs.run(model__path=model)
    assert (computed(jobs), jobs.bytes()) == ({"old", "new"} if redone else {"new"}, expected)


@pytest.mark.parametrize(("roles", "redone"), [(["system", "developer"], {"old"}), (["developer"], set())])
def test_a_developer_turn_that_stood_apart_from_the_system_turn_is_done_again(jobs, roles, redone):
    rows = [{"id": "old", "messages": [{"role": role, "content": "hi"} for role in (*roles, "user")]}, *prompts(1)]
    jobs.run(rows[:1])
    as_format_2(jobs.out)
    jobs.run(rows)
    assert computed(jobs) == redone | {"r0"}


def test_an_answer_that_ran_past_its_end_token_is_done_again(jobs, monkeypatch):
    rows = [{"id": "past", "prompt": "hi", "logit_bias": {END: 100}}, *prompts(2)]
    with monkeypatch.context() as earlier:
        earlier.setattr(Checkpoint, "end_tokens", (0,))
        jobs.run(rows[:2])
    as_format_2(jobs.out)
    jobs.run(rows)
    assert computed(jobs) == {"past", "r1"}


def test_a_job_that_took_the_braces_of_its_system_text_for_text_has_those_rows_done_again(jobs):
    rows = [{"id": "has it", "prompt": "hi", "tag": "12345"}, {"id": "lacks it", "prompt": "hi"}]
    jobs.run(rows, input__system="{tag}")
    as_format_2(jobs.out)
    jobs.run([*rows, {"id": "new", "prompt": "hi"}], input__system="{tag}")
    assert computed(jobs) == {"has it", "new"}


def test_a_job_that_took_keys_in_capitals_for_data_goes_on_with_them_honoured(jobs):
    shutil.copytree(older_jobs.STORED / "format-1/capitals", jobs.out)
    first = (jobs.out / "capitals.jsonl").read_text().splitlines()[0]
    manifest = json.loads((jobs.out / "job.json").read_text())
    digest = (jobs.out / "rows.digests").read_bytes()[:8]
    manifest |= {"rows": 1, "rows_sha256": hashlib.sha256(digest).hexdigest()}
    (jobs.out / "job.json").write_text(json.dumps(manifest))
    jobs.run([first], model__path=older_jobs.STORED / "format-1/model", sampling__regex="ok")
    assert [(result["id"], "input" in result) for result in jobs.results()] == [("a", False)] * 2


@pytest.mark.slow
def test_a_kill_at_any_moment_of_an_upgrade_mixes_nothing_and_costs_nothing(jobs):
    settings = stored(jobs, "parquet", more=True)
    old = jobs.bytes()
    with states_of(jobs.out) as states:
        jobs.run(**settings)
    expected = jobs.bytes()
    for state in states:
        restore(jobs.out, state)
        assert jobs.run(**settings).status == Status.DONE
        assert computed(jobs) <= {"padded", "new"}
        assert jobs.bytes() == expected
        assert old in (file.read_bytes() for file in jobs.out.rglob("results.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["appended", "reused", "finished"])
def test_a_later_fix_that_changes_one_token_of_one_prompt_has_that_row_done_again(jobs, monkeypatch, capsys, how):
    fit_text = PromptTokenizer.fit_text

    def faulty(self, text, *arguments):
        return fit_text(self, text._replace(parts=[part.replace("row 1", "row 7") for part in text.parts]), *arguments)

    with monkeypatch.context() as earlier:
        earlier.setattr(PromptTokenizer, "fit_text", faulty)
        jobs.run(prompts(3), sampling__n=2)
    rows = prompts(3 + (how == "appended"))
    expected = fresh(jobs, rows, sampling__n=2)
    if how == "finished":
        manifest = json.loads((jobs.out / "job.json").read_text())
        (jobs.out / "job.json").write_text(json.dumps(manifest | {"prompt_code": "another"}))
        jobs.run(sampling__n=2)
        assert not jobs.requests
        assert "2 of its results answer a prompt that has since been corrected" in capsys.readouterr().err
    out = jobs.folder / "other" if how == "reused" else jobs.out
    jobs.run(out=out, sampling__n=2, output__reuse=None if how == "appended" else jobs.out)
    assert (computed(jobs) - {"r3"}, jobs.bytes(out)) == ({"r1"}, expected)


def digest(truncated=False, **changes):
    request = replace(Request("a", [1, 2], SamplingParams(), noise_key="a"), **changes)
    return request_digest(Task(None, (), request, truncated))


def test_a_digest_tells_every_part_of_a_request_but_those_that_reuse_may_vary():
    thinking = Thinking("<", ">")
    parts = {"prompt": [1, 3], "noise_key": None, "continuation": [], "first_part": 1, "adapter": "x", "choices": [[1]]}
    parts |= {"dimensions": 2, "tiles": (Tile.of(np.zeros((1, 1, 3), np.uint8), (1, 1)),)}
    assert {key.name for key in fields(Request)} == {
        *parts,
        "sampling",
        "thinking",
        "id",
        "samples",
        "begun",
        "attempt",
    }
    others = [{name: value} for name, value in parts.items()] + [{"truncated": True}, {"thinking": thinking}]
    others += [{"thinking": replace(thinking, **{key.name: "?"})} for key in fields(Thinking)]
    changed = {"json_schema": {"type": "null"}, "logit_bias": {1: 2}}
    keys = [key.name for key in fields(SamplingParams) if key.name not in ("n", "max_tokens", "choice_floor")]
    others += [{"sampling": SamplingParams(choices=["a"], choice_floor=floor)} for floor in (0, 1e-4, 0.5)]
    others += [{"sampling": SamplingParams(**{key: changed.get(key, [7])})} for key in keys]
    assert len({digest(), *(digest(**other) for other in others)}) == len(others) + 1
    assert (
        digest(id="b", noise_key="b", samples=[1], sampling=SamplingParams(n=3, max_tokens=1, temperature=0))
        == digest()
    )


def test_a_digest_is_of_a_text_that_stored_jobs_depend_on():
    text = (
        '{"adapter":"x","choice_tokens":[[4]],"continuation":[3],"first_part":1,"own_seed":true,"prompt":[1,2],'
        '"sampling":{"logit_bias":[[5,1.0]],"temperature":1},'
        '"thinking":{"closing":">","gap":"\\n\\n","opening":"<","pause":"\\n"},"truncated":true}'
    )
    parts = {"adapter": "x", "choices": [[4]], "continuation": [3], "first_part": 1, "noise_key": None}
    sampling = SamplingParams(temperature=1.0, logit_bias={"5": 1})
    expected = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    assert f"{digest(True, **parts, sampling=sampling, thinking=Thinking('<', '>')):016x}" == expected


@pytest.mark.parametrize(("code", "tokenized"), [({}, 2 + 1), ({"prompt_code": "another"}, 6 + 1)])
def test_resuming_tokenizes_all_finished_rows_only_after_the_code_has_changed(jobs, monkeypatch, code, tokenized):
    jobs.run(prompts(6))
    (jobs.out / "job.json").write_text(json.dumps(json.loads((jobs.out / "job.json").read_text()) | code))
    fit_text, seen = PromptTokenizer.fit_text, set()
    monkeypatch.setattr("paddlewheel.runner.store.resume._ALWAYS_CHECKED", 2)
    monkeypatch.setattr(
        PromptTokenizer, "fit_text", lambda self, text, *rest: seen.update(text.parts) or fit_text(self, text, *rest)
    )
    jobs.run(prompts(7))
    assert (len(seen), computed(jobs)) == (tokenized, {"r6"})
