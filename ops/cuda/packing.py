"""Stores a quantized `Matrix` at its own width, in the order in which tensor cores take it.

A line is one output's weights. Those of a gate and its up alternate in eights, which puts each pair in one thread.
A run is the 16 to 128 inputs that are summed before their scale is applied.

    values          [experts, panels, runs, 64 lines, a run's bytes]      so a program reads one contiguous stream
    scales, zeros   [experts, panels, words, 64 lines]                    consecutive groups share a 32-bit word

For FP8 tensor cores the values are plain [experts, lines, inputs]. Other codes are widened in registers, where
thread t of a line's four needs inputs 8c + 2t and 8c + 2t + 1 for each c. Its words lie together, and one shift and one
mask take a pair from a word:

    4 bits   high half: odd input of c = 3 2 1 0     low half: even input of c = 3 2 1 0
    8 bits   high half: odd input of c = 1 0         low half: even input of c = 1 0

A matrix that is not `plain` lies in units of 32 four-bit codes, in place of runs. A step is four groups: two or
four units with their low bits, and at 5 or 6 bits one more, with those units' high bits side by side in the same
places. Its minima take the place of zeros, and its block scales are float32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from ..backend import Precision
from ..matrix import BITS, Encoding, Matrix, Weight
from .launch import tiles
from .memory import Gpu, Memory, stored
from .products import Matrices, quantize
from .tensors import BFLOAT16, FLOAT8, FLOAT32, INT32, Pointer, dtype_of

PANEL = 64  # lines
_STEP, _FLOAT32_STEP = 128, 32  # inputs in one turn of a kernel's loop
_UNIT = 32  # codes
_FP8_CAPABILITY = 89
FP8_LARGEST = 448.0
_PACKED_LINES = 256  # at a time, so that their copies stay in the host's cache


@dataclass(frozen=True)
class Scheme:
    """All that a kernel must know of a layout."""

    encoding: Encoding
    native: bool  # the tensor cores multiply it as FP8, by rows that are rounded to FP8
    step: int
    run: int
    runs_per_group: int  # 0 if a line has one scale
    scales: str  # their type
    zero_bits: int  # 0 if there are no zeros
    plain: bool = True
    minima: bool = False
    steps_per_block: int | None = None  # 0 if a line has one block scale, and None if it has none
    table: tuple[int, ...] = ()  # its levels as int8, four to a word

    @classmethod
    def of(cls, matrix: Matrix, dtype: np.dtype, gpu: Gpu) -> "Scheme":
        if not matrix.plain:
            step = 4 * matrix.group
            blocks = matrix.block and (0 if matrix.block == matrix.shape[1] else matrix.block // step)
            table = tuple(np.array(matrix.table or (), np.int8).view(np.int32).tolist())
            layout = matrix.encoding, False, step, matrix.group, 1, matrix.scales.dtype.name, 0
            return cls(*layout, plain=False, minima=matrix.minima is not None, steps_per_block=blocks, table=table)
        step, whole = _STEP if dtype == BFLOAT16 else _FLOAT32_STEP, matrix.group >= matrix.shape[1]
        run = step if whole else gcd(step, matrix.group)
        native = matrix.encoding == "fp8" and dtype == BFLOAT16 and gpu.capability >= _FP8_CAPABILITY
        runs = 0 if whole else matrix.group // run
        zero_bits = 0 if matrix.zeros is None else 32 * run // _STEP  # a step's zeros fill one word: no varying shift
        return cls(matrix.encoding, native, step, run, runs, matrix.scales.dtype.name, zero_bits)

    @property
    def bits(self) -> int:
        return BITS[self.encoding]

    @property
    def scale_bits(self) -> int:
        return 8 * np.dtype(self.scales).itemsize

    def padded(self, inputs: int) -> int:
        return tiles(inputs, self.step) * self.step

    def words(self, inputs: int, bits: int) -> int:
        """How many 32-bit words hold a line's scales, or its zeros."""
        groups = tiles(self.padded(inputs), self.run * self.runs_per_group) if self.runs_per_group else 1
        return tiles(groups * bits, 32)

    def blocks(self, inputs: int) -> int:
        return tiles(inputs, self.step * self.steps_per_block) if self.steps_per_block else 1


@dataclass(frozen=True, kw_only=True)
class Packed(Matrices):
    scheme: Scheme
    zeros: Pointer | None = None  # or minima
    block_scales: Pointer | None = None
    block_minima: Pointer | None = None
    all_outputs: int | None = None  # if this is a shard: those of the whole matrix, whose order of sums it keeps
    orders: Pointer | None = None  # [experts, inputs]


def load(
    memory: Memory, parts: Sequence[Weight], matrices: int, precision: Precision, bias: np.ndarray | None = None
) -> Matrices:
    """Each expert has `matrices` of the parts: one, or a gate and its up. All are floats, or quantized alike."""
    parts = list(parts)  # a sequence may read or quantize each part anew
    floats = [part for part in parts if not isinstance(part, Matrix)]
    if floats and precision.quantization != "fp8":
        return Matrices.load(memory, floats, precision, bias)
    quantized = [part if isinstance(part, Matrix) else in_fp8(part) for part in parts]
    return _packed(memory, quantized, matrices, precision, bias)


