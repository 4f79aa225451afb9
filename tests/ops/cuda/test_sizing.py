"""The real `load_runner` on cards that only count bytes. `python -m benchmarks.cuda_sizing` has every preset."""

import gc
import json
import re
import weakref

import pytest

pytest.importorskip("triton")

from benchmarks import cuda_sizing
from benchmarks.cuda_sizing import CARDS, GIB, Sizer, found
from paddlewheel.ops import SetupError
from paddlewheel.ops.cuda import CudaBackend
from paddlewheel.ops.cuda.dry import DryMemory
from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import PUBLISHED, tiny_checkpoint, write_tokenizer
from tests.ops.cuda.interpreter import SMALL_GPU
from tests.runners import make_runner


def wide_llama(folder, inner, layers=2):
    """A Llama whose MLP is so wide that a step takes far more than a typical model's would."""
    sizes = {"hidden_size": 1024, "intermediate_size": inner, "num_attention_heads": 8, "vocab_size": 32000}
    config = {"model_type": "llama", "max_position_embeddings": 65536, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"num_hidden_layers": layers}))
    write_tokenizer(folder)
    return str(folder)


@pytest.mark.parametrize("card", CARDS)
def test_the_cache_takes_what_a_measured_step_leaves_but_for_the_drivers_gibibyte(tmp_path, card):
    sizes = Sizer(wide_llama(tmp_path, 1 << 18), max_length=65536).on(card)
    assert sizes.workspace > sizes.chunk << 19  # one row of the MLP, in bfloat16
    assert GIB < sizes.left < 1.6 * GIB


class Keeping(DryMemory):
    """As Paddle does, it keeps a dropped buffer's memory until it is asked what is free, and reuses the best fit."""

    def __init__(self, gpu, size):
        super().__init__(gpu, size)
        self._kept = []

    def allocate(self, size):
        chunk = min((it for it in self._kept if it.shape[0] >= size), key=lambda it: it.shape[0], default=None)
        if chunk:
            self._kept.remove(chunk)
        buffer = DryMemory(self.gpu).allocate(size)  # it stands for the chunk, which alone is counted
        weakref.finalize(buffer, self._kept.append, chunk or super().allocate(size))
        return buffer

    def free_bytes(self):
        self._kept.clear()
        return super().free_bytes()


def test_no_cache_is_cut_from_the_measured_steps_buffers_and_none_of_them_waits_for_the_collector(
    tmp_path, monkeypatch
):
    sizer = Sizer(wide_llama(tmp_path, 1 << 18, layers=8))
    monkeypatch.setattr(cuda_sizing, "DryMemory", Keeping)
    gc.disable()
    try:
        assert sizer.on("L4").left > 1.4 * GIB
    finally:
        gc.enable()


def test_a_default_step_is_halved_until_it_fits_and_one_that_was_asked_for_is_refused(tmp_path):
    path = wide_llama(tmp_path, 1 << 20)
    sizes = Sizer(path).on("4090")
    assert sizes.chunk < 4096 and sizes.workspace < 4.5 * GIB and sizes.left > GIB  # of about 11 GiB
    with pytest.raises(SetupError, match=r"no room for the cache.*prefill\.chunk_size"):
        Sizer(path, chunk_size=8192).on("4090")


def test_too_many_blocks_are_refused_with_the_most_that_fit(tmp_path):
    path = wide_llama(tmp_path, 4096)
    with pytest.raises(SetupError, match=r"cache\.num_blocks is 170000") as refusal:
        Sizer(path, num_blocks=170_000).on("L4")
    assert GIB < Sizer(path, num_blocks=int(re.search(r"to (\d+)", str(refusal.value))[1])).on("L4").left < 1.6 * GIB


def test_a_draft_models_step_is_measured_too_and_its_first_capture_is_let_go(tmp_path):
    folder, memory = (
        tiny_checkpoint(tmp_path, "qwen3_5_text", max_position_embeddings=8192),
        DryMemory(SMALL_GPU, 2 * GIB),
    )
    settings = {"max_batch_size": 256, "chunk_size": 2048}
    runner = make_runner(folder, CudaBackend(memory), SpeculationSettings("draft", models=[str(folder)]), **settings)
    assert runner._scheduler.pool.size < 256 * 8192 // 16  # so memory was the limit
    assert memory.free_bytes() == pytest.approx(1.5 * GIB, abs=5 << 20)


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are not at hand")
def test_a_published_model_that_nearly_fills_its_card_runs_and_one_too_large_is_told_what_fits(tmp_path):
    sizer = Sizer(found("microsoft/phi-4", [PUBLISHED], tmp_path))
    assert sizer.on("5090").left > GIB
    with pytest.raises(SetupError, match=r"take 2\d\.\d GiB.*model\.quantization=int8"):
        sizer.on("L4")
