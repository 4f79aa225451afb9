"""The default `Memory`: Paddle's tensors, stream and graphs, on one of the visible GPUs."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import OutOfMemory, SetupError
from ..install import how_to_install
from ..paddle_import import explaining_build, import_paddle
from .driver import call_driver
from .memory import Gpu, needing_room
from .pipelined import Pipelined


class PaddleMemory(Pipelined):
    def __init__(self, number: int = 0) -> None:
        self._paddle, self._number = import_paddle(), number
        with _explained():  # Paddle meets the card when it first needs a context
            self._place, self.gpu = self._open()
            self.allocate(1)
            self.record(lambda: None)  # a first capture makes Paddle's cuBLAS and cuDNN handles, which take memory

    def _open(self) -> tuple[Any, Gpu]:
        paddle, number = self._paddle, self._number
        if not paddle.is_compiled_with_cuda():
            raise SetupError(f"device=cuda needs Paddle's GPU build. Run {how_to_install('cuda')}, or use device=cpu.")
        if not paddle.device.cuda.device_count():
            raise SetupError(
                "device=cuda: Paddle finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, run"
                f" {how_to_install('cuda')} on a machine that has one, or use device=cpu."
            )
        # Otherwise `empty_cache` opens a context on every visible GPU, and fails on one that is full.
        paddle.set_flags({"FLAGS_selected_gpus": str(number)})
        place = paddle.set_device(f"gpu:{number}")
        found = paddle.device.cuda.get_device_properties(number)
        return place, Gpu.open(number, found.name, 10 * found.major + found.minor, self.stream)

    def allocate(self, size: int) -> Any:
        with _explained():
            return self._paddle._C_ops.empty([size], self._paddle.uint8, self._place)

    def upload(self, buffer: Any, data: np.ndarray) -> None:
        source = self._paddle.to_tensor(data, place=self._paddle.CPUPlace())
        with _explained():  # the driver stages pageable memory before it returns
            _start_of(self._paddle, buffer, data.size).copy_(source, False)

    def download(self, buffer: Any, size: int) -> np.ndarray:
        self.synchronize()
        with _explained():  # `numpy()` on a slice would fetch the whole buffer
            return _start_of(self._paddle, buffer, size)._copy_to(self._paddle.CPUPlace(), True).numpy()

    def free_bytes(self) -> int:
        """Paddle counts only its own allocations, so ask the driver, which also sees other processes'."""
        self._empty_cache()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        call_driver("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def stream(self) -> int:
        return self._paddle.device.current_stream(self._place).stream_base.cuda_stream

    def synchronize(self) -> None:
        with _explained():
            self._paddle.device.synchronize(self._place)

    def record(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        self._empty_cache()  # a graph's memory comes from the driver, which cannot take back what Paddle keeps
        try:
            with _explained():
                graph = import_module("paddle.device.cuda.graphs").CUDAGraph(place=self._place)
                graph.capture_begin()
                try:
                    launch_all()
                finally:
                    graph.capture_end()
        except OutOfMemory as error:  # Paddle may still be capturing, so no caller can try again with less
            raise SetupError(str(error)) from error

        def replay() -> None:
            with _explained():
                graph.replay()

        return replay

    def _empty_cache(self) -> None:
        self.synchronize()
        with _explained():
            self._paddle.device.cuda.empty_cache()


@contextmanager
def _explained() -> Iterator[None]:
    """Paddle raises OSError for CUDA's errors, which a job would take for a file's."""
    try:
        with explaining_build(), needing_room():
            yield
    except OSError as error:
        raise SetupError(
            f"The GPU failed: {str(error).strip()}\nRun `paddlewheel-check device=cuda`, and report what it prints."
        ) from error


def _start_of(paddle: Any, buffer: Any, size: int) -> Any:
    """A view of a buffer's first bytes. Indexing may copy, and so does `_slice` if another device is the default."""
    return paddle.base.core.eager.Tensor(buffer.get_tensor()._slice(0, size), buffer.place)
