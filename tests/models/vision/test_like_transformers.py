"""Tiny random checkpoints of each vision family give transformers' prompts, tokens and log-probabilities."""

import pytest

from tests.models.oracle import assert_same_greedy_answers, new_backend
from tests.models.vision.oracle import our_answers, our_requests, transformers_answers
from tests.runners import make_runner
from tests.towers import VISION_FAMILIES, image_text, picture, tiny_vision_checkpoint

pytestmark = pytest.mark.slow

STEPS = 3
PLAIN_GEMMA4 = {"tower": {"use_clipped_linears": False, "standardize": False}, "use_bidirectional_attention": None}
CASES = {family: (family, {}) for family in VISION_FAMILIES} | {
    "gemma4, causal and unclipped": ("gemma4", PLAIN_GEMMA4)
}


@pytest.mark.parametrize("case", CASES)
def test_a_family_answers_as_transformers_does_at_several_image_sizes(tmp_path, case):
    family, changes = CASES[case]
    folder, image = tiny_vision_checkpoint(tmp_path, family, **changes), image_text(family)
    rows = [
        (f"What is {image} this?", [picture(200, 130)]),  # too large, and wide
        (f"{image}{image} or the other one", [picture(9, 17, 1), picture(41, 87, 2)]),  # too small, and of a fit size
        ("No picture", []),
    ]
    prompts, expected = transformers_answers(folder, rows, STEPS)
    requests = our_requests(folder, rows, STEPS)
    assert [one.prompt for one in requests] == prompts
    for backend in ("cpu", "portable"):
        runner = make_runner(folder, new_backend(backend), dtype="float32", sees_images=True, max_length=256)
        assert_same_greedy_answers(our_answers(runner, requests), expected, 2e-4)
