"""Kernels that treat each row alone."""

import triton
import triton.language as tl

from .records import GATHER_SLOT, NO_SLOT, TOKEN_WORDS, live_rows


@triton.jit
def gather(
    source: tl.tensor,  # [any, width]
    scales: tl.tensor,  # [any], read for an int8 source
    index: tl.tensor,  # a source row every `index_stride` words; with a stride of 0, rows keep their places
    index_stride: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out[i] = scale × source[index[i]], in the type of `out`: embeds, selects and converts."""
    first, end = tl.program_id(0) * ROWS, live_rows(count, skip, limit)
    if first >= end:
        return
    rows = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    live = rows < end
    origins = tl.where(index_stride > 0, tl.load(index + rows * index_stride, live, 0).to(tl.int64), rows)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = live & (columns < width)
    values = tl.load(source + origins * width + columns, inside).to(tl.float32)
    if source.dtype.element_ty == tl.int8:
        values *= tl.load(scales + origins, live)
    tl.store(out + rows * width + columns, (values * scale).to(out.dtype.element_ty), inside)


@triton.jit
def store(
    x: tl.tensor,
    index: tl.tensor,  # a row of `out` every `index_stride` words
    index_stride: tl.tensor,
    out: tl.tensor,  # [any, width]
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """out[index[i]] = x[i], in the type of `out`."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_rows(count, skip, limit):
        return
    target = tl.load(index + row * index_stride).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + row * width + columns, columns < width)
    tl.store(out + target * width + columns, values.to(out.dtype.element_ty), columns < width)


@triton.jit
def recall(
    store: tl.tensor,  # [any, width]
    tokens: tl.tensor,
    keeps: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """out[i] = store[token i's gather slot]. The null slot gives zeros, or with `keeps` leaves the row as it is."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_rows(count, skip, limit):
        return
    slot = tl.load(tokens + row * TOKEN_WORDS + GATHER_SLOT).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(store + slot * width + columns, (columns < width) & (slot != NO_SLOT), 0.0).to(tl.float32)
    tl.store(out + row * width + columns, values, (columns < width) & ((slot != NO_SLOT) | (keeps == 0)))


@triton.jit
def norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    COLUMNS: tl.constexpr,  # covers the whole width
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= live_rows(count, skip, limit):
        return
    norm_row(x, weight, out, row, width, epsilon, COLUMNS)


@triton.jit
def norm_row(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    inside = columns < width
    values = tl.load(x + row * width + columns, inside, 0.0)
    weights = tl.load(weight + columns, inside, 0.0)
    inverse = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(out + row * width + columns, (values * inverse * weights).to(out.dtype.element_ty), inside)


@triton.jit
def clear(out: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + tl.program_id(0).to(tl.int64) * width + columns, 0.0, columns < width)


@triton.jit
def zip_add(
    piece: tl.tensor,  # rows `first` to `first + size` of the accumulator
    first: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Indices are unique, so each accumulator row has one writer."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_rows(count, skip, limit):
        return
    target = tl.load(index + row).to(tl.int64) - first
    if (target < 0) | (target >= size):
        return
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = columns < width
        sums = piece + target * width + columns
        tl.store(sums, tl.load(sums, inside) + tl.load(rows + row * width + columns, inside).to(tl.float32), inside)
