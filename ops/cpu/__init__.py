"""C++ kernels, built once for each instruction set and chosen at run time."""

from .backend import CpuBackend
from .isa import instruction_sets

__all__ = ["CpuBackend", "instruction_sets"]
