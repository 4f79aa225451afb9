"""Kernels for encoders and embedding models. A program makes some columns of one row of `out`, mostly in place."""

import triton
import triton.language as tl

from .products import activated
from .records import END, FIRST, OWNER, PICK_WORDS, POSITION, PROMPT_LENGTH, SPAN_WORDS, START, TOKEN_WORDS, live_rows


@triton.jit
def add_positions(
    table: tl.tensor,
    tokens: tl.tensor,
    picks: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns, inside = _share(width, COLUMNS)
    if row >= live_rows(count, skip, limit):
        return
    position, span = tl.load(tokens + row * TOKEN_WORDS + POSITION), tl.load(tokens + row * TOKEN_WORDS + OWNER)
    place = position + tl.where(position < tl.load(picks + span * PICK_WORDS + PROMPT_LENGTH), 0, second)
    values = out + row * width + columns
    tl.store(values, tl.load(values, inside) + tl.load(table + place * width + columns, inside), inside)


@triton.jit
def layer_norm(
    x: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,  # covers the whole width
) -> None:
    row, columns, inside = _share(width, COLUMNS)
    if row >= live_rows(count, skip, limit):
        return
    values = tl.load(x + row * width + columns, inside, 0.0)
    centred = tl.where(inside, values - tl.sum(values) / width, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    gain, shift = tl.load(weights + columns, inside), tl.load(weights + width + columns, inside)
    tl.store(out + row * width + columns, normed * gain + shift, inside)


@triton.jit
def gelu(
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    TANH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns, inside = _share(width, COLUMNS)
    if row >= live_rows(count, skip, limit):
        return
    x = tl.load(out + row * width + columns, inside, 0.0)
    y = activated(x, 1.0, 1) if TANH else 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    tl.store(out + row * width + columns, y, inside)


@triton.jit
def clip(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns, inside = _share(width, COLUMNS)
    if row >= live_rows(count, skip, limit):
        return
    values = tl.load(x + row * width + columns, inside, 0.0)
    tl.store(out + row * width + columns, tl.where(values < low, low, tl.where(values > high, high, values)), inside)


@triton.jit
def pool(
    x: tl.tensor,
    spans: tl.tensor,
    picks: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    IS_FIRST: tl.constexpr,
    IS_MAX: tl.constexpr,
    IS_ROOT_MEAN: tl.constexpr,
    IS_WEIGHTED_MEAN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns, inside = _share(width, COLUMNS)
    if row >= live_rows(count, skip, limit):
        return
    span = spans + row * SPAN_WORDS
    first, start, end = tl.load(span + FIRST), tl.load(span + START), tl.load(span + END)
    begin = tl.minimum(tl.maximum(skips * tl.load(picks + row * PICK_WORDS + PROMPT_LENGTH), start), end - 1)
    if IS_FIRST:
        end = begin + 1
    pooled = tl.full([COLUMNS], float("-inf") if IS_MAX else 0.0, tl.float32)
    total = tl.zeros([COLUMNS], tl.float32)
    rows = x + (first - start).to(tl.int64) * width + columns
    for position in range(begin, end):
        values = tl.load(rows + position * width, inside, 0.0).to(tl.float32)
        if IS_MAX:
            pooled = tl.maximum(pooled, values, tl.PropagateNan.ALL)
        else:
            weight = position + 1.0 if IS_WEIGHTED_MEAN else 1.0
            pooled, total = pooled + values * weight, total + weight
    if not IS_MAX:
        pooled /= tl.sqrt(total) if IS_ROOT_MEAN else total
    tl.store(out + row * width + columns, pooled, inside)


@triton.jit
def _share(width: tl.tensor, COLUMNS: tl.constexpr) -> tuple:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0).to(tl.int64), columns, columns < width
