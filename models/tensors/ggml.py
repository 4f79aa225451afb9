"""GGML's quantized types, in which GGUF files hold their matrices, as `Matrix`. Every weight keeps its exact value.

A row is a series of blocks of 32 to 256 weights. The common types keep their width. Those under four bits widen to
four, and what makes them small, such as a lattice of levels, is looked up here.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...ops.errors import SetupError
from ...ops.host import usable_cores
from ...ops.matrix import Encoding, Matrix

_WEIGHTS_AT_ONCE = 1 << 21  # so that NumPy's many passes stay in the processor's cache
_MOST_THREADS = 4  # more would wait for the GIL
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Type(NamedTuple):
    weights: int  # in a block
    size: int  # of a block, in bytes
    read: Callable[[np.ndarray], Matrix]  # from [blocks, size] bytes to a matrix with a row for each block


def from_blocks(type_name: str, rows: np.ndarray) -> Matrix:
    """The matrix whose outputs are these rows of blocks: uint8, [outputs, bytes]. It shares no memory with them."""
    if type_name not in TYPES:
        raise SetupError(f"GGML's type {type_name} is not supported. Use a file of another type, such as Q4_K_M.")
    weights, size, read = TYPES[type_name]
    blocks = np.asarray(rows).reshape(len(rows), -1, size).reshape(-1, size)
    first, step = read(blocks[:1]), _WEIGHTS_AT_ONCE // weights
    arrays = {
        name: np.empty((len(blocks), array.shape[1]), array.dtype)
        for name, array in vars(first).items()
        if isinstance(array, np.ndarray)
    }

    def fill(start: int) -> None:
        part = read(blocks[start : start + step])
        for name, array in arrays.items():
            array[start : start + step] = getattr(part, name)

    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
        list(threads.map(fill, range(0, len(blocks), step)))
    whole: dict = {name: array.reshape(len(rows), -1) for name, array in arrays.items()}
    return replace(first, **whole)


# Taking bytes apart. Each function keeps a row for each block.


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16)


def _in_turns(parts: list[np.ndarray], span: int) -> np.ndarray:
    """`span` bytes of each part, then the next `span` of each, and so on."""
    spans = [part.reshape(-1).view(f"V{span}") for part in parts]
    return np.stack(spans, axis=-1).view(np.uint8).reshape(len(parts[0]), -1)


def _fields(packed: np.ndarray, bits: int, span: int, place: int = 0) -> np.ndarray:
    """A byte for each field, shifted to bit `place`. Of every `span` bytes, all the lowest fields come first."""
    packed = np.ascontiguousarray(packed)
    words = packed.view(np.uint16) if packed.shape[1] % 2 == 0 else packed  # NumPy shifts bytes slowly
    mask = words.dtype.type(((1 << bits) - 1 << place) * (0x101 if words.itemsize == 2 else 1))
    shifts = (low - place for low in range(0, 8, bits))
    moved = (words >> shift if shift > 0 else words << -shift if shift else words for shift in shifts)
    return _in_turns([(field & mask).view(np.uint8) for field in moved], span)


def _paired(codes: np.ndarray) -> np.ndarray:
    """Codes under 16, two to a byte."""
    pairs = codes.view(np.uint16)
    return (pairs | pairs >> 4).astype(np.uint8)


def _nibbles(packed: np.ndarray, span: int) -> np.ndarray:
    """4-bit codes, from GGML's order to that of a `Matrix`."""
    words = np.ascontiguousarray(packed).view(np.uint16)
    return _in_turns([_paired(words & 0x0F0F), _paired(words >> 4 & 0x0F0F)], span // 2)


def _signed(fields: np.ndarray, zero: int) -> np.ndarray:
    return fields.view(np.int8) - np.int8(zero)


# Blocks of 32 or 64, with one level of scales


def _q4_0(blocks: np.ndarray) -> Matrix:
    return Matrix(_nibbles(blocks[:, 2:], 16), "int4", _half(blocks, 0), None, 32)


def _q4_1(blocks: np.ndarray) -> Matrix:
    return Matrix(_nibbles(blocks[:, 4:], 16), "int4", _half(blocks, 0), None, 32, minima=-_half(blocks, 2))


def _q5_0(blocks: np.ndarray) -> Matrix:
    fifth = np.unpackbits(np.ascontiguousarray(blocks[:, -20:-16]), bitorder="little").reshape(-1, 32)
    return Matrix(_fields(blocks[:, -16:], 4, 16) | fifth * np.uint8(16), "int5", _half(blocks, 0), None, 32)


def _q5_1(blocks: np.ndarray) -> Matrix:
    return replace(_q5_0(blocks), minima=-_half(blocks, 2))


def _q8_0(blocks: np.ndarray) -> Matrix:
    return Matrix(np.ascontiguousarray(blocks[:, 2:]) ^ np.uint8(128), "int8", _half(blocks, 0), None, 32)


def _iq4_nl(blocks: np.ndarray) -> Matrix:
    return replace(_q4_0(blocks), encoding="table", table=_IQ4_LEVELS)


def _mxfp4(blocks: np.ndarray) -> Matrix:
    exponents = blocks[:, :1].astype(np.uint16)
    scales = np.maximum(exponents << 7, 1 << 6).view(ml_dtypes.bfloat16)  # 2^−127 is a denormal
    return Matrix(_nibbles(blocks[:, 1:], 16), "fp4", scales, None, 32)


def _nvfp4(blocks: np.ndarray) -> Matrix:
    sizes = blocks[:, :4] & np.uint8(0x7F)  # GGML's scales have no sign, and it reads their NaN as zero
    scales = np.where(sizes == 0x7F, np.uint8(0), sizes).view(ml_dtypes.float8_e4m3fn)
    return Matrix(_nibbles(blocks[:, 4:], 8), "fp4", scales, None, 16)


# Blocks of 256, in groups whose scales are small integers


def _with_minima(blocks: np.ndarray, values: np.ndarray, encoding: Encoding) -> Matrix:
    """Q4_K and Q5_K have eight scales and minima of six bits each in three words."""
    scales, minima, rest = (blocks[:, at : at + 4].view(np.uint32)[:, 0].copy() for at in (4, 8, 12))

    def eight(first: np.ndarray, low: np.ndarray) -> np.ndarray:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=-1).view(np.int8)

    matrix = Matrix(values, encoding, eight(scales, rest), None, 32, minima=eight(minima, rest >> 4))
    return replace(matrix, block_scales=_half(blocks, 0), block_minima=_half(blocks, 2))


