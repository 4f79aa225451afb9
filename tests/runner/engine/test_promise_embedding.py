"""The promise for vectors: a text's has the same bits in any batch."""

from dataclasses import replace

import pytest

from paddlewheel.ops.devices import open_device
from tests.embedders import classifier, cross_encoder, embedder, embedding_gemma, qwen3_reranker
from tests.runners import make_runner, random_prompt, request, run

MODELS = {
    "an encoder": lambda folder: embedder(folder, dense=True),
    "a cross-encoder": cross_encoder,
    "a relative bias": lambda folder: embedder(folder, "mpnet"),
    "an encoder with windows that classifies": lambda folder: classifier(folder, "modernbert"),
    "a decoder that sees both ways": embedding_gemma,
    "two logits of the last token": qwen3_reranker,
    "a decoder's last token": lambda folder: embedder(folder, "qwen3", {"pooling_mode": "lasttoken"}),
    "a windowed decoder's mean": lambda folder: embedder(folder, "gemma3_text", {"include_prompt": False}),
    "a hybrid's last token": lambda folder: embedder(folder, "qwen3_5_text", {"pooling_mode": "lasttoken"}),
}
KEYS = {"a decoder that sees both ways": {"dimensions": 9}, "two logits of the last token": {"reranker": "qwen3"}}
INT8 = {"quantization": "int8", "cache_dtype": "int8"}
SPEED_SETTINGS = [
    {},
    {"threads": 2, "chunk_size": 7},
    {"max_batch_size": 3, "block_size": 32, "chunked": False},
    {"num_blocks": 4, "chunk_size": 60},
    {"parallel": 3},
]


def workload():
    stem = random_prompt(32)
    prompts = [stem[: 32 * (n % 2)] + random_prompt(1 + n, n) for n in range(16)]
    return [replace(request(n, prompt), first_part=n % 5) for n, prompt in enumerate(prompts * 2)]


@pytest.mark.parametrize("precision", [{}, pytest.param(INT8, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_no_speed_setting_changes_a_bit_of_a_vector(tmp_path, model, precision):
    folder, precision = MODELS[model](tmp_path), precision | KEYS.get(model, {})
    alone = run(make_runner(folder, max_batch_size=1, prefix=False, **precision), workload())
    assert len({(result.embedding, result.score, result.confidence) for result in alone}) >= 16
    for settings in map(dict, SPEED_SETTINGS):
        backend = open_device("cpu", settings.pop("threads", 1), parallel=settings.pop("parallel", 1))
        runner = make_runner(folder, backend, **settings, **precision)
        assert run(runner, workload()) == alone, (backend, settings)
        if not settings:
            assert bool(runner.statistics.cached_prompt_tokens) == ("last token" in model)
