"""Tiny random checkpoints, converted and quantized by llama.cpp, against their dequantized copies in transformers."""

import gguf
import pytest
from safetensors.numpy import load_file, save_file

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.checkpoints.gguf.architectures import ARCHITECTURES
from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import FULL, SLIDING, tiny_checkpoint
from tests.heads import with_head
from tests.models.gguf import tools
from tests.models.oracle import FLOAT32, assert_same_greedy_answers, new_backend, our_answers, transformers_answers
from tests.runner.engine.test_promise import lines
from tests.runners import cpu_backend, make_runner, random_prompt, request, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not tools.HAS_PEERS, reason=tools.NO_PEERS)]

PROMPTS = [random_prompt(45)]
_STATED = {"rms_norm_eps": 0.01, "rope_theta": 300.0}  # large and small enough to show
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
_LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _SCALED
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.3, 2.0] * 2, "long_factor": [1.5, 4.0, 9.0] * 2}
_MINISTRAL = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5} | _SCALED
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
_GRANITE4 = _GRANITE | {"mamba_expand": 2}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 64}
_NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}  # Granite 4 Micro
_GEMMA = {"query_pre_attn_scalar": 16, "tie_word_embeddings": True}
_GEMMA4 = {
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 300.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    }
}
_QWEN = {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}  # K-quants have blocks of 256
_FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")