def _q2_k(blocks: np.ndarray) -> Matrix:
    scales, minima = (blocks[:, :16] & 15).view(np.int8), (blocks[:, :16] >> 4).view(np.int8)
    matrix = Matrix(_paired(_fields(blocks[:, 16:80], 2, 32)), "int4", scales, None, 16, minima=minima)
    return replace(matrix, block_scales=_half(blocks, 80), block_minima=_half(blocks, 82))


def _q3_k(blocks: np.ndarray) -> Matrix:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32, place=2)
    scales = _signed(_fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4, place=4), 32)
    return Matrix(_paired(codes), "table", scales, None, 16, block_scales=_half(blocks, 108), table=(*range(-4, 12),))


def _q4_k(blocks: np.ndarray) -> Matrix:
    return _with_minima(blocks, _nibbles(blocks[:, 16:], 32), "int4")


def _q5_k(blocks: np.ndarray) -> Matrix:
    return _with_minima(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32, place=4), "int5")


def _q6_k(blocks: np.ndarray) -> Matrix:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32, place=4)
    return Matrix(codes, "int6", blocks[:, 192:208].view(np.int8), None, 16, block_scales=_half(blocks, 208))


def _iq4_xs(blocks: np.ndarray) -> Matrix:
    scales = _signed(_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1, place=4), 32)
    return Matrix(
        _nibbles(blocks[:, 8:], 16), "table", scales, None, 32, block_scales=_half(blocks, 0), table=_IQ4_LEVELS
    )


# Types whose weights come from a lattice, or are ternary. The gguf package has the lattices.


def _dequantized(type_name: str, blocks: np.ndarray) -> np.ndarray:
    import gguf

    return gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[type_name])


def _ternary(type_name: str, blocks: np.ndarray) -> Matrix:
    unscaled = blocks.copy()
    _half(unscaled, blocks.shape[1] - 2)[:] = 1
    codes = (_dequantized(type_name, unscaled) + 8).astype(np.uint8)
    return Matrix(_paired(codes), "int4", _half(blocks, blocks.shape[1] - 2), None, 256)


