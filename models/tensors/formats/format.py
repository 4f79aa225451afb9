"""The `Format` protocol, and `Parts`, through which a format reads the tensors of one quantized matrix."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Protocol

import numpy as np

from ....ops.matrix import BITS, Encoding, Matrix, Weight
from ...config import Config
from ..weights import FLOATS, Weights

_GROUP_STEP = 32  # a plain `Matrix`'s groups are multiples of it
_EXPONENTS = ("U8", "F8_E8M0")  # scales that are powers of two, biased by 127
_UNSET_GROUPS = (-1, 0)  # what compressed-tensors, and GPTQ's first tools, give every input if there is no order


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantized. A scale serves a block of `rows` × `group` weights."""

    encoding: Encoding
    group: int | None = None  # None: all inputs
    rows: int | None = 1  # None: all outputs
    zeros: bool = False  # it has zero points
    ordered: bool = False  # act-order: its groups are not runs of inputs, so a tensor must give each input's group

    @property
    def bits(self) -> int:
        return BITS[self.encoding]


NVFP4 = Scheme("fp4", 16)  # its scales are E4M3, under one more for the whole matrix


@dataclass(frozen=True)
class Parts:
    """The tensors that stand for one matrix. They are named by endings, such as `_scale`, to the name of its floats."""

    weights: Weights
    name: str  # such as `lm_head.weight`
    outputs: int = 0
    inputs: int = 0
    stack: tuple[int, int] | None = None  # which of how many experts, where each tensor holds them all

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def tensor(self, ending: str) -> str:
        """An ending with a dot, such as `.qweight`, follows the module's name."""
        return (self.module if ending.startswith(".") else self.name) + ending

    def __contains__(self, ending: str) -> bool:
        return self.tensor(ending) in self.weights

    def dtype(self, ending: str) -> str:
        return self.weights.describe(self.tensor(ending))[0]

    def shape(self, ending: str) -> list[int]:
        return self.weights.describe(self.tensor(ending))[1][1 if self.stack else 0 :]

    def read(self, ending: str, dtypes: Sequence[str], *shape: int) -> np.ndarray:
        self.weights.ignore_tensor(tensor := self.tensor(ending))
        if self.stack is None:
            return self.weights.peek(tensor, dtypes, shape)
        expert, count = self.stack
        return self.weights.peek(tensor, dtypes, (count, *shape))[expert, ...]

    def refuse(self, ending: str, fault: str) -> NoReturn:
        self.weights.refuse(f"has {self.tensor(ending)} {fault}")

    def group(self, scheme: Scheme) -> int:
        return min(scheme.group or self.inputs, self.inputs)

    def grid(self, scheme: Scheme) -> tuple[int, int]:
        """How many scales there are, each way. The last block of each may be smaller."""
        return -(-self.outputs // (scheme.rows or self.outputs)), -(-self.inputs // self.group(scheme))

    def by_block(self, ending: str, dtypes: Sequence[str], scheme: Scheme) -> np.ndarray:
        """A value for each block, as [outputs, groups]."""
        grid, stored = self.grid(scheme), self.shape(ending)
        flat = grid[1] == 1 and len(stored) < 2 and math.prod(stored) == grid[0]  # one value, or one for each output
        spaced = stored == [grid[0], 1, grid[1], 1]  # as ModelOpt writes blocks
        values = self.read(ending, dtypes, *(stored if flat or spaced else grid)).reshape(grid)
        return values if grid[0] == self.outputs else values[np.arange(self.outputs) // (scheme.rows or self.outputs)]

    def scales(self, ending: str, scheme: Scheme) -> np.ndarray:
        scales = self.by_block(ending, (*FLOATS, *_EXPONENTS), scheme)
        if scales.dtype == np.uint8:  # bfloat16 has the same exponent
            scales = (scales.astype(np.uint16) << 7).view("bfloat16")
        return self.finite(ending, scales)

    def global_scale(self, ending: str) -> np.ndarray:
        """The one scale of the whole matrix, as float32 [outputs, 1], so that fused matrices keep their own."""
        return self.finite(ending, self.by_block(ending, FLOATS, Scheme("fp4", rows=None)).astype(np.float32))

    def finite(self, ending: str, scales: np.ndarray) -> np.ndarray:
        if not np.isfinite(scales).all():
            self.refuse(ending, "with scales that are not finite")
        return scales

    def input_order(self, ending: str, scheme: Scheme) -> np.ndarray | None:
        """The inputs sorted by group, from the tensor that gives each one's. None if they are in order already."""
        if ending not in self and not (scheme.ordered and self.grid(scheme)[1] > 1):
            return None
        groups = self.read(ending, ("I32", "I64"), self.inputs)
        regular = np.arange(self.inputs) // self.group(scheme)
        if np.array_equal(groups, regular) or any((groups == unset).all() for unset in _UNSET_GROUPS):
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], regular):
            self.refuse(ending, f"with groups that do not each hold {self.group(scheme)} inputs")
        return order

    def matrix(
        self,
        scheme: Scheme,
        values: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray | None = None,
        order: np.ndarray | None = None,
    ) -> Matrix:
        """Assemble the `Matrix`. Rows of `values` may be padded to whole words."""
        if self.inputs * scheme.bits % 8:
            self.refuse("", f"at 4 bits with an odd number of inputs, {self.inputs}, which is not supported")
        values = values.view(np.uint8)[:, : self.inputs * scheme.bits // 8]
        return Matrix(values, scheme.encoding, scales, zeros, self.group(scheme), order)

    def nvfp4(self, values: np.ndarray, global_scale: np.ndarray, order: np.ndarray | None = None) -> Weight:
        """Assemble an NVFP4 matrix. One whose groups do not pair up is widened to floats, as no kernel takes it."""
        scales = self.finite("_scale", self.by_block("_scale", ["F8_E4M3"], NVFP4).view("float8_e4m3fn"))
        matrix = replace(self.matrix(NVFP4, values, scales, order=order), block_scales=global_scale)
        return matrix.dequantized() if self.inputs % _GROUP_STEP else matrix


class Format(Protocol):
    """One way to store quantized matrices. The tensors decide which are quantized, not the config's list."""

    @property
    def order_ending(self) -> str | None:
        """The ending of the tensor that gives each input's group, if the format has one."""

    def scheme(self, parts: Parts) -> Scheme | None:
        """How a matrix is quantized, or None if it is stored as floats. It reads no tensor."""

    def matrix(self, parts: Parts, scheme: Scheme) -> Weight: ...


def checked_group(settings: Config, key: str, size: object) -> int | None:
    """A group size from the config, or None for −1, which stands for all inputs."""
    if type(size) is not int or (size != -1 and (size < 1 or size % _GROUP_STEP)):
        settings.refuse(key, f"Use a checkpoint whose groups are whole rows, or a multiple of {_GROUP_STEP} inputs.")
    return None if size == -1 else size


def checked_block(settings: Config, key: str) -> tuple[int | None, int]:
    """A scheme's `group` and `rows`, from the config's block size."""
    sizes = settings.integers(key)
    if len(sizes) != 2 or sizes[0] < 1:
        settings.refuse(key, "It must list a block's outputs and its inputs.")
    return checked_group(settings, key, sizes[1]), sizes[0]


def checked_pattern(settings: Config, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        settings.refuse(key, f"{pattern} is not a regular expression: {error}.")
