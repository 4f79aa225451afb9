"""Stores matrices, and launches their products with a tile that suits the number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backend import Precision
from .launch import Extent, Launch, covering, tiles
from .memory import Gpu, Memory, stored
from .program import Program
from .rows import converted
from .tensors import BFLOAT16, FLOAT32, INT8, Count, Pointer, Rows, dtype_of

_QUANTIZED_ROWS = 256  # at a time, so that their float32 copy stays in the host's cache
_ROW_TILES_TOGETHER = 8  # programs that run together share this many tiles of rows, which then stay in L2
_MOST_STAGES = 6


class Tile(NamedTuple):
    """Decides speed only: each output sums its inputs in the same order in all of them."""

    outputs: int
    rows: int
    inputs: int
    warps: int
    together: int = 1  # programs that should fit one multiprocessor


# Narrowest first. The narrow ones stream weights, so they are as many and as deep as can be.
_TENSOR_CORE_TILES = (Tile(64, 16, 128, 4, 2), Tile(64, 64, 128, 4), Tile(128, 128, 64, 8), Tile(128, 256, 64, 8))
_FLOAT32_TILES = (Tile(32, 16, 64, 4, 4), Tile(64, 64, 32, 8, 2))


@dataclass(frozen=True)
class Matrices:
    """Some [outputs, inputs] matrices, one after another: a layer's, a gate and its up, or those of every expert."""

    values: Pointer
    scales: Pointer | None  # int8 only: a float32 for each row
    outputs: int
    inputs: int
    dtype: np.dtype  # of the rows that they multiply
    bias: Pointer | None = None

    @classmethod
    def load(
        cls, memory: Memory, parts: Sequence[np.ndarray], precision: Precision, bias: np.ndarray | None = None
    ) -> "Matrices":
        (outputs, inputs), dtype = parts[0].shape, dtype_of(precision)
        offsets = None if bias is None else stored(memory, bias, FLOAT32)
        if not precision.quantization:
            values = parts[0] if len(parts) == 1 else np.stack(list(parts), dtype=dtype, casting="unsafe")
            return cls(stored(memory, values, dtype), None, outputs, inputs, dtype, offsets)
        steps, scales = np.empty((len(parts), outputs, inputs), INT8), np.empty((len(parts), outputs), FLOAT32)
        for number, part in enumerate(parts):
            _quantize(part, steps[number], scales[number])
        return cls(stored(memory, steps, INT8), stored(memory, scales, FLOAT32), outputs, inputs, dtype, offsets)


@dataclass(frozen=True)
class Groups:
    """Unzipped rows, each expert's together."""

    experts: int
    count: Count
    starts: Pointer  # [experts + 1]
    tokens: Pointer  # [rows]
    weights: Pointer  # [rows]


def linear(
    program: Program,
    x: Rows,
    weight: Matrices,
    scale: float = 1.0,
    relu: bool = False,
    add_to: Rows | None = None,
    groups: Groups | None = None,
) -> Rows:
    x = converted(program, x, weight.dtype)
    out = converted(program, add_to, FLOAT32) if add_to else program.rows(x.count, weight.outputs, FLOAT32)
    unread = out.start.plus(0)
    epilogue = {
        "bias": weight.bias.plus(0) if weight.bias else unread,
        "row_weights": groups.weights.plus(0) if groups else unread,
        "scale": float(scale),
        "has_bias": weight.bias is not None,
        "relu": relu,
        "accumulate": add_to is not None,
    }
    _multiply(program, "linear", x, weight, out, groups, epilogue)
    return out


def gated(program: Program, x: Rows, weight: Matrices, gelu: bool = False, groups: Groups | None = None) -> Rows:
    x = converted(program, x, weight.dtype)
    out = program.rows(groups.count if groups else x.count, weight.outputs, weight.dtype)
    epilogue = {"row_tokens": (groups.tokens if groups else x.count.word).plus(0), "gelu": gelu}
    _multiply(program, "gated", x, weight, out, groups, epilogue)
    return out


def _multiply(
    program: Program,
    kernel: str,
    x: Rows,
    weight: Matrices,
    out: Rows,
    groups: Groups | None,
    epilogue: dict[str, Any],
) -> None:
    gpu, count = program.memory.gpu, groups.count if groups else x.count
    experts, matrices = groups.experts if groups else 1, 2 if kernel == "gated" else 1

    def launch(rows: int) -> Launch:
        tile = _tile(gpu, weight, rows, experts, matrices)
        row_tiles = min(rows, (rows + experts * (tile.rows - 1)) // tile.rows)  # each expert may end in a short tile
        together = min(row_tiles, _ROW_TILES_TOGETHER)
        stage = matrices * tile.outputs * weight.values.dtype.itemsize + tile.rows * weight.dtype.itemsize
        return Launch(
            f"products.{kernel}",
            (together, tiles(weight.outputs, tile.outputs), tiles(row_tiles, together)),
            warps=tile.warps,
            stages=min(max(gpu.shared_bytes // tile.together // (stage * tile.inputs), 2), _MOST_STAGES),
            x=x.data,
            weight=weight.values,
            scales=weight.scales or weight.values,
            starts=(groups.starts if groups else count.word).plus(0),
            out=out.data,
            **count.arguments,
            experts=experts if groups else 0,
            outputs=Extent(weight.outputs),
            inputs=Extent(weight.inputs),
            **epilogue,
            EXPERTS=covering(experts, least=128),
            OUTPUTS=tile.outputs,
            ROWS=tile.rows,
            INPUTS=tile.inputs,
        )

    program.add("experts" if groups else kernel, count, launch)


def _tile(gpu: Gpu, weight: Matrices, rows: int, experts: int, matrices: int) -> Tile:
    """The widest tile that the rows half fill and that keeps most of the GPU busy."""
    narrow, medium, *wide = _TENSOR_CORE_TILES if weight.dtype == BFLOAT16 else _FLOAT32_TILES
    rows_each = tiles(rows, experts)
    if rows_each <= narrow.rows:
        return narrow
    for tile in reversed(wide if matrices == 1 else wide[:1]):  # a gated tile has two accumulators
        programs = tiles(rows, tile.rows) * tiles(weight.outputs, tile.outputs)
        if 2 * rows_each > tile.rows and 4 * programs >= 3 * gpu.processors:
            return tile
    return medium


def _quantize(weight: np.ndarray, steps: np.ndarray, scales: np.ndarray) -> None:
    """Symmetric, with a scale for each output, which the product's epilogue applies."""
    for start in range(0, len(weight), _QUANTIZED_ROWS):
        rows = slice(start, start + _QUANTIZED_ROWS)
        values = weight[rows].astype(np.float32)
        scales[rows] = np.maximum(np.abs(values).max(axis=1) / 127, np.finfo(np.float32).tiny)
        steps[rows] = np.rint(values / scales[rows, None])
