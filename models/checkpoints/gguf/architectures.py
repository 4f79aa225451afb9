"""For each of llama.cpp's architectures, the config.json that a GGUF file's metadata stands for.

What the converter leaves out has the value that llama.cpp runs with.
"""

from collections.abc import Callable, Mapping
from math import sqrt
from typing import Any, TypeAlias

from ....ops import SetupError
from ...config import Config
from ...layers.attention import FULL, SLIDING
from .header import Header, Tensor
from .weights import View

Keys: TypeAlias = dict[str, Any]  # of config.json

_NO_LANGUAGE_MODEL = {  # by general.type
    "mmproj": "a vision tower (mmproj). Name the language model's file, which runs on text alone",
    "adapter": "a LoRA adapter. Name the model's file, and give the adapter in PEFT's format as model.adapter",
    "imatrix": "an importance matrix. Name a model's file",
}
_SCALING = "rope.scaling"
_HAS_ROPE = f"{_SCALING}.finetuned"  # which is what it means in Granite's files


class _Metadata(Config):
    """The keys of the file's own architecture, without that prefix, and its tensors."""

    def __init__(self, name: str, architecture: str, header: Header) -> None:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
        super().__init__(own, f"The {architecture} metadata of {name}")
        self.tensors: Mapping[str, Tensor] = header.tensors

    @property
    def layers(self) -> int:
        """Without those for multi-token prediction, which follow them."""
        return self.integer("block_count") - self.integer("nextn_predict_layers", 0, least=0)

    @property
    def head_dim(self) -> int:
        return self.integer("attention.key_length", self.width_of_a_head)

    @property
    def width_of_a_head(self) -> int:
        return self.integer("embedding_length") // self.integer("attention.head_count")

    def floats(self, tensor: str) -> list[float]:
        if tensor not in self.tensors or self.tensors[tensor].type != "F32":
            self.refuse(tensor, "It must be a tensor of F32. Convert the model again.")
        return View.of(self.tensors[tensor]).floats().tolist()

    def layer_types(self, key: str, marked: str) -> list[str] | None:
        """From a flag for each layer, if the file lists them."""
        flags = self.get(key)
        return [marked if flag else FULL for flag in flags[: self.layers]] if isinstance(flags, list) else None


def config_of(name: str, header: Header) -> Config:
    """Refuses a file that is no language model of a known architecture. The family checks the rest."""
    general = Config(header.metadata, f"The GGUF file {name}")
    kind = "mmproj" if general.get("general.architecture") == "clip" else str(general.get("general.type"))
    if kind in _NO_LANGUAGE_MODEL:
        raise SetupError(f"{name} holds {_NO_LANGUAGE_MODEL[kind]}.")
    if (architecture := str(general.get("general.architecture"))) not in ARCHITECTURES:
        general.refuse(
            "general.architecture",
            f"Use the model in Hugging Face's format, or a file with one of: {', '.join(ARCHITECTURES)}.",
        )
    for key in (key for key in general if ".hadamard." in key):
        general.refuse(key, "Use a file whose matrices are not rotated.")
    if "token_embd.weight" not in header.tensors:
        raise SetupError(f"{name} lacks the tensor token_embd.weight. Name a file that holds a whole model.")
    metadata = _Metadata(name, architecture, header)
    if metadata.get("pooling_type"):
        metadata.refuse("pooling_type", "Use an embedding model or a reranker in Hugging Face's format.")
    metadata.require("attention.causal", True)
    return Config(_common(metadata) | ARCHITECTURES[architecture](metadata), f"The configuration of {name}")


def _common(file: _Metadata) -> Keys:
    return {
        "vocab_size": file.tensors["token_embd.weight"].rows,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_hidden_layers": file.layers,
        "max_position_embeddings": file.integer("context_length"),
        "hidden_size": file.integer("embedding_length"),
        "intermediate_size": file.get("feed_forward_length") or file.get("expert_feed_forward_length"),
        "num_attention_heads": file.integer("attention.head_count"),
        "num_key_value_heads": max(file.integers("attention.head_count_kv"), default=None),  # or one for each layer
        "head_dim": file.head_dim,
        "attention_bias": any(f"blk.0.attn_{part}.bias" in file.tensors for part in ("q", "qkv")),
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "sliding_window": None,
        "rope_theta": file.number("rope.freq_base", 10_000),
        "partial_rotary_factor": _rotated_share(file),
        "rope_scaling": _rope_scaling(file),
    }


def _rotated_share(file: _Metadata) -> float:
    """Half an element more, so that a family's int(head_dim × share) cannot round down."""
    rotated = file.integer("rope.dimension_count", file.head_dim)
    return 1.0 if rotated == file.head_dim else (rotated + 0.5) / file.head_dim


