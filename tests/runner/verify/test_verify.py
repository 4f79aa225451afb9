"""`paddlewheel-verify` on folders that are right, edited, forged, moved, or of bits that cannot be computed here."""

import hashlib
import json
import re
import shutil
import zlib
from array import array
from pathlib import Path

import pydantic
import pytest

import paddlewheel
from paddlewheel.runner.job.job import run_job
from paddlewheel.runner.verify.compare import first_difference
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.embedders import classifier, cross_encoder, edit, embedder
from tests.jobs import prompts, read_lines, write_rows
from tests.older_jobs import STORED
from tests.runner.steps.tasks import LABELLING, THREE, cascade, topics
from tests.thinkers import thinker

AGREES, CANNOT_TELL, DIFFERS = 0, 2, 3
SAMPLED = {"sampling__temperature": 1.0, "sampling__n": 2, "sampling__logprobs": True}
SCHEMA = {"type": "object", "properties": {"b": {"enum": [1, 2]}, "a": {"type": "boolean"}}, "required": ["b", "a"]}
LONG = [{"topic": "in an inner row " * (n + 2), "label": "yes"} for n in range(5)]
QUESTIONS = {
    "kind": {"ask": "Is it {label}?", "choices": ["yes", "no"], "gold": "label"},
    "why": {"ask": "Why?", "n": 2, "temperature": 1.0},
}


def forge(folder, number, **fields):
    """Change a result, and every checksum that would show it."""
    lines = (folder / "results.jsonl").read_bytes().splitlines(keepends=True)
    lines[number] = json.dumps(json.loads(lines[number]) | fields, ensure_ascii=False).encode() + b"\n"
    (folder / "results.jsonl").write_bytes(b"".join(lines))
    (folder / "results.checks").write_bytes(array("I", map(zlib.crc32, lines)))
    edit(folder / "summary.json", results_sha256=hashlib.sha256(b"".join(lines)).hexdigest())


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (prompts(3), SAMPLED | {"sampling__top_logprobs": 2, "logging__entropy": True, "sampling__logit_bias": {7: 2}}),
        (
            [
                *prompts(2),
                "{bad",
                {"prompt": "a", "n": 3, "seed": 4, "temperature": 1},
                {"prompt": "a", "continuation": "b"},
            ],
            {},
        ),
        (topics(3), LABELLING | {"input__gold": "label", "output__messages": True}),
        (prompts(2), {"sampling__json_schema": SCHEMA, "output__columns": ["id", "a"], "sampling__max_tokens": 30}),
        (prompts(3), {"sampling__retries": 2, "output__extract": "(.)", "model__quantization": "int8"}),
        (prompts(9), SAMPLED | {"input__limit": 7, "input__sample": 5, "input__shard": "1/2"}),
        (LONG, SAMPLED | {"input__column": "topic", "input__chunk_tokens": 24, "input__shard": "0/2"}),
        (topics(4), LABELLING | {"input__sql": "SELECT upper(topic) AS topic FROM input WHERE label = 'no'"}),
        ([{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "n": 2}}], {}),
        ([], {"input__path": None, "input__prompt": "Well?"}),
    ],
)
def test_each_kind_of_job_agrees_under_other_speed_settings_and_a_forged_result_does_not(jobs, verify, rows, settings):
    jobs.run(rows, **settings)
    answered = sum("error" not in line for line in jobs.results())
    status, said = verify(jobs.out, "speculation=none", "scheduler.max_batch_size=2", "prefill.chunk_size=5")
    assert (status, f"{answered} results have the same bytes" in said, "not at hand" in said) == (AGREES, True, False)
    forge(jobs.out, 0, prompt_tokens=999)
    status, said = verify(jobs.out)
    assert (status, "Line 1 (id " in said, "prompt_tokens is 999 in the folder" in said) == (DIFFERS, True, True)


@pytest.mark.parametrize("make", [embedder, cross_encoder, classifier])
def test_embeddings_scores_and_labels_agree(jobs, verify, make):
    jobs.model = make(jobs.folder / "encoder")
    jobs.run(prompts(3) if make is not cross_encoder else [{"query": "a", "documents": ["in", "an", "inner"]}])
    assert "3 results have the same bytes" in verify(jobs.out)[1]
    jobs.input.unlink()
    assert verify(jobs.out)[0] == (AGREES if make is cross_encoder else CANNOT_TELL)  # a pair is in its result


