"""However many ranks share a model, its results have one device's bytes."""

import hashlib
import json
from dataclasses import asdict

import pytest

from paddlewheel.ops.devices import open_device
from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import FAMILIES, tiny_checkpoint
from tests.runners import make_runner, random_prompt, request, run

ROWS = [
    request(number, random_prompt(20 + 9 * number, seed=number) * 2, max_tokens=12, logprobs=True, **sampling)
    for number, sampling in enumerate([{}, {"temperature": 0.9, "top_p": 0.9, "n": 2}, {"top_logprobs": 3}])
]


def result_hash(folder, ranks, speculation=None, **settings):
    runner = make_runner(folder, open_device("cpu", parallel=ranks), speculation, entropy=True, **settings)
    results = run(runner, ROWS)
    assert not any(result.error for result in results)
    assert bool(runner.statistics.accepted_tokens) == bool(speculation)
    return hashlib.sha256(json.dumps([asdict(result) for result in results]).encode()).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantization"),
    [("llama", None), ("granitemoe", None), ("qwen3_5_moe_text", None), ("llama", "int4"), ("gpt_oss", "int8")],
)
def test_one_to_four_ranks_give_one_hash_greedy_and_sampled_with_a_draft_model(family, quantization, tmp_path):
    folder = tiny_checkpoint(tmp_path, family)
    drafts = SpeculationSettings("cascade", models=[str(folder)], adaptive=False)
    hashes = {result_hash(folder, ranks, drafts, quantization=quantization) for ranks in (1, 2, 3, 4)}
    assert hashes == {result_hash(folder, 1, quantization=quantization)}


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "ministral3"])
def test_every_family_has_its_bytes_on_two_ranks_and_on_three(family, tmp_path):
    folder = tiny_checkpoint(tmp_path, family)
    assert len({result_hash(folder, ranks, moe_subbatch_rows=40) for ranks in (1, 2, 3)}) == 1


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("t5", "qwen3_5_text", "deepseek_v3"))]
)
def test_more_ranks_than_heads_repeat_them(family, tmp_path):
    folder = tiny_checkpoint(tmp_path, family, tie_word_embeddings=True)
    assert result_hash(folder, 5, cache_dtype="int8") == result_hash(folder, 1, cache_dtype="int8")
