"""Reads the layout of `packing`: a run's codes as exact levels, and its scales.

`SCHEME` is a `packing.Scheme`, and `lines` are counted through all experts. A run is named by its step, and by its
`PLACE` among the step's `RUNS`.

Triton loads words straight into the threads that multiply them only if the levels come from nothing but loads and
constants. A scalar on the way, such as a shift, would send every level through shared memory once more.
"""

import triton
import triton.language as tl

from .. import packing

PANEL = tl.constexpr(packing.PANEL)


@triton.jit
def levels_of(
    weight: tl.tensor,
    zeros: tl.tuple,
    lines: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    PLACE: tl.constexpr,
    RUNS: tl.constexpr,
    SCHEME: tl.constexpr,
) -> tl.tensor:
    """[lines, run] of level − zero: in FP8 if they are stored for its tensor cores, and otherwise in bfloat16."""
    if SCHEME.plain:
        levels = _levels_of_run(weight, zeros, lines, step, steps, PLACE, RUNS, SCHEME)
    else:
        levels = _levels_of_unit(weight, lines, step, steps, PLACE * SCHEME.run, SCHEME)
    return levels


@triton.jit
def _levels_of_run(
    weight: tl.tensor,
    zeros: tl.tuple,
    lines: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    PLACE: tl.constexpr,
    RUNS: tl.constexpr,
    SCHEME: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = SCHEME.run if SCHEME.native else SCHEME.run * SCHEME.bits // 32
    run, runs, each = step * RUNS + PLACE, steps * RUNS, tl.arange(0, WIDTH)[None, :]
    if SCHEME.native:
        levels = tl.load(weight + run * WIDTH + (lines.to(tl.int64)[:, None] * runs * WIDTH + each))
    else:
        firsts = ((lines // PANEL).to(tl.int64) * runs * PANEL + lines % PANEL) * WIDTH
        words = tl.load(weight + run * WIDTH * PANEL + (firsts[:, None] + each))
        if SCHEME.zero_bits:
            zero = _of_group(zeros, lines, step, PLACE, RUNS, SCHEME.runs_per_group, SCHEME.zero_bits) & 0xFF
        else:
            zero = tl.full(lines.shape, 1 << SCHEME.bits - 1, tl.int32)
        pairs = tl.join(_pair(words, zero, SCHEME.encoding), _pair(words >> 8, zero, SCHEME.encoding))
        if SCHEME.bits == 4:
            between = tl.join(_pair(words >> 4, zero, SCHEME.encoding), _pair(words >> 12, zero, SCHEME.encoding))
            pairs = tl.join(pairs, between)
        pairs = pairs.reshape(lines.shape[0], 4, WIDTH // 4, 2, 16 // SCHEME.bits)  # [line, thread, word, odd, c]
        levels = pairs.permute(0, 2, 4, 1, 3).reshape(lines.shape[0], SCHEME.run)
    return levels


@triton.jit
def _levels_of_unit(
    weight: tl.tensor, lines: tl.tensor, step: tl.tensor, steps: tl.tensor, FIRST: tl.constexpr, SCHEME: tl.constexpr
) -> tl.tensor:
    """`levels_of` a matrix that is not plain. The run starts at input `FIRST` of its step, and is a unit or half."""
    UNIT: tl.constexpr = FIRST // 32
    SHIFT: tl.constexpr = FIRST % 32 // 2
    MORE: tl.constexpr = SCHEME.bits - 4
    WORDS: tl.constexpr = SCHEME.step * SCHEME.bits // 32
    firsts = (lines // PANEL).to(tl.int64) * steps * WORDS * PANEL + lines % PANEL * 4
    units = weight + step * WORDS * PANEL + (firsts[:, None] + tl.arange(0, 4)[None, :])
    low = tl.load(units + UNIT * 4 * PANEL) >> SHIFT
    high = tl.load(units + (WORDS - 4) * PANEL) >> SHIFT + UNIT * MORE if MORE else low
    if SCHEME.run == 16:
        pairs = tl.join(_pair_of_unit(low, high, 0, SCHEME), _pair_of_unit(low, high, 4, SCHEME))
    else:
        pairs = tl.join(_pair_of_unit(low, high, 0, SCHEME), _pair_of_unit(low, high, 8, SCHEME))
        pairs = tl.join(pairs, tl.join(_pair_of_unit(low, high, 4, SCHEME), _pair_of_unit(low, high, 12, SCHEME)))
    pairs = pairs.reshape(lines.shape[0], 4, 2, SCHEME.run // 8)  # [line, thread, odd, c]
    return pairs.permute(0, 3, 1, 2).reshape(lines.shape[0], SCHEME.run)


@triton.jit
def _pair_of_unit(low: tl.tensor, high: tl.tensor, SHIFT: tl.constexpr, SCHEME: tl.constexpr) -> tl.tensor:
    low >>= SHIFT
    if SCHEME.encoding == "fp4":
        pair = _pair(low, None, SCHEME.encoding)
    elif SCHEME.encoding == "table":
        pair = tl.join(_looked_up(low, SCHEME), _looked_up(low >> 16, SCHEME))
    else:  # as for int4 in `_pair`
        ZERO: tl.constexpr = 0 if SCHEME.minima else 1 << SCHEME.bits - 1
        codes = low & 0x000F000F | (high >> SHIFT & ((1 << SCHEME.bits - 4) - 1) * 0x10001) << 4
        pair = _twice_fma(codes | 0x43004300, 0x3F803F80, ZERO * 0x10001 | ~0x3CFF3CFF)
    return pair


@triton.jit
def _looked_up(codes: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The level of the code in the low four bits."""
    lower = tl.where(codes & 4 != 0, SCHEME.table[1], SCHEME.table[0])
    upper = tl.where(codes & 4 != 0, SCHEME.table[3], SCHEME.table[2])
    word = tl.where(codes & 8 != 0, upper, lower)
    return (word >> (codes & 3) * 8).to(tl.int8).to(tl.float32).to(tl.bfloat16)


@triton.jit
def scales_of(
    tables: tl.tuple, lines: tl.tensor, step: tl.tensor, PLACE: tl.constexpr, RUNS: tl.constexpr, SCHEME: tl.constexpr
) -> tl.tensor:
    """[lines, 1] in float32: the scales or the minima of groups, times those of their blocks."""
    word = _of_group(tables[0], lines, step, PLACE, RUNS, SCHEME.runs_per_group, SCHEME.scale_bits)
    if SCHEME.scales == "float32":
        scale = word.to(tl.float32, bitcast=True)
    elif SCHEME.scales == "int8":
        scale = word.to(tl.int8).to(tl.float32)
    elif SCHEME.scales == "float8_e4m3fn":  # sign, exponent and fraction in a float16's places, × 2⁸
        scale = (word << 7 & 0x3F80 | word << 8 & 0x8000).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        half = word.to(tl.int16).to(tl.float16 if SCHEME.scales == "float16" else tl.bfloat16, bitcast=True)
        scale = half.to(tl.float32)
    if SCHEME.steps_per_block is not None:
        scale *= _of_group(tables[1], lines, step, 0, 1, SCHEME.steps_per_block, 32).to(tl.float32, bitcast=True)
    return scale[:, None]


@triton.jit
def _of_group(
    table: tl.tuple,  # its start, and the words of each line
    lines: tl.tensor,
    step: tl.tensor,
    PLACE: tl.constexpr,
    RUNS: tl.constexpr,
    RUNS_PER_GROUP: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Each line's scale or zero, in the low `BITS`. Nothing narrower than a word can be loaded ahead."""
    start, words = table
    if RUNS_PER_GROUP == 0:
        word, shift = 0, 0
    elif RUNS_PER_GROUP == 1 and RUNS * BITS >= 32:  # runs that share a word then share its load
        word, shift = step * (RUNS * BITS // 32) + PLACE * BITS // 32, PLACE * BITS % 32
    else:
        bit = (step * RUNS + PLACE) // RUNS_PER_GROUP * BITS
        word, shift = bit >> 5, bit & 31
    return tl.load(start + word * PANEL + (lines // PANEL * words * PANEL + lines % PANEL)) >> shift


@triton.jit
def _pair(words: tl.tensor, zero: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The codes at the bottom of each half, put into a float's bits: converting integers is several times slower."""
    if ENCODING == "int4":  # (128 + code) × 1 − (128 + zero)
        pair = _twice_fma(words & 0x000F000F | 0x43004300, 0x3F803F80, zero[:, None] * 0x10001 | ~0x3CFF3CFF)
    elif ENCODING == "int8":  # (2²³ + code) − (2²³ + zero), in float32
        codes = tl.join(words & 0xFF | 0x4B000000, words >> 16 & 0xFF | 0x4B000000).to(tl.float32, bitcast=True)
        pair = (codes - (zero.to(tl.float32) + 2.0**23)[:, None, None]).to(tl.bfloat16)
    elif ENCODING == "fp4":  # sign, exponent and fraction in a bfloat16's places, × 2¹²⁶
        pair = _twice_fma((words & 0x000F000F) * 0x1040 & ~0x7E3F7E3F, 0x7E807E80, 0)
    else:  # likewise, × 2¹²⁰
        pair = _twice_fma(words << 4 & 0x07F007F0 | words << 8 & ~0x7FFF7FFF, 0x7B807B80, 0)
    return pair


@triton.jit
def _twice_fma(words: tl.tensor, times: tl.tensor, plus: tl.tensor) -> tl.tensor:
    """Each word is two bfloat16. Left to pair them up itself, the compiler spends three instructions on this one."""
    operands = [words, tl.zeros_like(words) + times, tl.zeros_like(words) + plus]
    words = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
