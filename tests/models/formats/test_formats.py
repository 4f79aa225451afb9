"""Quantized checkpoints give the answers of the floats that their own tools read back from them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.load import load_model
from paddlewheel.ops import Precision
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.ops.matrix import Matrix
from tests.checkpoints import FAMILIES, tiny_checkpoint
from tests.models.formats.tools import (
    FP8,
    LEFT_ALONE,
    NVFP4,
    W4,
    W4_ZEROS,
    W8,
    WRITERS,
    CompressedTensors,
    Fp8,
    Gptq,
    Mxfp4,
    every_linear,
    quantized_checkpoint,
)
from tests.models.oracle import (
    FLOAT32,
    assert_same_greedy_answers,
    new_backend,
    our_answers,
    transformers_answers,
    written_once,
)
from tests.models.test_published import wrap

pytestmark = pytest.mark.slow

PROMPTS, FORCED = [np.random.default_rng(n).integers(3, 267, n).tolist() for n in (2, 29)], np.full((2, 3), 9)
# Sizes that groups of 32 divide.
SIZES = {
    "t5": {"num_heads": 4},
    "deepseek_v3": {"q_lora_rank": 64},
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "qwen3_5_moe_text": {"shared_expert_intermediate_size": 64},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16},  # and AWQ packs eight outputs in a word
    "nemotron_h": {"mamba_num_heads": 8},
}


class Noting(CpuBackend):
    """Keeps what it is given to pack."""

    def __init__(self):
        super().__init__(threads=1)
        self.given = []

    def load_linear(self, weight, *rest):
        self.given.append(weight)
        return super().load_linear(weight, *rest)

    def load_gated(self, gate, up, *rest):
        self.given += [gate, up]
        return super().load_gated(gate, up, *rest)

    def load_experts(self, gate, up, down, *rest, **options):
        self.given += [*gate, *up, *down]
        return super().load_experts(gate, up, down, *rest, **options)

    def load_by_expert(self, weights, *rest):
        self.given += weights
        return super().load_by_expert(weights, *rest)


@written_once
def _write(folder, family, writer, config, **options):
    source = tiny_checkpoint(folder / "source", family, **SIZES.get(family, {}) | (config or {}))
    quantized_checkpoint(source, folder, writer, **options)


def written(tmp_path, family, writer, config=None, **options):
    """A quantized checkpoint, and the same weights in floats."""
    _write(tmp_path, family, writer, config, **options)
    return tmp_path / "quantized", tmp_path / "oracle"


def answers(folder, backend=None, precision=FLOAT32):
    return our_answers(Checkpoint.open(folder), backend or CpuBackend(threads=1), precision, PROMPTS, FORCED)


def assert_answers_as(quantized, oracle, backend=None):
    """test_families.py holds our answers from floats to transformers."""
    assert_same_greedy_answers(answers(quantized, backend), answers(oracle), 1e-4)


def quantized_share(folder):
    load_model(Checkpoint.open(folder), backend := Noting(), FLOAT32)
    sizes = np.array([np.prod(weight.shape) for weight in backend.given])
    return sizes[[isinstance(weight, Matrix) for weight in backend.given]].sum() / sizes.sum()


def rewrite(folder, change):
    """Replace the tensors by `change(tensors)`."""
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: values.clone() for name, values in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_answers_of_its_dequantized_model_in_transformers(tmp_path, name):
    quantized, oracle = written(tmp_path, "llama", WRITERS[name])
    expected = transformers_answers(oracle, PROMPTS, 3)
    for backend in (CpuBackend(threads=1), new_backend("portable")):
        ours = our_answers(Checkpoint.open(quantized), backend, FLOAT32, PROMPTS, expected.tokens)
        assert_same_greedy_answers(ours, expected, 2e-4)
    assert quantized_share(quantized) > 0.6


@pytest.mark.parametrize("name", ["gptq zeros, activation order", "compressed int4, zeros", "awq", "fp8 ragged blocks"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_moves_scales_with_their_rows(tmp_path, family, name):
    quantized, oracle = written(tmp_path, family, WRITERS[name])
    assert_answers_as(quantized, oracle)
    assert quantized_share(quantized) > 0.55


@pytest.mark.parametrize("name", ["awq", "gptq int8", "compressed int4, zeros, activation order"])
def test_matrices_may_be_larger_than_the_strips_in_which_they_are_rearranged(tmp_path, name):
    assert_answers_as(*written(tmp_path, "llama", WRITERS[name], {"intermediate_size": 608, "num_hidden_layers": 1}))


@pytest.mark.parametrize("family", ["t5", "deepseek_v3", "gemma4_text", "qwen3_5_moe_text", "glm4_moe", "gpt_oss"])
def test_parts_that_are_usually_fused_may_each_have_an_order_of_their_own(tmp_path, family):
    assert_answers_as(*written(tmp_path, family, Gptq(desc_act=True, shared_order=False)))


@pytest.mark.parametrize("dynamic", [{r"-:.*experts\.2\.": {}}, {r"+:.*experts\.\d\.up": {"bits": 8}}])
def test_the_experts_of_a_layer_may_differ(tmp_path, dynamic):
    quantized, oracle = written(tmp_path, "granitemoe", Gptq(dynamic=dynamic))
    assert_answers_as(quantized, oracle)
    assert np.isfinite(answers(quantized, precision=Precision("bfloat16", "int4")).logprobs).all()


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        ("gpt_oss", Mxfp4()),
        ("granitemoe", every_linear(*FP8)),
        ("gemma4_text", every_linear(*W4_ZEROS)),
        ("gemma4_text", Fp8()),
        ("gemma4_text", every_linear(*NVFP4)),
    ],
)
def test_experts_may_be_stacked(tmp_path, family, writer):
    quantized, oracle = written(tmp_path, family, writer, stacked=True)
    assert_answers_as(quantized, oracle)
    assert_answers_as(quantized, oracle, new_backend("portable"))
    assert quantized_share(quantized) > 0.5


@pytest.mark.parametrize(("family", "writer"), [("gpt_oss", Mxfp4()), ("llama", Fp8()), ("llama", every_linear(*W4))])
def test_transformers_reads_the_very_files_as_we_do(tmp_path, family, writer):
    quantized, _ = written(tmp_path, family, writer, stacked=True)
    expected = transformers_answers(quantized, PROMPTS, 3)
    ours = our_answers(Checkpoint.open(quantized), CpuBackend(threads=1), FLOAT32, PROMPTS, expected.tokens)
    assert_same_greedy_answers(ours, expected, 2e-4)


@pytest.mark.parametrize("family", ["deepseek_v3", "phi3", "t5"])
def test_nvfp4_is_rearranged_with_its_scales(tmp_path, family):
    assert_answers_as(*written(tmp_path, family, WRITERS["compressed nvfp4"]))


def test_nvfp4_with_an_odd_number_of_groups_is_widened(tmp_path):
    assert_answers_as(*written(tmp_path, "llama", WRITERS["compressed nvfp4"], {"intermediate_size": 80}))


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_heads_and_routers_may_be_quantized(tmp_path, tied):
    writer = CompressedTensors({"Embedding": W8, "Linear": W4})
    quantized, oracle = written(tmp_path, "granitemoe", writer, {"tie_word_embeddings": tied}, left_alone="^$")
    assert_answers_as(quantized, oracle)
    assert quantized_share(quantized) == 1


def test_a_quantized_head_is_used_beside_a_tied_embedding(tmp_path):
    folders = written(tmp_path, "llama", Gptq(), left_alone="embed_tokens")
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_answers_as(*folders)


def test_targets_name_the_modules_of_a_multimodal_checkpoint_as_it_does(tmp_path):
    source, prefix = tiny_checkpoint(tmp_path / "source", "gemma3_text"), "model.language_model."
    rewrite(source, lambda tensors: {name.replace("model.", prefix): values for name, values in tensors.items()})
    wrap(source)
    writer = CompressedTensors({"Linear": W4, rf"re:{prefix}layers\.1\.": W8})
    assert_answers_as(*quantized_checkpoint(source, tmp_path, writer))


def test_older_gptq_has_its_settings_apart_and_biases_of_zero(tmp_path):
    quantized, oracle = written(tmp_path, "llama", Gptq())
    config = json.loads((quantized / "config.json").read_text())
    del config["quantization_config"]
    (quantized / "config.json").write_text(json.dumps(config))
    (quantized / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))

    def older(tensors):
        biases = {name.replace("scales", "bias"): 0 * tensors[name][0] for name in tensors if name.endswith("scales")}
        return biases | {name: values for name, values in tensors.items() if not name.endswith("g_idx")}

    rewrite(quantized, older)
    assert_answers_as(quantized, oracle)


def redeclare(folder, change):
    """Replace the quantization_config by `change(quantization_config)`."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("stored", "declared"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_symmetric_gptq_may_declare_the_wrong_version(tmp_path, bits, stored, declared):
    quantized, oracle = written(tmp_path, "llama", Gptq(bits, checkpoint_format=stored))
    redeclare(quantized, lambda settings: settings | {"checkpoint_format": declared})
    assert_answers_as(quantized, oracle)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq", {"quant_method": "awq_marlin", "bits": 4, "group_size": 32, "version": "gemm"}),
        ("awq", {"quant_method": "awq", "w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("gptq", {"quant_method": "gptq_marlin", "bits": 4, "group_size": 32, "sym": True}),
    ],
)
def test_settings_may_be_spelled_for_vllm(tmp_path, name, settings):
    quantized, oracle = written(tmp_path, "llama", WRITERS[name])
    redeclare(quantized, lambda _: settings)
    assert_answers_as(quantized, oracle)


