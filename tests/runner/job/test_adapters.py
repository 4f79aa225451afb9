import csv
import json
import shutil

import pytest

from paddlewheel.ops import SetupError
from paddlewheel.runner.api import LLM
from paddlewheel.runner.job.job import run_job
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.embedders import embedder
from tests.jobs import Jobs, read_lines
from tests.reruns import fresh
from tests.runners import make_runner


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


def test_rows_name_their_adapters_and_a_wrong_name_fails_only_its_row(jobs, tmp_path):
    adapters = {"a": tiny_adapter(tmp_path / "a", jobs.model), 7: tiny_adapter(tmp_path / "b", jobs.model, 1)}
    jobs.run([{"prompt": "the", "adapter": name} for name in ("a", 7, "", None, "c")], model__adapters=adapters)
    assert [request.adapter for request in jobs.requests] == [None, "a", "7"]  # the base's two rows are equal
    lines = read_lines(jobs.out / "results.jsonl")
    assert "model.adapters has" in lines[4]["error"]
    (alone,) = LLM(str(jobs.model), adapter=tmp_path / "a", device="cpu").generate("the", max_tokens=6)
    assert alone["token_ids"] == lines[0]["token_ids"] != lines[2]["token_ids"]


def test_without_adapters_the_field_is_data(jobs):
    jobs.run([{"prompt": "the", "adapter": "usb"}])
    (line,) = read_lines(jobs.out / "results.jsonl")
    assert line["input"] == {"adapter": "usb"} and "error" not in line


def test_a_batch_line_names_its_adapter_or_the_base_as_its_model(jobs, tmp_path):
    bodies = [{"model": name, "prompt": "the", "max_tokens": 2} for name in ("a", "owner/model", "mistyped")]
    rows = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)]
    jobs.run(rows, model__adapters={"a": tiny_adapter(tmp_path / "a", jobs.model)})
    assert [request.adapter for request in jobs.requests] == ["a", None]


def test_a_job_goes_on_with_a_moved_adapter_but_not_with_a_retrained_one(jobs, tmp_path, capsys):
    jobs.run([{"prompt": "the"}], model__adapter=tiny_adapter(tmp_path / "a", jobs.model))
    jobs.run([{"prompt": "the"}, {"prompt": "an"}], model__adapter=shutil.move(tmp_path / "a", tmp_path / "b"))
    assert len(jobs.requests) == 1
    jobs.run(model__adapter=tiny_adapter(tmp_path / "b", jobs.model, seed=1))
    assert "model.adapter was" in capsys.readouterr().err and not jobs.requests


@pytest.mark.slow
def test_only_the_answers_of_the_very_same_adapter_are_reused(jobs, tmp_path, capsys):
    adapters = {name: tiny_adapter(tmp_path / name, jobs.model, seed) for seed, name in enumerate("ab")}
    rows = [{"id": number, "prompt": f"the {number}", "adapter": name} for number, name in enumerate("aab")]
    settings = {"model__adapters": adapters, "sampling__logprobs": True}

    def computed(**more):
        jobs.run(rows, output__reuse=jobs.out, **settings | more)
        ids = sorted(request.id for request in jobs.requests)
        assert jobs.bytes() == fresh(jobs, **settings | more)
        return ids

    jobs.run(rows, **settings)
    rows[0]["adapter"], rows[1]["note"] = "b", "mere data"
    assert computed() == [0]
    tiny_adapter(tmp_path / "a", jobs.model, 0, lora_alpha=9)
    jobs.run(**settings)
    assert "model.adapters was" in capsys.readouterr().err and not jobs.requests
    assert computed() == [0, 1, 2]
    assert computed(model__adapters={"a": adapters["b"], "b": adapters["a"]}) == [0, 1, 2]


@pytest.mark.slow
def test_a_sweep_gives_each_adapter_one_hash_on_any_number_of_ranks(main, tmp_path, monkeypatch):
    monkeypatch.setattr("paddlewheel.runner.sweep.process.run_apart", run_job)
    tiny_adapter(tmp_path / "runs/a", tmp_path / "model")
    status, _, _ = main(
        "-m", "input.path=rows.jsonl", "output.dir=s", "model.adapter=null,runs/a", "device.parallel=1,2"
    )
    with (tmp_path / "s/sweep.csv").open(encoding="utf-8-sig") as table:
        base, base_on_two, own, own_on_two = (
            read_lines(tmp_path / "s" / it["folder"] / "results.jsonl") for it in csv.DictReader(table)
        )
    assert status == 0 and base == base_on_two != own == own_on_two


def test_an_embedding_model_refuses_an_adapter_by_name(jobs, tmp_path):
    adapter = tiny_adapter(tmp_path / "a", jobs.model)
    outcome = jobs.run([{"prompt": "the"}], model__path=embedder(tmp_path / "e", "llama"), model__adapter=adapter)
    assert "model.adapter is set" in outcome.error and "embedding model" in outcome.error


@pytest.mark.parametrize(
    ("family", "made", "named"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"bias": "all"}, "bias"),
        ("llama", {"peft_type": "IA3"}, "peft_type"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ("llama", {"use_next_years_method": True}, "use_next_years_method"),
        ("llama", {"r": 5}, "of shape"),
        ("llama", {"target_modules": ["q_proj"]}, "does not target"),
        ("llama", {"target_modules": "("}, "regular expressions"),
        ("llama", {"targets": "q_proj", "saves": "up_proj"}, "modules_to_save"),
        ("gemma3_text", {"saves": "q_norm"}, "Give it as model.adapter"),
        ("glm4_moe", {"targets": "q_proj", "saves": r"mlp\.gate$"}, "modules_to_save"),
        ("deepseek_v3", {"targets": "kv_b_proj"}, "kv_b_proj"),
    ],
)
def test_what_is_beyond_plain_lora_is_refused_by_name(tmp_path, family, made, named):
    model = tiny_checkpoint(tmp_path / "model", family)
    with pytest.raises(SetupError, match=named):
        make_runner(model, adapters={"a": tiny_adapter(tmp_path / "a", model, **made)})


def test_an_adapter_of_a_deeper_model_is_refused(jobs, tmp_path):
    adapter = tiny_adapter(tmp_path / "a", tiny_checkpoint(tmp_path / "deep", num_hidden_layers=3))
    with pytest.raises(SetupError, match=r"lacks, or cannot adapt: model\.layers\.2"):
        make_runner(jobs.model, adapter=adapter)


def test_a_dry_run_reads_the_adapters_configuration(jobs, tmp_path, capsys):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    jobs.run([{"prompt": "the"}], model__adapter=tmp_path / "a", dry_run=True)
    assert "Pickled" in capsys.readouterr().err


@pytest.mark.slow
def test_vllms_lora_requests_choose_an_adapter_for_each_prompt(jobs, tmp_path):
    from paddlewheel import vllm
    from paddlewheel.vllm.lora.request import LoRARequest

    path, greedy = tiny_adapter(tmp_path / "a", jobs.model), vllm.SamplingParams(temperature=0, max_tokens=6)
    llm, lora = vllm.LLM(str(jobs.model), enable_lora=True), LoRARequest("a", 1, path)
    adapted, base = llm.generate(["in an inner row"] * 2, greedy, lora_request=[lora, None], use_tqdm=False)
    (alone,) = LLM(str(jobs.model), adapter=path).generate("in an inner row", max_tokens=6, chat=False)
    assert alone["token_ids"] == list(adapted.outputs[0].token_ids) != list(base.outputs[0].token_ids)
    assert adapted.lora_request is lora
