"""Kernels that treat each head of a row alone."""

import triton
import triton.language as tl

from .products import add_product, dequantized
from .records import live_rows


@triton.jit
def norm(
    x: tl.tensor,  # [rows, heads, width]
    weight: tl.tensor,  # [width]
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,  # covers `width`
) -> None:
    each = tl.program_id(0).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (each < live_rows(count, skip, limit).to(tl.int64) * heads) & (columns < width)
    values = tl.load(x + each * width + columns, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / width + epsilon)[:, None]
    values = values * inverse * tl.load(weight + columns, columns < width, 0.0)
    tl.store(out + each * width + columns, values.to(out.dtype.element_ty), inside)


@triton.jit
def multiply(
    x: tl.tensor,  # [rows, heads, inputs]
    weight: tl.tensor,  # [heads, outputs, inputs]
    scales: tl.tensor,  # [heads, outputs], read for int8 weights
    out: tl.tensor,  # float32 [rows, heads, outputs]
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """As in `products`, the weights are on the left and the sum over the inputs is never split."""
    first, end = tl.program_id(0) * ROWS, live_rows(count, skip, limit)
    if first >= end:
        return
    head, heads = tl.program_id(2), tl.num_programs(2)
    rows = first.to(tl.int64) + tl.arange(0, ROWS)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    live, inside = rows < end, columns < outputs
    lines, runs, steps = head.to(tl.int64) * outputs + columns, rows * heads + head, tl.arange(0, INPUTS)
    left = weight + lines[:, None] * inputs + steps[None, :]
    right = x + runs[None, :] * inputs + steps[:, None]

    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for done in range(0, inputs, INPUTS):
        more = steps < inputs - done
        values = tl.load(right + done, more[:, None] & live[None, :], 0.0)
        sums = add_product(sums, left + done, inside[:, None] & more[None, :], values)
    sums = dequantized(sums, weight, scales + lines, inside)
    tl.store(out + runs[None, :] * outputs + columns[:, None], sums, inside[:, None] & live[None, :])
