"""Gives a GGUF model's tensors the names that transformers has for them, and undoes what llama.cpp's converter did."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from ....ops import SetupError
from ....ops.elementary import log
from ...config import Config
from .header import Tensor
from .weights import View

_IN_CONFIG = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_OF_MTP = {  # these are within the first layer for multi-token prediction
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}

# A layer's modules, which keep their endings, and single tensors. {} stands for an expert's number.
_PARTS = ("gate", "up", "down")
_LLAMA = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"attn_{letter}_norm": f"self_attn.{letter}_norm" for letter in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _PARTS},
    "ffn_gate_inp": "mlp.gate",
    "post_attention_norm": "post_attention_layernorm",
}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in "12"},
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in _PARTS},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_GRANITE_MOE = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **{f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{part}_proj" for part in _PARTS},
}
_GRANITE4 = _GRANITE_MOE | {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_dt.bias": "mamba.dt_bias",
    **{  # the shared MLP is called so only beside experts
        f"ffn_{part}{shared}": f"shared_mlp.{own}"
        for part, own in zip(_PARTS, ("gate_proj", "up_proj", "output_linear"), strict=True)
        for shared in ("", "_shexp")
    },
}
_UNLIKE_LLAMA = {  # by model_type
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for part, n in zip(_PARTS, "132", strict=True)},
    },
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE4,
    "gpt_oss": {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
}

# In llama.cpp's RoPE.
_PAIRS_NEIGHBOURS = ("llama", "mixtral", "ministral3", "granite", "granitemoe", "granitemoehybrid", "smollm3")
_ADDS_1_TO_NORMS = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")
_NORM = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$")


def views_of(name: str, tensors: Mapping[str, Tensor], config: Config) -> dict[str, View]:
    """Every tensor of the model, under transformers' name. Experts come one by one. `name` begins an error."""
    layers = config.integer("num_hidden_layers")
    views: dict[str, View] = {}
    within = _LLAMA | _UNLIKE_LLAMA.get(config["model_type"], {})
    stored = {tensor: View.of(tensors[tensor]) for tensor in tensors if tensor not in _IN_CONFIG}
    for tensor, view in _unfused(stored, config):
        if not (own := _renamed(tensor, within, layers)):
            raise SetupError(
                f"{name} has the tensor {tensor}, for which its architecture has no use here. Use the model in "
                "Hugging Face's format, or a file that llama.cpp's converter has made of it."
            )
        if "{}" in own:
            views |= {own.format(expert): view.part(expert) for expert in range(view.shape[0])}
        else:
            views[own] = _restored(own, view, config)
    return views


def _renamed(tensor: str, within: Mapping[str, str], layers: int) -> str | None:
    if not (match := re.fullmatch(r"blk\.(\d+)\.(.+)", tensor)):
        return _looked_up(tensor, _OUTSIDE_LAYERS)
    number, own = int(match[1]), _looked_up(match[2], within)
    if number < layers:
        return own and f"model.layers.{number}.{own}"
    return f"mtp.layers.{number - layers}.{own}" if own else _looked_up(match[2], _OF_MTP)


def _looked_up(tensor: str, names: Mapping[str, str]) -> str | None:
    module, _, ending = tensor.rpartition(".")
    return names.get(tensor) or (
        f"{names[module]}.{ending}" if module in names and ending in ("weight", "bias") else None
    )


def _unfused(views: Mapping[str, View], config: Config) -> Iterator[tuple[str, View]]:
    """Take apart the matrices that the converter may join, and that transformers keeps apart."""
    for tensor, view in views.items():
        layer, _, module = tensor.rpartition(".")[0].rpartition(".")
        ending, rows = tensor.rpartition(".")[2], view.outputs
        if module == "ssm_ba":  # for each key head, the rows of b and then those of a
            by_head = np.arange(rows).reshape(config.integer("linear_num_key_heads"), 2, -1)
            for half, part in enumerate(("ssm_beta", "ssm_alpha")):
                yield f"{layer}.{part}.{ending}", view.picked(by_head[:, half].ravel())
            continue
        if module == "ffn_gate_up_exps":
            sizes = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), rows // 2)
        elif module == "attn_qkv_gate":
            gates = config.integer("linear_num_value_heads") * config.integer("linear_value_head_dim")
            sizes = {"attn_qkv": rows - gates, "attn_gate": gates}
        elif module == "ssm_beta_alpha":
            sizes = dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
        elif module == "attn_qkv" and config["model_type"] != "phi3" and f"{layer}.attn_output.weight" in views:
            gated = config["model_type"].startswith("qwen3_5")  # its queries come with as many gates
            queries = views[f"{layer}.attn_output.weight"].shape[-1] * (1 + gated)
            sizes = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
        else:
            yield tensor, view
            continue
        for part, (start, end) in zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True):
            yield f"{layer}.{part}.{ending}", view.cut(start, end)


def _restored(tensor: str, view: View, config: Config) -> View:
    """One tensor, by transformers' name, as it was before the converter."""
    family = config["model_type"]
    if family in _PAIRS_NEIGHBOURS and re.search(r"\.[qk]_proj\.", tensor):  # transformers pairs a head's halves
        half = config.integer("head_dim") // 2
        return view.picked(_transposed(view.outputs // (2 * half), half, 2))
    if family in _ADDS_1_TO_NORMS and _NORM.search(tensor):  # the family adds it again, which gives the stored bits
        return replace(view, restore=lambda weight: weight.astype(np.float32) - 1)
    if tensor.endswith(".A_log"):  # it is stored as −exp(A_log), whose bits a logarithm in float64 keeps
        view = replace(view, restore=lambda rates: np.array([log(max(-it, 1e-45)) for it in rates.ravel().tolist()]))
    if ".linear_attn." in tensor:
        return _restored_delta(tensor.partition(".linear_attn.")[2].removesuffix(".weight"), view, config)
    return view


def _restored_delta(module: str, view: View, config: Config) -> View:
    """In transformers, the value heads of one key head are neighbours. In Qwen3.5's files, key heads alternate."""
    key_heads, heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
    size = 1 if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias") else config.integer("linear_value_head_dim")
    order = (_transposed(1, heads // key_heads, key_heads)[:, None] * size + np.arange(size)).ravel()
    if module == "norm" or heads == key_heads or not config["value_heads_reordered"]:
        return view
    if module == "out_proj":
        return replace(view, input_order=order) if view.shape[-1] == len(order) else view  # or loading refuses it
    before = view.outputs - len(order)  # the rows of queries and keys
    return view.picked(np.r_[:before, before + order]) if before >= 0 else view


def _transposed(count: int, rows: int, columns: int) -> np.ndarray:
    """The index that transposes each of `count` matrices which lie one after another."""
    return np.arange(count * rows * columns).reshape(count, rows, columns).swapaxes(1, 2).ravel()