@pytest.mark.parametrize("parse", [True, False])
def test_a_constraint_waits_for_the_thinking_just_as_it_did(jobs, verify, parse):
    jobs.model = thinker(jobs.folder / "thinker")
    jobs.run(prompts(2), sampling__regex="ok", output__parse=parse, output__columns=["id", "text"])
    assert verify(jobs.out)[0] == AGREES


def test_a_seed_picks_the_rows_and_only_those_are_computed(jobs, verify):
    jobs.run(prompts(6))
    for number in range(6):
        forge(jobs.out, number, text="forged")
    picks = [re.findall(r"Line (\d)", verify(jobs.out, "--rows", 2, "--seed", seed)[1]) for seed in (1, 1, 2)]
    assert picks[0] == picks[1] != picks[2] and len(picks[0]) == 2


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (
            lambda lines: [*lines[:5], lines[5].replace(b'"text": "', b'"text": "!'), *lines[6:]],
            'sample 0): text is "!',
        ),
        (
            lambda lines: [*lines[:5], lines[5][:20] + b"\xff\n", *lines[6:]],
            'Line 6 (id "r5", sample 0): it is no JSON',
        ),
        (lambda lines: [lines[1], lines[0], *lines[2:]], 'id is "r1" in the folder, and "r0" here'),
        (lambda lines: [line.replace(b"\n", b"\r\n") for line in lines], "its values are right"),
        (lambda lines: lines[:-1], "has 7 lines, and the job wrote 8"),
    ],
)
def test_an_edit_is_found_outside_the_sample(jobs, verify, change, told):
    jobs.run(prompts(8))
    (jobs.out / "results.jsonl").write_bytes(b"".join(change(jobs.bytes().splitlines(keepends=True))))
    status, said = verify(jobs.out, "--rows", 1, "--seed", 0)
    assert (status, told in said, "Agrees" in said) == (DIFFERS, True, False)


def test_an_answer_cannot_be_passed_off_as_a_failure(jobs, verify):
    jobs.run(prompts(2))
    forge(jobs.out, 1, error="line 2: no")
    assert verify(jobs.out)[0] == DIFFERS
    forge(jobs.out, 1, retry=True)
    status, said = verify(jobs.out)
    assert (status, "1 of those have an answer here" in said) == (CANNOT_TELL, True)


def test_a_rejection_excuses_nothing_in_a_job_without_validators(jobs, verify):
    jobs.run(topics(2), **LABELLING, input__gold="label")
    forge(jobs.out, 0, validation_error="no", correct=not jobs.results()[0]["correct"])
    assert verify(jobs.out)[0] == DIFFERS


def test_a_job_that_lacks_its_manifest_or_a_count_is_not_passed_over(jobs, verify):
    for name in "abc":
        jobs.run(prompts(1), out=jobs.folder / "sweep" / name)
    (jobs.folder / "sweep/b/job.json").unlink()
    summary = jobs.folder / "sweep/c/summary.json"
    summary.write_text(summary.read_text().replace('"samples"', '"other"'))
    status, said = verify(jobs.folder / "sweep")
    assert (status, "Agrees: 1. Cannot tell: 2." in said) == (CANNOT_TELL, True)


@pytest.mark.parametrize("key", ["input.template_file", "sampling.choices"])
def test_a_folder_cannot_have_a_file_of_settings_read(jobs, verify, key):
    jobs.run(prompts(1))
    (private := jobs.folder / "private.txt").write_text("my own words")
    settings = json.loads((jobs.out / "job.json").read_text())["settings"]
    edit(jobs.out / "job.json", settings=settings | {key: str(private)})
    assert "my own words" not in verify(jobs.out)[1]


def test_the_first_difference_is_named_by_its_path():
    assert first_difference({"a": [{"b": 1}]}, {"a": [{"b": 1}]}) is None
    assert first_difference({"a": [0, {"b": 1}]}, {"a": [0, {"b": 1.0}]}) == "a[1].b is 1 in the folder, and 1.0 here"
    assert first_difference({"a": [0]}, {"a": [0, 5]}) == "a[1] is absent in the folder, and 5 here"
    assert 'xy" in the folder, and "...x' in first_difference({"a": "x" * 99 + "y"}, {"a": "x" * 100})


