"""ModelOpt's own exports give the answers of the floats that it reads back from them."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.ops.devices import open_device
from tests.adapters import tiny_adapter
from tests.models.formats.modelopt_exports import EXPORTS
from tests.models.formats.test_formats import PROMPTS, answers, quantized_share, rewrite
from tests.models.oracle import FLOAT32, assert_same_greedy_answers, new_backend, our_answers, transformers_answers
from tests.runners import cpu_backend, make_runner, random_prompt, request, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("modelopt"), reason="needs nvidia-modelopt")]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    command = [sys.executable, "-m", "tests.models.formats.modelopt_exports", folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3], env=os.environ | {"OMP_NUM_THREADS": "1"})
    return folder


@pytest.mark.parametrize("algorithm", EXPORTS)
def test_each_algorithm_gives_the_answers_of_its_dequantized_model_in_transformers(exports, algorithm):
    quantized, expected = (
        exports / algorithm / "quantized",
        transformers_answers(exports / algorithm / "oracle", PROMPTS, 3),
    )
    for backend in (cpu_backend(), new_backend("portable")):
        ours = our_answers(Checkpoint.open(quantized), backend, FLOAT32, PROMPTS, expected.tokens)
        assert_same_greedy_answers(ours, expected, 2e-4)
    assert quantized_share(quantized) > 0.6


@pytest.mark.parametrize("left_out", ["hf_quant_config.json", "quantization_config"])
def test_either_declaration_is_enough(exports, tmp_path, left_out):
    folder = shutil.copytree(exports / "MIXED_PRECISION/quantized", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    if not config.pop(left_out, None):
        (folder / left_out).unlink()
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_greedy_answers(answers(folder), answers(exports / "MIXED_PRECISION/quantized"), 0)


def test_floats_with_only_a_calibrated_cache_run_as_floats(exports, tmp_path):
    folder = shutil.copytree(exports / "NVFP4/source", tmp_path / "model")
    rewrite(folder, lambda old: old | {"model.layers.0.self_attn.k_proj.k_scale": old["model.norm.weight"][0]})
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_same_greedy_answers(answers(folder), answers(exports / "NVFP4/source"), 0)


@pytest.mark.parametrize(
    ("algorithm", "tensor"), [("NVFP4", "weight_scale_2"), ("NVFP4", "weight_scale"), ("FP8", "weight_scale")]
)
def test_a_missing_scale_is_named(exports, tmp_path, algorithm, tensor):
    folder, name = (
        shutil.copytree(exports / algorithm / "quantized", tmp_path / "model"),
        f"1.self_attn.v_proj.{tensor}",
    )
    rewrite(folder, lambda old: {key: values for key, values in old.items() if not key.endswith(name)})
    with pytest.raises(SetupError, match=rf"lacks the tensor model\.layers\.{name}\."):
        answers(folder)


def test_an_adapter_on_nvfp4_experts_answers_as_on_their_floats_and_alike_on_any_ranks(exports, tmp_path):
    adapter = tiny_adapter(tmp_path, exports / "NVFP4/source")
    asked = [request("a", random_prompt(19), max_tokens=4, ignore_eos=True, logprobs=True)]

    def logprobs(kind, backend=None, **settings):
        runner = make_runner(exports / "NVFP4" / kind, backend, adapter=adapter, max_length=32, **settings)
        return run(runner, asked)[0].logprobs

    assert logprobs("quantized", dtype="float32") == pytest.approx(logprobs("oracle", dtype="float32"), abs=2e-4)
    assert logprobs("quantized") == logprobs("quantized", open_device("cpu", threads=2, parallel=2), chunk_size=16)
