"""Hands host matrices, of floats or quantized, to the kernels that pack them."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..backend import Precision
from ..matrix import Matrix, Weight, alike
from .memory import HostMemory


def pack(kernels: Any, device: Any, memory: HostMemory, precision: Precision, *parts: Sequence[Weight]) -> Any:
    """Pack a list of plain matrices, or a list of gates and one of ups. Each matrix is read once, in its turn."""
    copies, packed, forms = len(parts[0]), None, set()
    for copy in range(copies):
        weights = [part[copy] for part in parts]
        quantized = [weight for weight in weights if isinstance(weight, Matrix)]
        forms.add(quantized[0].form if quantized else None)
        if len(forms) > 1 or not alike(weights[0], weights[-1]):
            raise ValueError("matrices that are packed together must be quantized alike")
        packed = packed or _allocate(kernels, memory, precision, weights, copies)
        if quantized:
            order = quantized[0].input_order
            pack_codes = device.pack_codes if quantized[0].plain else device.pack_superblocks
            pack_codes(packed, copy, list(map(_as_bytes, quantized)), [] if order is None else order.tolist())
        else:
            device.pack(packed, copy, list(map(as_source, weights)))
    return packed


def _allocate(kernels: Any, memory: HostMemory, precision: Precision, weights: list[Weight], copies: int) -> Any:
    (outputs, inputs), scheme = weights[0].shape, None
    stored = precision.quantization or precision.dtype
    if isinstance(first := weights[0], Matrix):
        scheme, stored = _scheme(kernels, first), precision.dtype
    shape = (kernels.Format[stored], outputs, inputs, len(weights) == 2)
    buffer = memory.allocate_weights(copies * kernels.Matrix.bytes(*shape, scheme))
    return kernels.Matrix(kernels.Memory(buffer), *shape, copies, scheme)


def _scheme(kernels: Any, matrix: Matrix) -> Any:
    encoding, inputs, blocks = kernels.Encoding[matrix.encoding], matrix.shape[1], matrix.block_scales
    scale_type = kernels.ScaleType[matrix.scales.dtype.name]
    if matrix.plain:
        return kernels.Scheme(encoding, scale_type, matrix.zeros is not None, matrix.group, inputs)
    if matrix.zeros is not None:
        raise ValueError("only a plain matrix has zeros")
    of_blocks = (None, 0) if blocks is None else (kernels.ScaleType[blocks.dtype.name], blocks.shape[1])
    has_minima = matrix.minima is not None
    return kernels.SuperScheme(encoding, matrix.group, inputs, has_minima, scale_type, *of_blocks, matrix.table)


def _as_bytes(matrix: Matrix) -> tuple[np.ndarray | None, ...]:
    others = [matrix.zeros] if matrix.plain else [matrix.minima, matrix.block_scales, matrix.block_minima]
    arrays = matrix.values, matrix.scales, *others
    return tuple(None if array is None else np.ascontiguousarray(array).view(np.uint8) for array in arrays)


def as_source(weight: Any) -> np.ndarray:
    """A matrix as the kernels read it: contiguous, and float32 or the bits of bfloat16."""
    if weight.dtype == ml_dtypes.bfloat16:
        return np.ascontiguousarray(weight).view(np.uint16)
    return np.ascontiguousarray(weight, np.float32)
