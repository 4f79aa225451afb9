"""A decoder's sizes and options in one plain form, read from our description and from transformers' modules."""

from types import SimpleNamespace

import numpy as np
import pytest

from paddlewheel.models.layers.attention_variants import GatedAttention, NormedValueMixer, WideNormAttention
from paddlewheel.models.layers.delta import DeltaMixer
from paddlewheel.models.layers.latent import LatentMixer
from paddlewheel.models.layers.mlp import GatedMlp
from paddlewheel.ops import ScanShape

_ACTIVATIONS = {"SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}
_NORMS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")


def assert_described_alike(decoder, model):
    """`model` is transformers' text model without its head, and may be on the meta device."""
    if model.config.model_type == "nemotron_h":
        _assert_nemotron_described_alike(decoder, model)
        return
    config, embedding, rotary = model.config, model.embed_tokens, type(model.rotary_emb)(model.config)
    assert (decoder.vocab_size, decoder.width) == embedding.weight.shape
    assert decoder.max_length == config.max_position_embeddings
    assert decoder.epsilon == _epsilon(model.norm)
    assert decoder.embedding_scale == pytest.approx(getattr(embedding, "scalar_embed_scale", 1))
    assert decoder.logit_cap == getattr(config, "final_logit_softcapping", None)
    inputs, table = decoder.layer_inputs, getattr(model, "embed_tokens_per_layer", None)
    assert (inputs and (inputs.vocab_size, inputs.layers * inputs.size)) == (table and table.weight.shape)
    for number, (block, layer) in enumerate(zip(decoder.blocks, model.layers, strict=True)):
        assert _our_mixer(block.mixer) == _their_mixer(layer, config), f"layer {number}"
        assert _our_mlp(block.mlp) == _their_mlp(layer), f"layer {number}"
        assert _our_norms(block, decoder.epsilon) == _their_norms(layer), f"layer {number}"
        if hasattr(layer, "self_attn"):
            _assert_rotates_alike(block.mixer.rotary, rotary, layer.self_attn)


def _assert_nemotron_described_alike(decoder, model):
    """Each of its layers has one part, which transformers calls the mixer whatever it is."""
    assert (decoder.vocab_size, decoder.width) == model.embeddings.weight.shape
    for block, layer in zip(decoder.blocks, model.layers, strict=True):
        ours, it = block.mixer or block.mlp, layer.mixer
        assert decoder.epsilon == _epsilon(layer.norm) and not (block.mixer and block.mlp)
        if layer.block_type == "linear_attention":
            sizes = it.n_groups, it.ssm_state_size, it.num_heads, it.head_dim, it.conv_kernel_size
            assert (ours.cache, ours.epsilon) == (ScanShape(*sizes, "mamba"), _epsilon(it.norm))
        elif layer.block_type == "full_attention":
            assert _our_mixer(ours) == _their_mixer(SimpleNamespace(self_attn=it), model.config) and not ours.rotary
        else:
            theirs = _their_mlp(SimpleNamespace(mlp=it))
            assert _our_mlp(ours.second)["routing"] == theirs["routing"]
            assert (ours.second.count, ours.second.inner, ours.first.inner, None) == theirs["experts"]


def _our_mixer(mixer):
    if isinstance(mixer, DeltaMixer):
        shape = mixer.cache
        return shape.key_heads, shape.key_dim, shape.value_heads, shape.value_dim, shape.taps, mixer.epsilon
    if isinstance(mixer, LatentMixer):
        sizes = mixer.heads, mixer.query_rank, mixer.rank, mixer.plain_dim, mixer.rotated_dim, mixer.value_dim
        return *sizes, pytest.approx(mixer.scale), mixer.interleaved
    if isinstance(mixer, NormedValueMixer):
        matrices = "qo" if mixer.kv_layer is not None else "qko" if mixer.keys_as_values else "qkvo"
        shape, options = mixer, {"scale": 1, "cap": None, "biases": "", "norm": mixer.epsilon, "sinks": False}
    else:
        shape, matrices = mixer.attention, "o" if mixer.attention.stacked else "qkvo"
        options = {
            "scale": pytest.approx(shape.scale),
            "cap": shape.cap,
            "biases": "qkv" * shape.qkv_bias + "o" * shape.output_bias,
            "norm": shape.epsilon if isinstance(shape, WideNormAttention) else shape.head_norm_epsilon,
            "sinks": shape.sinks,
        }
    heads = shape.heads, shape.kv_heads, shape.head_dim
    gated = isinstance(shape, GatedAttention)
    return options | {"heads": heads, "matrices": matrices, "gated": gated, "window": mixer.window}


def _their_mixer(layer, config):
    if it := getattr(layer, "linear_attn", None):
        return it.num_k_heads, it.head_k_dim, it.num_v_heads, it.head_v_dim, it.conv_kernel_size, _epsilon(it.norm)
    it = layer.self_attn
    if hasattr(it, "kv_lora_rank"):
        sizes = it.num_heads, it.q_lora_rank, it.kv_lora_rank, it.qk_nope_head_dim, it.qk_rope_head_dim, it.v_head_dim
        return *sizes, it.scaling, config.rope_interleave
    matrices = {letter: matrix for letter in "qkvo" if (matrix := getattr(it, f"{letter}_proj", None))}
    heads = it.o_proj.in_features // it.head_dim
    shared_window = config.sliding_window if config.model_type in ("mistral", "phi3") else None
    return {
        "scale": it.scaling,
        "cap": getattr(it, "attn_logit_softcapping", None),
        "biases": "".join(letter for letter, matrix in matrices.items() if matrix.bias is not None),
        "norm": _epsilon(it.q_norm) if hasattr(it, "q_norm") else None,
        "sinks": hasattr(it, "sinks"),
        "heads": (heads, heads // it.num_key_value_groups, it.head_dim),
        "matrices": "".join(matrices),
        "gated": "q" in matrices and it.q_proj.out_features == 2 * it.o_proj.in_features,
        "window": getattr(it, "sliding_window", shared_window),
    }


def _our_mlp(mlp):
    if isinstance(mlp, GatedMlp):
        return {"dense": (mlp.inner, mlp.activation)}
    routing, shared = mlp.routing, getattr(mlp, "shared_inner", mlp.shared_experts * mlp.inner)
    return (_our_mlp(mlp.dense) if hasattr(mlp, "dense") else {}) | {
        "experts": (mlp.count, mlp.inner, shared, getattr(mlp, "limit", None)),
        "routing": (routing.top, routing.normalize, routing.scale, routing.groups, routing.top_groups),
    }


def _their_mlp(layer):
    mlp, facts = layer.mlp, {}
    if hasattr(mlp, "down_proj"):
        activation = getattr(mlp, "act_fn", None) or mlp.activation_fn
        facts["dense"] = (mlp.down_proj.in_features, _ACTIVATIONS[type(activation).__name__])
    owner = layer if hasattr(layer, "experts") else mlp
    if experts := getattr(owner, "experts", None):
        shared = getattr(mlp, "shared_experts", None) or getattr(mlp, "shared_expert", None)
        inner = experts.down_proj.shape[1 if experts.is_transposed else 2]
        limit = getattr(experts, "limit", None)
        facts["experts"] = (experts.num_experts, inner, shared.intermediate_size if shared else 0, limit)
        router = getattr(owner, "gate", None) or owner.router
        plain = {"norm_topk_prob": True, "routed_scaling_factor": 1, "num_group": 1, "topk_group": 1}
        top = getattr(router, "top_k", None) or router.config.top_k_experts
        facts["routing"] = (top, *(getattr(router, key, value) for key, value in plain.items()))
    return facts


def _our_norms(block, epsilon):
    names = [*vars(block.mixer_norms).values(), *vars(block.mlp_norms).values()]
    names += ["pre_feedforward_layernorm"] * hasattr(block.mlp, "dense")  # that layer norms its own input
    return dict.fromkeys(filter(None, names), epsilon)


def _their_norms(layer):
    return {name: _epsilon(getattr(layer, name)) for name in _NORMS if hasattr(layer, name)}


def _epsilon(norm):
    return getattr(norm, "eps", None) or norm.variance_epsilon


def _assert_rotates_alike(ours, theirs, attention):
    import torch

    if not getattr(attention, "use_rope", True):
        assert ours is None
        return
    kind = getattr(attention, "layer_type", None) or getattr(attention, "attention_type", None)
    prefix = f"{kind}_" if isinstance(theirs.rope_type, dict) else ""
    for rotary in filter(None, (ours.short, ours)):
        if ours.short:  # transformers chooses LongRoPE's factors by the last position that it was given
            last = ours.short.max_length - (rotary is ours.short)
            theirs(torch.zeros(1), torch.tensor([[last]]))
        frequencies = np.trim_zeros(getattr(theirs, f"{prefix}inv_freq").numpy())  # Gemma 4's still pairs have 0
        np.testing.assert_allclose(rotary.frequencies, frequencies, rtol=1e-6)
        assert rotary.amplitude == pytest.approx(getattr(theirs, f"{prefix}attention_scaling"))
