"""Tiny random checkpoints, written in milliseconds and without torch.

Ids 0 to 2 are special, the next 256 are bytes, and a few more are merges. The embedding has further rows, which no
token uses.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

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
_CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 24},
    "granitemoe": _LLAMA
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32, "attention_multiplier": 0.25},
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


def tiny_checkpoint(folder, family="llama", seed=0, **config) -> Path:
    """Write a llama, mistral, granitemoe or t5 checkpoint. `config` overrides keys of its config.json."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | _CONFIGS[family] | config
    shapes = _t5_shapes(config) if family == "t5" else _decoder_shapes(config)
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
    if len(shape) == 1:
        return 1 + 0.1 * noise
    gain = 2 if name == "lm_head.weight" else 0.4 if name.endswith(".q.weight") else 1  # T5 does not scale its scores
    return noise * (gain * shape[-1] ** -0.5)


def _decoder_shapes(config):
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", width // heads)
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,), "self_attn.o_proj": (width, queries)}
    layer |= {f"self_attn.{x}_proj": (rows, width) for x, rows in (("q", queries), ("k", keys), ("v", keys))}
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.router.layer"] = (experts, width)
        layer["block_sparse_moe.input_linear"] = (experts, 2 * inner, width)
        layer["block_sparse_moe.output_linear"] = (experts, width, inner)
    else:
        layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


def _t5_shapes(config):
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
