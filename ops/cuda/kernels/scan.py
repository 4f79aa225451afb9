"""Recurrent layers. `prepare` does all that needs no state, for all tokens at once, and `advance` the rest in turn.

Columns of a head's matrix never mix, so a program keeps a strip of them in registers through a whole span. The state is
float32 there and in its slot, so it does not matter where a span ends.

A slot of `inputs` is [TAPS − 1, CHANNELS], the oldest first. `prepare` only reads it, from many programs. `advance`
writes it afterwards, and gives each channel to one program, which reads before it writes. A convolution alone has
`remember` for that.
"""

import triton
import triton.language as tl

from .elementwise import sigmoid
from .records import (
    END,
    FIRST,
    NO_SLOT,
    OWNER,
    SNAPSHOT,
    SNAPSHOT_END,
    SPAN_WORDS,
    START,
    STATE_END,
    STATE_FROM,
    STATE_TO,
    TOKEN_WORDS,
)


@triton.jit
def prepare(
    x: tl.tensor,  # [tokens, WIDTH]: the channels, and then the gates
    by_channel: tl.tensor,  # [TAPS + 1, CHANNELS]: the convolution, and then its bias
    by_head: tl.tensor,  # [3, VALUE_HEADS]: the rate, the step's bias, and the skip
    inputs: tl.tensor,
    mixed: tl.tensor,  # [tokens, CHANNELS]: queries, keys and values
    gates: tl.tensor,  # [tokens, VALUE_HEADS, 2]: the decay, and the strength of the update
    tokens: tl.tensor,
    spans: tl.tensor,
    token_count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    GATED: tl.constexpr,  # the convolution stands alone, between two gates. With neither this nor DELTA, it is Mamba's
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,  # covers both kinds of head
) -> None:
    """A program takes one query, key or value head of `TOKENS` tokens."""
    first, end = tl.program_id(0) * TOKENS, tl.load(token_count)
    if first >= end:
        return
    rows = first.to(tl.int64) + tl.arange(0, TOKENS)[:, None]
    live, dims = rows < end, tl.arange(0, DIM)[None, :]
    value_head = tl.program_id(1) - 2 * KEY_HEADS
    channels = 2 * KEY_HEADS * KEY_DIM + value_head * tl.where(value_head < 0, KEY_DIM, VALUE_DIM) + dims
    exists = dims < tl.where(value_head < 0, KEY_DIM, VALUE_DIM)
    span = spans + tl.load(tokens + rows * TOKEN_WORDS + OWNER, live, 0) * SPAN_WORDS

    sums = tl.zeros((TOKENS, DIM), tl.float32) + tl.load(by_channel + TAPS * CHANNELS + channels, exists, 0.0)
    for tap in tl.static_range(TAPS):
        seen = _input(x, inputs, span, rows + (tap + 1 - TAPS), channels, live & exists, TAPS, CHANNELS, WIDTH, GATED)
        sums += seen * tl.load(by_channel + tap * CHANNELS + channels, exists, 0.0)
    if GATED:
        heads = sums * tl.load(x + rows * WIDTH + 2 * CHANNELS + channels, live & exists, 0.0)
    else:
        heads = sums * sigmoid(sums)
        if value_head >= 0:
            scalars = x + rows * WIDTH + value_head
            a = tl.load(scalars + WIDTH - VALUE_HEADS, live, 0.0) + tl.load(by_head + VALUE_HEADS + value_head)
            step = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
            pair = gates + (rows * VALUE_HEADS + value_head) * 2
            tl.store(pair, tl.exp(-tl.load(by_head + value_head) * step), live)
            tl.store(pair + 1, sigmoid(tl.load(scalars + CHANNELS, live, 0.0)) if DELTA else step, live)
        elif DELTA:
            heads *= tl.rsqrt(tl.sum(heads * heads, 1) + 1e-6)[:, None]
    tl.store(mixed + rows * CHANNELS + channels, heads, live & exists)


