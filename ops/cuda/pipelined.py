"""Steps that the host does not wait for: page-locked copies and events, straight from the CUDA driver.

A framework's own copies stage through pageable memory or wait for the whole stream, and so for the step after.
"""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from functools import cached_property

import numpy as np

from ..workspace import Workspace
from . import driver
from .driver import call_driver
from .launch import covering
from .memory import Memory, Wait
from .tensors import Buffer

_LEAST_BYTES = 1 << 20  # of a stage, so that few sizes are ever allocated


class _Stage:
    """One step's page-locked buffer, for its upload and after that its download, and its two timing events."""

    def __init__(self, size: int) -> None:
        address, self.began, self.ended = c_void_p(), c_void_p(), c_void_p()
        call_driver("cuMemHostAlloc", byref(address), c_size_t(size), 0)
        call_driver("cuEventCreate", byref(self.began), 0)
        call_driver("cuEventCreate", byref(self.ended), 0)
        self.bytes = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))
        weakref.finalize(self, _release, address, self.began, self.ended).atexit = False


def _release(address: c_void_p, began: c_void_p, ended: c_void_p) -> None:
    driver.library().cuEventSynchronize(ended)
    driver.library().cuMemFreeHost(address)
    driver.library().cuEventDestroy_v2(began)
    driver.library().cuEventDestroy_v2(ended)


class Pipelined(Memory):
    """A `Memory` whose `enqueue` returns at once. Its buffers and stream must be a real GPU's."""

    def enqueue(self, target: Buffer, data: np.ndarray, work: Callable[[], None], source: Buffer, size: int) -> Wait:
        call_driver("cuCtxSetCurrent", self._context)  # this thread may be new to CUDA
        lease = self._stages.lease(covering(data.size + size, _LEAST_BYTES))
        stage, stream = lease.buffer, c_void_p(self.stream())
        call_driver("cuEventSynchronize", stage.ended)  # its last step may have been dropped, and never waited for
        sent, fetched = stage.bytes[: data.size], stage.bytes[data.size : data.size + size]
        sent[:] = data
        call_driver("cuEventRecord", stage.began, stream)
        call_driver("cuMemcpyHtoDAsync_v2", c_uint64(target.data_ptr()), _address(sent), c_size_t(sent.size), stream)
        try:
            work()
            if size:
                call_driver(
                    "cuMemcpyDtoHAsync_v2", _address(fetched), c_uint64(source.data_ptr()), c_size_t(size), stream
                )
        finally:
            call_driver("cuEventRecord", stage.ended, stream)

        def wait() -> tuple[np.ndarray, float]:
            milliseconds = c_float()
            call_driver("cuEventSynchronize", lease.buffer.ended)  # naming `lease` holds the stage while `wait` lives
            call_driver("cuEventElapsedTime", byref(milliseconds), stage.began, stage.ended)
            return fetched.copy(), milliseconds.value / 1000

        return wait

    @cached_property
    def _stages(self) -> Workspace[_Stage]:
        return Workspace(_Stage)

    @cached_property
    def _context(self) -> c_void_p:
        """The CUDA context, read in the first step, which runs on the thread that allocated the buffers."""
        context = c_void_p()
        call_driver("cuCtxGetCurrent", byref(context))
        return context


def _address(array: np.ndarray) -> c_void_p:
    return c_void_p(array.ctypes.data)
