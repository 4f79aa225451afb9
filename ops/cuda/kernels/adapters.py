"""Kernels for LoRA. They read each row's adapter from the batch, so one graph serves any mix of adapters."""

import triton
import triton.language as tl

from .products import activated, add_product, clamped, rows_of_expert
from .records import ADAPTER, OWNER, PICK_WORDS, ROW, SPAN_WORDS, TOKEN_WORDS, live_rows


@triton.jit
def multiply(
    x: tl.tensor,  # [rows, inputs]
    weight: tl.tensor,  # [adapters, outputs, inputs], or [adapters, experts, outputs, inputs]
    adapters: tl.tensor,  # the number of each
    out: tl.tensor,  # [rows, outputs]
    tokens: tl.tensor,
    spans: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    starts: tl.tensor,  # these four are read for experts
    row_tokens: tl.tensor,
    row_weights: tl.tensor,
    first: tl.tensor,  # the batch's row that is the routes' token 0
    experts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scale: tl.tensor,
    ADDS: tl.constexpr,
    UNZIPS: tl.constexpr,  # whether row r is x[row_tokens[r]]
    WEIGHS: tl.constexpr,  # whether `row_weights` take the place of `scale`
    EXPERTS: tl.constexpr,  # covers `experts`; 0 for a dense layer
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """A program takes one adapter's rows of a tile, and leaves at once if there are none. No sum is split."""
    copy = tl.program_id(2).to(tl.int64)
    adapter = tl.load(adapters + copy)
    if EXPERTS:
        expert, start, end = rows_of_expert(tl.program_id(0), starts, experts, EXPERTS, ROWS)
        rows, copy = start.to(tl.int64) + tl.arange(0, ROWS), copy * experts + expert
        live = rows < end
        owners = tl.load(row_tokens + rows, live, 0).to(tl.int64)
    else:
        rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        live, owners = rows < live_rows(count, skip, limit), rows
    live &= _adapter_of(first + owners, live, tokens, spans, picks, picked) == adapter
    if tl.max(live.to(tl.int32)) == 0:
        return
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    inside = columns < outputs
    lines, steps = copy * outputs + columns, tl.arange(0, INPUTS)
    left = weight + lines[:, None] * inputs + steps[None, :]
    right = x + (owners if UNZIPS else rows)[None, :] * inputs + steps[:, None]

    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for done in range(0, inputs, INPUTS):
        more = steps < inputs - done
        values = tl.load(right + done, more[:, None] & live[None, :], 0.0)
        sums = add_product(sums, left + done, inside[:, None] & more[None, :], values)
    results, stored = out + rows[None, :] * outputs + columns[:, None], inside[:, None] & live[None, :]
    if ADDS:
        sums = tl.load(results, stored, 0.0) + sums * (
            tl.load(row_weights + rows, live, 0.0)[None, :] if WEIGHS else scale
        )
    tl.store(results, sums.to(out.dtype.element_ty), stored)


@triton.jit
def choose(
    adapter: tl.tensor,
    tokens: tl.tensor,
    spans: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = row < live_rows(count, skip, limit)
    taken = (columns < width) & live & (_adapter_of(row, live, tokens, spans, picks, picked) == adapter)
    tl.store(out + row * width + columns, tl.load(x + row * width + columns, taken).to(out.dtype.element_ty), taken)


@triton.jit
def activate(
    gates: tl.tensor,
    gelu: tl.tensor,
    clamp: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
    CLAMPED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    each, live = row * width + columns, (columns < width) & (row < live_rows(count, skip, limit))
    values = tl.load(x + each, live, 0.0)
    if GATED:
        gate = tl.load(gates + each, live, 0.0)
        values = clamped(gate, values, clamp) if CLAMPED else activated(gate, values, gelu)
    else:
        values = tl.where(values < 0, 0.0, values)
    tl.store(out + each, values.to(out.dtype.element_ty), live)


@triton.jit
def _adapter_of(
    rows: tl.tensor, live: tl.tensor, tokens: tl.tensor, spans: tl.tensor, picks: tl.tensor, picked: tl.tensor
) -> tl.tensor:
    token = tl.where(picked != 0, tl.load(picks + rows * PICK_WORDS + ROW, live & (picked != 0), 0).to(tl.int64), rows)
    return tl.load(spans + tl.load(tokens + token * TOKEN_WORDS + OWNER, live, 0) * SPAN_WORDS + ADAPTER, live, 0)
