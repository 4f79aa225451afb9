"""All of the backend's allocations and copies, on one Paddle place."""

import os
import re
import sys
from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ..errors import SetupError
from ..host import available_memory
from ..paddle_import import explaining_build, import_paddle

paddle = import_paddle()
Tensor: TypeAlias = Any


def places() -> list[str]:
    """Every place that this build of Paddle and its plug-ins find on this machine."""
    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    xpus = paddle.device.xpu.device_count() if paddle.is_compiled_with_xpu() else 0
    plugged = paddle.base.core.get_available_custom_device() if paddle.base.core.get_all_custom_device_type() else []
    return [
        "cpu",
        *(f"gpu:{number}" for number in range(gpus)),
        *(f"xpu:{number}" for number in range(xpus)),
        *(name if re.search(r":\d+$", name) else f"{name}:0" for name in plugged),  # a lone device has no number
    ]


def _configure(kind: str) -> None:
    """Set what the backend needs of Paddle on this kind of place, unless the environment already says."""
    # Left alone, both may round a float32 product's inputs to TF32's 10 bits.
    if kind == "xpu" and "XPU_PADDLE_FC_TF32" not in os.environ:
        os.environ.setdefault("XPU_PADDLE_FC_FLOAT", "1")
    if kind == "gpu":
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    # Strided views need a `contiguous` kernel, which a device may lack and the CPU does not stand in for.
    if kind not in ("cpu", "gpu") and "FLAGS_use_stride_kernel" not in os.environ:
        paddle.set_flags({"FLAGS_use_stride_kernel": False})


class Memory:
    """Nothing else creates a tensor or crosses between host and device, so transfers can be counted here."""

    def __init__(self, place: str, total_bytes: int | None = None) -> None:
        if place not in places():
            raise SetupError(f"device.place={place} is not here. Paddle finds: {', '.join(places())}.")
        self.kind, _, number = place.partition(":")
        self._number = int(number or 0)
        _configure(self.kind)
        with explaining_build():
            self._place = paddle.CPUPlace() if self.kind == "cpu" else paddle.set_device(place)
        self._total_bytes = total_bytes
        self.count = lru_cache(maxsize=256)(self._count)

    def upload(self, array: np.ndarray) -> Tensor:
        if array.dtype == ml_dtypes.bfloat16:
            array = array.view(np.uint16)  # Paddle's name for bfloat16 on the host
        return paddle.to_tensor(np.ascontiguousarray(array), place=self._place)

    def download(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def empty(self, shape: list[int], dtype: str) -> Tensor:
        return paddle._C_ops.empty(shape, getattr(paddle, dtype), self._place)

    def full(self, shape: list[int], value: float, dtype: str = "float32") -> Tensor:
        return paddle._C_ops.full(shape, value, getattr(paddle, dtype), self._place)

    def _count(self, length: int, dtype: str = "int32") -> Tensor:
        """0, 1, ..., length − 1. It is shared, so never write to it. Paddle's `arange` would wait for the host."""
        ones = self.full([length], 1, dtype)
        return paddle._C_ops.cumsum(ones, 0, False, False, False) - ones

    def synchronize(self) -> None:
        if self.kind != "cpu":
            paddle.device.synchronize(self._place)

    def free_bytes(self) -> int:
        if self.kind == "cpu":
            return min(available_memory(), self._total_bytes or sys.maxsize)
        held = paddle.base.core.device_memory_stat_current_value("Allocated", self._number)
        if self._total_bytes:
            return max(self._total_bytes - held, 0)
        if self.kind == "xpu":
            return paddle.device.xpu.memory_total(self._number) - paddle.device.xpu.memory_used(self._number)
        if self.kind == "gpu":
            return paddle.device.cuda.get_device_properties(self._number).total_memory - held
        raise SetupError(f"Paddle cannot tell how much memory {self.kind} has. Set device.memory_gib to it.")