def _lattice(type_name: str, group: int, unit: float, sizes: tuple[int, ...], blocks: np.ndarray) -> Matrix:
    """A weight is its block's scale × `unit` × its group's odd scale × plus or minus one of the `sizes`.

    So with 1 for the block's scale, the levels can be divided out of the dequantized weights.
    """
    unscaled = blocks.copy()
    if type_name == "IQ1_M":  # its scale is spread over the top four bits of four words
        words = unscaled[:, -8:].view(np.uint16)
        halves = _paired(words.view(np.uint8)[:, 1::2] >> np.uint8(4)).view(np.float16)
        words[:] = words & 0x0FFF | np.array([0, 0, 0xC000, 0x3000])  # 1.0
    else:
        halves, _half(unscaled, 0)[:] = _half(blocks, 0), 1
    integers = (_dequantized(type_name, unscaled) * np.float32(1 / unit)).reshape(len(blocks), -1, group)
    scales = _LATTICE_SCALES[type_name](blocks).astype(np.int8) * np.int8(2) + np.int8(1)
    table = (*sizes, *(-size for size in sizes), *[0] * (16 - 2 * len(sizes)))
    code_of = np.zeros(256, np.uint8)
    code_of[list(table)] = range(16)
    codes = code_of[(integers / scales[..., None]).astype(np.int8).view(np.uint8)].reshape(len(blocks), -1)
    block_scales = halves.astype(np.float32) * np.float32(unit)
    return Matrix(_paired(codes), "table", scales, None, group, block_scales=block_scales, table=table)


def _threes(blocks: np.ndarray) -> np.ndarray:
    return (blocks[:, -8:].view(np.uint16)[..., None] >> np.arange(0, 12, 3) & 7).reshape(len(blocks), -1)


# Where each type has n, for its groups' scales of 2n + 1.
_LATTICE_SCALES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "IQ1_S": lambda blocks: blocks[:, 35::2] >> 4 & 7,
    "IQ1_M": _threes,
    "IQ2_XXS": lambda blocks: blocks[:, 9::8] >> 4,
    "IQ2_XS": lambda blocks: _fields(blocks[:, -8:], 4, 1),
    "IQ2_S": lambda blocks: _fields(blocks[:, -8:], 4, 1),
    "IQ3_XXS": lambda blocks: blocks[:, 69::4] >> 4,
    "IQ3_S": lambda blocks: _fields(blocks[:, -4:], 4, 1),
}

TYPES = {
    "Q4_0": _Type(32, 18, _q4_0),
    "Q4_1": _Type(32, 20, _q4_1),
    "Q5_0": _Type(32, 22, _q5_0),
    "Q5_1": _Type(32, 24, _q5_1),
    "Q8_0": _Type(32, 34, _q8_0),
    "IQ4_NL": _Type(32, 18, _iq4_nl),
    "MXFP4": _Type(32, 17, _mxfp4),
    "NVFP4": _Type(64, 36, _nvfp4),
    "Q2_K": _Type(256, 84, _q2_k),
    "Q3_K": _Type(256, 110, _q3_k),
    "Q4_K": _Type(256, 144, _q4_k),
    "Q5_K": _Type(256, 176, _q5_k),
    "Q6_K": _Type(256, 210, _q6_k),
    "IQ4_XS": _Type(256, 136, _iq4_xs),
    "TQ1_0": _Type(256, 54, partial(_ternary, "TQ1_0")),
    "TQ2_0": _Type(256, 66, partial(_ternary, "TQ2_0")),
    "IQ1_S": _Type(256, 50, partial(_lattice, "IQ1_S", 32, 1 / 8, (1, 7, 9))),
    "IQ1_M": _Type(256, 56, partial(_lattice, "IQ1_M", 16, 1 / 8, (1, 7, 9))),
    "IQ2_XXS": _Type(256, 66, partial(_lattice, "IQ2_XXS", 32, 1 / 8, (8, 25, 43))),
    "IQ2_XS": _Type(256, 74, partial(_lattice, "IQ2_XS", 16, 1 / 8, (8, 25, 43))),
    "IQ2_S": _Type(256, 82, partial(_lattice, "IQ2_S", 16, 1 / 8, (8, 25, 43))),
    "IQ3_XXS": _Type(256, 98, partial(_lattice, "IQ3_XXS", 32, 1 / 4, (4, 12, 20, 28, 36, 44, 52, 62))),
    "IQ3_S": _Type(256, 110, partial(_lattice, "IQ3_S", 32, 1, (1, 3, 5, 7, 9, 11, 13, 15))),
}