def test_what_has_moved_with_the_folder_is_found_and_the_rest_is_asked_for(jobs, verify, tmp_path_factory):
    jobs.run(prompts(2), model__adapter=tiny_adapter(jobs.folder / "adapter", jobs.model))
    home = Path(shutil.move(jobs.folder, tmp_path_factory.mktemp("elsewhere") / "home"))
    assert verify(home / "out")[0] == AGREES
    given = []
    for key, name in (("model.path", "model"), ("model.adapter", "adapter"), ("input.path", "rows.jsonl")):
        moved = (home / name).rename(home / f"moved-{name}")
        status, said = verify(home / "out", *given)
        assert (status, f"Give {key}=" in said) == (CANNOT_TELL, True)
        given.append(f"{key}={moved}")
    assert verify(home / "out", *given)[0] == AGREES


def test_another_model_adapter_or_input_is_named_and_appended_rows_do_no_harm(jobs, verify):
    rows = [row | {"adapter": "a"} for row in prompts(3)]
    jobs.run(rows[:2], model__adapters={"a": tiny_adapter(jobs.folder / "a", jobs.model)})
    write_rows(jobs.input, rows)
    assert verify(jobs.out)[0] == AGREES
    others = {
        "The model was": f"model.path={tiny_checkpoint(jobs.folder / 'other', 'llama', seed=1)}",
        "model.adapters.a was": f"model.adapters.a={tiny_adapter(jobs.folder / 'b', jobs.model, seed=1)}",
        'line 2 (id "r2") has changed': f"input.path={write_rows(jobs.folder / 'other.jsonl', rows[::2])}",
    }
    for told, override in others.items():
        status, said = verify(jobs.out, override)
        assert (status, told in said) == (CANNOT_TELL, True)


def test_a_folder_may_stand_in_for_a_hub_model_but_proves_no_difference(jobs, verify):
    jobs.run(prompts(2))
    manifest = json.loads((jobs.out / "job.json").read_text())
    edit(jobs.out / "job.json", settings=manifest["settings"] | {"model.revision": "a" * 40})
    assert verify(jobs.out, f"model.path={jobs.model}")[0] == AGREES
    other = tiny_checkpoint(jobs.folder / "other", "llama", seed=1)
    status, said = verify(jobs.out, f"model.path={other}")
    assert (status, "The model was" in said) == (CANNOT_TELL, True)


@pytest.mark.parametrize(
    ("file", "keys", "told"),
    [
        ("job.json", {"arithmetic": [1]}, "arithmetic 1, and this one"),
        ("job.json", {"backends": ["cpu", "cpu/amx"]}, "mixed: it ran on cpu and cpu/amx"),
        ("job.json", {"backends": ["cpu/other"]}, "It ran on cpu/other, and this is cpu"),
        ("job.json", {"backends": ["other/device"]}, "It ran on other/device, and only that"),
        ("job.json", {"settings": {}}, "job.json is damaged"),
        ("job.json", {"format_version": 99}, "a later release"),
        ("summary.json", {"exact": False}, "not exact"),
        ("results.partial.jsonl", None, "not finished"),
        ("summary.json", None, "summary.json is missing or damaged"),
        ("requests.digests", None, "makes another request"),
    ],
)
def test_what_cannot_be_computed_here_is_named(jobs, verify, file, keys, told):
    jobs.run(prompts(1))
    edit(jobs.out / file, **keys) if keys else (jobs.out / file).write_bytes(b"")
    status, said = verify(jobs.out)
    assert (status, told in said) == (CANNOT_TELL, True)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_is_named(verify, version):
    status, said = verify(STORED / f"format-{version}/complete")
    assert (status, f"format {version} and arithmetic 1" in said) == (CANNOT_TELL, True)


@pytest.mark.parametrize(
    ("argument", "told"),
    [
        ("sampling.seed=1", "sampling.seed cannot be given"),
        ("input.pth=a", "Did you mean input.path?"),
        ("device=gpu", "Choose from auto, cpu"),
        ("scheduler.max_batch_size=many", "use a whole number"),
        ("other-folder", "is not KEY=VALUE"),
        ("--rows=0", "invalid count"),
    ],
)
def test_a_mistaken_argument_is_named(jobs, verify, argument, told):
    jobs.run(prompts(1))
    status, said = verify(jobs.out, argument)
    assert (status, told in said) == (CANNOT_TELL, True)


