"""The names and shapes of the tensors in each family's checkpoints, as transformers reads them."""

import re

_LFM2 = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "model.norm": "model.embedding_norm",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp": "feed_forward",
    "gate.e_score_correction_bias": "expert_bias",
}
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_RENAMED = {
    "lfm2": _LFM2 | _NUMBERED,
    "lfm2_moe": _LFM2 | _NUMBERED,
    "mixtral": {"mlp": "block_sparse_moe"} | _NUMBERED,
}
_UNBIASED = {("o_proj", "glm4_moe"), ("o_proj", "qwen2")}


def decoder_shapes(config):
    shapes = _nemotron(config) if config["model_type"] == "nemotron_h" else _under_llamas_names(config)
    for usual, own in _RENAMED.get(config["model_type"], {}).items():
        shapes = {re.sub(rf"\b{usual}\b", own, name): shape for name, shape in shapes.items()}
    return shapes


def _nemotron(config):
    width, count, small = config["hidden_size"], config["n_routed_experts"], config["moe_intermediate_size"]

    def mlp(inner):
        return _weights({"up_proj": (inner, width), "down_proj": (width, inner)})

    moe = {"gate.weight": (count, width), "gate.e_score_correction_bias": (count,)}
    moe |= _within("shared_experts", mlp(config["moe_shared_expert_intermediate_size"]))
    for expert in range(count):
        moe |= _within(f"experts.{expert}", mlp(small))
    mamba = _mamba(config, "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
    mixers = {"M": mamba, "*": _attention(config, 0, None), "-": mlp(config["intermediate_size"]), "E": moe}
    shapes = _weights({"embeddings": (config["vocab_size"], width), "norm_f": (width,)})
    for number, letter in enumerate(config["hybrid_override_pattern"]):
        shapes |= _within(f"layers.{number}", {"norm.weight": (width,)} | _within("mixer", mixers[letter]))
    return _within("backbone", shapes)


def _mamba(config, *keys):
    width, (heads, head_dim, groups, state, taps) = config["hidden_size"], map(config.get, keys)
    inner, channels = heads * head_dim, heads * head_dim + 2 * groups * state
    modules = {"in_proj": (inner + channels + heads, width), "conv1d": (channels, 1, taps), "norm": (inner,)}
    vectors = {"conv1d.bias": (channels,)} | dict.fromkeys(("A_log", "dt_bias", "D"), (heads,))
    return _weights(modules | {"out_proj": (width, inner)}) | vectors


def _under_llamas_names(config):
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    shapes = _weights({"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)})
    for number in range(layers):
        shapes |= _within(f"model.layers.{number}", _norms(config) | _mixer(config, number) | _mlp(config, number))
    if size := config.get("hidden_size_per_layer_input"):
        shapes["model.embed_tokens_per_layer.weight"] = (config["vocab_size_per_layer_input"], layers * size)
        shapes["model.per_layer_model_projection.weight"] = (layers * size, width)
        shapes["model.per_layer_projection_norm.weight"] = (size,)
        blend = {"per_layer_input_gate": (size, width), "per_layer_projection": (width, size)}
        for number in range(layers):
            shapes |= _within(f"model.layers.{number}", _weights(blend | {"post_per_layer_input_norm": (width,)}))
    return shapes


def _weights(modules):
    return {f"{name}.weight": shape for name, shape in modules.items()}


def _within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _norms(config):
    family, names = config["model_type"], ["input_layernorm", "post_attention_layernorm"]
    if family.startswith("olmo"):
        names = ["post_attention_layernorm", "post_feedforward_layernorm"]
    if family.startswith("gemma"):
        names += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if config.get("enable_moe_block"):
        names += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
    scalar = {"layer_scalar": (1,)} if family.startswith("gemma4") else {}
    return _weights(dict.fromkeys(names, (config["hidden_size"],))) | scalar


def _mixer(config, number):
    kind = config["layer_types"][number] if "layer_types" in config else "full_attention"
    if kind == "linear_attention":
        return _within("linear_attn", _delta(config))
    if kind == "mamba":
        keys = (f"mamba_{key}" for key in ("n_heads", "d_head", "n_groups", "d_state", "d_conv"))
        return _within("mamba", _mamba(config, *keys))
    if kind == "conv":
        width, taps = config["hidden_size"], config["conv_L_cache"]
        return _within(
            "conv", _weights({"in_proj": (3 * width, width), "conv": (width, 1, taps), "out_proj": (width, width)})
        )
    return _within("self_attn", _latent(config) if "kv_lora_rank" in config else _attention(config, number, kind))


def _attention(config, number, kind):
    family, width, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head_dim, kv_heads, letters = config.get("head_dim", width // heads), config["num_key_value_heads"], "qkv"
    if family.startswith("gemma4") and kind == "full_attention":
        head_dim = config["global_head_dim"]
        if config["attention_k_eq_v"]:
            kv_heads, letters = config["num_global_key_value_heads"], "qk"
    if number >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
        letters = "q"
    rows = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
    modules = {"o_proj": (width, rows["q"])}
    if family == "phi3":
        return _weights(modules | {"qkv_proj": (sum(rows.values()), width)})
    modules |= {f"{x}_proj": (rows[x], width) for x in letters}
    biased = [name for name in modules if config.get("attention_bias") and (name, family) not in _UNBIASED]
    if family.startswith(("qwen3_5", "qwen3_next")):
        modules["q_proj"] = (2 * rows["q"], width)
    if family.startswith(("olmo", "gemma3", "gemma4", "qwen3", "lfm2")) or config.get("use_qk_norm"):
        modules |= {f"{x}_norm": (rows[x] if family.startswith("olmo") else head_dim,) for x in letters[:2]}
    sinks = {"sinks": (heads,)} if family == "gpt_oss" else {}
    return _weights(modules) | {f"{name}.bias": modules[name][:1] for name in biased} | sinks


def _latent(config):
    width, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    modules = {"kv_a_proj_with_mqa": (rank + rotated, width), "kv_a_layernorm": (rank,)}
    modules |= {"kv_b_proj": (heads * (plain + value), rank), "o_proj": (width, heads * value)}
    queries = heads * (plain + rotated)
    if low := config["q_lora_rank"]:
        return _weights(modules | {"q_a_proj": (low, width), "q_a_layernorm": (low,), "q_b_proj": (queries, low)})
    return _weights(modules | {"q_proj": (queries, width)})


def _delta(config):
    width, heads, value_dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * value_dim
    inward = {"qkv": channels, "z": heads * value_dim, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        inward = {"qkvz": channels + heads * value_dim, "ba": 2 * heads}
    modules = {f"in_proj_{part}": (rows, width) for part, rows in inward.items()}
    modules |= {"conv1d": (channels, 1, config["linear_conv_kernel_dim"]), "norm": (value_dim,)}
    return _weights(modules | {"out_proj": (width, heads * value_dim)}) | {"A_log": (heads,), "dt_bias": (heads,)}


def _dense(module, inner, width):
    matrices = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    return _within(module, _weights(matrices))


def _mlp(config, number):
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    count = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts")
    small, dense = config.get("moe_intermediate_size", inner), config.get("num_dense_layers", 0)
    if family == "phi3":
        return _weights({"mlp.gate_up_proj": (2 * inner, width), "mlp.down_proj": (width, inner)})
    if family.startswith("granitemoe"):
        modules = {"router.layer": (count, width), "input_linear": (count, 2 * inner, width)}
        shapes = (
            _within("block_sparse_moe", _weights(modules | {"output_linear": (count, width, inner)})) if count else {}
        )
        if shared := config.get("shared_intermediate_size"):
            shapes |= _within(
                "shared_mlp", _weights({"input_linear": (2 * shared, width), "output_linear": (width, shared)})
            )
        return shapes
    if not count or number < config.get("first_k_dense_replace", dense) or config.get("enable_moe_block") is False:
        return _dense("mlp", inner, width)
    if family == "gpt_oss":
        experts = {"gate_up_proj": (count, width, 2 * inner), "down_proj": (count, inner, width)}
        experts |= {f"{name}_bias": (count, shape[-1]) for name, shape in experts.items()}
        return _within("mlp.experts", experts) | {"mlp.router.weight": (count, width), "mlp.router.bias": (count,)}
    stacked = {"experts.gate_up_proj": (count, 2 * small, width), "experts.down_proj": (count, width, small)}
    if family == "gemma4_text":
        router = {"proj.weight": (count, width), "scale": (width,), "per_expert_scale": (count,)}
        return _dense("mlp", inner, width) | stacked | _within("router", router)
    shapes = {"gate.weight": (count, width)}
    for expert in range(count):
        shapes |= stacked if family == "qwen3_5_moe_text" else _dense(f"experts.{expert}", small, width)
    if family in ("qwen3_5_moe_text", "qwen3_next"):
        shapes |= _dense("shared_expert", config["shared_expert_intermediate_size"], width)
        return _within("mlp", shapes | {"shared_expert_gate.weight": (1, width)})
    if family in ("qwen3_moe", "mixtral"):
        return _within("mlp", shapes)
    if family != "lfm2_moe":
        shapes |= _dense("shared_experts", config["n_shared_experts"] * small, width)
    if family == "ernie4_5_moe":
        return _within("mlp", shapes | {"moe_statics.e_score_correction_bias": (1, count)})
    return _within("mlp", shapes | {"gate.e_score_correction_bias": (count,)})


def t5_shapes(config):
    width, inner, heads = config["d_model"], config["d_ff"], config["num_heads"]
    attention = dict.fromkeys("qkv", (heads * config["d_kv"], width)) | {"o": (width, heads * config["d_kv"])}
    inward = ["wi"] if config["feed_forward_proj"] == "relu" else ["wi_0", "wi_1"]
    mlp = dict.fromkeys(inward, (inner, width)) | {"wo": (width, inner)}
    own, cross, dense = ("SelfAttention", attention), ("EncDecAttention", attention), ("DenseReluDense", mlp)
    layers = {"encoder": config["num_layers"], "decoder": config.get("num_decoder_layers", config["num_layers"])}
    shapes = {"shared.weight": (config["vocab_size"], width)}
    for stack, parts in (("encoder", [own, dense]), ("decoder", [own, cross, dense])):
        shapes[f"{stack}.final_layer_norm.weight"] = (width,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (32, heads)
        for block in range(layers[stack]):
            for number, (part, matrices) in enumerate(parts):
                prefix = f"{stack}.block.{block}.layer.{number}"
                shapes[f"{prefix}.layer_norm.weight"] = (width,)
                shapes |= {f"{prefix}.{part}.{name}.weight": shape for name, shape in matrices.items()}
    return shapes
