"""Tiny random heads in their published layouts, and torch models of them, built from transformers' layers."""

import json
from functools import cache

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import FULL, SLIDING, _values, tiny_checkpoint
from tests.tensors import decoder_shapes

WIDTH, ROWS, _WINDOW = 64, 272, 20
_QWEN = ("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_NEXT = tuple(f"model.layers.2{part}" for part in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"))
_ERNIE = (*(f"model.mtp_{part}.0" for part in ("block", "emb_norm", "hidden_norm", "linear_proj")), None)
# The block, the norms of the token and the state, the projection, and the last norm.
MTP = {"deepseek_v3": _NEXT, "glm4_moe": _NEXT, "qwen3_5_text": _QWEN, "qwen3_5_moe_text": _QWEN}
MTP |= {"ernie4_5_moe": _ERNIE, "glm4_moe_lite": _NEXT, "qwen3_next": _QWEN}
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_NORMED = {"norm_before_fc": True, "norm_output": True, "norm_before_residual": False}
# Keys of config.json, and the indices in transformers' `hidden_states` that they mean for a target of 8 layers.
EAGLES = {
    "original": ({"draft_vocab_size": 200}, (2, 4, 5)),
    "specforge": ({"draft_vocab_size": ROWS, "fc_norm": True, "eagle_config": {_LAYERS: [0, 2, 6]}}, (1, 3, 7)),
    "speculators": ({"speculators_model_type": "eagle3", "draft_vocab_size": 200, _LAYERS: [0, 3, 6]}, (0, 3, 6)),
    "speculators, normed": ({"speculators_model_type": "eagle3"} | _NORMED, (2, 4, 5)),
    "narrow qwen3": ({"speculators_model_type": "eagle3", "target_hidden_size": 96}, (2, 4, 5)),
    "without tables": ({"target_layer_ids": [1, 2, 4]}, (2, 3, 5)),
}
_TARGETS = {
    "narrow qwen3": {"hidden_size": 96, "head_dim": 16},
    "without tables": {"family": "gpt_oss", "layer_types": [SLIDING, FULL] * 4},
}


def with_head(folder, kind, layers=8):
    """A target's folder, and `speculation.models` for a head of one of `MTP` or `EAGLES`.

    `layers` are those of an EAGLE head's target. The indices in `EAGLES` hold only for 8.
    """
    if kind in MTP:
        return _with_mtp(folder / "target", kind), None
    target = tiny_checkpoint(folder / "target", num_hidden_layers=layers, **_TARGETS.get(kind, {}))
    return target, [str(_eagle(folder / "head", kind))]


def in_one_file(folder):
    shards = [folder / "main.safetensors", folder / "mtp.safetensors"]
    save_file(load_file(shards[0]) | load_file(shards[1]), folder / "model.safetensors")
    for file in (*shards, folder / "model.safetensors.index.json"):
        file.unlink()
    return folder


def _random(shapes):
    random = np.random.default_rng(7)
    return {name: _values(random, name, shape) for name, shape in shapes.items()}