def test_the_folder_chooses_no_speed_setting(jobs, verify):
    jobs.run(prompts(1))
    manifest, planted = json.loads((jobs.out / "job.json").read_text()), {"cluster.kind": "unknown"}
    edit(jobs.out / "job.json", settings=manifest["settings"] | planted, origin=manifest["origin"] | planted)
    assert verify(jobs.out)[0] == AGREES


def test_a_folder_without_a_job_does_not_agree(tmp_path, verify):
    assert verify(tmp_path)[0] == verify(tmp_path / "absent")[0] == CANNOT_TELL


def test_rows_from_python_are_taken_from_the_results_and_validators_from_their_rejections(jobs, verify):
    class Pick(pydantic.BaseModel):
        pick: bool

        @pydantic.field_validator("pick")
        def only_true(cls, pick):
            assert pick
            return pick

    rows = [{"topic": f"topic {n}"} for n in range(12)]
    settings = {"template": "{topic}?", "json_schema": Pick, "temperature": 50.0, "retries": 1, "max_tokens": 40}
    paddlewheel.run(rows, jobs.out, model=jobs.model, device="cpu", threads=1, **settings)
    assert {"rejected_answers", "validation_error"} <= {name for line in jobs.results() for name in line}
    status, said = verify(jobs.out)
    assert (status, "12 results have the same bytes" in said, "not at hand" in said) == (AGREES, True, True)
    forge(jobs.out, 3, token_ids=[1])
    assert verify(jobs.out)[0] == DIFFERS


def test_a_url_is_neither_stored_nor_read_unasked(jobs, verify):
    import fsspec

    with fsspec.open(url := "memory://secret-path/rows.jsonl", "wb") as file:
        file.write(write_rows(jobs.input, prompts(2)).read_bytes())
    jobs.run(input__path=url)
    assert "secret-path" not in (jobs.out / "job.json").read_text()
    status, said = verify(jobs.out)
    assert (status, "a URL" in said) == (CANNOT_TELL, True)
    assert verify(jobs.out, f"input.path={url}")[0] == AGREES


def test_each_question_is_verified_and_so_is_their_joining(jobs, verify):
    jobs.run(topics(3), input__column="topic", questions=QUESTIONS)
    status, said = verify(jobs.out)
    assert (status, re.findall(r"(\d) results have", said), "not at hand" in said) == (AGREES, ["3", "6"], False)
    forge(jobs.out, 1, answers={})
    status, said = verify(jobs.out)
    assert (status, "not what its questions' results make" in said) == (DIFFERS, True)


def test_each_step_is_verified_and_a_moved_input_is_only_the_first_ones(jobs, verify):
    jobs.run(topics(3), steps=THREE)
    status, said = verify(jobs.out, f"input.path={jobs.input.rename(jobs.folder / 'moved.jsonl')}")
    assert (status, said.count("3 results have the same bytes"), said.count("not at hand")) == (AGREES, 3, 1)
    forge(jobs.out, 0, text="forged")
    status, said = verify(jobs.out)
    assert (status, "not that of its last step" in said) == (DIFFERS, True)


def test_steps_may_have_several_models_and_a_query(jobs, verify):
    jobs.larger = str(tiny_checkpoint(jobs.folder / "larger", "llama", seed=1))
    jobs.run(topics(3), steps=cascade(jobs, "id <> 'r0'"), **LABELLING)
    status, said = verify(jobs.out)
    assert (status, re.findall(r"(\d) results have", said), "ran no model" in said) == (AGREES, ["3", "2"], True)
    write_rows(jobs.out / "labels/results.jsonl", read_lines(jobs.out / "results.jsonl")[1:])
    assert verify(jobs.out)[0] == DIFFERS


@pytest.mark.slow
def test_every_job_of_a_sweep_is_verified_on_another_instruction_set(main, verify, monkeypatch):
    monkeypatch.setattr("paddlewheel.runner.sweep.process.run_apart", run_job)
    sweep = ("-m", "input.path=rows.jsonl", "output.dir=sweep", "sampling.temperature=0,1", "sampling.logprobs=true")
    assert main(*sweep, "device.isa=no_amx")[0] == 0
    status, said = verify(Path("sweep"), "device.isa=generic")
    assert (status, said.count("on cpu (generic)"), "Agrees: 2. Cannot tell: 0." in said) == (AGREES, 2, True)
