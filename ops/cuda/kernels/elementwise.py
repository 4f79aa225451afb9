"""Kernels that treat each value alone. Rows are contiguous, so most see them as one long run."""

import triton
import triton.language as tl

from .products import activated
from .records import live_rows


@triton.jit
def add(
    x: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    SUMS: tl.constexpr,  # otherwise there is no `other`
    VALUES: tl.constexpr,
) -> None:
    each, live = _share(count, skip, limit, width, VALUES)
    values = tl.load(x + each, live).to(tl.float32)
    if SUMS:
        values += tl.load(other + each, live).to(tl.float32)
    tl.store(out + each, values * scale, live)


@triton.jit
def gate(
    gates: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    gelu: tl.tensor,
    SIGMOID: tl.constexpr,
    RELU: tl.constexpr,
    ERF: tl.constexpr,  # the exact GELU
    VALUES: tl.constexpr,
) -> None:
    each, live = _share(count, skip, limit, width, VALUES)
    opening, values = tl.load(gates + each, live).to(tl.float32), tl.load(x + each, live).to(tl.float32)
    if RELU:
        values *= tl.where(opening < 0, 0.0, opening)
    elif ERF:
        values *= 0.5 * opening * (1.0 + tl.erf(opening * 0.7071067811865476))
    else:
        values = sigmoid(opening) * values if SIGMOID else activated(opening, values, gelu)
    tl.store(out + each, values.to(out.dtype.element_ty), live)


@triton.jit
def cap(
    x: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    bound: tl.tensor,
    VALUES: tl.constexpr,
) -> None:
    each, live = _share(count, skip, limit, width, VALUES)
    tl.store(x + each, capped(tl.load(x + each, live), bound), live)


@triton.jit
def copy_columns(
    x: tl.tensor,  # at the first column to read
    out: tl.tensor,  # and to write
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,  # that is copied
    x_width: tl.tensor,
    out_width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < live_rows(count, skip, limit)) & (columns < width)
    tl.store(out + rows * out_width + columns, tl.load(x + rows * x_width + columns, inside).to(tl.float32), inside)


@triton.jit
def _share(count: tl.tensor, skip: tl.tensor, limit: tl.tensor, width: tl.tensor, VALUES: tl.constexpr) -> tuple:
    """This program's values, and which of them are live."""
    each = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    return each, each < live_rows(count, skip, limit).to(tl.int64) * width


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def capped(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """bound × tanh(x / bound). The card's own tanh has only 11 good bits."""
    return (sigmoid(x * (2.0 / bound)) - 0.5) * (2.0 * bound)