@triton.jit
def advance(
    x: tl.tensor,
    by_head: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    matrices: tl.tensor,  # [slots, VALUE_HEADS, KEY_DIM, VALUE_DIM]
    inputs: tl.tensor,
    out: tl.tensor,  # [tokens, VALUE_HEADS, VALUE_DIM]
    spans: tl.tensor,
    span_count: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    DELTA: tl.constexpr,
    KEYS: tl.constexpr,  # covers `KEY_DIM`
    COLUMNS: tl.constexpr,
    PAST: tl.constexpr,  # covers `TAPS` − 1
    SHARE: tl.constexpr,  # of the channels, whose last inputs this program stores
) -> None:
    """A program takes one span, one value head and `COLUMNS` of its columns."""
    if tl.program_id(2) >= tl.load(span_count):
        return
    span, head = spans + tl.program_id(2) * SPAN_WORDS, tl.program_id(1)
    _remember(x, inputs, span, TAPS, CHANNELS, WIDTH, PAST, SHARE, False)

    SLOT: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    keys, columns = tl.arange(0, KEYS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_key, has_column = keys < KEY_DIM, columns < VALUE_DIM
    strip, inside = matrices + (head * KEY_DIM + keys) * VALUE_DIM + columns, has_key & has_column
    source = tl.load(span + STATE_FROM).to(tl.int64)
    state = tl.load(strip + source * SLOT, inside & (source != NO_SLOT), 0.0)
    tl.debug_barrier()  # a small strip is held by several threads, and the slot may be written next

    queries, values = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys, head * VALUE_DIM + columns
    target, target_row = _stop(span, STATE_TO, STATE_END)
    snapshot, snapshot_row = _stop(span, SNAPSHOT, SNAPSHOT_END)
    first = tl.load(span + FIRST)
    for token in tl.range(first, first + tl.load(span + END) - tl.load(span + START), num_stages=3):
        row = tl.cast(token, tl.int64)
        query = tl.load(queries + row * CHANNELS, has_key, 0.0)
        key = tl.load(queries + row * CHANNELS + KEY_HEADS * KEY_DIM, has_key, 0.0)
        value = tl.load(mixed + row * CHANNELS + 2 * KEY_HEADS * KEY_DIM + values, has_column, 0.0)
        pair = gates + (row * VALUE_HEADS + head) * 2
        state *= tl.load(pair)
        if DELTA:
            state += key * ((value - tl.sum(key * state, 0)[None, :]) * tl.load(pair + 1))
            answer = tl.sum(query * state, 0)[None, :] * scale
        else:
            state += key * (value * tl.load(pair + 1))
            answer = tl.sum(query * state, 0)[None, :] + value * tl.load(by_head + 2 * VALUE_HEADS + head)
        tl.store(out + row * VALUE_HEADS * VALUE_DIM + values, answer, has_column)
        if (row == target_row) & (target != NO_SLOT):
            tl.store(strip + target * SLOT, state, inside)
        if (row == snapshot_row) & (snapshot != NO_SLOT):
            tl.store(strip + snapshot * SLOT, state, inside)


@triton.jit
def remember(
    x: tl.tensor,
    inputs: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAST: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """A program takes one span, and `SHARE` of its channels."""
    if tl.program_id(2) < tl.load(span_count):
        _remember(x, inputs, spans + tl.program_id(2) * SPAN_WORDS, TAPS, CHANNELS, WIDTH, PAST, SHARE, True)


@triton.jit
def _remember(
    x: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAST: tl.constexpr,
    SHARE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Store the convolution's last inputs. After a short span, some of them come from the slot that they go to."""
    taps = tl.arange(0, PAST)[:, None]
    channels = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * SHARE + tl.arange(0, SHARE)[None, :]
    inside, places = (taps < TAPS - 1) & (channels < CHANNELS), inputs + taps * CHANNELS + channels
    target, target_row = _stop(span, STATE_TO, STATE_END)
    snapshot, snapshot_row = _stop(span, SNAPSHOT, SNAPSHOT_END)
    to_target, to_snapshot, back = inside & (target != NO_SLOT), inside & (snapshot != NO_SLOT), taps + 2 - TAPS
    for_target = _input(x, inputs, span, target_row + back, channels, to_target, TAPS, CHANNELS, WIDTH, GATED)
    for_snapshot = _input(x, inputs, span, snapshot_row + back, channels, to_snapshot, TAPS, CHANNELS, WIDTH, GATED)
    tl.debug_barrier()
    tl.store(places + target * ((TAPS - 1) * CHANNELS), for_target, to_target)
    tl.store(places + snapshot * ((TAPS - 1) * CHANNELS), for_snapshot, to_snapshot)


@triton.jit
def _stop(span: tl.tensor, SLOT: tl.constexpr, POSITION: tl.constexpr) -> tuple:
    """A slot to write, and the batch's row after which to do so."""
    row = tl.load(span + FIRST) + tl.load(span + POSITION) - tl.load(span + START) - 1
    return tl.load(span + SLOT).to(tl.int64), row.to(tl.int64)


@triton.jit
def _input(
    x: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    wanted: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """The channels of `rows`. One that would lie before the span's first is in the slot that it starts from."""
    offsets, source = rows - tl.load(span + FIRST), tl.load(span + STATE_FROM).to(tl.int64)
    stored = inputs + ((source + 1) * (TAPS - 1) + offsets) * CHANNELS + channels
    before = tl.load(stored, wanted & (offsets < 0) & (source != NO_SLOT), 0.0)
    places, own = x + rows * WIDTH + channels, wanted & (offsets >= 0)
    values = tl.load(places, own, before)
    if GATED:
        values *= tl.load(places + CHANNELS, own, 1.0)
    return values
