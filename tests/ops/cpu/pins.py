"""Hashes of what the CPU backend computes, which `pins.json` records for every instruction set at once.

    python -m tests.ops.cpu.pins [--isa NAME] [WORD ...]   # check those whose names hold all of the words
    python -m tests.ops.cpu.pins --record                  # after raising ARITHMETIC

This needs neither pytest nor Paddle, so that it also runs on an emulated processor.
"""

import argparse
import hashlib
import json
import math
import sys
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from loguru import logger
from safetensors.numpy import load_file, save_file

from paddlewheel.models.tensors.ggml import TYPES, from_blocks
from paddlewheel.models.vision.tile import Tile
from paddlewheel.ops import ARITHMETIC
from paddlewheel.ops.check.case import BFLOAT16, FLOAT32, INT8
from paddlewheel.ops.check.quantized import SCHEMES
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.ops.cpu.isa import import_kernels
from paddlewheel.ops.cpu.memory import HostMemory
from paddlewheel.ops.matrix import Matrix, levels, scaled
from tests.adapters import tiny_adapter
from tests.checkpoints import FAMILIES, VARIATIONS, tiny_checkpoint
from tests.embedders import classifier, cross_encoder, embedder, embedding_gemma, qwen3_reranker
from tests.runners import make_runner, random_prompt, request, run
from tests.towers import PLACEHOLDER, VISION_FAMILIES, tiny_vision_checkpoint

RECORDED = Path(__file__).with_suffix(".json")
PRECISIONS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "int8-cache": {"cache_dtype": "int8"},
    "fp8-cache": {"cache_dtype": "fp8"},
}
TOWER_PRECISIONS = ("float32", "bfloat16", "int8")  # in the others, a tower computes as in one of these
WEIGHTS = ("float32", "bfloat16", "int8", "int4")


class Draws:
    """Stands in for NumPy's generator, whose numbers may change with its version and with the C library."""

    def __init__(self, seed=0):
        self._seed, self._calls = seed, count()

    def integers(self, end, shape):
        stream = hashlib.shake_128(f"{self._seed} {next(self._calls)}".encode())
        return np.frombuffer(stream.digest(4 * math.prod(shape)), "<u4").reshape(shape) % end

    def uniform(self, low, high, shape):
        return low + (high - low) / 2**24 * self.integers(2**24, shape)

    def normal(self, mean, deviation, shape):
        """Roughly so, with longer tails."""
        return mean + deviation * 3 * self.uniform(-1, 1, shape) * self.uniform(0, 1, shape)

    def standard_normal(self, shape, dtype=np.float32):
        return self.normal(0, 1, shape).astype(dtype)


# Whole models

