"""A quantized matrix on the host, in one form whichever file it came from. Formats make it, and backends pack it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

Encoding: TypeAlias = Literal["int4", "int5", "int6", "int8", "fp4", "fp8", "table"]
BITS: dict[Encoding, int] = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp4": 4, "fp8": 8, "table": 4}
_BY_OUTPUT = ("values", "scales", "zeros", "minima", "block_scales", "block_minima")  # the arrays with a row for each


@dataclass(frozen=True, eq=False)
class Matrix:
    """An [outputs, inputs] matrix. With g = i // group and b = i // block, output o weighs input `input_order[i]` by

        (level(code[o, i]) − zeros[o, g]) × (scales[o, g] × block_scales[o, b]) − minima[o, g] × block_minima[o, b]

    in float32, leaving out what is None. An integer's level is its unsigned code. fp4 is E2M1, fp8 is E4M3, and the
    levels of "table" are in `table`. Only int4 and int8 can have zeros.

    A `plain` matrix may have any group. The others are GGML's types and NVFP4, whose widths are multiples of 32:

        encoding   group    minima     for example
        int4       16, 32   yes        Q2_K, Q4_K, Q4_1
        int5       32       either     Q5_K, Q5_0
        int6       16       no         Q6_K
        table      16, 32   no         Q3_K, IQ4_XS; in groups of 16, levels are within ±63
        fp4        16       no         NVFP4

    Their scales and minima are float16, int8 (0 to 63 if there are minima) or, without minima, float8_e4m3fn.
    """

    values: np.ndarray  # uint8 codes, [outputs, inputs]; at 4 bits two to a byte, the earlier input in the low half
    encoding: Encoding
    scales: np.ndarray  # [outputs, groups]; if plain, float16, bfloat16 or float32; it may be a broadcast view
    zeros: np.ndarray | None  # uint8, [outputs, groups]; None: `zero`
    group: int  # inputs that share a scale; if plain, all of them or a multiple of 32, and the last may be shorter
    input_order: np.ndarray | None = None  # int32, [inputs]; None: as they come
    minima: np.ndarray | None = None  # like the scales
    block_scales: np.ndarray | None = None  # float16 or float32, [outputs, blocks]; a block is 256 inputs, or all
    block_minima: np.ndarray | None = None  # like the block scales, if there are both those and minima
    table: tuple[int, ...] | None = None  # sixteen levels within ±127

    @property
    def bits(self) -> int:
        return BITS[self.encoding]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1] * (2 if self.bits == 4 else 1)

    @property
    def plain(self) -> bool:
        """Whether it has int4, int8, fp4 or fp8 codes, one level of scales, no minima and no groups of 16."""
        if self.minima is not None or self.block_scales is not None or self.group == 16 < self.shape[1]:
            return False
        return self.encoding in ("int4", "int8", "fp4", "fp8")

    @property
    def zero(self) -> int:
        """The zero where there are no `zeros`: an integer's middle code, unless minima take its place."""
        return 1 << self.bits - 1 if self.encoding.startswith("int") and self.minima is None else 0

    @property
    def block(self) -> int | None:
        """The inputs that share a block scale."""
        return None if self.block_scales is None else self.shape[1] // self.block_scales.shape[1]

    @property
    def form(self) -> tuple[object, ...]:
        """What matrices must share to be packed as one."""
        types = (None if array is None else array.dtype.name for array in self._by_output().values())
        return self.encoding, self.group, self.block, self.table, *types

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Matrix":
        """Select outputs, with their scales and zeros. As with an array, a slice is a view."""
        return replace(self, **{name: array[rows] for name, array in self._by_output().items() if array is not None})

    def _by_output(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _BY_OUTPUT}

    def codes(self) -> np.ndarray:
        """The codes, unpacked to a byte for each weight."""
        if self.bits > 4:
            return self.values
        return np.stack([self.values & 15, self.values >> 4], axis=-1).reshape(self.shape)

    def levels(self) -> np.ndarray:
        """What each code stands for, in float32."""
        return levels(self.encoding) if self.table is None else np.array(self.table, np.float32)

    def group_scales(self) -> np.ndarray:
        """Both levels of scales multiplied out: float32, [outputs, groups]."""
        return _multiplied_out(self.scales, self.block_scales)

    def group_minima(self) -> np.ndarray | None:
        return None if self.minima is None else _multiplied_out(self.minima, self.block_minima)

    def dequantized(self) -> np.ndarray:
        """The weights in float32, with the inputs back in their own order."""
        groups = np.arange(self.shape[1]) // self.group
        weights = self.levels()[self.codes()]
        weights -= self.zero if self.zeros is None else self.zeros[:, groups]
        weights *= self.group_scales()[:, groups]
        if (minima := self.group_minima()) is not None:
            weights -= minima[:, groups]
        return weights if self.input_order is None else weights[:, np.argsort(self.input_order)]


