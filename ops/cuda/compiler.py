"""Compiles variants, and points Triton's launcher at a GPU. Triton itself would ask torch for the GPU and stream."""

from collections.abc import Callable
from ctypes import byref, c_int
from functools import cache
from importlib import import_module
from math import prod
from subprocess import CalledProcessError
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from ..errors import SetupError
from .driver import call_driver
from .launch import Descriptor, Launch, Variant


def kernel_of(variant: Variant) -> Any:
    module, name = variant.kernel.split(".")
    return getattr(import_module(f".kernels.{module}", __package__), name)


@cache
def compiled(variant: Variant, capability: int) -> Any:
    """Compile a variant, which needs no GPU. Triton keeps binaries on disk, so a later process only loads them."""
    kernel = kernel_of(variant)
    types = {name: type_ for name, type_, _ in variant.parameters} | dict.fromkeys(dict(variant.constants), "constexpr")
    multiples = [name for name, _, multiple_of_16 in variant.parameters if multiple_of_16]
    source = ASTSource(
        kernel,
        signature={name: types[name] for name in kernel.arg_names},
        constexprs=dict(variant.constants),
        attrs={(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in multiples},
    )
    # With fusion on, the compiler could round `a × b + c` once in one variant and twice in another.
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": False}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def bind(launch: Launch, capability: int) -> Callable[[int], None]:
    """Load the kernel now, which a graph's capture would not allow, and return what queues it on a stream."""
    run = compiled(launch.variant, capability)[launch.grid]
    values = [argument_of(launch.values[name]) for name in kernel_of(launch.variant).arg_names]
    return lambda stream: run(*values, stream=stream)


def argument_of(value: Any) -> Any:
    if isinstance(value, Descriptor):
        strides = [prod(value.shape[axis + 1 :]) for axis in range(len(value.shape))]
        return TensorDescriptor(value, list(value.shape), strides, list(value.tile))
    return value


def activate(index: int, capability: int, stream: Callable[[], int]) -> tuple[int, int]:
    """Make Triton use this GPU. Returns its multiprocessors, and the bytes of shared memory that a program may have."""
    try:
        driver = _Driver(index, capability, stream)
    except (RuntimeError, CalledProcessError) as error:
        raise SetupError(
            f"device=cuda: Triton could not build its launcher ({error}). It needs a C compiler and Python's headers:"
            " on Debian, `apt install gcc python3-dev`."
        ) from error
    triton.runtime.driver.set_active(driver)
    properties = driver.utils.get_device_properties(index)
    return properties["multiprocessor_count"], properties["max_shared_mem"]


def choose_assembler(capability: int) -> str:
    """Make Triton assemble what the driver can load. Returns the version of ptxas, if it is not Triton's own choice.

    A driver loads binaries of its own major version of CUDA, and of older ones. From Hopper on, Triton prefers a ptxas
    of CUDA 13, which needs driver 580. Its wheel also has one of 12.9, which knows every card that older drivers do.
    """
    driver = c_int()  # 12040 for CUDA 12.4
    call_driver("cuDriverGetVersion", byref(driver))
    tools = triton.knobs.nvidia
    if int(get_ptxas(capability).version.partition(".")[0]) > driver.value // 1000:
        tools.ptxas_blackwell = tools.ptxas.path  # this sets its environment variable too, for our own subprocesses
    return tools.ptxas.version if capability >= 90 and get_ptxas(capability).path == tools.ptxas.path else ""


class _Driver(CudaDriver):
    def __init__(self, index: int, capability: int, stream: Callable[[], int]) -> None:
        self.utils = CudaUtils()
        self.launcher_cls = CudaLauncher
        self.get_current_device = lambda: index
        self.get_device_capability = lambda device: divmod(capability, 10)
        self.get_current_stream = lambda device: stream()
