"""Products with the quantized weights of `packing`, dense or grouped by expert.

Every tile does the same arithmetic. Tensor cores sum one run of exact levels from zero. A fused multiply-add in float32
takes that sum, times its scale, into the segment's sum, and segments are added in order. The matrix alone decides runs
and segments. So Hopper's short FP8 accumulator never holds more than 128 products, and when rows are too few to fill
the card each segment can have a program of its own.
"""

import triton
import triton.language as tl

from .products import activated, adjusted, clamped, rows_of_expert
from .records import live_rows
from .tiled import corner, halves, indices
from .unpacking import PANEL, levels_of, scales_of


@triton.jit
def multiply(
    x: tl.tensor,  # [tokens, inputs], or its descriptor
    row_scales: tl.tensor,  # [rows], read if `x` is FP8; or for minima [tokens, groups], the sums of `x`
    weight: tl.tensor,  # or its descriptor
    scales: tl.tensor,
    zeros: tl.tensor,  # or minima
    block_scales: tl.tensor,
    block_minima: tl.tensor,
    bias: tl.tensor,  # [experts, MATRICES, outputs]
    starts: tl.tensor,
    row_tokens: tl.tensor,
    row_weights: tl.tensor,
    partials: tl.tensor,  # [segments, tiles, ROWS, LINES], if APART
    arrivals: tl.tensor,  # [tiles] of zeros, if APART
    out: tl.tensor,
    count: tl.tensor,
    skip: tl.tensor,
    limit: tl.tensor,
    experts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scale_words: tl.tensor,
    zero_words: tl.tensor,
    block_words: tl.tensor,
    segment: tl.tensor,  # steps in a segment
    scale: tl.tensor,
    has_bias: tl.tensor,
    relu: tl.tensor,
    accumulate: tl.tensor,
    gelu: tl.tensor,
    clamp: tl.tensor,  # 0 for none
    SCHEME: tl.constexpr,
    MATRICES: tl.constexpr,  # 2 if gated
    EXPERTS: tl.constexpr,  # covers `experts`; 0 for a dense layer
    GATHERS: tl.constexpr,  # whether row r is x[row_tokens[r]]
    RAGGED: tl.constexpr,  # whether the last step is short
    FOLDS: tl.constexpr,  # whether a program goes through several segments
    APART: tl.constexpr,  # whether each segment has its own program, along the grid's second axis
    PERSISTENT: tl.constexpr,
    LINES: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,  # named on the loop, so that scales load ahead too; not if PERSISTENT, or the residual would
) -> None:
    height = tl.cdiv(outputs * MATRICES, PANEL) * PANEL
    tile, across = tl.program_id(0), tl.cdiv(height, LINES)
    scaling = ((scales, scale_words), (block_scales, block_words))
    shifting = ((zeros, zero_words), (block_minima, block_words))
    operands = (x, row_scales, weight, scaling, shifting, height, inputs, segment, count)
    epilogue = (out, outputs, row_scales, row_weights, bias, has_bias, relu, scale, accumulate, gelu, clamp)
    if PERSISTENT:
        end = tl.maximum(live_rows(count, skip, limit), 0)
        down = tl.cdiv(end, ROWS)
        for each in tl.range(tile, down * across, tl.num_programs(0), flatten=True):
            line, row = corner(each, down, across, LINES, ROWS)
            rows = row + tl.arange(0, ROWS)
            sums = _sums(operands, 0, line, row, rows, rows < end, SCHEME, RAGGED, FOLDS, APART, LINES, None)
            _store(sums, epilogue, 0, line, row, end, SCHEME.native, MATRICES, EXPERTS)
    else:
        if EXPERTS:
            expert, row, end = rows_of_expert(tile // across, starts, experts, EXPERTS, ROWS)
            if row >= end:
                return
            line = tile % across * LINES
        else:
            expert, end = 0, tl.maximum(live_rows(count, skip, limit), 0)
            if tile >= tl.cdiv(end, ROWS) * across:
                return
            line, row = corner(tile, tl.cdiv(end, ROWS), across, LINES, ROWS)
        rows = row + tl.arange(0, ROWS)
        live = rows < end
        tokens = tl.load(row_tokens + rows, live, 0) if GATHERS else rows
        sums = _sums(operands, expert, line, row, tokens, live, SCHEME, RAGGED, FOLDS, APART, LINES, STAGES)
        if APART:
            places = partials + (tile * ROWS + tl.arange(0, ROWS)[None, :]) * LINES + tl.arange(0, LINES)[:, None]
            stride = tl.num_programs(0) * ROWS * LINES
            tl.store(places + tl.program_id(1) * stride, sums, live[None, :])
            tl.debug_barrier()  # every thread has stored before one of them says so
            if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < tl.num_programs(1) - 1:
                return
            tl.store(arrivals + tile, 0)  # the last to arrive adds the segments
            sums = tl.zeros_like(sums)
            for number in tl.range(tl.num_programs(1), loop_unroll_factor=64 // ROWS):
                sums += tl.load(places + number * stride, live[None, :], 0.0, cache_modifier=".cg")
        _store(sums, epilogue, expert, line, row, end, SCHEME.native, MATRICES, EXPERTS)


@triton.jit
def _sums(
    operands: tl.tuple,
    expert: tl.tensor,
    line: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,  # the same rows one by one, for a pointer
    live: tl.tensor,
    SCHEME: tl.constexpr,
    RAGGED: tl.constexpr,
    FOLDS: tl.constexpr,
    APART: tl.constexpr,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[LINES, rows] of weight · xᵀ, over this program's segments."""
    x, group_sums, weight, scales, zeros, height, inputs, segment, count = operands
    RUNS: tl.constexpr = SCHEME.step // SCHEME.run
    lines, steps = expert * height + indices(line, height, LINES), tl.cdiv(inputs, SCHEME.step)
    first = tl.program_id(1) * segment if APART else 0
    sums = tl.zeros((LINES, tokens.shape[0]), tl.float32)
    total, left = sums, segment
    for step in tl.range(first, tl.minimum(first + segment, steps) if APART else steps, num_stages=STAGES):
        for place in tl.static_range(RUNS):
            done = (step * RUNS + place) * SCHEME.run
            if isinstance(x, tl.tensor_descriptor):
                values = x.load([row, done])
            else:
                each = tl.arange(0, SCHEME.run)[None, :]
                inside = live[:, None] & (each < inputs - done) if RAGGED else live[:, None]
                values = tl.load(x + done + (tokens.to(tl.int64)[:, None] * inputs + each), inside, 0.0)
            if isinstance(weight, tl.tensor_descriptor):
                levels = weight.load([expert * height + line, done])
            else:
                levels = levels_of(weight, zeros[0], lines, step, steps, place, RUNS, SCHEME).to(values.dtype)
            products = tl.dot(levels, values.T, input_precision="ieee")
            sums = tl.fma(products, scales_of(scales, lines, step, place, RUNS, SCHEME), sums)
            if SCHEME.minima:
                own = group_sums + tokens.to(tl.int64) * (steps * RUNS) + step * RUNS + place
                sums = tl.fma(
                    -tl.load(own, live, 0.0)[None, :], scales_of(zeros, lines, step, place, RUNS, SCHEME), sums
                )
        if FOLDS:
            left -= 1
            if left == 0:
                tl.load(count, volatile=True)  # keeps this a branch: the compiler would add and select in every step
                total, sums, left = total + sums, tl.zeros_like(sums), segment
    return total + sums if FOLDS else sums


@triton.jit
def _store(
    sums: tl.tensor,
    epilogue: tl.tuple,
    expert: tl.tensor,
    line: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    NATIVE: tl.constexpr,
    MATRICES: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    """Apply the epilogue and store a tile. A wide one goes in parts, as in `tiled.store`."""
    LINES: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    if ROWS > 32:
        left, right = halves(sums)
        _store(left, epilogue, expert, line, row, end, NATIVE, MATRICES, EXPERTS)
        _store(right, epilogue, expert, line, row + ROWS // 2, end, NATIVE, MATRICES, EXPERTS)
    else:
        out, outputs, row_scales, row_weights, bias, has_bias, relu, scale, accumulate, gelu, clamp = epilogue
        rows, columns = row + tl.arange(0, ROWS), line // MATRICES + tl.arange(0, LINES // MATRICES)
        live, inside, biases = rows < end, columns < outputs, bias + expert * MATRICES * outputs + columns
        biased, stored = inside & (has_bias != 0), inside[:, None] & live[None, :]
        places = out + rows.to(tl.int64)[None, :] * outputs + columns[:, None]
        if NATIVE:
            sums *= tl.load(row_scales + rows, live, 0.0)[None, :]
        if MATRICES == 2:
            gate, up = tl.split(sums.reshape(LINES // 16, 2, 8, ROWS).permute(0, 2, 3, 1).reshape(LINES // 2, ROWS, 2))
            if EXPERTS:
                gate += tl.load(biases, biased, 0.0)[:, None]
                up += tl.load(biases + outputs, biased, 0.0)[:, None]
                results = clamped(gate, up, clamp) if clamp > 0 else activated(gate, up, gelu)
            else:
                results = activated(gate, up, gelu)
        elif EXPERTS:
            results = (sums + tl.load(biases, biased, 0.0)[:, None]) * tl.load(row_weights + rows, live, 0.0)[None, :]
        else:
            results = adjusted(sums, biases, biased, relu, scale) + tl.load(places, stored & (accumulate != 0), 0.0)
        tl.store(places, results.to(out.dtype.element_ty), stored)
