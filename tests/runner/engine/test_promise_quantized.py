"""The promise on checkpoints that are stored quantized, whose products round each row of activations by itself."""

import pytest

from paddlewheel.runner.speculation import SpeculationSettings
from tests.checkpoints import tiny_checkpoint
from tests.models.formats.tools import WRITERS, Mxfp4, quantized_checkpoint
from tests.queued import QueuedBackend
from tests.runner.engine.test_promise import SMALL_POOL, lines, workload
from tests.runners import cpu_backend, make_runner, run

pytestmark = pytest.mark.slow

MODELS = {
    "llama": (WRITERS["compressed mixed"], False),
    "granitemoe": (WRITERS["gptq zeros, activation order"], False),
    "glm4_moe": (WRITERS["fp8 ragged blocks"], False),
    "mixtral": (WRITERS["compressed nvfp4"], False),
    "gpt_oss": (Mxfp4(), True),
}


@pytest.fixture(scope="module", params=MODELS)
def quantized(request, tmp_path_factory):
    (writer, stacked), root = MODELS[request.param], tmp_path_factory.mktemp(request.param)
    source = tiny_checkpoint(root / "source", request.param)
    return quantized_checkpoint(source, root, writer, stacked=stacked)[0], workload(request.param)[1:5]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_results_have_the_same_bytes_under_every_speed_setting(quantized, dtype):
    folder, rows = quantized
    results = run(make_runner(folder, dtype=dtype, max_batch_size=1, prefix=False), rows)
    assert [result.error for result in results if result.error] == []
    drafts = SpeculationSettings("cascade", models=[str(folder)], adaptive=False)
    for backend, method, settings in (
        (cpu_backend(2), None, {"block_size": 64, "moe_subbatch_rows": 5}),
        (QueuedBackend(), None, SMALL_POOL | {"chunk_size": 17}),
        (cpu_backend(), drafts, {}),
    ):
        runner = make_runner(folder, backend, method, dtype=dtype, **settings)
        assert lines(run(runner, rows)) == lines(results)
        assert bool(runner.statistics.accepted_tokens) == bool(method)
        assert bool(runner.statistics.preemptions) == ("num_blocks" in settings)
