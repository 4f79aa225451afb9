"""What is particular to Mamba-2, LFM2 and Ministral 3, beyond the comparisons in test_families.py."""

import json
import re

import numpy as np
import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.layers.caches import Caches
from paddlewheel.ops import Precision, ScanShape, SetupError
from paddlewheel.ops.device_info import DeviceInfo
from tests.checkpoints import tiny_checkpoint
from tests.runners import make_runner, random_prompt, request, run


def with_keys(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return folder


def answers(folder, **settings):
    asked = {"max_tokens": 8, "ignore_eos": True, "logprobs": True}
    rows = [request(n, random_prompt(35) + random_prompt(3, n + 1), **asked) for n in range(3)]
    return [(result.token_ids, result.logprobs) for result in run(make_runner(folder, **settings), rows)]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("granitemoehybrid", "time_step_limit", [0.001, 0.1]),
        ("granitemoehybrid", "mamba_proj_bias", True),
        ("granitemoehybrid", "mamba_n_groups", 3),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "layer_types", ["mamba", "conv"]),
        ("nemotron_h", "hybrid_override_pattern", "M*E-X"),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "use_bias", True),
        ("lfm2", "conv_bias", True),
        ("lfm2", "conv_L_cache", 1),
        ("glm4_moe_lite", "mlp_layer_types", ["sparse", "dense"]),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(tmp_path, family, key, value):
    with pytest.raises(SetupError, match=re.escape(f"{key} = {json.dumps(value)}")):
        Checkpoint.open(with_keys(tiny_checkpoint(tmp_path, family), **{key: value}))


@pytest.mark.parametrize(
    ("family", "keys"),
    [("nemotron_h", {"hybrid_override_pattern": "M-M"}), ("lfm2", {"layer_types": ["conv", "conv"]})],
)
def test_a_model_without_any_attention_gives_the_same_bits_alone_and_in_company(tmp_path, family, keys):
    folder = tiny_checkpoint(tmp_path, family, **keys)
    assert answers(folder, chunk_size=7) == answers(folder, max_batch_size=1, prefix=False)


def test_gpus_that_share_one_mamba_group_each_hold_their_own_heads_state():
    class Ranks:
        info = DeviceInfo("cuda", ranks=4, memories=4)

    caches = Caches(Ranks(), Precision(), [ScanShape(1, 128, 48, 64, 4, "mamba")], 16)
    assert caches.groups.recurrent == 4 * (12 * 128 * 64 + 3 * (12 * 64 + 2 * 128))


def test_ministrals_answers_do_not_depend_on_whether_the_context_reaches_a_larger_query_scale(tmp_path):
    rope = {"original_max_position_embeddings": 48, "llama_4_scaling_beta": 0.4}
    folder = tiny_checkpoint(tmp_path, "ministral3", rope_parameters=rope)
    assert answers(folder, max_length=48) == answers(folder, max_length=128)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mistral3", "ministral3"])
def test_ministral_runs_from_fp8_files_as_mistral_names_them(tmp_path, model_type):
    """A matrix has one scale in bfloat16, beside one for activations. The oracle is those weights in float32."""
    import torch
    from safetensors.torch import load_file, save_file

    floats, codes = (tiny_checkpoint(tmp_path / name, "ministral3") for name in ("floats", "codes"))
    tensors, stored = load_file(floats / "model.safetensors"), {}
    for name, values in tensors.items():
        if name.endswith("_proj.weight"):
            scale = (values.abs().max() / 440).bfloat16()
            values = (values / scale).to(torch.float8_e4m3fn)
            tensors[name] = values.float() * scale.float()
            stored |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale.clone()}
        stored[name] = values
    save_file(tensors, floats / "model.safetensors")
    stored = {f"language_model.{name}": values for name, values in stored.items()}
    stored |= {name: torch.ones(2) for name in ("vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight")}
    save_file(stored, codes / "model.safetensors")
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    text = json.loads((floats / "config.json").read_text())
    (codes / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    ours, expected = (
        answers(with_keys(codes, quantization_config=fp8), dtype="float32"),
        answers(floats, dtype="float32"),
    )
    np.testing.assert_allclose(ours, expected, atol=1e-4)
