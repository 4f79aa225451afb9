"""The promise on today's families, whose windows, states and latent caches give the speed settings more to upset."""

from functools import cache

import pytest

from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import VARIATIONS, tiny_checkpoint
from tests.queued import QueuedBackend
from tests.runner.engine.oracle_drafter import OracleDrafter
from tests.runner.engine.test_promise import FOR_EVERY_FAMILY, SMALL_POOL, RestingDrafter, lines, shares_only_within
from tests.runner.speculation.siblings import sibling
from tests.runners import cpu_backend, make_runner, random_prompt, request, run

pytestmark = pytest.mark.slow

HYBRID, WINDOWED = "qwen3_5_text", "gemma3_text"
OTHERS = "smollm3 olmo2 olmo3 phi3 glm4_moe gemma2 gemma4_text gpt_oss qwen3_5_moe_text deepseek_v3 mistral".split()  # noqa: SIM905
MAMBA, CONVOLUTION = "nemotron_h", "lfm2"
SINGLE = FOR_EVERY_FAMILY | {
    "overlap": {"queued": True, "max_batch_size": 3},
    "n-grams": {"method": "suffix"},
    "a cascade": {"method": "cascade", "chunk_size": 17},
}
MIXED = {
    "drafts, overlap and eviction": SMALL_POOL | {"errors": 0.2, "queued": True, "chunk_size": 17},
    "a draft model, 2 threads and blocks of 32": {
        "method": "draft",
        "threads": 2,
        "block_size": 32,
        "max_batch_size": 5,
    },
}
CASES = [(family, name, None) for family in (HYBRID, WINDOWED) for name in SINGLE | MIXED]
CASES += [(family, name, None) for family in OTHERS for name in MIXED]
CASES += [(family, name, None) for family in (MAMBA, CONVOLUTION, "granitemoehybrid", *VARIATIONS) for name in MIXED]
CASES += [(family, name, None) for family in (MAMBA, CONVOLUTION) for name in ("n-grams", "a cascade")]
CASES += [(MAMBA, "drafts, overlap and eviction", "int8")]
CASES += [(family, "drafts, overlap and eviction", "int8") for family in (HYBRID, WINDOWED, *OTHERS)]
CASES += [(family, name, "int4") for family in (HYBRID, WINDOWED, "gpt_oss", "deepseek_v3") for name in MIXED]


def workload():
    """Prompts and answers are longer than the windows, of 24. The repeats are for n-grams."""
    stem, sampled = random_prompt(64), {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.2, "n": 2}
    kinds = [{}, sampled, {}, {"temperature": 1.0, "regex": "(ab|ba){30}"}, sampled, {"choices": ["yes", "no, never"]}]
    rows = [
        request(n, stem[: (64, 48, 0)[n % 3]] + 2 * random_prompt(3 + 2 * n, n), max_tokens=28, logprobs=True, **kind)
        for n, kind in enumerate(kinds)
    ]
    return [*rows, request("scored", stem[:40], continuation=random_prompt(50, 99), logprobs=True)]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def alone(family, quantization):
        """One row at a time, with nothing shared."""
        folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family)
        results = run(make_runner(folder, max_batch_size=1, prefix=False, quantization=quantization), workload())
        assert [result.error for result in results if result.error] == []
        return folder, results

    return alone


@pytest.mark.parametrize(("family", "name", "quantization"), CASES)
def test_results_have_the_same_bytes(family, name, quantization, reference, tmp_path):
    (folder, expected), rows, settings = reference(family, quantization), workload(), dict((SINGLE | MIXED)[name])
    backend = QueuedBackend() if settings.pop("queued", False) else cpu_backend(settings.pop("threads", 1))
    drafter = RestingDrafter(rows, expected, settings.pop("errors")) if "errors" in settings else None
    if method := settings.pop("method", None):
        drafter = SpeculationSettings(method, adaptive=False, models=[sibling(folder, tmp_path / "draft", noise=0.02)])
    runner = make_runner(folder, backend, drafter, quantization=quantization, **settings)
    assert lines(run(runner, rows)) == lines(expected)
    statistics = runner.statistics
    assert bool(statistics.preemptions) == ("eviction" in name)
    assert statistics.cached_prompt_tokens if settings.get("prefix", True) else shares_only_within(rows, statistics)
    assert (0 < statistics.accepted_tokens < statistics.drafted_tokens) == bool(drafter)
    assert "overlap" not in name or backend.fed


@pytest.mark.parametrize("family", [HYBRID, WINDOWED])
def test_a_drafter_is_told_of_the_accepted_tokens_that_are_computed_again(family, reference):
    folder, rows = reference(family, None)[0], [request(0, random_prompt(9), max_tokens=20, ignore_eos=True)]
    drafter, verdicts = OracleDrafter(rows, run(make_runner(folder), rows)), []
    drafter.observe = lambda new, *_: verdicts.extend(new)
    run(make_runner(folder, None, drafter), rows)
    assert (verdicts[0].accepted, verdicts[0].recomputed) == (6, 6 if family == HYBRID else 0)


def test_a_hybrid_computes_a_shared_prefix_of_2000_tokens_once(tmp_path):
    folder = tiny_checkpoint(tmp_path, HYBRID, max_position_embeddings=4096)
    rows = [request(n, random_prompt(2000) + random_prompt(30, n + 1), max_tokens=4, logprobs=True) for n in range(4)]
    runner = make_runner(folder)
    results = run(runner, rows)
    assert runner.statistics.cached_prompt_tokens == 3 * 2000
    assert results[-1:] == run(make_runner(folder, prefix=False), rows[-1:])


def test_a_context_of_8000_tokens_takes_two_windows_of_512(tmp_path):
    folder = tiny_checkpoint(tmp_path, WINDOWED, max_position_embeddings=8192, sliding_window=512)
    runner = make_runner(folder, prefix=False)  # so that no block is kept idle, and those touched were held at once
    (result,) = run(runner, [request(0, random_prompt(7960), max_tokens=41, ignore_eos=True)])
    pool = runner._scheduler.pool
    assert (len(result.token_ids), pool.touched, pool.windows.touched) == (41, 8000 // 16, 2 * 512 // 16)