_ODD = {"hidden_size": 96, "d_model": 96, "intermediate_size": 72, "d_ff": 72}  # no whole number of groups or panels
_PLAIN_HEADS = {"use_qk_norm": False, "attention_bias": False}
_RELATIVES = {  # of the families that tests/checkpoints.py has no configuration for
    "ernie4_5": ("llama", {"head_dim": 24}),
    "ernie4_5_moe": ("glm4_moe", {"moe_num_experts": 8, "moe_k": 3, "moe_num_shared_experts": 1} | _PLAIN_HEADS),
    "gemma4_unified_text": ("gemma4_text", {"hidden_size_per_layer_input": 0, "enable_moe_block": False}),
    "granite": ("llama", {"attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 1.3}),
    "qwen2": ("llama", {"attention_bias": True}),
    "qwen3": ("llama", {"head_dim": 40}),
    "qwen3_moe": ("llama", {"num_experts": 20, "num_experts_per_tok": 3, "moe_intermediate_size": 8}),
}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
_ROPES = {
    "linear": {"factor": 3.0},
    "llama3": _SCALED | {"low_freq_factor": 1, "high_freq_factor": 4},
    "yarn": _SCALED | {"truncate": False, "mscale": 0.7, "mscale_all_dim": 1.1},
    "longrope": _SCALED | {"short_factor": [1.0] * 12, "long_factor": [1 + pair / 7 for pair in range(12)]},
}


def _family(name, folder, **config):
    like, keys = _RELATIVES.get(name, (name, {}))
    return tiny_checkpoint(folder, like, **{"model_type": name} | _ODD | keys | config)


def _mistral3(folder):
    file = _family("mistral", folder) / "config.json"
    file.write_text(json.dumps({"model_type": "mistral3", "text_config": json.loads(file.read_text())}))


def _with_massive_neurons(folder):
    """The quantizers treat these apart."""
    file = _family("llama", folder) / "model.safetensors"
    tensors = load_file(file)
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"][8:10] *= 10
    save_file(tensors, file)


def _generating(length=45):
    asked = {"max_tokens": 4, "ignore_eos": True, "logprobs": True}
    return [
        request("greedy", random_prompt(length), top_logprobs=2, **asked),
        request("top-p", random_prompt(5, 1), temperature=0.8, top_p=0.9, **asked),
        request("top-k", random_prompt(2, 2), temperature=1.3, top_k=40, min_p=0.01, repetition_penalty=1.2, **asked),
        request("choices", random_prompt(3, 3), temperature=2.0, choices=["a", "b", "no"], n=2),
    ]


def _seeing(family):
    """A prompt with two tiles of noise."""
    draws, side = Draws(), 8 if family == "gemma4" else 12
    fixed = {"idefics3": (3, 3), "smolvlm": (3, 3), "gemma3": (4, 4)}
    grids = [fixed.get(family, grid) for grid in ((4, 5), (2, 1))]
    tiles = tuple(Tile.of(draws.integers(256, (side * it[0], side * it[1], 3)), it) for it in grids)
    prompt = [token for tile in tiles for token in [*[PLACEHOLDER] * tile.tokens, *random_prompt(2)]]
    return [replace(request("tiles", prompt, max_tokens=2, ignore_eos=True, logprobs=True), tiles=tiles)]


def _pooled():
    return [request(length, random_prompt(length)) for length in (1, 7, 40)]


def _answers(write, requests, backend, folder, adapted=False, **settings):
    with patch("numpy.random.default_rng", Draws):
        write(folder)
        if adapted:
            settings["adapter"] = tiny_adapter(folder / "adapter", folder, rank=5, use_rslora=True)
    results = run(make_runner(folder, backend, entropy=requests is not _pooled, **settings), requests())
    assert [result.error for result in results if result.error] == []
    figures = ("token_ids", "logprobs", "top_logprobs", "entropy", "mean_entropy", "choice_probs", "choice_mass")
    plain = [[getattr(result, name) for name in (*figures, "embedding", "score")] for result in results]
    return json.dumps(plain, allow_nan=False, default=bytes.hex).encode()


def _models():
    def each(name, write, requests=_generating, precisions=PRECISIONS, **settings):
        return {f"{name} {it}": partial(_answers, write, requests, **PRECISIONS[it], **settings) for it in precisions}

    pins, llama = {}, partial(_family, "llama")
    for name in sorted([*FAMILIES, *VARIATIONS, *_RELATIVES]):
        pins |= each(name, partial(_family, name))
    pins |= each("mistral3", _mistral3)
    for name in VISION_FAMILIES:
        write = partial(tiny_vision_checkpoint, family=name)
        pins |= each(name, write, partial(_seeing, name), TOWER_PRECISIONS, sees_images=True, max_length=64)
    for kind, keys in _ROPES.items():
        rotated = partial(llama, rope_scaling={"rope_type": kind} | keys)
        pins |= each(f"{kind}-rope", rotated, precisions=["float32"], max_length=128)
    wide = partial(llama, hidden_size=320, intermediate_size=1100, num_hidden_layers=1, vocab_size=2100)
    pins |= each("wide", wide, partial(_generating, 20), WEIGHTS)
    long = partial(llama, hidden_size=64, num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=2048)
    pins |= each("long", long, partial(_generating, 1100), ["float32", "bfloat16", "int8-cache", "fp8-cache"])
    pins |= each("massive", _with_massive_neurons, precisions=["int8", "int4"])
    pins |= each("lora", llama, precisions=WEIGHTS, adapted=True)
    pins |= each("expert-lora", partial(_family, "glm4_moe"), precisions=WEIGHTS, adapted=True)
    poolings = {f"pooling_mode_{it}_tokens": True for it in ("mean", "max", "mean_sqrt_len", "weightedmean")}
    for name in ("bert", "roberta", "xlm-roberta", "qwen3"):
        write = (
            partial(embedder, family=name, dense=True)
            if name == "bert"
            else partial(embedder, family=name, pooling=poolings)
        )
        pins |= each(f"{name}-embedder", write, _pooled, WEIGHTS)
    for name in ("mpnet", "modernbert"):
        pins |= each(f"{name}-embedder", partial(embedder, family=name), _pooled, WEIGHTS)
    for name in ("distilbert", "modernbert", "qwen3"):
        pins |= each(f"{name}-classifier", partial(classifier, family=name), _pooled, WEIGHTS[:2])
    pins |= each("embeddinggemma", embedding_gemma, _pooled, WEIGHTS, dimensions=20)
    pins |= each("qwen3-reranker", qwen3_reranker, _pooled, WEIGHTS[:2], reranker="qwen3")
    return pins | each("reranker", cross_encoder, _pooled, WEIGHTS)


# Single operations


def _stored(scheme, backend, folder):
    """Products with a matrix that a checkpoint holds as codes."""
    draws, table, outputs, group = Draws(), levels(scheme.encoding), 40, scheme.group or scheme.inputs
    finite = np.flatnonzero(np.isfinite(table)).astype(np.uint8)
    codes, groups = finite[draws.integers(len(finite), (outputs, scheme.inputs))], (outputs, -(-scheme.inputs // group))
    weight = Matrix(
        codes if len(table) == 256 else codes[:, ::2] | codes[:, 1::2] << 4,
        scheme.encoding,
        draws.uniform(0.01, 0.1, groups).astype(np.float32).astype(scheme.scales),
        draws.integers(len(table), groups).astype(np.uint8) if scheme.zeros else None,
        group,
        np.arange(scheme.inputs, dtype=np.int32)[::-1].copy() if scheme.ordered else None,
    )
    return _products(weight, draws, backend)


def _ggml(name, backend, folder):
    """Likewise for random blocks. Float16 scales lose the top bit of their exponents, which makes them finite."""
    draws, (weights, size, _) = Draws(), TYPES[name]
    weight = from_blocks(
        name, draws.integers(256, (40, (1280 if weights == 256 else 320) // weights * size)).astype("B")
    )
    for part in vars(weight).values():
        if isinstance(part, np.ndarray) and part.dtype == np.float16:
            part.view(np.uint16)[:] &= 0xBFFF
    return _products(scaled(weight, 0.3) if name == "NVFP4" else weight, draws, backend)


def _products(weight, draws, backend):
    x = draws.standard_normal((19, weight.shape[1]))
    x[1] = abs(x[1]) + 9  # large everywhere, which sums of 16 bits must make room for
    linears = [backend.load_linear(weight, precision) for precision in (FLOAT32, BFLOAT16)]
    return bits_of([backend.get(backend.linear(backend.put(x[:rows]), it)) for it in linears for rows in (2, 19)])


def _extremes(backend, folder):
    """Rows of every size from denormal to huge, and ordinary rows with one value that is out of the ordinary."""
    draws, width = Draws(), 83
    sizes = [np.ldexp(draws.standard_normal((width,)), twos) for twos in (-140, -126, -100, -63, -20, 4, 7, 62, 120)]
    specials = [0.0, -0.0, float.fromhex("0x1.fffp-127"), np.inf, -np.inf, np.nan, -np.nan]
    odd = draws.standard_normal((len(specials), width))
    odd[:, 21] = specials
    x, gains = np.vstack([*sizes, odd, np.zeros(width, np.float32)]), draws.standard_normal((2, width))
    operations = [
        partial(backend.norm, norm=backend.load_norm(gains[0], 1e-6, FLOAT32)),
        partial(backend.layer_norm, weights=backend.load_table(gains), epsilon=1e-12),
        partial(backend.cap, limit=30.0),
        backend.gelu,
        *(partial(backend.gate, x=backend.put(x), activation=it) for it in ("silu", "gelu_tanh", "sigmoid")),
    ]
    weight = draws.standard_normal((20, width)) / np.float32(16)
    weight[3] = specials[2]  # a denormal that bfloat16 would round up to a normal number
    operations += [partial(backend.linear, weight=backend.load_linear(weight, it)) for it in (FLOAT32, BFLOAT16, INT8)]
    return bits_of([backend.get(operation(backend.put(x))) for operation in operations])


def bits_of(arrays):
    """A NaN's sign and payload are left out, since x86 and Arm choose them differently."""
    return b"".join(np.where(it == it, it, np.array(np.nan, np.float32)).tobytes() for it in arrays)


PINS = _models() | {f"stored {scheme}": partial(_stored, scheme) for scheme in SCHEMES} | {"extremes": _extremes}
_FORMS = ("Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "NVFP4")  # not plain
PINS |= {f"stored {name}": partial(_ggml, name) for name in _FORMS}


def hashes(names, isa, kernels):
    """Compute these pins with one build of the kernels, which also does int4's search."""
    with (
        patch.dict("os.environ", PADDLEWHEEL_CACHE_GIB="0"),
        patch("paddlewheel.ops.cpu.backend.import_kernels", lambda _: (isa, kernels)),
        patch("paddlewheel.ops.cpu.rounding.import_kernels", lambda _: (isa, kernels)),
    ):
        for name in names:
            with TemporaryDirectory() as folder:
                yield name, hashlib.sha256(PINS[name](CpuBackend(1), Path(folder))).hexdigest()[:16]


def recorded():
    stored = json.loads(RECORDED.read_text())
    assert stored["arithmetic"] == ARITHMETIC, "ARITHMETIC has changed: run `python -m tests.ops.cpu.pins --record`"
    return stored["hashes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--isa", default="no_amx")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    logger.remove(), HostMemory.do_without_paddle()
    isa, kernels = import_kernels(args.isa)
    if args.record:
        found = dict(hashes(PINS, isa, kernels))
        RECORDED.write_text(json.dumps({"arithmetic": ARITHMETIC, "hashes": found}, indent=2) + "\n")
        return print(f"Recorded {len(found)} hashes from {isa}.")
    names, expected = [name for name in PINS if set(args.words) <= set(name.split())], recorded()
    wrong = 0
    for name, found in hashes(names, isa, kernels):
        if found != expected.get(name):
            wrong += 1
            print(f"{name} differs.", flush=True)
    print(f"{isa}: {len(names) - wrong} of {len(names)} hashes are as recorded.")
    sys.exit(bool(wrong) or not names)


if __name__ == "__main__":
    main()
