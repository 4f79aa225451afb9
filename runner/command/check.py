"""`paddlewheel-check`: the checks of every operation, and then whole jobs on a tiny random model."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...ops import Backend, check
from ...ops.check.case import expect, matrix

_WIDTH, _VOCABULARY = 128, 272
_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": _VOCABULARY,
    "max_position_embeddings": 64,
    "eos_token_id": 0,
}
_PROMPT = "the mill wheel turns"
_ROWS = [
    {"prompt": _PROMPT},
    {"prompt": f"{_PROMPT} again", "temperature": 0.8, "top_p": 0.9},
    {"prompt": "a", "regex": "[a-m]+"},
]
_OTHER_SPEED = {"max_batch_size": 2, "chunk_size": 16, "overlap": False, "prefix": False, "speculation": "none"}
_LIMIT = 0.1  # on a log-probability, in bfloat16


def main(arguments: Sequence[str] | None = None) -> int:
    job = check.Case(
        "a whole job", "greedy, sampled and constrained rows, under two sets of speed settings", _check_job
    )
    return check.main(arguments, last=[job])


def _check_job(backend: Backend, reference: Backend) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model = _write_model(Path(folder))
        ours, again, expected = (
            _job(model, Path(folder, str(number)), device, settings)
            for number, (device, settings) in enumerate([(backend, {}), (backend, _OTHER_SPEED), (reference, {})])
        )
    expect(ours == again or not backend.exact, "other speed settings gave other results")
    error = float(np.abs(np.subtract(ours[0]["prompt_logprobs"][1:], expected[0]["prompt_logprobs"][1:])).max())
    expect(error <= _LIMIT, f"the prompt's log-probabilities are off by {error:.1e}, and the limit is {_LIMIT}")
    return error


def _job(model: Path, folder: Path, backend: Backend, speed: dict[str, Any]) -> list[dict[str, Any]]:
    from ..api.job import run

    asked: dict[str, Any] = {"max_tokens": 4, "min_tokens": 4, "logprobs": True, "prompt_logprobs": True, "chat": False}
    rows = run(_ROWS, folder, model=model, device=backend, level="ERROR", progress=False, **asked, **speed).to_pylist()
    errors = [row["error"] for row in rows if row.get("error")]
    expect(not errors, f"a row failed: {errors[:1]}")
    return [{field: row[field] for field in ("text", "logprobs", "prompt_logprobs")} for row in rows]


def _write_model(parent: Path) -> Path:
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    (folder := parent / "model").mkdir()
    layer = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    rows = {f"model.layers.0.{name}": _WIDTH for name in layer} | dict.fromkeys(
        ("model.embed_tokens", "lm_head"), _VOCABULARY
    )
    tensors = {name: matrix(seed, outputs, _WIDTH) for seed, (name, outputs) in enumerate(rows.items())}
    norms = ("model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm")
    tensors |= {name: np.ones(_WIDTH, np.float32) for name in norms}
    save_file({f"{name}.weight": values for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG))

    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.add_special_tokens(tokens[:1])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
