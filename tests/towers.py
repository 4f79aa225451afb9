"""Tiny random checkpoints that take images, written without torch and laid out as the published ones are.

Their towers have widths that are no multiple of a vector's, as the real ones do. `picture` draws an image for them.
"""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoints import FULL, SLIDING, VOCABULARY, tiny_checkpoint

PLACEHOLDER = VOCABULARY  # the first of each family's added tokens
_VOCAB_SIZE = 288
_WIDTH, _HEADS, _INNER, _LAYERS = 48, 2, 76, 3
_SIGLIP = {
    "hidden_size": _WIDTH,
    "num_attention_heads": _HEADS,
    "intermediate_size": _INNER,
    "num_hidden_layers": 2,
    "patch_size": 6,
}
_QWEN = {
    "hidden_size": _WIDTH,
    "num_heads": _HEADS,
    "intermediate_size": _INNER,
    "depth": _LAYERS,
    "patch_size": 6,
    "out_hidden_size": 64,
}
_NATIVE = {"patch_size": 6, "merge_size": 2, "size": {"shortest_edge": 4 * 144, "longest_edge": 48 * 144}}
_CELLS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": sections} | more}


# `text` is a family of tests/checkpoints.py with its changes, `tokens` begin with the placeholder, and `image` is what
# the chat template writes. Idefics3 gives an image 9 tokens for each of up to 10 tiles, Gemma 3 gives it 16, Gemma 4
# up to 70, and the others 4 to 48.
_IDEFICS3 = {
    "text": ("llama", {}),
    "config": {"scale_factor": 2, "image_token_id": PLACEHOLDER, "vision_config": _SIGLIP | {"image_size": 38}},
    "processor": {"size": {"longest_edge": 114}, "max_image_size": {"longest_edge": 38}},
    "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_CELLS],
    "image": "<image>",
}
_QWEN3_VL = {
    "text": ("llama", {"model_type": "qwen3_vl_text", "head_dim": 16, "num_hidden_layers": 3} | _mrope(4, 2, 2)),
    "config": {
        "image_token_id": PLACEHOLDER,
        "vision_config": _QWEN | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
    },
    "processor": _NATIVE | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
}
_QWEN3_5 = _QWEN3_VL | {
    "text": ("qwen3_5_text", _mrope(2, 1, 1, partial_rotary_factor=0.25)),
    "config": {"image_token_id": PLACEHOLDER, "vision_config": _QWEN | {"num_position_embeddings": 25}},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA4_TOWER = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 24, "patch_size": 4, "pooling_kernel_size": 2}
_FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL | {"text": ("llama", _QWEN3_VL["text"][1] | _EXPERTS | {"model_type": "qwen3_moe"})},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | {"text": ("qwen3_5_moe_text", _QWEN3_5["text"][1])},
    "qwen2_5_vl": _QWEN3_VL
    | {
        "text": (
            "llama",
            {"model_type": "qwen2", "attention_bias": True, "rope_theta": 30.0}
            | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        ),
        "config": {
            "image_token_id": PLACEHOLDER,
            "vision_config": _QWEN | {"window_size": 36, "fullatt_block_indexes": [1]},
        },
        "processor": {"patch_size": 6, "merge_size": 2, "min_pixels": 4 * 144, "max_pixels": 48 * 144},
    },
    "paddleocr_vl": {
        "text": ("llama", {"head_dim": 16} | _mrope(2, 3, 3)),
        "config": {"image_token_id": PLACEHOLDER, "vision_config": _SIGLIP | {"image_size": 32}},
        "processor": _NATIVE,
        "tokens": ["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>"],
        "image": "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
    },
    "gemma3": {
        "text": ("gemma3_text", {"sliding_window": 12}),
        "config": {
            "mm_tokens_per_image": 16,
            "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
        }
        | {f"{name}_token_index": PLACEHOLDER + n for n, name in enumerate(("image", "boi", "eoi"))},
        "processor": {"size": {"height": 48, "width": 48}},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "image": "<start_of_image>",
    },
    "gemma4": {
        "text": (
            "gemma4_text",
            {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": _VOCAB_SIZE}
            | {"layer_types": [SLIDING, FULL, SLIDING, FULL]},
        ),
        "config": {
            "vision_config": _GEMMA4_TOWER
            | {"position_embedding_size": 280, "use_clipped_linears": True, "standardize": True},
        }
        | {f"{name}_token_id": PLACEHOLDER + n for n, name in enumerate(("image", "boi", "eoi"))},
        "processor": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        "tokens": ["<|image|>", "<|image>", "<image|>"],
        "image": "<|image|>",
    },
}
VISION_FAMILIES = list(_FAMILIES)
STYLES = ["idefics3", "qwen3_5", "gemma3"]  # many tiles; M-RoPE and recurrent layers; two-way attention and windows
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_vision_checkpoint(folder, family="idefics3", seed=0, tower=None, processor=None, **text) -> Path:
    """Write a checkpoint of one of `VISION_FAMILIES`. The last arguments override keys of its three configs."""
    own, values = _FAMILIES[family], np.random.default_rng(seed + 1000)
    folder = tiny_checkpoint(folder, own["text"][0], seed, **{"vocab_size": _VOCAB_SIZE} | own["text"][1] | text)
    text = json.loads((folder / "config.json").read_text())
    config = own["config"] | {"model_type": family, "tie_word_embeddings": text["tie_word_embeddings"]}
    config["vision_config"] = config["vision_config"] | (tower or {})
    if family in ("qwen2_5_vl", "paddleocr_vl"):
        config = text | config
    else:
        config["text_config"] = text | ({"model_type": f"{family}_text"} if family.startswith("qwen") else {})
    tensors = _published(family, load_file(folder / "model.safetensors"))
    shapes = _TOWERS[family](config["vision_config"], text["hidden_size"])
    tensors |= {name: _values(values, name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(own["processor"] | (processor or {})))
    _add_tokens(folder, own["tokens"], _TEMPLATE.replace("IMAGE", own["image"]))
    return folder


def image_text(family):
    """What the family's chat template writes for an image."""
    return _FAMILIES[family]["image"]


def picture(width, height, seed=0):
    """Coloured shapes on noise, so that no two patches are alike."""
    from PIL import Image, ImageDraw  # the pins use this module where there is no Pillow

    random = np.random.RandomState(seed)
    image = Image.fromarray(random.randint(0, 256, (height, width, 3), np.uint8))
    for _ in range(6):
        (left, right), (top, bottom) = (sorted(random.randint(0, size, 2).tolist()) for size in (width, height))
        ImageDraw.Draw(image).ellipse((left, top, right, bottom), tuple(random.randint(0, 256, 3).tolist()))
    return image


def _add_tokens(folder, tokens, template):
    tokenizer, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    tokens = [*tokens, *(f"<spare{id}>" for id in range(PLACEHOLDER + len(tokens), _VOCAB_SIZE))]
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [like | {"id": id, "content": token} for id, token in enumerate(tokens, PLACEHOLDER)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def _published(family, tensors):
    """The text model's tensors, as the family's checkpoints hold them."""
    if family == "qwen3_vl_moe":
        for layer in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
            gate, up, down = (
                np.stack([tensors.pop(f"{layer}.{n}.{part}_proj.weight").T for n in range(_EXPERTS["num_experts"])])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{layer}.gate_up_proj": np.concatenate([gate, up], axis=2), f"{layer}.down_proj": down}
        tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    if family == "gemma3":
        return {f"language_model.{name}": values for name, values in tensors.items()}
    prefixes = {"idefics3": "model.text_model.", "smolvlm": "model.text_model."}
    prefix = "model." if family in ("qwen2_5_vl", "paddleocr_vl") else prefixes.get(family, "model.language_model.")
    return {name.replace("model.", prefix, 1): values for name, values in tensors.items()}


def _values(random, name, shape):
    noise = np.asarray(random.standard_normal(shape, np.float32), np.float32)
    if name.endswith(("_min", "_max")):
        return np.asarray((2 + 0.2 * noise) * (-1 if name.endswith("_min") else 1), np.float32)
    if name.endswith("bias"):
        return 0.2 * noise
    if len(shape) == 1:
        return 1 + 0.1 * noise
    return 0.5 * noise if "pos" in name else noise / np.float32(math.sqrt(math.prod(shape[1:])))


def _modules(prefix, biased=True, **shapes):
    """Weights, and biases too. In a keyword, two underscores stand for a dot."""
    named = {f"{prefix}.{name.replace('__', '.')}": shape for name, shape in shapes.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in named.items() if biased}
    return {f"{name}.weight": shape for name, shape in named.items()} | biases


def _siglip(name, config):
    width, inner, side = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    shapes = _modules(name, embeddings__patch_embedding=(width, 3, side, side), post_layernorm=(width,))
    shapes[f"{name}.embeddings.position_embedding.weight"] = ((config["image_size"] // side) ** 2, width)
    for layer in (f"{name}.encoder.layers.{number}" for number in range(config["num_hidden_layers"])):
        shapes |= _modules(f"{layer}.self_attn", **{f"{part}_proj": (width, width) for part in ("q", "k", "v", "out")})
        shapes |= _modules(layer, layer_norm1=(width,), layer_norm2=(width,))
        shapes |= _modules(f"{layer}.mlp", fc1=(inner, width), fc2=(width, inner))
    return shapes


def _idefics3(config, text_width):
    connector = {"model.connector.modality_projection.proj.weight": (text_width, 4 * config["hidden_size"])}
    return _siglip("model.vision_model", config) | connector


def _gemma3(config, text_width):
    width, name = config["hidden_size"], "multi_modal_projector"
    projector = {f"{name}.mm_input_projection_weight": (width, text_width), f"{name}.mm_soft_emb_norm.weight": (width,)}
    return _siglip("vision_tower.vision_model", config) | projector


def _paddleocr(config, text_width):
    width, merged = config["hidden_size"], 4 * config["hidden_size"]
    shapes = _modules("mlp_AR", pre_norm=(width,), linear_1=(merged, merged), linear_2=(text_width, merged))
    unused = {"embeddings.packing_position_embedding.weight": (8, width), "head.probe": (1, 1, width)}
    shapes |= {f"visual.vision_model.{name}": shape for name, shape in unused.items()}
    return _siglip("visual.vision_model", config) | shapes


def _qwen3(config, text_width):
    width, inner, side = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    shapes = _modules("model.visual", patch_embed__proj=(width, 3, 2, side, side))
    shapes["model.visual.pos_embed.weight"] = (config["num_position_embeddings"], width)
    for layer in (f"model.visual.blocks.{number}" for number in range(config["depth"])):
        shapes |= _modules(layer, norm1=(width,), norm2=(width,), attn__qkv=(3 * width, width))
        shapes |= _modules(layer, attn__proj=(width, width))
        shapes |= _modules(f"{layer}.mlp", linear_fc1=(inner, width), linear_fc2=(width, inner))
    deepstack = {
        f"deepstack_merger_list.{n}": 4 * width for n in range(len(config.get("deepstack_visual_indexes", ())))
    }
    for name, normed in ({"merger": width} | deepstack).items():
        mlp = {"linear_fc1": (4 * width, 4 * width), "linear_fc2": (text_width, 4 * width)}
        shapes |= _modules(f"model.visual.{name}", norm=(normed,), **mlp)
    return shapes


def _qwen2_5(config, text_width):
    width, inner, side = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    shapes = _modules("visual", False, patch_embed__proj=(width, 3, 2, side, side), merger__ln_q=(width,))
    shapes |= _modules("visual.merger", mlp__0=(4 * width, 4 * width), mlp__2=(text_width, 4 * width))
    for layer in (f"visual.blocks.{number}" for number in range(config["depth"])):
        shapes |= _modules(layer, False, norm1=(width,), norm2=(width,))
        shapes |= _modules(f"{layer}.attn", qkv=(3 * width, width), proj=(width, width))
        shapes |= _modules(f"{layer}.mlp", gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))
    return shapes


def _gemma4(config, text_width):
    width, inner, head_dim, name = (
        *(config[key] for key in ("hidden_size", "intermediate_size", "head_dim")),
        "model.vision_tower",
    )
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = _modules(name, False, patch_embedder__input_proj=(width, 3 * config["patch_size"] ** 2))
    shapes[f"{name}.patch_embedder.position_embedding_table"] = (2, config["position_embedding_size"], width)
    shapes["model.embed_vision.embedding_projection.weight"] = (text_width, width)
    shapes |= {f"{name}.std_{part}": (width,) for part in ("bias", "scale") if config["standardize"]}
    products = {"self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    products |= {"self_attn.o": (width, queries), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    bounds = ("input_min", "input_max", "output_min", "output_max") if config["use_clipped_linears"] else ()
    for layer in (f"{name}.encoder.layers.{number}" for number in range(config["num_hidden_layers"])):
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        shapes |= _modules(layer, False, **{f"{norm}_layernorm": (width,) for norm in norms})
        shapes |= _modules(f"{layer}.self_attn", False, q_norm=(head_dim,), k_norm=(head_dim,))
        for part, shape in (products | {"mlp.down": (width, inner)}).items():
            shapes[f"{layer}.{part}_proj.linear.weight"] = shape
            shapes |= {f"{layer}.{part}_proj.{bound}": () for bound in bounds}
    return shapes


_TOWERS = dict.fromkeys(("idefics3", "smolvlm"), _idefics3) | {"gemma3": _gemma3, "gemma4": _gemma4}
_TOWERS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3)
_TOWERS |= {"qwen2_5_vl": _qwen2_5, "paddleocr_vl": _paddleocr}
