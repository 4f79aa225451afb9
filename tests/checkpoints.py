"""Tiny random checkpoints, written in milliseconds and without torch.

Ids 0 to 2 are special, the next 256 are bytes, and a few more are merges. The embedding has further rows, which no
token uses.
"""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tensors import decoder_shapes, t5_shapes

PUBLISHED = Path(__file__).parents[2] / "shared" / "published"  # real configs and templates, where they are at hand
PAD, START, END = 0, 1, 2
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("e", "r"), ("a", "n"), ("Ġ", "a"), ("o", "n")]
VOCABULARY = len(SPECIAL_TOKENS) + 256 + len(MERGES)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_SHARED = {"vocab_size": 272, "pad_token_id": PAD, "eos_token_id": END, "tie_word_embeddings": False}
_LLAMA = _SHARED | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": START,
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_WINDOWS = _LLAMA | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 24}
_GEMMA = _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 12}
_QWEN3_5 = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
GROWING_QUERIES = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0}
GROWING_QUERIES |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.4}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
_GROUPED = _EXPERTS | {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_d_conv": 4}
_CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 24},
    "granitemoe": _LLAMA
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32, "attention_multiplier": 0.25},
    "smollm3": _LLAMA | {"no_rope_layers": [1, 0]},
    "olmo2": _LLAMA,
    "olmo3": _WINDOWS,
    "phi3": _LLAMA | {"partial_rotary_factor": 0.75},
    "glm4_moe": _LLAMA | _GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0},
    "gemma3_text": _GEMMA,
    "gemma4_text": _WINDOWS
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 272,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 8.0,
    },
    "gpt_oss": _WINDOWS
    | {
        "head_dim": 16,
        "attention_bias": True,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 32,
        "swiglu_limit": 1.5,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 48},
    "deepseek_v3": _LLAMA
    | _GROUPED
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
    },
    "granitemoehybrid": _LLAMA
    | _MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "attention_multiplier": 0.25,
        "residual_multiplier": 0.7,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "shared_intermediate_size": 64,
    },
    "nemotron_h": _LLAMA
    | _EXPERTS
    | {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M*E-M",
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "conv_kernel": 4,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 64,
    },
    "lfm2": _LLAMA | {"layer_types": ["conv", FULL], "block_auto_adjust_ff_dim": False, "conv_L_cache": 3},
    "t5": _SHARED
    | {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_heads": 3,
        "num_layers": 2,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": PAD,
    },
}
FAMILIES = list(_CONFIGS)
# These only recombine the layers of `FAMILIES`, and so are left out of the widest grids of tests.
_VARIATIONS = {
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "ministral3": _LLAMA | {"head_dim": 16, "rope_parameters": GROWING_QUERIES},
    "qwen3_next": _CONFIGS["qwen3_5_moe_text"],
    "glm4_moe_lite": _CONFIGS["deepseek_v3"],
    "lfm2_moe": _CONFIGS["lfm2"] | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
}
VARIATIONS = list(_VARIATIONS)


def tiny_checkpoint(folder, family="llama", seed=0, **config) -> Path:
    """Write a checkpoint of one of `FAMILIES` or `VARIATIONS`. `config` overrides keys of its config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | (_CONFIGS | _VARIATIONS)[family] | config
    shapes = t5_shapes(config) if family == "t5" else decoder_shapes(config)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = next(iter(shapes.values()))
    random = np.random.default_rng(seed)
    save_file({name: _values(random, name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, encoder_decoder=family == "t5")
    return folder


def write_tokenizer(folder, encoder_decoder=False):
    """A byte-level tokenizer. Like T5's, an encoder-decoder's appends the end token and has no chat template."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    tokens = SPECIAL_TOKENS + letters + ["".join(pair) for pair in MERGES]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    ended = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "<|end|>", "type_id": 0}}]
    append_end = {
        "type": "TemplateProcessing",
        "single": ended,
        "pair": [*ended, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<|end|>": {"id": "<|end|>", "ids": [END], "tokens": ["<|end|>"]}},
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token} | flags for number, token in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": byte_level,
        "post_processor": append_end if encoder_decoder else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": MERGES},
    }
    settings = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    if not encoder_decoder:
        settings["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _values(random, name, shape):
    """Scaled so that activations stay near 1 and the next token depends on the context."""
    noise = random.standard_normal(shape, np.float32)
    if name.endswith("A_log"):
        return noise - 3  # a state that lasts for tens of tokens
    if name.endswith(("bias", "sinks")):
        return 0.2 * noise
    if len(shape) == 1:
        return 1 + 0.1 * noise
    gain = 2 if name == "lm_head.weight" else 0.4 if name.endswith(".q.weight") else 1  # T5 does not scale its scores
    return noise * (gain / math.sqrt(shape[-1]))
