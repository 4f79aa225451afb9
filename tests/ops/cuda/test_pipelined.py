"""Steps that the host does not wait for, over a stand-in for NVIDIA's driver whose stream runs as late as it may."""

import ctypes
import re
from collections import deque
from pathlib import Path

import pytest

pytest.importorskip("triton")

import triton

from paddlewheel.ops.check import cases
from paddlewheel.ops.cuda import CudaBackend, pipelined
from paddlewheel.ops.cuda import driver as driver_module
from tests.checkpoints import tiny_checkpoint
from tests.ops.cuda.interpreter import InterpretedMemory
from tests.runners import make_runner, random_prompt, request, run

HEADER = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()


class Driver:
    """Each call is held to its declaration: its name, its count of arguments, and that only a flag is a bare int."""

    def __init__(self):
        self.stream, self.allocations, self.deepest = deque(), [], 0

    def __getattr__(self, name):
        parameters = re.search(rf"CUDAAPI {name.removesuffix('_v2')}\((.*?)\);", HEADER)[1].split(",")
        assert name.endswith("_v2") == bool(re.search(rf"#define {name.removesuffix('_v2')} .*_v2", HEADER)) or (
            name == "cuEventElapsedTime"  # whose first version every driver has
        )

        def call(*arguments):
            assert [type(it) is int for it in arguments] == ["unsigned int" in it for it in parameters]
            getattr(type(self), f"_{name}", lambda *_: None)(self, *(getattr(it, "_obj", it) for it in arguments))
            return 0

        return call

    def drain(self):
        while self.stream:
            self.stream.popleft()[1]()

    def _cuMemHostAlloc(self, address, size, flags):
        self.allocations.append(ctypes.create_string_buffer(size.value))
        address.value = ctypes.addressof(self.allocations[-1])

    def _cuEventCreate(self, event, flags):
        event.value = id(event)

    def _cuEventRecord(self, event, stream):
        self.stream.append((event.value, lambda: None))
        self.deepest = max(self.deepest, sum(bool(event) for event, _ in self.stream) // 2)

    def _cuEventSynchronize(self, event):
        while any(waited == event.value for waited, _ in self.stream):
            self.stream.popleft()[1]()

    def _cuEventElapsedTime(self, milliseconds, began, ended):
        milliseconds.value = 250

    def _cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self.stream.append((None, lambda: ctypes.memmove(target.value, source.value, size.value)))

    _cuMemcpyDtoHAsync_v2 = _cuMemcpyHtoDAsync_v2


class LateMemory(pipelined.Pipelined, InterpretedMemory):
    def run(self, launches):
        driver_module.library().stream.append((None, lambda: InterpretedMemory.run(self, launches)))

    def upload(self, buffer, data):
        driver_module.library().drain()
        super().upload(buffer, data)

    def download(self, buffer, size):
        driver_module.library().drain()
        return super().download(buffer, size)


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(driver_module, "library", lambda: driver)
    monkeypatch.setattr(pipelined, "_release", lambda *handles: None)  # it would run after the stand-in is gone
    return driver


@pytest.mark.slow
def test_the_check_of_fed_picks_passes_with_two_steps_in_the_stream(driver):
    (case,) = [case for case in cases() if "fed to the next step" in case.detail]
    case.check(CudaBackend(LateMemory()), None)
    assert (driver.deepest, len(driver.allocations)) == (2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_overlap_changes_no_bit_of_a_job_with_penalties_and_a_stop(driver, tmp_path, family):
    path = tiny_checkpoint(tmp_path, family, num_hidden_layers=1, num_layers=1)
    sampling = {"temperature": 0.8, "frequency_penalty": 2.0, "logprobs": True, "ignore_eos": True}
    rows = [request(n, random_prompt(3, n), max_tokens=4 - n, **sampling) for n in range(3)]
    expected = run(make_runner(path, CudaBackend(InterpretedMemory()), max_batch_size=2, overlap=False), rows)
    rows[0].sampling.stop_token_ids = expected[0].token_ids[1:2]

    runner = make_runner(path, CudaBackend(LateMemory()), max_batch_size=2)
    stopped, *others = run(runner, rows)
    assert (stopped.logprobs, others) == (expected[0].logprobs[:2], expected[1:])
    assert (driver.deepest, runner._executor.seconds) == (2, 0.25)
    assert len(driver.allocations) <= 3


def test_a_driver_error_has_its_words(monkeypatch):
    class Full:
        def cuMemHostAlloc(self, *arguments):
            return 2

        def cuGetErrorString(self, status, words):
            words._obj.value = b"out of memory"

    monkeypatch.setattr(driver_module, "library", Full)
    with pytest.raises(RuntimeError, match="cuMemHostAlloc failed with CUDA error 2: out of memory"):
        pipelined.call_driver("cuMemHostAlloc")
