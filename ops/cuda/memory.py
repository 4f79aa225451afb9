"""The one object through which the backend reaches a GPU: allocation, copies, the stream and graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from time import perf_counter
from typing import TypeAlias

import numpy as np

from ..errors import OutOfMemory, SetupError
from ..install import how_to_install
from ..workspace import Lease
from .launch import Launch
from .tensors import Buffer, Pointer

Wait: TypeAlias = Callable[[], tuple[np.ndarray, float]]  # gives a step's downloaded bytes, and the device's seconds

_OLDEST_CAPABILITY = 80  # Ampere, the first with bfloat16 tensor cores


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for compute capability 9.0
    processors: int
    shared_bytes: int  # the shared memory that one program may have
    assembler: str = ""  # the version of ptxas, if the driver is too old for the one that Triton prefers

    @property
    def kind(self) -> str:
        """All that the bits depend on. Another compiler may order sums anew."""
        return f"{self.name}/triton-{version('triton')}" + (f"/ptxas-{self.assembler}" if self.assembler else "")

    @classmethod
    def open(cls, index: int, name: str, capability: int, stream: Callable[[], int]) -> "Gpu":
        """Check that the kernels can run on a GPU, and direct Triton to it."""
        if capability < _OLDEST_CAPABILITY:
            raise SetupError(
                f"device=cuda needs compute capability 8.0 or later, and {name} has {capability / 10}."
                " Use `device=portable device.place=gpu:0 model.dtype=float32`, or device=cpu."
            )
        require_triton()
        from .compiler import activate, choose_assembler

        return cls(name, capability, *activate(index, capability, stream), choose_assembler(capability))


class Memory(ABC):
    """Copies, launches and graphs all run in the order of the calls, on one stream."""

    gpu: Gpu

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Allocate `size` bytes, which may hold anything."""

    @abstractmethod
    def upload(self, buffer: Buffer, data: np.ndarray) -> None:
        """Copy uint8 `data` to the buffer's start. The caller may change `data` as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer, size: int) -> np.ndarray:
        """Wait for the stream, and copy the buffer's first `size` bytes."""

    @abstractmethod
    def free_bytes(self) -> int:
        """Give the driver back what the framework keeps of dropped buffers, and say how much it then has."""

    @abstractmethod
    def stream(self) -> int:
        """The handle of the stream on which to launch now."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def record(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches in a CUDA graph, without running them, and return what replays it."""

    def enqueue(self, target: Buffer, data: np.ndarray, work: Callable[[], None], source: Buffer, size: int) -> Wait:
        """Upload `data`, do the work, and download `size` bytes. This waits for all three; `Pipelined` does not."""
        start = perf_counter()
        self.upload(target, data)
        work()
        fetched = self.download(source, size) if size else np.empty(0, np.uint8)
        seconds = perf_counter() - start
        return lambda: (fetched, seconds)

    def bind(self, launch: Launch) -> Callable[[int], None]:
        """Load the launch's kernel, and return a function that queues it on a stream."""
        from .compiler import bind

        return bind(launch, self.gpu.capability)


@contextmanager
def needing_room() -> Iterator[None]:
    """Explain a full device. Paddle's allocator raises MemoryError; graphs and Triton pass on the driver's words."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error):
            raise
        raise OutOfMemory(
            "The GPU is out of memory. Lower cache.num_blocks, scheduler.max_batch_size,"
            " prefill.chunk_size, model.max_length or model.moe_subbatch_rows. If the weights do not fit, set"
            " model.quantization=int8 or int4, or share the model among more GPUs with device.parallel."
        ) from error


def empty(memory: Memory, dtype: np.dtype, elements: int) -> Pointer:
    with needing_room():
        return Pointer(Lease(memory.allocate(max(elements, 1) * dtype.itemsize)), dtype)


def stored(memory: Memory, values: np.ndarray, dtype: np.dtype) -> Pointer:
    """A copy of `values` in a buffer of its own."""
    pointer = empty(memory, dtype, values.size)
    if values.size:
        memory.upload(pointer.lease.buffer, np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8))
    return pointer


def fetched(memory: Memory, pointer: Pointer, elements: int) -> np.ndarray:
    if not elements:
        return np.empty(0, pointer.dtype)
    data = memory.download(pointer.lease.buffer, (pointer.offset + elements) * pointer.dtype.itemsize)
    return data.view(pointer.dtype)[pointer.offset :]


def require_triton() -> None:
    if find_spec("triton") is None:
        raise SetupError(f"device=cuda needs Triton, which is not installed. Run {how_to_install('cuda')}.")
