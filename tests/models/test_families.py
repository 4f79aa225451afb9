"""Every family against transformers, on tiny random checkpoints that transformers writes."""

import json
from copy import deepcopy

import numpy as np
import pytest

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import Precision
from tests.checkpoints import (
    FAMILIES,
    FULL,
    GROWING_QUERIES,
    LINEAR,
    SLIDING,
    VARIATIONS,
    tiny_checkpoint,
    write_tokenizer,
)
from tests.models.oracle import (
    BACKENDS,
    FLOAT32,
    assert_same_greedy_answers,
    new_backend,
    our_answers,
    transformers_answers,
    written_once,
)

pytestmark = pytest.mark.slow

STEPS = 4
PROMPTS = [np.random.default_rng(length).integers(3, 267, length).tolist() for length in (1, 7, 45)]
DECODER = {
    "vocab_size": 275,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.01,  # large enough to show
}
T5 = {"vocab_size": 275, "d_model": 48, "d_kv": 16, "d_ff": 72, "num_heads": 2, "num_layers": 2}
T5 |= {"decoder_start_token_id": 5, "layer_norm_epsilon": 0.01, "relative_attention_max_distance": 20}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 1.5}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
ERNIE_MOE = {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
WINDOWS = {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 9}
GEMMA = WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 11}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "layer_types": [SLIDING, SLIDING, FULL]}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 275}
GEMMA4_SHARED = GEMMA4 | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
GEMMA4_SHARED |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 12, "use_double_wide_mlp": True}
GEMMA4_EQUAL = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
QWEN3_5 = {"head_dim": 16, "layer_types": [LINEAR, FULL, LINEAR], "linear_key_head_dim": 8, "linear_value_head_dim": 12}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5_MOE = QWEN3_5 | QWEN_MOE | {"shared_expert_intermediate_size": 20}
GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
LATENT = GROUPED | {"num_key_value_heads": 6, "kv_lora_rank": 24, "q_lora_rank": 20}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
GRANITE4 = GRANITE | {"layer_types": [LINEAR, FULL, LINEAR], "shared_intermediate_size": 40, "num_local_experts": 5}
GRANITE4 |= {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16, "position_embedding_type": "nope"}
NEMOTRON = {"hybrid_override_pattern": "M*EM--", "head_dim": 16, "chunk_size": 16, "routed_scaling_factor": 2.5}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 3, "ssm_state_size": 10, "n_routed_experts": 6}
NEMOTRON |= {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 20}
LFM2 = {"layer_types": ["conv", FULL, "conv"]}
LONGROPE = {"short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 4.0, 9.0], "partial_rotary_factor": 0.75}


def by_kind(**full):
    sliding = {"rope_type": "default", "rope_theta": 50.0}
    return {"rope_parameters": {FULL: {"rope_theta": 300.0} | full, SLIDING: sliding}}


def rope(kind, **settings):
    return {"head_dim": 16, "rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **settings}}


VARIANTS = {
    "ernie4_5": {"head_dim": 16},
    "ernie4_5_moe": ERNIE_MOE,
    "ernie4_5_moe every other layer, none shared": ERNIE_MOE
    | {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "moe_layer_interval": 2, "moe_norm_min": 0.9},
    "ernie4_5_moe dense last layer, stacked": ERNIE_MOE | {"moe_layer_end_index": 1},
    "llama": {},
    "llama tied, biases, wide heads": {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 32},
    "llama gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "llama linear": rope("linear", factor=3.0),
    "llama llama3": rope("llama3", factor=8.0, **LLAMA3),
    "llama yarn": rope("yarn", **YARN),
    "llama yarn tuned": rope("yarn", **YARN, beta_fast=4, beta_slow=0.5, truncate=False, mscale=2, mscale_all_dim=1),
    "mistral": {"sliding_window": 9},
    "mistral no window": {"sliding_window": None},
    "qwen2": {},
    "qwen2 late windows": WINDOW,
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3 biases, late windows": WINDOW | {"head_dim": 16, "attention_bias": True},
    "qwen3_moe": QWEN_MOE | {"norm_topk_prob": True, "head_dim": 16, "mlp_only_layers": [1]},
    "qwen3_moe unnormalized, windows": QWEN_MOE | WINDOW | {"decoder_sparse_step": 2},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    "granitemoe stacked": GRANITE | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "smollm3": {"no_rope_layer_interval": 2},
    "smollm3 windows": {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 9},
    "olmo2": {},
    "olmo3": WINDOWS | by_kind(rope_type="yarn", **YARN),
    "phi3": {"sliding_window": 9},
    "phi3 longrope": {
        "original_max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 300.0} | LONGROPE,
    },
    "glm4_moe": GROUPED | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe one group, stacked": GROUPED | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | by_kind(rope_type="linear", factor=8.0),
    "gemma4_text": GEMMA4,
    "gemma4_text shared caches, layer inputs": GEMMA4_SHARED,
    "gemma4_text keys as values, cap": GEMMA4_EQUAL | by_kind(rope_type="proportional", partial_rotary_factor=0.5),
    "gemma4_text experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_unified_text": {key: value for key, value in GEMMA4_EQUAL.items() if "per_layer" not in key},
    "gpt_oss": WINDOWS
    | rope("yarn", **YARN, truncate=False)
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_text attention last, two taps": QWEN3_5
    | {"layer_types": [LINEAR, LINEAR, FULL], "linear_conv_kernel_dim": 2, "tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_moe_text stacked": QWEN3_5_MOE,
    "deepseek_v3": LATENT | {"rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 2.0} | YARN},
    "deepseek_v3 plain queries, halves, unnormalized": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    "mixtral": {"num_local_experts": 5},
    "ministral3": {"head_dim": 16, "rope_parameters": GROWING_QUERIES},
    "qwen3_next": QWEN3_5_MOE,
    "glm4_moe_lite": LATENT | {"n_group": 1, "topk_group": 1},
    "lfm2": LFM2 | {"block_multiple_of": 20, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": LFM2 | QWEN_MOE | {"num_dense_layers": 1, "routed_scaling_factor": 1.4},
    "granitemoehybrid": GRANITE4,
    "granitemoehybrid dense, rotated, two groups": GRANITE4
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_conv_bias": False},
    "nemotron_h": NEMOTRON,
    "nemotron_h latent, stacked": NEMOTRON | {"hybrid_override_pattern": "ME*M", "moe_latent_size": 16},
    "t5": {"feed_forward_proj": "relu", "relative_attention_num_buckets": 8},
    "t5 gated, deeper decoder": {
        "feed_forward_proj": "gated-gelu",
        "num_decoder_layers": 3,
        "tie_word_embeddings": False,
    },
}


_TOWER = {"hidden_size": 16, "intermediate_size": 16}
VISION = dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 48})
VISION["gemma3"] = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
VISION["mistral3"] = VISION["gemma3"] | {"head_dim": 8}
VISION["gemma4"] = VISION["gemma3"] | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
VISION["gemma4_unified"] = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}


@written_once
def write_with_transformers(folder, variant, wrapper=None):
    import torch
    import transformers

    family = variant.split()[0]
    settings = (T5 if family == "t5" else DECODER | {"pad_token_id": 0}) | deepcopy(VARIANTS[variant])
    config = transformers.AutoConfig.for_model(family, **settings)
    kind = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    if wrapper:
        towers = {"vision_config": VISION[wrapper], "tie_word_embeddings": config.tie_word_embeddings}
        config = transformers.AutoConfig.for_model(wrapper, text_config=config.to_dict(), **towers)
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config)
    torch.manual_seed(0)
    stored = {
        name: values
        for name, values in model.named_buffers()
        if name.endswith(("scalar", "correction_bias", "expert_bias"))
    }
    for name, values in (dict(model.named_parameters()) | stored).items():
        if "norm" in name or "scal" in name:  # as initialized, these change nothing, biases are 0 and attention flat
            values.data += 0.3 * torch.randn_like(values)
        else:
            values.data.normal_(-2 * name.endswith("A_log"), 0.1 if "correction" in name else 0.2)
    model.save_pretrained(folder, save_original_format="stacked" not in variant)
    write_tokenizer(folder)


@pytest.fixture(scope="module", params=VARIANTS)
def written(request, tmp_path_factory):
    folder = write_with_transformers(tmp_path_factory.mktemp("family"), request.param)
    return Checkpoint.open(folder), transformers_answers(folder, PROMPTS, STEPS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_family_gives_the_answers_of_transformers(written, backend):
    checkpoint, expected = written
    ours = our_answers(checkpoint, new_backend(backend), FLOAT32, PROMPTS, expected.tokens, moe_subbatch_rows=32)
    assert_same_greedy_answers(ours, expected, 2e-4)


# In int8 these two are 0.148 nats off on avx2, and 0.157 on generic. No other is beyond 0.11 on either.
INT8_LIMITS = {"qwen2 late windows": 0.2, "t5 gated, deeper decoder": 0.2}


@pytest.mark.parametrize("precision", [Precision("bfloat16"), Precision("bfloat16", "int8")], ids=["bfloat16", "int8"])
def test_each_family_stays_close_in_lower_precision(written, precision, request):
    checkpoint, expected = written
    ours = our_answers(checkpoint, new_backend("cpu"), precision, PROMPTS, expected.tokens)
    error = np.median(np.abs(ours.logprobs - expected.logprobs))  # one rounding can send a token to another expert
    print(f"median error {error:.1e}")
    assert error < (INT8_LIMITS.get(request.node.callspec.params["written"], 0.15) if precision.quantization else 0.05)


@pytest.mark.parametrize(
    ("wrapper", "variant"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text shared caches, layer inputs"),
        ("gemma4_unified", "gemma4_unified_text"),
        ("qwen3_5", "qwen3_5_text attention last, two taps"),
        ("qwen3_5_moe", "qwen3_5_moe_text stacked"),
        ("mistral3", "ministral3"),
        ("mistral3", "mistral no window"),
    ],
)
def test_a_multimodal_checkpoint_answers_text_as_it_does_in_transformers(tmp_path, wrapper, variant):
    expected = transformers_answers(write_with_transformers(tmp_path, variant, wrapper), PROMPTS, STEPS)
    ours = our_answers(Checkpoint.open(tmp_path), new_backend("portable"), FLOAT32, PROMPTS, expected.tokens)
    assert_same_greedy_answers(ours, expected, 2e-4)


def test_longrope_follows_the_models_context_and_not_the_sequence(tmp_path):
    """transformers uses the long factors only past the original context, so its short ones are made the same."""
    file = write_with_transformers(tmp_path, "phi3 longrope") / "config.json"
    checkpoint, config = Checkpoint.open(tmp_path), json.loads(file.read_text())
    config["rope_parameters"]["short_factor"] = LONGROPE["long_factor"]
    file.write_text(json.dumps(config))
    expected = transformers_answers(tmp_path, PROMPTS, STEPS)
    ours = our_answers(checkpoint, new_backend("portable"), FLOAT32, PROMPTS, expected.tokens, length=65)
    assert_same_greedy_answers(ours, expected, 2e-4)


@pytest.mark.parametrize("family", FAMILIES + VARIATIONS)
def test_the_checkpoints_that_other_tests_use_mean_the_same_to_transformers(tmp_path, family):
    expected = transformers_answers(tiny_checkpoint(tmp_path, family), PROMPTS, STEPS)
    ours = our_answers(Checkpoint.open(tmp_path), new_backend("portable"), FLOAT32, PROMPTS, expected.tokens)
    assert_same_greedy_answers(ours, expected, 2e-4)


@pytest.mark.parametrize(
    ("variant", "dropped", "added"),
    [
        (
            "llama llama3",
            "rope_parameters",
            {"rope_theta": 300, "rope_scaling": {"rope_type": "llama3", "factor": 8.0} | LLAMA3},
        ),
        ("llama yarn", "rope_parameters", {"rope_scaling": {"type": "yarn", "attention_factor": 0.7} | YARN}),
        ("llama", "rope_parameters", {"rope_theta": 50, "rope_scaling": None, "sliding_window": 9}),
        ("ernie4_5", "rope_parameters tie_word_embeddings rms_norm_eps", {}),
        ("qwen2", "layer_types", {"sliding_window": 9, "max_window_layers": 0, "use_sliding_window": False}),
        ("qwen2 late windows", "layer_types", {}),
        ("qwen2 late windows", "", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
        (
            "gemma3_text",
            "rope_parameters layer_types tie_word_embeddings hidden_activation",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2},
        ),
        ("gemma3_text", "rope_parameters", {"rope_theta": 90.0, "rope_local_base_freq": 20.0}),
        (
            "gemma4_text keys as values, cap",
            "per_layer_config rope_parameters",
            {"global_head_dim": 16, "num_global_key_value_heads": 1},
        ),
        ("gemma4_text", "per_layer_config layer_types", {"global_head_dim": 16, "num_global_key_value_heads": 1}),
        ("olmo3", "rope_parameters", {"rope_theta": 500_000, "rope_scaling": {"rope_type": "yarn"} | YARN}),
        (
            "phi3 longrope",
            "rope_parameters",
            {"rope_scaling": {"type": "su"} | LONGROPE, "original_max_position_embeddings": 50},
        ),
        ("qwen3_5_text", "layer_types", {"full_attention_interval": 2}),
        ("gpt_oss", "rope_parameters layer_types swiglu_limit attention_bias", {}),
        ("smollm3", "no_rope_layers rope_parameters layer_types tie_word_embeddings", {}),
        ("lfm2", "layer_types intermediate_size rope_parameters", {"full_attn_idxs": [1], "block_ff_dim": 72}),
        ("ministral3", "rope_parameters rms_norm_eps", {}),
        ("t5", "scale_decoder_outputs tie_word_embeddings num_decoder_layers", {}),
    ],
)
def test_older_spellings_of_a_config_mean_what_they_do_to_transformers(tmp_path, variant, dropped, added):
    file = write_with_transformers(tmp_path, variant) / "config.json"
    config = {key: value for key, value in json.loads(file.read_text()).items() if key not in dropped.split()}
    file.write_text(json.dumps(config | added))
    expected = transformers_answers(tmp_path, PROMPTS, STEPS)
    ours = our_answers(Checkpoint.open(tmp_path), new_backend("portable"), FLOAT32, PROMPTS, expected.tokens)
    assert_same_greedy_answers(ours, expected, 2e-4)


@pytest.mark.parametrize("precision", [FLOAT32, Precision("bfloat16"), Precision("bfloat16", "int8")], ids=str)
@pytest.mark.parametrize("variant", ["granitemoe", "ernie4_5_moe"])
def test_sub_batching_the_experts_changes_no_bit(tmp_path, variant, precision):
    checkpoint, backend = Checkpoint.open(write_with_transformers(tmp_path, variant)), new_backend("cpu")
    forced = np.full((len(PROMPTS), STEPS), 9)
    whole = our_answers(checkpoint, backend, precision, PROMPTS, forced, moe_subbatch_rows=1024)
    for rows in (1, 2, 7, 52):
        pieces = our_answers(checkpoint, backend, precision, PROMPTS, forced, moe_subbatch_rows=rows)
        assert [field.tobytes() for field in pieces] == [field.tobytes() for field in whole]


@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (8, 20), (64, 256), (32, 1024)])
@pytest.mark.parametrize("causal", [False, True])
def test_every_distance_falls_in_the_bucket_that_transformers_gives_it(buckets, reach, causal):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    from paddlewheel.models.layers.relative_bias import RelativeBias

    offsets = torch.arange(-2 * reach, 2 * reach)
    expected = T5Attention._relative_position_bucket(offsets, not causal, buckets, reach)
    table = RelativeBias(buckets, reach).table(np.arange(buckets)[:, None], causal)
    np.testing.assert_array_equal(table[0, offsets.clip(-reach, reach).numpy() + reach], expected)