def _rope_scaling(file: _Metadata) -> Keys | None:
    factor = file.get(f"{_SCALING}.factor") or file.get("rope.scale_linear") or 1
    kind = file.choice(f"{_SCALING}.type", ["none", "linear", "yarn", "longrope"], "linear")
    scales, length = kind != "none" and factor != 1, file.integer("context_length")
    original = {"original_max_position_embeddings": file.integer(f"{_SCALING}.original_context_length", length)}
    if "rope_factors_long.weight" in file.tensors:
        factors = {f"{which}_factor": file.floats(f"rope_factors_{which}.weight") for which in ("short", "long")}
        return {"rope_type": "longrope", "attention_factor": file.get(f"{_SCALING}.attn_factor")} | factors | original
    if "rope_freqs.weight" in file.tensors:  # Llama 3's, as a factor for each pair: LongRoPE with one set of factors
        if scales:
            file.refuse(f"{_SCALING}.factor", "Use a file that has either this or the tensor rope_freqs.")
        factors = dict.fromkeys(("short_factor", "long_factor"), file.floats("rope_freqs.weight"))
        return {"rope_type": "longrope", "attention_factor": 1, "original_max_position_embeddings": length} | factors
    if scales and kind == "yarn":
        tuning = {key: file.get(f"{_SCALING}.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")}
        return {"rope_type": "yarn", "factor": factor} | original | tuning
    return {"rope_type": kind, "factor": factor} if scales else None


def _experts(file: _Metadata) -> Keys:
    """Under every family's name for them."""
    file.require("expert_gating_func", 1)  # softmax
    count, top = file.integer("expert_count"), file.integer("expert_used_count")
    return {
        **dict.fromkeys(("num_experts", "num_local_experts"), count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), top),
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _windows(file: _Metadata, default: int | None = None) -> Keys:
    """Unless the file lists the layers that have a window, the family's own rule holds."""
    kinds, period = file.layer_types(key := "attention.sliding_window_pattern", SLIDING), file.get(key)
    if type(period) is int:
        kinds = [FULL if period and (layer + 1) % period == 0 else SLIDING for layer in range(file.layers)]
    window = file.get("attention.sliding_window") or default
    return {"sliding_window": window, "layer_types": kinds if window else [FULL] * file.layers}


def _llama(file: _Metadata) -> Keys:
    """Mistral's and Mixtral's files are also of this architecture."""
    return {"model_type": "mixtral"} | _experts(file) if file.get("expert_count") else {"model_type": "llama"}


def _mistral3(file: _Metadata) -> Keys:
    """Ministral 3 scales its queries by position. Mistral Small 3, which shares the architecture, is a Llama."""
    if not (beta := file.get("attention.temperature_scale")):
        return _llama(file)
    own = {"llama_4_scaling_beta": beta, "mscale": 1, "mscale_all_dim": file.get(f"{_SCALING}.yarn_log_multiplier")}
    rope = (_rope_scaling(file) or {}) | own | {"rope_theta": file.number("rope.freq_base")}
    return {"model_type": "ministral3", "rope_scaling": None, "rope_parameters": rope}


