"""The promise on prompts with images: tiles, M-RoPE over recurrent layers, and images that attend both ways."""

from dataclasses import replace
from functools import cache

import pytest

from paddlewheel.models.special_tokens import Thinking
from paddlewheel.ops.devices import open_device
from paddlewheel.runner.engine import sizing
from paddlewheel.runner.settings.sampling import SamplingParams
from paddlewheel.runner.speculation import SpeculationSettings
from tests.models.vision.oracle import our_requests
from tests.queued import QueuedBackend
from tests.runner.engine.test_promise import RestingDrafter, lines
from tests.runners import cpu_backend, make_runner, random_prompt, request, run
from tests.towers import PLACEHOLDER, STYLES, image_text, picture, tiny_vision_checkpoint

pytestmark = pytest.mark.slow

SETTINGS = {
    "batch 32": {},
    "chunks of 1": {"chunk_size": 1},
    "whole prompts in blocks of 64": {"chunked": False, "chunk_size": 17, "block_size": 64},
    "drafts, overlap and eviction": {"errors": 0.2, "queued": True, "chunk_size": 17},
    "room for two tiles, no prefix cache and eviction": {"tile_bytes": 0, "prefix": False},
    "a cascade and 2 threads": {"method": "cascade", "threads": 2},
    "2 ranks": {"parallel": 2},
}
KINDS = [
    {},
    {"temperature": 0.9, "repetition_penalty": 1.2, "n": 2},
    {"choices": ["yes", "no, never", "not now"]},
    {"temperature": 1.0, "regex": "(ab|ba){20}"},
]
CASES = [(family, name, None) for family in STYLES for name in SETTINGS]
CASES += [("gemma4", "drafts, overlap and eviction", None), ("qwen3_vl", "drafts, overlap and eviction", "int8")]


def workload(folder, family):
    """Rows that differ only in their pixels, in the text before or after an image, or in the order of two images."""
    first, second, wide, mark = picture(40, 30, 0), picture(40, 30, 1), picture(70, 20, 2), image_text(family)
    texts = [(f"Look at this: {mark} What is it?", [image]) for image in (first, second, first, wide)]
    texts += [(f"Look at this: {mark} Who made it?", [first]), (f"Why? {mark} Say.", [first])]
    texts += [(f"{mark}{mark}.", pair) for pair in ([second, wide], [wide, second])]
    rows = [
        replace(row, sampling=SamplingParams(max_tokens=40, logprobs=True, **kind), samples=range(kind.get("n", 1)))
        for row, kind in zip(our_requests(folder, texts, 1), [KINDS[0], *KINDS, *KINDS], strict=False)
    ]
    thinks = SamplingParams(max_tokens=20, reasoning_tokens=6, choices=["yes", "no"], logprobs=True)
    rows.append(replace(rows[1], id="thinks", sampling=thinks, thinking=Thinking("(", ")", opened=True)))
    rows.append(replace(rows[0], id="scored", continuation=random_prompt(20)))
    return [*rows, request("no image", rows[0].prompt, max_tokens=40, logprobs=True)]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @cache
    def alone(family, quantization):
        """One row at a time, with nothing shared."""
        folder = tiny_vision_checkpoint(tmp_path_factory.mktemp(family), family)
        rows, runner = workload(folder, family), make_runner(folder, sees_images=True, quantization=quantization)
        results = []
        for row in rows:
            results += run(runner, [row])
            runner.clear()
        assert [result.error for result in results if result.error] == []
        return folder, rows, results

    return alone


@pytest.mark.parametrize(("family", "name", "quantization"), CASES)
def test_results_have_the_same_bytes(family, name, quantization, reference, monkeypatch):
    (folder, rows, expected), settings = reference(family, quantization), dict(SETTINGS[name])
    backend = QueuedBackend() if settings.pop("queued", False) else cpu_backend(settings.pop("threads", 1))
    backend = open_device("cpu", threads=2, parallel=2) if settings.pop("parallel", None) else backend
    drafter = RestingDrafter(rows, expected, settings.pop("errors")) if "errors" in settings else None
    if method := settings.pop("method", None):
        drafter = SpeculationSettings(method, adaptive=False, models=[str(folder)])
    if "eviction" in name:  # just enough for the longest row
        settings |= {"num_blocks": (max(len(row.prompt) for row in rows) + 55) // 16, "block_ratio": 1.0}
    monkeypatch.setattr(sizing, "_TILE_BYTES", settings.pop("tile_bytes", sizing._TILE_BYTES))
    runner = make_runner(folder, backend, drafter, sees_images=True, quantization=quantization, **settings)
    assert lines(run(runner, rows)) == lines(expected)
    assert bool(runner.statistics.preemptions) == ("eviction" in name)
    assert bool(runner.statistics.accepted_tokens) == bool(drafter)


@pytest.mark.parametrize("family", STYLES)
def test_the_pixels_decide_an_answer_and_each_tile_is_encoded_once(family, reference):
    folder, rows, results = reference(family, None)
    assert rows[0].prompt == rows[1].prompt == rows[-1].prompt
    assert len({results[index].logprobs[0] for index in (0, 1, -1)}) == 3
    run(runner := make_runner(folder, sees_images=True), rows)
    distinct = {tile for row in rows for tile in row.tiles}
    assert runner.statistics.encoded_image_tokens == sum(tile.tokens for tile in distinct)


@pytest.mark.parametrize("family", STYLES)
def test_a_row_without_an_image_has_the_same_bytes_with_the_tower_and_without(family, reference):
    folder, rows, results = reference(family, None)
    assert PLACEHOLDER in rows[-1].prompt
    assert lines(run(make_runner(folder), rows[-1:])) == lines(results[-1:])


def test_what_an_image_cannot_go_with_fails_its_row_by_name(reference):
    folder, rows, _ = reference("idefics3", None)
    echo = replace(rows[0], sampling=SamplingParams(prompt_logprobs=True))
    assert (
        "prompt_logprobs is true, but the prompt has an image"
        in run(make_runner(folder, sees_images=True), [echo])[0].error
    )
    assert "without a vision tower" in run(make_runner(folder), rows[:1])[0].error
