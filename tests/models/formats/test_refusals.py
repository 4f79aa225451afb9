"""What cannot be run right is refused by name: from config.json if that shows it, and otherwise by its tensor."""

import pytest
import torch

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.load import load_model
from paddlewheel.ops import SetupError
from paddlewheel.ops.cpu import CpuBackend
from tests.checkpoints import tiny_checkpoint
from tests.models.formats.test_formats import redeclare, rewrite, written
from tests.models.formats.tools import WRITERS, Fp8
from tests.models.oracle import FLOAT32

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
DOWN = "model.layers.1.mlp.down_proj"


def compressed(format="pack-quantized", targets=("Linear",), **weights):
    group = {"targets": targets, "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"quant_method": "bitsandbytes"},
            'quant_method = "bitsandbytes".*awq, compressed-tensors, fp8, gptq, modelopt',
        ),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ("gptq", "quantization_config.*JSON object"),
        (GPTQ | {"bits": 3}, "bits = 3.*4 or 8"),
        (GPTQ | {"group_size": 16}, "group_size = 16.*multiple of 32"),
        (GPTQ | {"group_size": "128"}, 'group_size = "128"'),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format.*marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype.*int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation.*hadamard"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, r"\+:\.\*mlp in dynamic.*bits = 2"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "dynamic.*not a regular expression"),
        (AWQ | {"version": "gemv"}, "version.*gemv"),
        (AWQ | {"quant_method": "awq_marlin", "version": "marlin"}, "version.*marlin"),
        ({"quant_method": "awq", "w_bit": 3}, "bits = 3"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits = 8.*of 4 bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt.*e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 8]}, "weight_block_size.*multiple of 32"),
        (compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group"), "group_size = 128"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, 'quant_algo = "NVFP4_AWQ".*NVFP4, '),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 32}, "group_size = 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W8A16"}}}, "lm_head.*W8A16"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), 'format = "dense"'),
        (compressed("mixed-precision", strategy="tensor_group"), "tensor_group"),
        (compressed(num_bits=2), "num_bits = 2"),
        (compressed(group_size=48), "group_size = 48"),
        (compressed(type="float", symmetric=False), "symmetric = false"),
        (compressed(targets="Linear"), "targets"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_before_any_weight_is_looked_for(tmp_path, settings, words):
    (tiny_checkpoint(tmp_path, quantization_config=settings) / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=words):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        ("compressed int4", "weight_scale", lambda old: old[:, :2], r"of shape \[64, 2\].*\[64, 3\]"),
        ("compressed int4", "weight_scale", lambda old: old.T, r"of shape \[3, 64\]"),
        ("compressed int4", "weight_scale", lambda old: old / 0, "with scales that are not finite"),
        ("compressed int4", "weight_scale", None, ""),
        ("compressed int4", "weight_packed", lambda old: old.float(), "as F32"),
        ("compressed int4", "weight_zero_point", lambda _: torch.ones(64, 3).char(), "with zero points.*symmetric"),
        ("compressed int4", "weight_global_scale", lambda _: torch.ones(1), ""),
        ("compressed int4, zeros", "weight_zero_point", None, ""),
        ("compressed int4 in bytes", "weight", lambda old: 2 * old, "with values that do not fit 4 bits"),
        ("compressed mxfp4", "weight_scale", lambda old: old | 255, "with scales that are not finite"),
        ("compressed nvfp4", "weight_global_scale", None, ""),
        ("compressed nvfp4", "weight_global_scale", lambda old: 0 * old, "with scales that are not finite"),
        ("compressed nvfp4", "weight_scale", lambda old: (old.float() * torch.nan).to(old.dtype), "with scales that"),
        ("compressed fp8", "weight_scale", lambda old: old[0], r"of shape \[1\]"),
        ("awq", "scales", lambda old: old[:1], r"of shape \[1, 64\]"),
        ("awq", "qzeros", None, ""),
        ("gptq", "g_idx", lambda old: old // 2, "with groups that do not each hold 32"),
        ("gptq zeros, activation order", "g_idx", None, ""),
        ("gptq", "qzeros", lambda old: old + 0x01010101, "with zeros that are not symmetric"),
        ("gptq", "bias", lambda _: torch.ones(64), ""),
        ("fp8 ragged blocks", "weight_scale_inv", lambda old: old[:, :1], r"of shape \[1, 1\].*\[1, 2\]"),
        ("fp8 ragged blocks", "weight_scale_inv", None, ""),
        ("fp8 ragged blocks", "weight", lambda old: old.float(), "as F32"),
    ],
)
@pytest.mark.slow
def test_a_tensor_that_does_not_fit_its_weights_is_named(tmp_path, name, tensor, change, words):
    def changed(tensors):
        old = tensors.pop(f"{DOWN}.{tensor}", None)
        return tensors | ({f"{DOWN}.{tensor}": change(old).contiguous()} if change else {})

    quantized, _ = written(tmp_path, "llama", WRITERS[name])
    rewrite(quantized, changed)
    with pytest.raises(SetupError, match=rf"{DOWN}.{tensor}\b.?{words}"):
        load_model(Checkpoint.open(quantized), CpuBackend(threads=1), FLOAT32)


@pytest.mark.slow
def test_a_quantized_matrix_that_no_target_names_is_refused(tmp_path):
    quantized, _ = written(tmp_path, "llama", WRITERS["compressed mixed"])
    (quantized / "config.json").write_text((quantized / "config.json").read_text().replace("Linear", "lm_head"))
    with pytest.raises(SetupError, match=r"q_proj.*no targets"):
        load_model(Checkpoint.open(quantized), CpuBackend(threads=1), FLOAT32)


@pytest.mark.slow
def test_a_quantized_stack_with_its_inputs_first_is_refused(tmp_path):
    quantized, _ = written(tmp_path, "gpt_oss", Fp8(), stacked=True)
    with pytest.raises(SetupError, match=r"gate_up_proj.*inputs first"):
        load_model(Checkpoint.open(quantized), CpuBackend(threads=1), FLOAT32)


@pytest.mark.slow
def test_the_command_runs_a_quantized_checkpoint_and_refuses_another_with_status_2(main, tmp_path):
    quantized, _ = written(tmp_path, "llama", WRITERS["awq"])
    assert main(f"model.path={quantized}", "input.path=rows.jsonl", tiny=False)[0] == 0
    redeclare(quantized, lambda settings: settings | {"version": "gemv"})
    status, _, screen = main(f"model.path={quantized}", "input.path=rows.jsonl", tiny=False)
    assert status == 2 and "gemv" in screen