def _packed(
    memory: Memory, parts: Sequence[Matrix], matrices: int, precision: Precision, bias: np.ndarray | None
) -> Packed:
    (outputs, inputs), dtype = parts[0].shape, dtype_of(precision)
    scheme, lines = Scheme.of(parts[0], dtype, memory.gpu), lines_of(outputs, matrices)
    experts = [parts[first : first + matrices] for first in range(0, len(parts), matrices)]

    def laid_out(field: str, width: int, run: int, dtype: np.dtype) -> Pointer:
        panels = np.empty((len(experts), lines // PANEL, width // run, PANEL, run), np.uint8)
        in_planes = field == "values" and scheme.bits in (5, 6)
        for expert, out in zip(experts, panels, strict=True):
            arrays = [_field(part, field, scheme) for part in expert]
            for first, block in _blocks(arrays, lines, scheme.padded(inputs) if in_planes else width):
                if in_planes:
                    block = _in_planes(block, scheme.bits)
                if field == "values" and not scheme.native:
                    block = _for_threads(block, run, scheme.bits)
                runs = block.reshape(-1, PANEL, width // run, run)
                out[first // PANEL :][: len(runs)] = runs.swapaxes(1, 2)
        return stored(memory, panels.view(dtype), dtype)

    def table(field: str, words: int) -> Pointer | None:
        return None if getattr(parts[0], field) is None else laid_out(field, 4 * words, 4, INT32)

    width, scale_words = scheme.padded(inputs) * scheme.bits // 8, scheme.words(inputs, scheme.scale_bits)
    run = scheme.run * scheme.bits // 8 if scheme.plain else _UNIT // 2
    orders = [np.arange(inputs) if part.input_order is None else part.input_order for part in parts[::matrices]]
    return Packed(
        laid_out("values", width, *((width, FLOAT8) if scheme.native else (run, INT32))),
        table("scales", scale_words),
        outputs,
        inputs,
        dtype,
        None if bias is None else stored(memory, bias, FLOAT32),
        scheme=scheme,
        zeros=table("zeros", scheme.words(inputs, scheme.zero_bits)) or table("minima", scale_words),
        block_scales=table("block_scales", scheme.blocks(inputs)),
        block_minima=table("block_minima", scheme.blocks(inputs)),
        orders=stored(memory, np.stack(orders), INT32) if any(p.input_order is not None for p in parts) else None,
    )


def lines_of(outputs: int, matrices: int) -> int:
    """The lines of one expert, rounded up to whole panels."""
    return tiles(outputs * matrices, PANEL) * PANEL


def _field(matrix: Matrix, field: str, scheme: Scheme) -> np.ndarray:
    array = getattr(matrix, field)
    if field.startswith("block_"):
        return array.astype(np.float32)
    return array.astype(f"u{scheme.zero_bits // 8}") if field == "zeros" else array


def _blocks(arrays: Sequence[np.ndarray], lines: int, width: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields blocks of lines: the number of the first, and their bytes, padded with zeros."""
    for first in range(0, lines, _PACKED_LINES):
        height = min(_PACKED_LINES, lines - first) // len(arrays)
        block = np.zeros((len(arrays), height, width), np.uint8)
        for array, out in zip(arrays, block, strict=True):
            rows = np.ascontiguousarray(array[first // len(arrays) :][:height]).view(np.uint8)
            out[: len(rows), : rows.shape[1]] = rows
        yield first, block.reshape(len(arrays), -1, 8, width).swapaxes(0, 1).reshape(-1, width)


def _in_planes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes of 5 bits in groups of 32, or of 6 in groups of 16, a byte each, as each step's units of four-bit codes."""
    more = bits - 4
    units = codes.reshape(-1, 4 // more, _UNIT)
    high = np.bitwise_or.reduce(units >> 4 << np.arange(0, 4, more, dtype=np.uint8)[:, None], axis=1, keepdims=True)
    planes = np.concatenate([units & 15, high], axis=1)
    return planes[..., ::2] | planes[..., 1::2] << 4


def _for_threads(block: np.ndarray, size: int, bits: int) -> np.ndarray:
    """Rearranges each `size` bytes."""
    if bits == 8:  # [word, c, thread, odd] → [thread, word, odd, c]
        return block.reshape(-1, size).take(np.arange(size).reshape(-1, 2, 4, 2).transpose(2, 0, 3, 1).ravel(), axis=1)
    words = block.reshape(-1, size).take(np.arange(size).reshape(-1, 4).T.ravel(), axis=1).view(np.uint32)
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):  # two swaps take the odd codes to the high half
        swapped = (words ^ words >> shift) & mask
        words ^= swapped | swapped << shift
    return words.view(np.uint8)


def in_fp8(weight: np.ndarray) -> Matrix:
    """What `model.quantization=fp8` makes of floats: each output's largest weight becomes E4M3's largest."""
    codes, scales = np.empty(weight.shape, FLOAT8), np.empty((len(weight), 1), FLOAT32)
    quantize(weight, codes, scales[:, 0], FP8_LARGEST)
    return Matrix(codes.view(np.uint8), "fp8", scales, None, weight.shape[1])
