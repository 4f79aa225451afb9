"""Triton kernels on an NVIDIA GPU. Importing this package imports neither Triton nor Paddle."""

from .backend import CudaBackend
from .memory import Gpu, Memory
from .pipelined import Pipelined

__all__ = ["CudaBackend", "Gpu", "Memory", "Pipelined"]
