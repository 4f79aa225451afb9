"""A quantized matrix on the host, in one form whichever file it came from. Formats make it, and backends pack it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

Encoding: TypeAlias = Literal["int4", "int8", "fp4", "fp8"]


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs]. With g = i // group, the weight that output o gives to input `input_order[i]` is

        (level(code[o, i]) − zeros[o, g]) × scales[o, g]

    An integer's level is its unsigned code. fp4 is E2M1 and fp8 is E4M3, and neither has zeros.
    """

    values: np.ndarray  # uint8 codes, [outputs, inputs]; at 4 bits two to a byte, the earlier input in the low half
    encoding: Encoding
    scales: np.ndarray  # [outputs, groups] of float16, bfloat16 or float32; it may be a broadcast view
    zeros: np.ndarray | None  # uint8, [outputs, groups]; None: the middle code of an integer, 8 or 128
    group: int  # inputs that share a scale: all of them, or a multiple of 32; the last group may be shorter
    input_order: np.ndarray | None = None  # int32, [inputs]; None: as they come

    @property
    def bits(self) -> int:
        return 4 if self.encoding in ("int4", "fp4") else 8

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1] * 8 // self.bits

    def codes(self) -> np.ndarray:
        """A byte for each weight."""
        if self.bits == 8:
            return self.values
        return np.stack([self.values & 15, self.values >> 4], axis=-1).reshape(self.shape)

    def dequantized(self) -> np.ndarray:
        """The definition, in float32, with the inputs in their own order."""
        groups = np.arange(self.shape[1]) // self.group
        weights = levels(self.encoding)[self.codes()]
        if self.encoding in ("int4", "int8"):
            weights -= 2 ** (self.bits - 1) if self.zeros is None else self.zeros[:, groups]
        weights *= self.scales.astype(np.float32)[:, groups]
        return weights if self.input_order is None else weights[:, np.argsort(self.input_order)]


Weight: TypeAlias = np.ndarray | Matrix


def levels(encoding: Encoding) -> np.ndarray:
    """What each code stands for, in float32."""
    import ml_dtypes  # too slow to import for `--help`

    codes = np.arange(16 if encoding in ("int4", "fp4") else 256, dtype=np.uint8)
    floats = {"fp4": ml_dtypes.float4_e2m1fn, "fp8": ml_dtypes.float8_e4m3fn}
    return codes.view(floats.get(encoding, np.uint8)).astype(np.float32)
