"""A kernel launch as plain data, and the compiled variant that it needs.

Triton would specialize a kernel on whichever integers happen to be 1 or a multiple of 16, and another binary may sum in
another order. Here a variant depends only on types, constants and `Extent`s: never on a count or a speed setting.
"""

from typing import Any, NamedTuple

from .tensors import BFLOAT16, FLOAT32, INT8, INT32, Buffer, Pointer

_POINTER_TYPES = {FLOAT32: "*fp32", BFLOAT16: "*bf16", INT8: "*i8", INT32: "*i32"}


class Extent(int):
    """A size from the model's shape. If 16 divides it the compiler is told, and can then use wide loads."""


class Parameter(NamedTuple):
    name: str
    type: str  # in Triton's spelling
    multiple_of_16: bool = False


class Variant(NamedTuple):
    kernel: str  # "module.function", under `kernels`
    parameters: tuple[Parameter, ...]
    constants: tuple[tuple[str, int], ...]
    warps: int
    stages: int


class Launch:
    """Arguments go by name. As in the kernels, those in capitals are compile-time constants."""

    def __init__(self, kernel: str, grid: tuple[int, ...], warps: int = 4, stages: int = 1, **arguments: Any) -> None:
        self.grid = (*grid, 1, 1)[:3]
        self.values: dict[str, int | float] = {}
        self.buffers: list[Buffer] = []  # kept alive, but not leased: later operations may reuse them
        parameters, constants = [], []
        for name, value in arguments.items():
            if name.isupper():
                constants.append((name, value))
            elif isinstance(value, Pointer):
                parameters.append(Parameter(name, _POINTER_TYPES[value.dtype], value.aligned))
                self.buffers.append(value.lease.buffer)
                value = value.lease.buffer.data_ptr() + value.offset * value.dtype.itemsize
            elif isinstance(value, float):
                parameters.append(Parameter(name, "fp32"))
            else:
                parameters.append(Parameter(name, "i32", isinstance(value, Extent) and value % 16 == 0))
                value = int(value)
            self.values[name] = value
        self.variant = Variant(kernel, tuple(parameters), tuple(constants), warps, stages)


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def covering(size: int, least: int = 16) -> int:
    """The smallest power of two that holds `size`. A tensor-core tile needs 16; a larger `least` saves variants."""
    return max(1 << (size - 1).bit_length(), least)
