"""`device.tune` changes which kernels a job runs, and no bit of its results."""

import pytest

pytest.importorskip("triton")

from paddlewheel.ops.cuda import variants
from paddlewheel.runner.settings.device import DeviceSettings
from tests.checkpoints import tiny_checkpoint
from tests.ops.cuda.interpreter import InterpretedMemory
from tests.runners import make_runner, random_prompt, request, run


@pytest.mark.slow
def test_a_job_in_which_a_candidate_wins_every_race_has_the_bits_of_the_default_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # Probes are too large for the interpreter, and so a wrong candidate would reach the results here.
    monkeypatch.setattr(variants, "_findings", lambda _, race, names: [variants.Finding("", names[-1], chosen=True)])
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 64}
    folder, results, kernels = tiny_checkpoint(tmp_path, **shape), [], []
    for tune in (False, True):
        memory = InterpretedMemory()
        monkeypatch.setattr("paddlewheel.ops.cuda.backend.PaddleMemory", lambda memory=memory: memory)
        runner = make_runner(folder, DeviceSettings("cuda", tune=tune).open(), max_length=16, max_batch_size=1)
        rows = [request(0, random_prompt(5), max_tokens=2, ignore_eos=True, logprobs=True, temperature=1.0)]
        results.append(run(runner, rows))
        kernels.append({launch.variant.kernel.partition(".")[0] for launch in memory.ran})
    assert results[0] == results[1]
    assert kernels[1] - kernels[0] >= {"tiled", "streaming"}
