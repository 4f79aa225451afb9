"""Kernels that prepare input rows for a quantized product, and that embed tokens from a quantized table."""

import triton
import triton.language as tl

from .. import packing
from .records import live_rows
from .unpacking import levels_of, scales_of

_FP8_LARGEST = tl.constexpr(packing.FP8_LARGEST)
_LEAST_SCALE = tl.constexpr(2.0**-100)


@triton.jit
def arrange(
    x: tl.tensor,  # [tokens, inputs]
    orders: tl.tensor,  # [experts, inputs]
    starts: tl.tensor,
    row_tokens: tl.tensor,
    out: tl.tensor,  # [rows, inputs]
    row_scales: tl.tensor,  # [rows], written if `out` is FP8
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    experts: tl.tensor,
    inputs: tl.tensor,
    EXPERTS: tl.constexpr,
    GATHERS: tl.constexpr,
    ORDERED: tl.constexpr,
    COLUMNS: tl.constexpr,  # covers `inputs`
) -> None:
    """Prepare one row: unzip it, put its columns in the weights' order, and for FP8 scale it by its largest value."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_rows(count, skip, limit):
        return
    columns = tl.arange(0, COLUMNS)
    inside, origins = columns < inputs, columns
    if ORDERED:
        if EXPERTS:
            each = tl.arange(0, EXPERTS)
            ended = (each < experts) & (tl.load(starts + 1 + each, each < experts, 0) <= row)
            orders += tl.sum(ended.to(tl.int32)) * inputs
        origins = tl.load(orders + columns, inside, 0)
    token = tl.load(row_tokens + row).to(tl.int64) if GATHERS else row
    values = tl.load(x + token * inputs + origins, inside, 0.0).to(tl.float32)
    if out.dtype.element_ty.is_fp8():
        scale = tl.maximum(tl.max(tl.abs(values)) / _FP8_LARGEST, _LEAST_SCALE)
        tl.store(row_scales + row, scale)
        values *= 1.0 / scale
    tl.store(out + row * inputs + columns, values.to(out.dtype.element_ty), inside)


@triton.jit
def sum_groups(
    x: tl.tensor,
    out: tl.tensor,  # [rows, groups]
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    inputs: tl.tensor,
    groups: tl.tensor,  # of whole steps, so the last may be empty
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """The sums that minima multiply. Within the product, their order would depend on its tile."""
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    if row >= live_rows(count, skip, limit):
        return
    columns = own[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + row * inputs + columns, columns < inputs, 0.0).to(tl.float32)
    tl.store(out + row * groups + own, tl.sum(values, 1), own < groups)


@triton.jit
def embed(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # or minima
    block_scales: tl.tensor,
    block_minima: tl.tensor,
    orders: tl.tensor,
    index: tl.tensor,  # a line every `index_stride` words
    index_stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    inputs: tl.tensor,
    scale_words: tl.tensor,
    zero_words: tl.tensor,
    block_words: tl.tensor,
    scale: tl.tensor,
    SCHEME: tl.constexpr,
    ORDERED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program dequantizes one step of inputs for `ROWS` tokens."""
    first, end = tl.program_id(0) * ROWS, live_rows(count, skip, limit)
    if first >= end:
        return
    RUNS: tl.constexpr = SCHEME.step // SCHEME.run
    rows, step, steps = first + tl.arange(0, ROWS), tl.program_id(1), tl.cdiv(inputs, SCHEME.step)
    lines = tl.load(index + rows * index_stride, rows < end, 0)
    scaling = ((scales, scale_words), (block_scales, block_words))
    shifting = ((zeros, zero_words), (block_minima, block_words))
    for place in tl.static_range(RUNS):
        weights = levels_of(weight, shifting[0], lines, step, steps, place, RUNS, SCHEME).to(tl.float32)
        weights *= scales_of(scaling, lines, step, place, RUNS, SCHEME)
        if SCHEME.minima:
            weights -= scales_of(shifting, lines, step, place, RUNS, SCHEME)
        each = (step * RUNS + place) * SCHEME.run + tl.arange(0, SCHEME.run)[None, :]
        columns = tl.load(orders + each, each < inputs, 0) if ORDERED else each
        stored = (rows < end)[:, None] & (each < inputs)
        tl.store(out + rows.to(tl.int64)[:, None] * inputs + columns, weights * scale, stored)
