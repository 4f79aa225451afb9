"""Tiny vision models through the runner, in the interpreter."""

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops.cuda import CudaBackend
from tests.models.vision.oracle import our_answers, our_requests
from tests.ops.cuda.interpreter import InterpretedMemory
from tests.runners import cpu_backend, make_runner
from tests.towers import image_text, picture, tiny_vision_checkpoint

pytestmark = pytest.mark.slow

SMALL = {  # towers of two blocks at most, which make a few tokens
    "idefics3": {
        "tower": {"image_size": 24},
        "processor": {"max_image_size": {"longest_edge": 24}, "do_image_splitting": False},
    },
    "qwen3_vl": {"tower": {"depth": 2, "deepstack_visual_indexes": [0]}, "num_hidden_layers": 2},
    "qwen2_5_vl": {"tower": {"depth": 2, "window_size": 24}},
    "qwen3_5": {"tower": {"depth": 1}},
    "paddleocr_vl": {"tower": {"num_hidden_layers": 1}},
    "gemma3": {"tower": {"num_hidden_layers": 1}},
    "gemma4": {"processor": {"max_soft_tokens": 6}, "enable_moe_block": False},
}


@pytest.mark.parametrize(
    ("family", "precision", "tolerance"),
    [*((family, {"dtype": "float32"}, 2e-3) for family in SMALL), ("qwen2_5_vl", {"quantization": "int8"}, 0.2)],
)
def test_an_image_gives_the_answer_of_the_cpu(tmp_path, family, precision, tolerance):
    folder = tiny_vision_checkpoint(tmp_path, family, **SMALL[family])
    requests = our_requests(folder, [(f"{image_text(family)}?", [picture(36, 24)])], steps=1)
    runners = (
        make_runner(folder, backend, sees_images=True, max_length=32, max_batch_size=1, **precision)
        for backend in (CudaBackend(InterpretedMemory()), cpu_backend())
    )
    np.testing.assert_allclose(*(our_answers(runner, requests).top_logprobs for runner in runners), atol=tolerance)
