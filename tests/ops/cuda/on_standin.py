"""`PaddleMemory` on the plug-in of graphs.cc: Paddle allocates, copies, captures and replays; the interpreter computes.

Run as a program, with CUSTOM_DEVICE_ROOT set, it prints what test_paddle_memory.py checks.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

import numpy as np

from paddlewheel.ops.cuda import CudaBackend, Memory
from paddlewheel.ops.cuda.paddle_memory import PaddleMemory
from tests.ops.cuda.interpreter import InterpretedMemory
from tests.runners import make_runner, random_prompt, request, run


class OnStandIn(PaddleMemory):
    enqueue = Memory.enqueue  # `Pipelined` needs NVIDIA's driver

    def __init__(self):
        self.interpreter, self._launches = InterpretedMemory(), []
        self._kernel = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda n: self.interpreter.run([self._launches[n]]))
        super().__init__()
        self._queue = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], "standin.so"))).launch
        self._queue.restype = ctypes.c_bool

    def _open(self):
        return self._paddle.set_device("intel_hpu:1"), self.interpreter.gpu

    def free_bytes(self):
        return self.interpreter.free_bytes()

    def stream(self):
        return self._paddle.device.current_stream(self._place).stream_base.raw_stream

    def bind(self, launch):
        number = len(self._launches)
        self._launches.append(launch)

        def queue(stream):
            assert self._queue(ctypes.c_void_p(stream), self._kernel, number), "not the stream that Paddle captures"

        return queue


def job(folder, memory):
    runner = make_runner(folder, CudaBackend(memory), max_length=16, max_batch_size=1, chunk_size=4)
    (result,) = run(runner, [request(0, random_prompt(3), max_tokens=2, ignore_eos=True, logprobs=True)])
    return result.token_ids, result.logprobs


def after_a_failed_capture(memory):
    """What the capture raised, once the memory has shown that it still works."""
    try:
        memory.record(memory.synchronize)
    except Exception as error:
        memory.synchronize()
        return type(error).__name__
    return None


def copies(memory):
    memory._paddle.set_device("cpu")
    buffer = memory.allocate(6)
    memory.upload(buffer, np.uint8([1, 2, 3, 4, 5, 6]))
    memory.upload(buffer, np.uint8([7, 8]))
    return buffer.place.is_custom_place(), buffer.numpy().tolist(), memory.download(buffer, 3).tolist()


if __name__ == "__main__":
    memory, plain = OnStandIn(), InterpretedMemory()
    found = {"jobs": [job(sys.argv[1], each) for each in (memory, plain)]}
    found["kernels"] = [[launch.variant.kernel for launch in each.ran] for each in (memory.interpreter, plain)]
    print(json.dumps(found | {"failed capture": after_a_failed_capture(memory), "copies": copies(memory)}))
