"""A quantized matrix on the device, at its stored width, and widened for as long as an operation needs it.

XPU and HPU can index int32 but no narrower integer, and have no shifts. So codes are kept in 32-bit words, and are
taken apart in float32, which is exact below 2²⁴.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..matrix import Matrix
from .memory import Memory, Tensor, paddle
from .tensors import taken

_HALF = 1 << 16


class Codes(NamedTuple):
    """Unsigned numbers of 1, 2, 4 or 8 bits."""

    words: Tensor  # int32, [outputs, words], filled up to whole groups
    shifts: Tensor  # 1, 2^−bits, ...: one for each code in half a word
    bits: int

    def take(self, index: Tensor | int) -> "Codes":
        return self._replace(words=taken(self.words, index))

    def widened(self, memory: Memory) -> Tensor:
        # A word is too long for float32. Nearly all of its high half comes off in int32, and what is left fits.
        words = self.words.reshape([-1, 1])
        coarse = (words.cast("float32") * (0.999 / _HALF)).cast("int32")
        low = (words - coarse * memory.full([1], _HALF, "int32")).cast("float32")
        high = coarse.cast("float32") + paddle.floor(low * (1 / _HALF))
        shifted = paddle.floor(paddle.concat([low, high], axis=1).reshape([-1, 1]) * self.shifts)
        return (shifted - paddle.floor(shifted * 0.5**self.bits) * 2.0**self.bits).reshape([-1])


class Factors(NamedTuple):
    """A number for each group: a scale, a zero or a minimum. Bytes are kept as bfloat16, which holds any of them."""

    of_groups: Tensor  # [outputs, groups, 1]
    of_blocks: Tensor | None  # float32, [outputs, blocks, 1]

    def take(self, index: Tensor | int) -> "Factors":
        return Factors(taken(self.of_groups, index), None if self.of_blocks is None else taken(self.of_blocks, index))

    def widened(self) -> Tensor:
        floats = self.of_groups.cast("float32")
        if self.of_blocks is None:
            return floats
        return (floats.reshape([*self.of_blocks.shape[:-1], -1]) * self.of_blocks).reshape(floats.shape)


@dataclass(frozen=True)
class Quantized:
    """An [outputs, inputs] matrix, or a stack with one for each expert."""

    memory: Memory
    codes: Codes
    high: Codes | None  # the bits above the fourth, of 5 or 6
    scales: Factors
    zeros: Factors | None
    minima: Factors | None
    columns: Tensor | None  # int32, [inputs]: where each input's code is
    levels: Tensor | None  # of an encoding that is not an integer
    zero: int  # where there are no `zeros`
    inputs: int

    @classmethod
    def load(cls, memory: Memory, weights: Matrix | Sequence[Matrix]) -> "Quantized":
        matrices = [weights] if isinstance(weights, Matrix) else list(weights)
        first, (_, inputs) = matrices[0], matrices[0].shape

        def upload(parts: list[np.ndarray]) -> Tensor:
            return memory.upload(parts[0] if isinstance(weights, Matrix) else np.stack(parts))

        def codes(bits: int, packed: Callable[[np.ndarray], np.ndarray]) -> Codes:
            words = first.scales.shape[1] * -(-first.group * bits // 32)
            shifts = memory.upload(0.5 ** np.arange(0, 16, bits, dtype=np.float32))
            return Codes(upload([_as_words(packed(m.values), words) for m in matrices]), shifts, bits)

        def floats(field: str) -> Tensor | None:
            if (array := getattr(first, field, None)) is None:
                return None
            dtype = ml_dtypes.bfloat16 if array.itemsize == 1 or array.dtype == ml_dtypes.bfloat16 else np.float32
            return upload([getattr(m, field).astype(dtype)[..., None] for m in matrices])

        def factors(field: str) -> Factors:
            return Factors(floats(field), floats(f"block_{field}"))

        orders = [np.arange(inputs) if m.input_order is None else m.input_order for m in matrices]
        ordered, more = any(m.input_order is not None for m in matrices), first.bits % 4
        return cls(
            memory,
            codes(4, lambda values: _packed(values & 15, 4)) if more else codes(first.bits, lambda values: values),
            codes(more, lambda values: _packed(values >> 4, more)) if more else None,
            factors("scales"),
            None if first.zeros is None else factors("zeros"),
            None if first.minima is None else factors("minima"),
            upload([np.argsort(order).astype(np.int32) for order in orders]) if ordered else None,
            None if first.encoding.startswith("int") else memory.upload(first.levels()),
            first.zero,
            inputs,
        )

    def take(self, index: Tensor | int) -> "Quantized":
        """Some rows of a matrix, or some matrices of a stack."""
        parts = {name: getattr(self, name) for name in ("codes", "high", "scales", "zeros", "minima")}
        some = {name: part.take(index) for name, part in parts.items() if part is not None}
        if self.columns is not None and self.codes.words.ndim == 3:
            some["columns"] = taken(self.columns, index)
        return replace(self, **some)

    def widened(self) -> Tensor:
        """The weights in float32, as `Matrix.dequantized` defines them."""
        weights, scales = self.codes.widened(self.memory), self.scales.widened()
        if self.high is not None:
            weights = weights + self.high.widened(self.memory) * 16.0
        if self.levels is not None:
            weights = paddle.index_select(self.levels, weights.cast("int32"))
        weights = weights.reshape([*scales.shape[:-1], -1])
        if self.zeros is not None or self.zero:
            weights = weights - (float(self.zero) if self.zeros is None else self.zeros.widened())
        weights = weights * scales if self.minima is None else weights * scales - self.minima.widened()
        weights = weights.reshape([*scales.shape[:-2], -1])
        if self.columns is not None:
            return self._in_own_order(weights)
        return weights if weights.shape[-1] == self.inputs else weights[..., : self.inputs]

    def _in_own_order(self, weights: Tensor) -> Tensor:
        if weights.ndim == 2:
            return paddle.index_select(weights, self.columns, axis=1)
        count, outputs, width = weights.shape
        starts = self.memory.count(count) * self.memory.full([1], width, "int32")
        index = (self.columns + starts.reshape([-1, 1])).reshape([-1])
        columns = paddle.index_select(weights.transpose([0, 2, 1]).reshape([-1, outputs]), index)
        return columns.reshape([count, -1, outputs]).transpose([0, 2, 1])


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """As many codes to a byte as fit, with the earliest in the lowest bits."""
    each = 8 // bits
    return reduce(np.bitwise_or, (codes[:, place::each] << place * bits for place in range(each)))


def _as_words(values: np.ndarray, words: int) -> np.ndarray:
    padded = np.zeros((len(values), 4 * words), np.uint8)
    padded[:, : values.shape[1]] = values
    return padded.view(np.int32)
