"""Checkpoints that declare their quantization outside `quantization_config`, or in a rarer spelling."""

import json

import pytest

from paddlewheel import LLM
from paddlewheel.ops import SetupError
from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import tiny_checkpoint
from tests.embedders import edit
from tests.heads import with_head
from tests.models.formats.test_formats import redeclare, written
from tests.models.formats.tools import WRITERS
from tests.models.test_hub import NAME, downloaded, hub  # noqa: F401
from tests.runners import random_prompt

MODELOPT = "hf_quant_config.json"


def answer(path, **settings):
    llm = LLM(str(path), device="cpu", threads=1, **settings)
    [line] = llm.generate([{"prompt_token_ids": random_prompt(9)}], max_tokens=3, logprobs=True)
    return line["token_ids"], line["logprobs"]


@pytest.mark.parametrize(
    ("file", "keys", "words"),
    [
        (MODELOPT, {"quantization": {"quant_algo": "W4A16_AWQ", "group_size": 128}}, f'{MODELOPT}.*"W4A16_AWQ"'),
        (MODELOPT, {"quant_algo": "NVFP4_SVD"}, f'{MODELOPT} has quant_algo = "NVFP4_SVD"'),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, 'quant_config.json has version = "GEMV"'),
        ("config.json", {"quantization": {"group_size": 64, "bits": 4}}, "quantization = .*MLX"),
    ],
)
def test_a_format_that_we_lack_is_refused_before_its_weights_are_downloaded(hub, file, keys, words):  # noqa: F811
    edit(hub.folder / file, **keys)
    with pytest.raises(SetupError, match=words):
        answer(NAME)
    assert "model.safetensors" not in downloaded(hub)


def test_a_head_in_a_format_that_we_lack_is_refused_before_its_weights_are_downloaded(hub, tmp_path):  # noqa: F811
    target, _ = with_head(tmp_path, "original")
    hub.folder = tmp_path / "head"
    edit(hub.folder / MODELOPT, quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(SetupError, match="W4A8_AWQ"):
        answer(target, speculation=SpeculationSettings("heads", models=[NAME]))
    assert "model.safetensors" not in downloaded(hub)


def test_modelopts_file_without_an_algorithm_means_floats(tmp_path):
    expected = answer(tiny_checkpoint(tmp_path))
    edit(tmp_path / MODELOPT, quantization={"quant_algo": None, "kv_cache_quant_algo": None})
    assert answer(tmp_path) == expected


@pytest.mark.slow
def test_awq_that_is_declared_only_in_its_own_file_is_read(tmp_path):
    quantized, _ = written(tmp_path, "llama", WRITERS["awq"])
    expected, config = answer(quantized), json.loads((quantized / "config.json").read_text())
    group = config.pop("quantization_config")["group_size"]
    (quantized / "config.json").write_text(json.dumps(config))
    edit(quantized / "quant_config.json", zero_point=True, q_group_size=group, w_bit=4, version="GEMM")
    assert answer(quantized) == expected


@pytest.mark.slow
def test_fp8_may_name_its_type_as_torch_does(tmp_path):
    quantized, _ = written(tmp_path, "llama", WRITERS["fp8 ragged blocks"])
    expected = answer(quantized)
    redeclare(quantized, lambda settings: settings | {"fmt": "float8_e4m3fn"})
    assert answer(quantized) == expected