def _multiplied_out(of_groups: np.ndarray, of_blocks: np.ndarray | None) -> np.ndarray:
    floats = of_groups.astype(np.float32)
    if of_blocks is None:
        return floats
    return floats * of_blocks.astype(np.float32).repeat(floats.shape[1] // of_blocks.shape[1], axis=1)


Weight: TypeAlias = np.ndarray | Matrix  # either has a `shape` and a `len`, and is indexed by rows


def as_floats(weight: Weight) -> np.ndarray:
    return weight.dequantized() if isinstance(weight, Matrix) else weight


def alike(first: Weight, second: Weight) -> bool:
    """Whether both can be packed for one product: both are floats, or have the same form and input order."""
    if not (isinstance(first, Matrix) and isinstance(second, Matrix)):
        return not (isinstance(first, Matrix) or isinstance(second, Matrix))
    orders = [() if part.input_order is None else part.input_order for part in (first, second)]
    return first.form == second.form and np.array_equal(orders[0], orders[1])


def stacked(parts: Sequence[Weight]) -> Weight:
    """The rows of parts that are `alike`, one after another."""
    matrices = [part for part in parts if isinstance(part, Matrix)]
    if not matrices:
        return concatenated([as_floats(part) for part in parts])
    if not all(alike(parts[0], part) for part in parts):
        raise ValueError("Matrices of different forms or input orders cannot be stacked")
    names = [name for name in _BY_OUTPUT if getattr(matrices[0], name) is not None]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in matrices]) for name in names}
    return replace(matrices[0], **arrays)


def concatenated(parts: Sequence[np.ndarray]) -> np.ndarray:
    same = all(part.dtype == parts[0].dtype for part in parts)  # float16 and bfloat16 have no common type in NumPy
    return np.concatenate(parts if same else [part.astype(np.float32) for part in parts])


def with_inputs(weight: Weight, columns: np.ndarray) -> Weight:
    """`weight[:, columns]`, where a `Matrix` takes only a permutation: codes stay in their groups, in another order."""
    if not isinstance(weight, Matrix):
        return weight.take(columns, axis=1)
    places = np.argsort(columns).astype(np.int32)
    order = places if weight.input_order is None else places[weight.input_order]
    return replace(weight, input_order=None if np.array_equal(order, np.arange(len(order))) else order)


def scaled(weight: Weight, factor: float) -> Weight:
    def times(array: np.ndarray | None) -> np.ndarray:
        return (np.ones((len(weight), 1)) if array is None else array).astype(np.float32) * np.float32(factor)

    if not isinstance(weight, Matrix):
        return times(weight)
    if weight.plain:
        return replace(weight, scales=times(weight.scales))
    minima = None if weight.minima is None else times(weight.block_minima)
    return replace(weight, block_scales=times(weight.block_scales), block_minima=minima)


def levels(encoding: Encoding) -> np.ndarray:
    """What each code stands for, in float32. Those of a table are its matrix's own."""
    import ml_dtypes  # too slow to import for `--help`

    codes = np.arange(1 << BITS[encoding], dtype=np.uint8)
    floats = {"fp4": ml_dtypes.float4_e2m1fn, "fp8": ml_dtypes.float8_e4m3fn}
    return codes.view(floats.get(encoding, np.uint8)).astype(np.float32)
