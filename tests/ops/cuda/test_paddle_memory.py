"""`PaddleMemory` with no GPU: on a stand-in plug-in, and over a mock of Paddle's GPU build."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops import SetupError
from paddlewheel.ops.cuda import Gpu, paddle_memory
from tests.checkpoints import tiny_checkpoint
from tests.ops.cuda.interpreter import SMALL_GPU


@pytest.mark.slow
def test_a_job_in_paddles_own_tensors_and_graphs_gives_the_interpreters_bits(tmp_path):
    (plugins := tmp_path / "plugins").mkdir()
    headers, here = Path(find_spec("paddle").origin).parent / "include", Path(__file__).parent
    build = ["-std=c++17", "-shared", "-fPIC", f"-I{headers}", here / "graphs.cc", "-o", plugins / "standin.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *build], check=True)
    environment = os.environ | {"CUSTOM_DEVICE_ROOT": str(plugins), "FLAGS_selected_intel_hpus": "1"}
    command = [sys.executable, "-m", "tests.ops.cuda.on_standin", tiny_checkpoint(tmp_path, num_hidden_layers=1)]
    done = subprocess.run(command, cwd=here.parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["jobs"][0] == found["jobs"][1] and len(found["jobs"][0][0]) == 2
    assert found["kernels"][0] == found["kernels"][1]  # so none ran as it was captured
    assert found["failed capture"] == "SetupError"
    assert found["copies"] == [True, [7, 8, 3, 4, 5, 6], [7, 8, 3]]  # though the CPU is now the default place


@pytest.fixture
def paddle(monkeypatch):
    paddle = MagicMock()
    monkeypatch.setattr(paddle_memory, "import_paddle", lambda: paddle)
    monkeypatch.setattr(paddle_memory, "import_module", lambda name: paddle.graphs)
    monkeypatch.setattr(paddle_memory, "call_driver", paddle.driver)
    monkeypatch.setattr(Gpu, "open", lambda *arguments: SMALL_GPU)
    return paddle


def called(paddle, *wanted):
    return [word for name, _, _ in paddle.mock_calls if (word := name.rpartition(".")[2]) in wanted]


def test_only_its_own_gpu_is_selected_when_the_cache_is_emptied(paddle):
    paddle_memory.PaddleMemory(2).free_bytes()
    assert called(paddle, "set_flags", "empty_cache")[:2] == ["set_flags", "empty_cache"]
    paddle.set_flags.assert_called_once_with({"FLAGS_selected_gpus": "2"})


def test_a_capture_comes_before_the_first_measurement_and_each_follows_an_emptied_cache(paddle):
    memory = paddle_memory.PaddleMemory()
    memory.free_bytes()
    memory.record(lambda: None)
    steps = ["capture_begin", "driver", "capture_begin"]
    assert called(paddle, "empty_cache", *steps) == [word for step in steps for word in ("empty_cache", step)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("CUDA error(2), out of memory.", r"out of memory\. Lower cache\.num_blocks"),
        ("CUDA error(700), an illegal memory access", r"(?s)The GPU failed: .*CUDA error\(700\).*paddlewheel-check"),
    ],
    ids=["full", "another fault"],
)
@pytest.mark.parametrize("call", ["allocate", "upload", "download", "synchronize", "free_bytes", "record", "replay"])
def test_a_cuda_error_is_never_taken_for_a_files(paddle, call, words, message):
    memory = paddle_memory.PaddleMemory()
    memory.replay = memory.record(lambda: None)
    failing = (paddle._C_ops.empty, paddle.base.core.eager.Tensor().copy_, paddle.device.synchronize)
    for function in (*failing, paddle.graphs.CUDAGraph().replay):
        function.side_effect = OSError(f"(External) {words}")
    buffer = MagicMock()
    arguments = {"allocate": [1], "upload": [buffer, np.uint8([1])], "download": [buffer, 1], "record": [print]}
    with pytest.raises(SetupError, match=message):
        getattr(memory, call)(*arguments.get(call, ()))
