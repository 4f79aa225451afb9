"""Image tiles in the scheduler, with the fake model, which checks every slot that a step reads."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from paddlewheel.models.vision.tile import Tile
from paddlewheel.ops import Sampler, Span
from paddlewheel.runner.engine.images import PromptImages
from paddlewheel.runner.engine.requests.generation import Generation, Stopping
from paddlewheel.runner.engine.sequence import Prompt
from tests.runner.engine.fake_model import VOCABULARY, FakeEngine, answer, as_seen

PLACEHOLDER = VOCABULARY


def tile_of(seed, rows, columns):
    return Tile.of(np.random.default_rng(seed).integers(0, 256, (rows, columns, 3)), (rows, columns))


def images_of(tokens, tiles, spatial=False, both_ways=False):
    vision = SimpleNamespace(placeholder=PLACEHOLDER, spatial=spatial, both_ways=both_ways)
    return PromptImages.of(tokens, tiles, vision)


def looking_at(parts, max_tokens=3, **kind):
    """A sequence whose prompt is these tokens and tiles, and the tokens that it must end with."""
    tokens = [it for part in parts for it in ([PLACEHOLDER] * part.tokens if isinstance(part, Tile) else [part])]
    images = images_of(tokens, [part for part in parts if isinstance(part, Tile)], **kind)
    sequence = Generation(Prompt(tokens, images=images), Sampler(prompt_length=len(tokens)), Stopping(max_tokens))
    return sequence, tokens + answer(as_seen(tokens, images), max_tokens)


def run_in_turn(engine, work):
    for sequence, expected in work:
        engine.add(sequence)
        engine.run()
        assert sequence.tokens == expected
    return [sequence.cached_tokens for sequence, _ in work]


@pytest.mark.parametrize("text", [0, 2, 4, 7])
def test_two_images_of_one_size_share_the_text_before_them_and_nothing_more(text):
    first, second = tile_of(0, 3, 3), tile_of(1, 3, 3)
    work = [looking_at([*range(text), tile, 1, 2, 3, 4]) for tile in (first, second, first)]
    cached = run_in_turn(FakeEngine(40, partial_hits=True, tile_tokens=18), work)
    assert cached[:2] == [0, text] and cached[2] >= (text + 12) // 4 * 4


def test_an_image_is_encoded_once_for_questions_that_come_before_it():
    engine, tiles = FakeEngine(40, prompt_tokens=5, tile_tokens=18), [tile_of(0, 3, 3), tile_of(1, 2, 4)]
    assert run_in_turn(engine, [looking_at([question, *tiles, 1]) for question in range(5)]) == [0] * 5
    assert engine.scheduler.statistics.encoded_image_tokens == 9 + 8


def test_a_chunk_ends_within_an_image_only_if_that_is_causal():
    for both_ways, ends in ((False, [4, 8, 12, 13]), (True, [11, 13])):
        engine = FakeEngine(40, prompt_tokens=4, tile_tokens=9)
        engine.add(looking_at([1, 2, tile_of(0, 3, 3), 3, 4], 1, both_ways=both_ways)[0])
        assert [plan.spans[0].end for plan in engine.run()] == ends


def test_coordinates_follow_the_grid_and_the_text_goes_on_after_its_longer_side():
    tiles, p = [tile_of(0, 2, 3), tile_of(1, 2, 1)], PLACEHOLDER
    tokens = [1, p, p, p, p, p, p, 2, p, p, 3]
    expected = [(0, 0, 0), (1, 1, 1), (1, 1, 2), (1, 1, 3), (1, 2, 1), (1, 2, 2), (1, 2, 3)]
    expected += [(4, 4, 4), (5, 5, 5), (5, 6, 5), (7, 7, 7)]
    images, slots = images_of(tokens, tiles, spatial=True), {tile: np.ones(tile.tokens) for tile in tiles}
    for start, end in ((0, 11), (3, 9), (7, 8), (10, 11)):
        images.fill(span := Span(tokens, start, end, []), slots)
        assert list(map(tuple, span.coordinates.tolist())) == expected[start:end]
    assert 11 + images.coordinate_offset == 8


@pytest.mark.parametrize(
    ("shape", "error"),
    [("tppptt", "has 3 image"), ("tpppppt", "has 5 image"), ("tpptppt", "do not match"), ("tpppp", "ends with an")],
)
def test_placeholders_that_do_not_match_the_tiles_are_refused(shape, error):
    with pytest.raises(ValueError, match=error):
        images_of([PLACEHOLDER if letter == "p" else 1 for letter in shape], [tile_of(0, 2, 2)])


def test_random_workloads_read_each_images_own_rows_and_end():
    seen = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        tiles = [tile_of(number, rng.randint(1, 3), rng.choice([1, 3])) for number in range(5)]
        layers = rng.choice([{}, {"window": 6, "window_blocks": rng.choice([6, 30])}, {"slots": 5}])
        engine = FakeEngine(
            rng.choice([16, 24, 60]),
            prefix=rng.random() < 0.8,
            sequences=rng.choice([1, 3]) if "slots" in layers else rng.choice([1, 3, 8]),
            prompt_tokens=rng.choice([1, 7, 64]),
            tile_tokens=rng.choice([9, 20, 60]),
            partial_hits=True,
            chunked="window" in layers or rng.random() < 0.7,
            **layers,
        )
        both_ways = "slots" not in layers and rng.random() < 0.5
        stems = [rng.choices([*tiles, 1, 2, 3], k=4) for _ in range(3)]
        prompts = [rng.choice(stems)[: rng.randint(0, 4)] + rng.choices([*tiles, 1, 2], k=1) + [4] for _ in range(12)]
        expected = dict(looking_at(parts, rng.randint(1, 14), both_ways=both_ways) for parts in prompts)
        engine.add(*expected)
        engine.run()
        assert all(sequence.tokens == tokens for sequence, tokens in expected.items())
        statistics = engine.scheduler.statistics
        seen["preemptions"] += statistics.preemptions
        seen["encoded again"] += statistics.encoded_image_tokens > sum(tile.tokens for tile in tiles)
        seen["resumed within a tile"] += sum(bool(it.images.within(*[it.cached_tokens] * 2)) for it in expected)
    assert min(seen.values()) > 20, seen
