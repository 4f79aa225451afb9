"""Tiny models of today's families through the runner, in the interpreter."""

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops.cuda import CudaBackend
from paddlewheel.ops.portable import PortableBackend
from tests.checkpoints import GROWING_QUERIES, tiny_checkpoint
from tests.ops.cuda.interpreter import InterpretedMemory
from tests.runners import make_runner, random_prompt, request, run

pytestmark = pytest.mark.slow

HYBRID = "qwen3_5_text"


def scores(folder, backend, prompts=1, **settings):
    """For each prompt, the log-probabilities of its tokens and of two more."""
    runner = make_runner(folder, backend, max_length=32, **settings)
    asked = {"max_tokens": 2, "ignore_eos": True, "logprobs": True, "prompt_logprobs": True}
    requests = [request(str(seed), random_prompt(5, seed), **asked) for seed in range(prompts)]
    return [result.prompt_logprobs[1:] + result.logprobs for result in run(runner, requests)]


@pytest.mark.parametrize(
    "family", [HYBRID, "gemma4_text", "gpt_oss", "deepseek_v3", "nemotron_h", "lfm2", "ministral3"]
)
def test_a_model_scores_as_on_the_portable_backend(tmp_path, family):
    early = {"rope_parameters": GROWING_QUERIES | {"original_max_position_embeddings": 3}}  # within the prompt
    folder = tiny_checkpoint(tmp_path, family, **(early if family == "ministral3" else {}))
    backends = (CudaBackend(InterpretedMemory()), PortableBackend(threads=1))
    np.testing.assert_allclose(*(scores(folder, backend, dtype="float32") for backend in backends), atol=2e-3)


def test_a_hybrid_gives_the_same_bits_whole_and_in_chunks_and_company(tmp_path):
    folder = tiny_checkpoint(tmp_path, HYBRID)
    whole = scores(folder, CudaBackend(InterpretedMemory()), max_batch_size=1)
    assert scores(folder, CudaBackend(InterpretedMemory()), prompts=2, chunk_size=3)[:1] == whole
