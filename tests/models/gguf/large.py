"""Checks a GGUF file of a published Llama, SmolLM3 or Granite, where that takes too long for the test suite.

    python -m tests.models.gguf.large FILE.gguf HuggingFaceTB/SmolLM2-135M-Instruct

The second name is the checkpoint that llama.cpp made the file of. The check compares token ids with llama.cpp's, and
answers with those of transformers on the `gguf` package's weights. It then prints the hash of some results, which must
be the same under other speed settings. The float32 weights need room on disk and in memory.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
from safetensors.numpy import save_file

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.runner.speculation import SpeculationSettings
from paddlewheel.runner.text.tokenizer import Tokenizer
from tests.models.gguf.tools import AWKWARD_TEXTS, in_llama_cpp
from tests.models.large import PROMPT_TOKENS, STEPS
from tests.models.oracle import FLOAT32, assert_same_greedy_answers, new_backend, our_answers, transformers_answers
from tests.runner.engine.test_promise import lines
from tests.runners import cpu_backend, make_runner, request, run


def write_dequantized(file, original, target):
    """The original's files, with the GGUF file's weights. Each must be near the original's, or it is misplaced."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    config = original.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    dense = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])

    def read(name):
        return gguf.dequantize(stored[name].data, stored[name].tensor_type)

    def counterpart(name):
        if name.endswith("input_linear.weight"):
            return np.hstack([read(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight") for part in ("gate", "up")])
        values = read(names.get_name(name, [".weight"]) or dense.get_name(name, [".weight"]))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            return values.reshape(-1, half, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        return values

    for name in original.source.small_files():
        shutil.copy(original.folder / name, target)
    weights = original.weights()
    for name in weights:  # a file for each, so that one at a time is in memory
        values, before = np.ascontiguousarray(counterpart(name)), weights.read(name, *weights.describe(name)[1])
        some = before[:8].astype(np.float32)
        assert np.linalg.norm(values[:8] - some) <= 0.3 * np.linalg.norm(some), name
        save_file({name: values}, target / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in weights}}
    (target / "model.safetensors.index.json").write_text(json.dumps(index))


def expected_answers(file, name, prompts):
    with tempfile.TemporaryDirectory() as folder:
        write_dequantized(file, Checkpoint.open(name), Path(folder))
        return transformers_answers(folder, prompts, STEPS, True)


def result_hash(file, prompt, *arguments, **settings):
    asked = {"max_tokens": STEPS, "ignore_eos": True, "logprobs": True}
    rows = [request("greedy", prompt, **asked), request("drawn", prompt[:20], temperature=0.8, **asked)]
    results = run(make_runner(file, *arguments, max_length=64, num_blocks=32, **settings), rows)
    return hashlib.sha256(repr(lines(results)).encode()).hexdigest()[:16]


def compare(file, name):
    checkpoint, manual = Checkpoint.open(file), topics["execmodel"]
    tokenizer, texts = Tokenizer(checkpoint), [*AWKWARD_TEXTS, manual]
    assert [tokenizer.encode(text) for text in texts] == in_llama_cpp(("tokenize", Path(file).absolute(), texts))[0]
    assert checkpoint.tokenizer_files.templates == Checkpoint.open(name).tokenizer_files.templates
    prompts = [tokenizer.encode(" ".join(manual.split()), False)[:PROMPT_TOKENS]]
    with ProcessPoolExecutor(1) as process:  # whose memory is free again before our model loads
        expected = process.submit(expected_answers, file, name, prompts).result()
    assert_same_greedy_answers(
        our_answers(checkpoint, new_backend("cpu"), FLOAT32, prompts, expected.tokens), expected, 2e-3
    )
    alone = result_hash(file, prompts[0], max_batch_size=1, prefix=False)
    assert result_hash(file, prompts[0], cpu_backend(2), SpeculationSettings("maxgram"), chunk_size=7) == alone
    print(f"result hash {alone}")


if __name__ == "__main__":
    compare(*sys.argv[1:])
