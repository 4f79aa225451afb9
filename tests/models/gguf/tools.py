"""Makes GGUF files, and the checkpoints in floats that they stand for."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.peers.install import LLAMA_SOURCE, PYTHON
from tests.checkpoints import CHAT_TEMPLATE, END, MERGES, SPECIAL_TOKENS, START

HAS_PEERS, NO_PEERS = LLAMA_SOURCE.exists(), "needs llama.cpp: python -m benchmarks.peers.install"
AWKWARD_TEXTS = [
    *("", " ", "   ", "\n", " \n\n \t\r\n x", "  leading and trailing  ", "a" + " " * 37 + "b\n" + "\t" * 5 + "c"),
    "I'LL say it's 1234567.890, and they'Ve DON'T 3rd x86_64 camelCase HTTPServer a./\n/b 1,000,000 ½ ٣٤٥ Ⅷ",
    "naïve Ünit ﬁ İstanbul ǅ ß ΣΊΣΥΦΟΣ Привет, мир! 中文，日本語のテキスト 한국어 עברית हिन्दी ภาษาไทย",
    "🙂👩‍👩‍👧‍👦🇩🇪 \u00a0no-break\u2003em\u200bzero \U0001f9a4 \ufffd",
    'def f(x):\r\n    return {"a": [x**2, x//3]}  # ...!?\n\n\n</div>\\n http://a.b/c?d=e&f',
    "<|im_start|>user\nHi <|im_end|> <|endoftext|>x<|end_of_text|><s> a b<|im_ <think>\n",
]


def in_llama_cpp(*calls):
    """Each call is the name of a function in llama_cpp_tools.py, and its arguments."""
    command = [PYTHON, "-P", Path(__file__).with_name("llama_cpp_tools.py")]
    done = subprocess.run(command, input=json.dumps(calls, default=str), capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def with_distinct_weights(folder):
    """Nudge a checkpoint's matrices until no value occurs twice. Then a weight can be found in any file by value."""
    tensors = load_file(folder / "model.safetensors")
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim > 1}
    bits = np.concatenate([matrix.ravel() for matrix in matrices.values()]).view(np.uint32).astype(np.int64)
    order, steps = np.argsort(bits), np.arange(len(bits))
    bits[order] = np.maximum.accumulate(bits[order] - steps) + steps
    parts = np.split(bits.astype(np.uint32).view(np.float32), np.cumsum([it.size for it in matrices.values()])[:-1])
    tensors |= {name: part.reshape(matrices[name].shape) for name, part in zip(matrices, parts, strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def dequantized(folder, in_float32, quantized, target):
    """A copy of the checkpoint, in which each weight is what the `gguf` package reads for it in the quantized file.

    The float32 file, of which that was made, tells where each weight went. So nothing here knows a name or a layout.
    """
    before = {tensor.name: tensor.data for tensor in gguf.GGUFReader(in_float32).tensors}
    rounded = [tensor for tensor in gguf.GGUFReader(quantized).tensors if tensor.tensor_type.name != "F32"]
    keys = np.concatenate([before[tensor.name].ravel() for tensor in rounded])
    values = np.concatenate([gguf.dequantize(tensor.data, tensor.tensor_type).ravel() for tensor in rounded])
    keys, values = keys[order := np.argsort(keys)], values[order]
    tensors, replaced = load_file(folder / "model.safetensors"), 0
    for name, tensor in tensors.items():
        places = np.searchsorted(keys, tensor).clip(max=len(keys) - 1)
        if tensor.ndim > 1 and np.array_equal(keys[places], tensor):
            tensors[name], replaced = values[places], replaced + tensor.size
    assert replaced == len(keys)
    shutil.copytree(folder, target)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


def types_in(file):
    return {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def tiny_gguf(file, folder, types=None, metadata=None, extra=None, **options):
    """A tiny Llama or Mixtral as GGUF, through the `gguf` package, so that some tests need no llama.cpp.

    `types` maps patterns of matrices' names to their types, and the first that matches counts. `metadata` overrides
    keys, or with None removes them. `extra` adds tensors, and `options` are `GGUFWriter`'s. Gives the first file.
    """
    config = json.loads((folder / "config.json").read_text())
    keys = _metadata(folder, config) | (metadata or {})
    writer = gguf.GGUFWriter(file, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (_tensors(folder, config) | (extra or {})).items():
        chosen = (it for pattern, it in (types or {}).items() if re.search(pattern, name))
        type = gguf.GGMLQuantizationType[next(chosen, "F32") if values.ndim > 1 and "_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(values, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(file))[0]


def _metadata(folder, config):
    tokens = list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    spare, special = range(len(tokens), config["vocab_size"]), len(SPECIAL_TOKENS)
    return {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
        "llama.rope.freq_base": config.get("rope_theta"),
        "llama.expert_count": config.get("num_local_experts"),
        "llama.expert_used_count": config.get("num_experts_per_tok"),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{id}]" for id in spare],
        "tokenizer.ggml.token_type": [3] * special + [1] * (len(tokens) - special) + [5] * len(spare),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in MERGES],
        "tokenizer.ggml.bos_token_id": START,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _tensors(folder, config):
    names, stacks = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    for name, values in sorted(load_file(folder / "model.safetensors").items()):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        name = re.sub(r"model\.(layers\.\d+)\.block_sparse_moe\.experts\.\d\.", r"\1.feed_forward.experts.", name)
        stacks.setdefault(names.get_name(name, [".weight"]), []).append(values)
    return {name: np.stack(stack) if "_exps" in name else stack[0] for name, stack in stacks.items()}
