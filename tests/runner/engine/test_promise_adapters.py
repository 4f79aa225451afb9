from dataclasses import replace

import numpy as np
import pytest

from paddlewheel.ops.devices import open_device
from paddlewheel.runner.speculation import SpeculationSettings
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.runners import cpu_backend, make_runner, random_prompt, request, run

# One prompt for all, so that a block or a state that passed between adapters would show.
ASKED = request("a", random_prompt(20) * 2, max_tokens=8, ignore_eos=True, logprobs=True)
CASES = [("llama", None), ("llama", "int8"), ("llama", "int4"), ("qwen3_5_moe_text", "int4"), ("t5", None)]
CASES += [("glm4_moe", "int4")]


def adapters_for(folder, model):
    return {
        "wide": tiny_adapter(folder / "wide", model, 1, 20, r"(_proj|mlp\.gate|\.[qvo]|wi_0)$"),
        "queries": tiny_adapter(folder / "queries", model, 2, 3, r"(q_proj|\.q|experts\.[1-4]\.down_proj)$"),
        "saved": tiny_adapter(folder / "saved", model, 3, 8, r"(o_proj|\.o)$", "lm_head|^model.embed|layer_?norm"),
    }


def answers(runner, names):
    requests = [replace(ASKED, id=number, adapter=name) for number, name in enumerate(names)]
    return [repr((result.token_ids, result.logprobs)) for result in run(runner, requests)]  # as -0.0 == 0.0


@pytest.mark.parametrize(("family", "quantization"), CASES)
@pytest.mark.slow
def test_a_row_gets_its_adapters_own_bytes_in_any_company_and_at_any_speed(tmp_path, family, quantization):
    model = tiny_checkpoint(tmp_path / "model", family)
    adapters, common = adapters_for(tmp_path, model), {"quantization": quantization, "max_length": 64}
    alone = [answers(make_runner(model, adapter=path, **common), [None])[0] for path in (None, *adapters.values())]
    assert len(set(alone)) == len(alone)
    speeds = [
        {},
        {
            "max_batch_size": 3,
            "chunk_size": 16,
            "moe_subbatch_rows": 5,
            "backend": cpu_backend(2),
            "speculation": SpeculationSettings("suffix", adaptive=False),
        },
        {"speculation": SpeculationSettings("draft", adaptive=False, models=[str(model)])},
        {"backend": open_device("cpu", threads=2, parallel=3)},
    ]
    for speed in speeds:
        runner = make_runner(model, adapters=adapters, **common, **speed)
        assert answers(runner, [None, *adapters] * 2) == alone * 2
        assert bool(runner.statistics.drafted_tokens) == ("speculation" in speed)


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(it, marks=pytest.mark.slow) for it in ("gemma3_text", "qwen3_5_text", "t5"))]
)
def test_a_cached_prefix_serves_its_own_adapter_and_no_other(tmp_path, family):
    """One row after another, so that each finds the blocks, windows and states of all before it."""
    model = tiny_checkpoint(tmp_path / "model", family)
    common = {"adapters": adapters_for(tmp_path, model), "max_length": 64, "cache_dtype": "int8"}
    names, runner = [None, *common["adapters"]], make_runner(model, **common)
    expected = answers(make_runner(model, prefix=False, **common), names)
    assert [answers(runner, [name])[0] for name in names] == expected and not runner.statistics.cached_prompt_tokens
    assert [answers(runner, [name])[0] for name in names * 2] == expected * 2 and runner.statistics.cached_prompt_tokens


def test_the_gains_that_int4_moves_out_of_a_norm_reach_the_adapter(tmp_path, monkeypatch):
    """Doubling is exact, so gains of 2 must change nothing."""
    from paddlewheel.models.tensors.int4 import Int4

    model = tiny_checkpoint(tmp_path / "model")
    adapter, results = tiny_adapter(tmp_path / "lora", model), []
    for gain in (1.0, 2.0):
        monkeypatch.setattr(Int4, "gains", lambda self, part, width, gain=gain: np.full(width, gain))
        results += answers(make_runner(model, adapter=adapter, quantization="int4", max_length=64), [None])
    assert results[0] == results[1]