def _qwen3_5(file: _Metadata) -> Keys:
    value_heads = file.integer("ssm.time_step_rank")
    return {
        "model_type": "qwen3_5_text",
        "value_heads_reordered": True,  # see layout.py
        "layer_types": file.layer_types("attention.recurrent_layers", "linear_attention"),
        "full_attention_interval": file.get("full_attention_interval"),
        "linear_conv_kernel_dim": file.integer("ssm.conv_kernel"),
        "linear_num_key_heads": file.integer("ssm.group_count"),
        "linear_key_head_dim": file.integer("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.integer("ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(file: _Metadata) -> Keys:
    return _qwen3_5(file) | {"model_type": "qwen3_5_moe_text"} | _experts(file)


def _qwen3_next(file: _Metadata) -> Keys:
    """The converter takes its DeltaNet's projections apart, which leaves the tensors of Qwen3.5."""
    return _qwen3_5_moe(file) | {"value_heads_reordered": False}


def _gemma(file: _Metadata, model_type: str, layers_of_27b: int) -> Keys:
    """No file says how its attention scores are scaled. Only the 27B models do not go by their heads' size."""
    return {
        "model_type": model_type,
        "query_pre_attn_scalar": file.width_of_a_head if file.layers == layers_of_27b else file.head_dim,
        "attn_logit_softcapping": file.get("attn_logit_softcapping") or None,
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "rope_local_base_freq": file.get("rope.freq_base_swa"),
    }


def _gemma4(file: _Metadata) -> Keys:
    kinds = _windows(file)["layer_types"] or file.refuse("attention.sliding_window_pattern", "Convert it again.")
    sizes = {FULL: file.head_dim, SLIDING: file.integer("attention.key_length_swa")}
    kv_heads = file.integers("attention.head_count_kv") * len(kinds)  # one for all layers, or one for each
    inner = file.integers("feed_forward_length") or file.refuse("feed_forward_length", "Convert it again.")
    factors = file.floats("rope_freqs.weight")  # 1 for a pair that rotates, and huge for one that does not
    full = {"rope_type": "proportional", "partial_rotary_factor": factors.count(1) / len(factors)}
    first_full = f"blk.{kinds.index(FULL) if FULL in kinds else 0}"
    keys = _windows(file) | {
        "model_type": "gemma4_text",
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] > inner[0],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": heads}
            for layer, (kind, heads) in enumerate(zip(kinds, kv_heads, strict=False))
        },
        "attention_k_eq_v": not any(f"{first_full}.attn_{part}.weight" in file.tensors for part in ("v", "qkv")),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
        "rope_scaling": None,
        "rope_parameters": {
            FULL: full | {"rope_theta": file.number("rope.freq_base")},
            SLIDING: {"rope_theta": file.number("rope.freq_base_swa", 10_000)},
        },
    }
    if table := file.tensors.get("per_layer_token_embd.weight"):
        keys["vocab_size_per_layer_input"] = table.rows
    return keys | {"enable_moe_block": True} | _experts(file) if file.get("expert_count") else keys


def _gpt_oss(file: _Metadata) -> Keys:
    """Older files do not say that its YaRN is not truncated."""
    rope = _rope_scaling(file)
    own = {"rope_scaling": rope and rope | {"truncate": rope.get("truncate") or False}, "rope_parameters": None}
    return {"model_type": "gpt_oss"} | _experts(file) | _windows(file) | own


def _granite(file: _Metadata) -> Keys:
    file.require(_HAS_ROPE, True)
    keys = _granite_multipliers(file) | {"model_type": "granite"}
    return keys | {"model_type": "granitemoe"} | _experts(file) if file.get("expert_count") else keys


def _granite_hybrid(file: _Metadata) -> Keys:
    """A Mamba layer is one that has no heads of keys and values."""
    heads, kv_heads = file.integer("ssm.time_step_rank"), file.integers("attention.head_count_kv")
    keys = _granite_multipliers(file) | {
        "model_type": "granitemoehybrid",
        "shared_gate_and_up_apart": True,  # the converter cuts input_linear in two, whose types may then differ
        "layer_types": [FULL if count else "mamba" for count in kv_heads],
        "position_embedding_type": "rope" if file.flag(_HAS_ROPE, True) else "nope",
        "shared_intermediate_size": file.integer("expert_shared_feed_forward_length"),
        "num_local_experts": 0,
        "mamba_n_heads": heads,
        "mamba_d_head": file.integer("ssm.inner_size") // heads,
        "mamba_d_state": file.integer("ssm.state_size"),
        "mamba_n_groups": file.integer("ssm.group_count"),
        "mamba_d_conv": file.integer("ssm.conv_kernel"),
        "mamba_conv_bias": any(tensor.endswith(".ssm_conv1d.bias") for tensor in file.tensors),
    }
    return keys | _experts(file) if file.get("expert_count") else keys


def _granite_multipliers(file: _Metadata) -> Keys:
    return {
        "attention_multiplier": file.get("attention.scale") or 1 / sqrt(file.head_dim),
        "embedding_multiplier": file.get("embedding_scale"),
        "residual_multiplier": file.get("residual_scale"),
        "logits_scaling": file.get("logit_scale"),
    }


def _smollm3(file: _Metadata) -> Keys:
    rotates = file.get("attention.rope_pattern")
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, rotates)) if isinstance(rotates, list) else None}


ARCHITECTURES: dict[str, Callable[[_Metadata], Keys]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda file: {"model_type": "qwen2"},
    "qwen3": lambda file: {"model_type": "qwen3"},
    "qwen3moe": lambda file: {"model_type": "qwen3_moe"} | _experts(file),
    "qwen3next": _qwen3_next,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": lambda file: _gemma(file, "gemma2", layers_of_27b=46) | _windows(file, 4096),
    "gemma3": lambda file: _gemma(file, "gemma3_text", layers_of_27b=62) | _windows(file),
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite_hybrid,
    "phi3": lambda file: {"model_type": "phi3", "sliding_window": file.get("attention.sliding_window") or None},
    "smollm3": _smollm3,
}