def _with_mtp(folder, family):
    """The layer has a shard to itself."""
    own = "model.layers.0" if family == "ernie4_5_moe" else "model.layers.1"  # its MTP layer has no experts
    _ernie(folder) if family == "ernie4_5_moe" else tiny_checkpoint(folder, family)
    block, *norms, projection, last = MTP[family]
    shapes = decoder_shapes(json.loads((folder / "config.json").read_text()))
    shapes = {name.replace(own, block): shape for name, shape in shapes.items() if name.startswith(own)}
    shapes |= {f"{name}.weight": (WIDTH,) for name in (*norms, last) if name}
    shapes[f"{projection}.weight"] = (WIDTH, 2 * WIDTH)
    if MTP[family] is _NEXT:
        shapes |= {f"{block}.{copy}.weight": (ROWS, WIDTH) for copy in ("embed_tokens", "shared_head.head")}
    save_file(_random(shapes), folder / "mtp.safetensors")
    index = dict.fromkeys(load_file(folder / "model.safetensors"), "main.safetensors")
    (folder / "model.safetensors").rename(folder / "main.safetensors")
    index |= dict.fromkeys(shapes, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def _ernie(folder):
    keys = {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 3, "moe_num_shared_experts": 1}
    tiny_checkpoint(folder, "glm4_moe", use_qk_norm=False, attention_bias=False, **keys)


def _eagle(folder, kind):
    keys = EAGLES[kind][0]
    nested, outputs = "speculators_model_type" in keys, keys.get("draft_vocab_size", ROWS)
    layer = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": 80, "num_hidden_layers": 1}
    layer |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": ROWS, "max_position_embeddings": 32}
    block = {f"self_attn.{x}_proj": (rows, 2 * WIDTH) for x, rows in zip("qkv", (64, 32, 32), strict=True)}
    block |= {"self_attn.o_proj": (WIDTH, 64), "mlp.down_proj": (WIDTH, 80)}
    block |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (80, WIDTH))
    block |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (WIDTH,))
    if kind == "specforge":
        layer |= {"layer_types": [SLIDING], "sliding_window": _WINDOW}
    if kind == "narrow qwen3":
        layer |= {"model_type": "qwen3", "head_dim": 32}
        block |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (32,))
    shapes = {f"{'layers.0' if nested else 'midlayer'}.{name}": shape for name, shape in block.items()}
    shapes |= {"fc": (WIDTH, 3 * keys.get("target_hidden_size", WIDTH)), "norm": (WIDTH,)}
    shapes |= {} if kind == "without tables" else {"lm_head": (outputs, WIDTH)}
    shapes |= {"embed_tokens": (ROWS, WIDTH)} if nested else {}
    shapes |= {"input_norm": (3 * WIDTH,)} if keys.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{n}": (WIDTH,) for n in range(3) if keys.get("fc_norm")}
    tensors = _random({f"{name}.weight": shape for name, shape in shapes.items()})
    if "draft_vocab_size" in keys:
        kept = np.sort(np.random.default_rng(3).choice(ROWS if outputs == ROWS else 260, outputs, replace=False))
        tensors |= {"d2t": kept - np.arange(outputs), "t2d": np.isin(np.arange(ROWS), kept)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = {"transformer_layer_config": layer} if nested else layer | {"architectures": ["LlamaForCausalLMEagle3"]}
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def torch_head(kind, target, models):
    """A function of a text and some guesses, which gives the logits for the next guess, by the target's ids."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32, attn_implementation="eager")
    first_states, run = _torch_mtp(kind, target, model) if kind in MTP else _torch_eagle(kind, models[0], model)

    states_of = cache(lambda text: first_states(torch.tensor([text])))

    @torch.no_grad()
    def logits(text, guesses):
        states, tokens = states_of(tuple(text[:-1])), torch.tensor([text[1:] + guesses])
        while True:
            scores, following = run(tokens[:, : states.shape[1]], states)
            if states.shape[1] == tokens.shape[1]:
                return scores[0, -1].numpy()
            states = torch.cat([states, following[:, -1:]], 1)

    return logits


def _rms(x, weight, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _torch_mtp(kind, target, model):
    """The block is the only layer of another checkpoint, whose final norm is taken out."""
    import torch
    from safetensors.torch import load_file, save_file

    (block, token_norm, state_norm, projection, last), stored = MTP[kind], load_file(target / "mtp.safetensors")
    lone = target.parent / "lone"
    lone.mkdir(exist_ok=True)
    config = json.loads((target / "config.json").read_text()) | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    config |= {"mlp_layer_types": ["sparse"]} if kind == "glm4_moe_lite" else {}
    (lone / "config.json").write_text(json.dumps(config | {"layer_types": ["full_attention"]}))
    shared = {name: it for name, it in load_file(target / "main.safetensors").items() if ".layers." not in name}
    save_file(
        shared | {name.replace(block, "model.layers.0"): it for name, it in stored.items()}, lone / "model.safetensors"
    )
    layer = type(model).from_pretrained(lone, dtype=torch.float32, attn_implementation="eager").model
    layer.norm = torch.nn.Identity()

    def norm(x, name):
        return _rms(x, stored[f"{name}.weight"] + kind.startswith("qwen"), model.config.rms_norm_eps)

    def run(tokens, states):
        both = torch.cat([norm(model.model.embed_tokens(tokens), token_norm), norm(states, state_norm)], -1)
        x = layer(inputs_embeds=both @ stored[f"{projection}.weight"].T, use_cache=False).last_hidden_state
        x = norm(x, last) if last else model.model.norm(x)
        return model.lm_head(x), x

    return lambda tokens: model.model(tokens, use_cache=False).last_hidden_state, run


def _torch_eagle(kind, folder, model):
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    (keys, tapped), stored = EAGLES[kind], load_file(f"{folder}/model.safetensors")
    stored = {
        name.replace("midlayer.", "").replace("layers.0.", "").removesuffix(".weight"): it
        for name, it in stored.items()
    }
    embedding = stored.get("embed_tokens", model.model.embed_tokens.weight)
    output = stored.get("lm_head", model.lm_head.weight)
    ids = torch.arange(len(output)) + stored.get("d2t", 0)
    adds_to_normed = keys.get("norm_before_residual", "speculators_model_type" in keys)

    def norm(x, name):
        return _rms(x, stored[name], 1e-6) if name in stored else x

    def first_states(tokens):
        hidden = model(tokens, output_hidden_states=True).hidden_states
        x = torch.cat([norm(hidden[layer], f"fc_norm.{n}") for n, layer in enumerate(tapped)], -1)
        return norm(x, "input_norm") @ stored["fc"].T

    def rotated(x):
        angles = torch.arange(x.shape[2])[:, None] * 10_000 ** -(torch.arange(16) / 16)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def run(tokens, states):
        normed = norm(states, "hidden_norm")
        both = torch.cat([norm(embedding[tokens], "input_layernorm"), normed], -1)
        q, k, v = ((both @ stored[f"self_attn.{x}_proj"].T).unflatten(-1, (-1, 32)).transpose(1, 2) for x in "qkv")
        q, k = rotated(norm(q, "self_attn.q_norm")), rotated(norm(k, "self_attn.k_norm"))
        seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        seen = seen.triu(1 - _WINDOW) if kind == "specforge" else seen
        heads = functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2)
        x = (normed if adds_to_normed else states) + heads.flatten(2) @ stored["self_attn.o_proj"].T
        gate, up = (norm(x, "post_attention_layernorm") @ stored[f"mlp.{part}_proj"].T for part in ("gate", "up"))
        x = x + (functional.silu(gate) * up) @ stored["mlp.down_proj"].T
        scores = torch.full((*tokens.shape, ROWS), -torch.inf)
        scores[..., ids] = norm(x, "norm") @ output.T
        return scores, norm(x, "norm") if keys.get("norm_output") else x

    return first_states, run