def test_an_index_of_groups_that_was_never_filled_means_no_order(tmp_path):
    quantized, oracle = written(tmp_path, "llama", Gptq())
    rewrite(quantized, lambda old: {name: 0 * old[name] if "g_idx" in name else old[name] for name in old})
    assert_answers_as(quantized, oracle)


@pytest.mark.parametrize("name", ["awq", "fp8 powers of two"])
def test_one_expert_may_have_scales_of_another_type(tmp_path, name):
    quantized, oracle = written(tmp_path, "granitemoe", WRITERS[name])

    def changed(tensors):
        odd = next(name for name in tensors if re.search(r"experts\.1\.up_proj.*scale", name))
        return tensors | {odd: tensors[odd].bfloat16() if tensors[odd].itemsize == 4 else tensors[odd].float()}

    rewrite(quantized, changed)
    assert_answers_as(quantized, oracle)


def test_a_zero_of_0_in_gptq_has_borrowed_from_its_neighbour(tmp_path):
    """GPTQModel makes the first version from the second by subtracting from whole words."""
    second, _ = written(tmp_path, "llama", Gptq(sym=False, checkpoint_format="gptq_v2"))
    rewrite(second, lambda old: {name: old[name] & ~0xF00 if "qzeros" in name else old[name] for name in old})
    expected = answers(second)
    rewrite(second, lambda old: {name: old[name] - 0x11111111 if "qzeros" in name else old[name] for name in old})
    redeclare(second, lambda settings: settings | {"checkpoint_format": "gptq"})
    assert_same_greedy_answers(answers(second), expected, 0)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_model_quantization_applies_to_the_matrices_left_in_floats(tmp_path, quantization):
    narrow, plain = Precision("bfloat16", quantization), Precision("bfloat16")
    for left_alone, same in ((LEFT_ALONE, False), ("^$", True)):
        quantized, _ = written(
            tmp_path, "llama", CompressedTensors({"Embedding": W8, "Linear": W4}), left_alone=left_alone
        )
        assert np.array_equal(*(answers(quantized, precision=each).logprobs for each in (narrow, plain))) == same


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Linux lists a process's maps")
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_loaded_model_holds_on_to_no_file(tmp_path, backend):
    quantized, _ = written(tmp_path, "granitemoe", every_linear(*FP8))
    model = load_model(Checkpoint.open(quantized), new_backend(backend), FLOAT32)
    assert model.max_length and str(quantized) not in Path("/proc/self/maps").read_text()