# For each model: the tiny family that it is like, its class, its own keys, and the converter's options.
MODELS = {
    "llama": ("llama", "Llama", {"rope_scaling": _LLAMA3}),
    "llama biases, fused": ("llama", "Llama", {"attention_bias": True, "head_dim": 32}, *_FUSED),
    "llama wide": ("llama", "Llama", _WIDE | {"tie_word_embeddings": True}),
    "mistral": ("mistral", "Mistral", {"sliding_window": None} | _LINEAR),
    "mixtral": ("mixtral", "Mixtral", {"sliding_window": None}),
    "ministral3": ("llama", "Ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL | {"rope_theta": 300.0}}),
    "qwen2": ("llama", "Qwen2", {"attention_bias": True, "rope_scaling": {"rope_type": "yarn"} | _SCALED}),
    "qwen3": ("llama", "Qwen3", {"head_dim": 32}),
    "qwen3_moe": ("llama", "Qwen3Moe", _QWEN | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", "Qwen3Next", {"shared_expert_intermediate_size": 64}, "--no-mtp"),
    "qwen3_5_text": ("qwen3_5_text", "Qwen3_5", {"linear_num_value_heads": 6}),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        "Qwen3_5Moe",
        {"shared_expert_intermediate_size": 64},
        "--no-mtp",
        *_FUSED,
    ),
    "gemma2": ("gemma2", "Gemma2", _GEMMA | {"rope_theta": 10_000.0}),
    "gemma3_text": (
        "gemma3_text",
        "Gemma3",
        _GEMMA | {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL], "vocab_size": 267} | _LINEAR,
    ),
    "gemma4_text": ("gemma4_text", "Gemma4", _GEMMA4 | {"vocab_size": 267, "vocab_size_per_layer_input": 267}),
    "gpt_oss": (
        "gpt_oss",
        "GptOss",
        {"swiglu_limit": 7.0, "rope_parameters": {"rope_type": "yarn", "truncate": False} | _SCALED},
    ),
    "granite": ("llama", "Granite", _GRANITE | {"attention_multiplier": 0.2}),
    "granitemoe wide": (
        "granitemoe",
        "GraniteMoe",
        _GRANITE | _WIDE | {"num_local_experts": 3, "num_experts_per_tok": 2},
    ),
    "granitemoehybrid": ("granitemoehybrid", "GraniteMoeHybrid", _GRANITE4),
    "granitemoehybrid dense": ("granitemoehybrid", "GraniteMoeHybrid", _GRANITE4 | _DENSE),
    "granitemoehybrid without mamba": ("granitemoehybrid", "GraniteMoeHybrid", _GRANITE4 | _DENSE | _NO_MAMBA),
    "phi3": ("phi3", "Phi3", {"sliding_window": 24, "original_max_position_embeddings": 64, "rope_scaling": _LONGROPE}),
    "smollm3": ("smollm3", "SmolLM3", {}),
}
# llama.cpp's mixes of types, each with one that it must hold. In narrow models, Q4_K_M falls back on Q5_0 and Q8_0.
_MIXES = {
    **{mix: mix for mix in ("F16", "BF16", "Q4_0", "Q4_1", "Q5_1", "Q6_K", "Q2_K", "IQ4_NL", "IQ4_XS")},
    "Q3_K_M": "Q3_K",
    "Q4_K_M": "Q4_K",
    "Q5_K_M": "Q5_K",
}
FILES = [
    *((model, "Q4_K_M", "Q4_K" if "wide" in model else "Q5_0") for model in MODELS if model != "llama wide"),
    *(("llama wide", *pair) for pair in _MIXES.items()),
    ("gpt_oss", "MXFP4_MOE", "MXFP4"),
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder that has each model as `NAME/`, `NAME F32` and `NAME MIX`. One process makes them all."""
    root, calls = tmp_path_factory.mktemp("converted"), []
    for name, (like, kind, keys, *options) in MODELS.items():
        own = {"model_type": name.split()[0], "architectures": [f"{kind}ForCausalLM"]}
        folder = tiny_checkpoint(root / name, like, **_STATED | own | keys)
        if name == "qwen3_5_text":
            mtp = load_file(with_head(root / "mtp", name)[0] / "mtp.safetensors")
            save_file(load_file(folder / "model.safetensors") | mtp, folder / "model.safetensors")
        tools.with_distinct_weights(folder)
        calls.append(("convert", tools.LLAMA_SOURCE, root / name, root / f"{name} F32", *options))
    calls += [("quantize", root / f"{name} F32", mix, root / f"{name} {mix}") for name, mix, _ in FILES]
    tools.in_llama_cpp(*calls)
    return root


def test_every_architecture_is_among_the_models(made):
    read = (gguf.GGUFReader(made / f"{name} F32").fields["general.architecture"].contents() for name in MODELS)
    assert set(read) == set(ARCHITECTURES)


@pytest.mark.parametrize(("model", "mix", "type"), FILES)
def test_a_file_gives_the_answers_of_its_dequantized_model_in_transformers(made, model, mix, type, tmp_path):
    file = made / f"{model} {mix}"
    assert type in tools.types_in(file)
    floats = tools.dequantized(made / model, made / f"{model} F32", file, tmp_path / "floats")
    expected = transformers_answers(floats, PROMPTS, 2)
    ours = our_answers(Checkpoint.open(file), new_backend("cpu"), FLOAT32, PROMPTS, expected.tokens)
    assert_same_greedy_answers(ours, expected, 2e-4)


@pytest.mark.parametrize(("model", "mix"), [file[:2] for file in FILES])
def test_a_file_has_one_result_under_other_speed_settings(made, model, mix):
    file, asked = made / f"{model} {mix}", {"max_tokens": 5, "ignore_eos": True, "logprobs": True}
    rows = [request("greedy", random_prompt(30), **asked), request("drawn", random_prompt(3), temperature=1.0, **asked)]
    alone = run(make_runner(file, max_batch_size=1, prefix=False, max_length=64), rows)
    drafts = SpeculationSettings("draft", models=[str(file)], adaptive=False)
    runner = make_runner(file, cpu_backend(2), drafts, chunk_size=7, max_length=64)
    assert lines(run(runner, rows)) == lines(alone)
    assert runner.statistics.accepted_tokens


def test_a_files_mtp_layer_drafts_as_that_of_the_original_does(made):
    drafts = []
    for path in (made / "qwen3_5_text F32", made / "qwen3_5_text"):
        runner = make_runner(path, None, SpeculationSettings("heads", adaptive=False), max_length=128)
        run(runner, [request(0, random_prompt(9), max_tokens=60, ignore_eos=True, temperature=3.0)])
        drafts.append((runner.statistics.accepted_tokens, runner.statistics.steps))
    assert drafts[0] == drafts[1]
    assert drafts[0][0] > 10


def test_the_files_that_other_tests_write_have_the_converters_tensors(made, tmp_path):
    written, converted = tools.tiny_gguf(tmp_path / "ours", made / "mixtral"), made / "mixtral F32"
    ours, theirs = (
        {it.name: it.data.tobytes() for it in gguf.GGUFReader(file).tensors} for file in (written, converted)
    )
    assert ours == theirs
