"""No kill and no change of a setting makes `output.reuse` give a stale answer."""

import random
import shutil
from dataclasses import fields, is_dataclass
from typing import Literal, get_args, get_origin, get_type_hints

import pytest

from paddlewheel.ops import SetupError
from paddlewheel.runner.settings.config import JobConfig
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.jobs import prompts, read_lines, write_rows
from tests.kills import restore, states_of
from tests.reruns import SAMPLED, edited, fresh, missing_tokens
from tests.thinkers import thinker


@pytest.mark.slow
def test_a_rerun_in_its_own_folder_killed_at_any_write_loses_nothing_and_revives_nothing(jobs):
    jobs.run(prompts(6), **SAMPLED)
    rows, changed = edited(prompts(6), 1)
    original, kept = jobs.bytes(), [result for result in jobs.results() if result["id"] not in changed]
    settings = SAMPLED | {"sampling__n": 3, "sampling__max_tokens": 9}
    expected = fresh(jobs, rows, **settings)
    final = jobs.results(jobs.folder / "fresh")
    with states_of(jobs.out) as states:
        jobs.run(output__reuse=jobs.out, **settings)
    assert len(states) > 20

    for state in states:
        restore(jobs.out, state)
        known = kept + [line for line in _journal(jobs.out) if line in final]
        summary = jobs.run(rows, output__reuse=jobs.out, **settings).summary
        assert jobs.bytes() == expected
        assert summary["generated_in_this_run"] <= missing_tokens(final, known) or _was_complete(state)
        restore(jobs.out, state)  # or the user thinks better of it
        jobs.run(prompts(6), output__reuse=jobs.out, **SAMPLED)
        assert jobs.bytes() == original


def _journal(folder):
    journal = folder / "results.partial.jsonl"
    lines = read_lines(journal) if journal.exists() else []
    return [{name: value for name, value in line.items() if name not in ("request", "check")} for line in lines]


def _was_complete(state):
    """Then the summary is that of the run that was killed."""
    files = {str(name): content for name, content in state}
    return (
        b'"continued": 0' not in files.get("summary.json", b'"continued": 0') and "results.partial.jsonl" not in files
    )


def _keys():
    """Each key of a job's config, with its type and its default, so that a new key is tested from its first day."""
    for section, kind in get_type_hints(JobConfig).items():
        if is_dataclass(kind) and section != "cluster":
            hints = get_type_hints(kind)
            yield from (
                (f"{section}__{key.name}", hints[key.name], key.default)
                for key in fields(kind)
                if key.metadata.get("key")
            )


def _values(hint, rng):
    """Values of a type, in the hope that one suits the key."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    by_type = {
        bool: [True, False],
        int: [rng.randint(3, 5), 32],
        float: [rng.uniform(0.3, 0.7)],
        str: ["tag", "{tag}"],
        list: [["a", "e"], [rng.randint(40, 99), *range(100, 200)]],
        dict: [{"style": "terse"}, {70: 9.0}],
    }
    return by_type.get(get_origin(hint) or hint) or [it for inner in get_args(hint) for it in _values(inner, rng)]


# For keys whose values cannot be guessed from their types.
_GIVEN = {
    "model__dtype": ["float32"],
    "model__quantization": ["int8"],
    "model__max_length": [40],
    "sampling__json_schema": [{"type": "integer"}],
    "cache__num_blocks": [64],
    "cache__dtype": ["int8"],
    "logging__level": ["ERROR"],
    "logging__entropy_of": ["model"],
    "output__columns": [["id", "text"]],
    "input__encoding": ["cp1252"],
    "input__format": ["text"],
    "input__sql": ["SELECT id, upper(prompt) AS prompt FROM input"],
    "input__shard": ["1/2"],
}
_OWN = ("model__revision", "input__prompt", "output__dir", "output__reuse", "output__overwrite")  # of these tests
_OWN += ("input__prompt_name",)  # which test_embedding.py tries, as only an embedding model takes it
_OWN += ("input__sheet", "input__query_column", "input__document_column")  # likewise, for a workbook and a reranker
_OWN += ("model__dimensions", "model__reranker", "input__image")  # likewise, for embedders and for a vision tower
_NEEDS = {"input__chunk_overlap": {"input__chunk_tokens": 12}}


@pytest.mark.slow
def test_whichever_one_setting_changes_the_results_are_those_of_a_fresh_job(jobs, monkeypatch):
    monkeypatch.chdir(jobs.folder)
    rng, old, jobs.model = random.Random(0), jobs.folder / "old", thinker(jobs.folder / "thinker")
    (jobs.model / "chat_template.jinja").write_text("{{ style }}{% for it in messages %}{{ it.content }}{% endfor %}")
    rows = [row | {"tag": f"é{row['id']}"} for row in [*prompts(5), {"id": "long", "prompt": "x" * 508}]]
    (jobs.folder / "tag").write_text("About {tag}")
    (jobs.folder / "template").mkdir()
    (jobs.folder / "template/chat_template.jinja").write_text("Other: {{ messages[0].content }}")
    given = _GIVEN | {
        "model__tokenizer": [jobs.folder / "template"],
        "model__adapter": [adapter := tiny_adapter(jobs.folder / "adapter", jobs.model)],
        "model__adapters": [{"a": adapter}],
        "model__path": [tiny_checkpoint(jobs.folder / "other", seed=1)],
        "input__path": [write_rows(jobs.folder / "other.jsonl", [row | {"prompt": "other"} for row in rows])],
    }
    base = SAMPLED | {"logging__entropy": True, "sampling__temperature": 0.9}
    jobs.run(rows, out=old, **base)
    drew_on_it, changed_results, untried = set(), set(), []
    for key, hint, default in (key for key in _keys() if key[0] not in _OWN):
        others = (value for value in given.get(key) or _values(hint, rng) if value != base.get(key, default))
        for settings in (base | _NEEDS.get(key, {}) | {key: value} for value in others):
            shutil.rmtree(jobs.out, ignore_errors=True)
            if summary := _summary(jobs, output__reuse=old, **settings):
                break
        else:
            untried.append(key)
            continue
        if summary["generated_in_this_run"] != summary["generated_tokens"] or summary["reused"]:
            drew_on_it.add(key)
            assert jobs.bytes() == fresh(jobs, **settings), key
        if jobs.bytes() != jobs.bytes(old):
            changed_results.add(key)
    assert not untried, "Give these keys a value in _GIVEN."
    assert {"sampling__n", "sampling__max_tokens", "cache__block_size", "input__gold"} <= drew_on_it
    assert {"sampling__seed", "logging__entropy_of", "input__template_args", "model__path"} <= changed_results


def _summary(jobs, **settings):
    """Empty if the settings are refused."""
    try:
        return jobs.run(**settings).summary
    except SetupError:
        return {}
