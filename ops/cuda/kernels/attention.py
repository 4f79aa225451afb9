"""Paged grouped-query attention: one compiled kernel for prompts, decoding and verification.

Keys are cut by absolute position into segments, and segments into tiles. Each segment gets a softmax state of its own
(largest score, sum of weights, weighted values), and a query's states are folded in order. A large step folds them as
it goes. A small one has too few queries to fill the GPU, so it spreads the segments over programs, and `merge` folds
them afterwards by the same arithmetic. Folding in a state that saw nothing changes no bit. A sink is a last state.

The states of a wide head would not fit the registers. Its values are cut into strips, each with a program of its own,
which scores the keys for itself.
"""

import triton
import triton.language as tl

from .elementwise import capped
from .quantized_cache import boosted, restored, widened
from .records import (
    END,
    FIRST,
    GROUP,
    INFINITY,
    OWNER,
    POSITION,
    SOURCE_LENGTH,
    SOURCE_TABLE,
    SPAN_WORDS,
    START,
    TABLE,
    TOKEN_WORDS,
    WINDOW_TABLE,
)

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attend(
    queries: tl.tensor,  # [tokens, kv_heads, group, head_dim]
    cache: tl.tensor,  # [kv_heads, slots, 2, head_dim], or with 1 for 2 if `LATENT`
    scales: tl.tensor,  # [kv_heads, slots, 2] likewise, with `ROUNDING`
    bias: tl.tensor,  # [heads, 2 × reach + 1]
    out: tl.tensor,  # like `queries`
    partial_values: tl.tensor,  # [tokens, heads, segments, head_dim], written when `spread`
    partial_sums: tl.tensor,  # [tokens, heads, segments, 2]
    tokens: tl.tensor,
    spans: tl.tensor,
    heap: tl.tensor,
    token_count: tl.tensor,
    span_count: tl.tensor,
    anchors: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    head_dim: tl.tensor,
    slots: tl.tensor,
    block_bits: tl.tensor,  # log₂ of the block size
    segments: tl.tensor,
    spread: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    cross: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    sinks: tl.tensor,  # [heads]
    BIASED: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    GROUPS: tl.constexpr,
    WINDOWED: tl.constexpr,
    LATENT: tl.constexpr,
    ROUNDING: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    DIM: tl.constexpr,
    STRIPS: tl.constexpr,  # so many of `DIM` cover `head_dim`
) -> None:
    """A program takes one key-value head, with that head's queries from a few consecutive tokens of one span."""
    PARTS: tl.constexpr = 1 if LATENT else 2
    number = tl.program_id(0) // STRIPS
    kv_head = number % kv_heads
    per_tile = QUERIES // group
    span, offset, size = _tile(number // kv_heads, per_tile, anchors, tokens, spans, token_count, span_count)
    if size <= 0:
        return
    first_position = tl.load(span + START) + offset
    low, _ = _visible(span, first_position, causal, window, cross)
    _, high = _visible(span, first_position + size - 1, causal, window, cross)
    records = tokens + (tl.load(span + FIRST) + offset).to(tl.int64) * TOKEN_WORDS
    if GROUPS:
        low, _ = _in_group(records, low, high, causal)
        _, high = _in_group(records + (size - 1) * TOKEN_WORDS, low, high, causal)
    table = heap + tl.load(span + tl.where(cross != 0, SOURCE_TABLE, WINDOW_TABLE if WINDOWED else TABLE))
    head_cache = cache + kv_head.to(tl.int64) * slots * PARTS * head_dim

    each = tl.arange(0, QUERIES)
    dims = tl.program_id(0) % STRIPS * DIM + tl.arange(0, DIM)[None, :]
    live = each // group < size
    positions = first_position + each // group
    heads = kv_head * group + each % group
    rows = (tl.load(span + FIRST) + offset + each // group).to(tl.int64) * kv_heads * group + heads
    inside = live[:, None] & (dims < head_dim)
    if STRIPS == 1:
        query = boosted(tl.load(queries + rows[:, None] * head_dim + dims, inside, 0.0), ROUNDING)
    lows, highs = _visible(span, positions, causal, window, cross)
    if GROUPS:
        lows, highs = _in_group(records + tl.minimum(each // group, size - 1) * TOKEN_WORDS, lows, highs, causal)

    largest, total, values = _empty(QUERIES, DIM)
    for segment in range(low // SEGMENT + tl.program_id(1), tl.cdiv(high, SEGMENT), tl.num_programs(1)):
        part_largest, part_total, part_values = _empty(QUERIES, DIM)
        begin = tl.maximum(segment * SEGMENT, low // KEYS * KEYS)
        for tile in range(begin, tl.minimum((segment + 1) * SEGMENT, high), KEYS):
            keys = tile + tl.arange(0, KEYS)
            wanted = (keys >= low) & (keys < high)
            blocks = tl.load(table + (keys >> block_bits), wanted, 0).to(tl.int64)
            places = (blocks << block_bits) + (keys & ((1 << block_bits) - 1))
            starts = head_cache + places[:, None] * PARTS * head_dim
            entries = starts + dims
            readable = wanted[:, None] & (dims < head_dim)
            if STRIPS == 1:
                scores = tl.dot(query, tl.trans(widened(entries, readable, queries, ROUNDING)), input_precision="ieee")
            else:
                own = queries + rows[:, None] * head_dim
                scores = _wide_scores(own, live, starts, wanted, head_dim, DIM // 2, ROUNDING)
            if ROUNDING:
                key_scales = scales + (kv_head.to(tl.int64) * slots + places) * PARTS
                scores *= restored(tl.load(key_scales, wanted, 0.0), ROUNDING)[None, :]
            scores = capped(scores * scale, cap) * LOG2_E if CAPPED else scores * (scale * LOG2_E)
            if BIASED:
                distances = tl.minimum(tl.maximum(keys[None, :] - positions[:, None], -reach), reach)
                scores += tl.load(bias + heads[:, None] * (2 * reach + 1) + reach + distances) * LOG2_E
            scores = tl.where((keys[None, :] >= lows[:, None]) & (keys[None, :] < highs[:, None]), scores, -INFINITY)

            raised = tl.maximum(part_largest, tl.max(scores, 1))
            weights = tl.exp2(scores - tl.where(raised == -INFINITY, 0.0, raised)[:, None])
            fading = _fading(part_largest, raised)
            part_largest = raised
            part_total = part_total * fading + tl.sum(weights, 1)
            # In a latent cache a spoiled key is NaN, and as a value it must be zero: see `rotary`.
            cached = widened(entries if LATENT else entries + head_dim, readable, queries, ROUNDING)
            if ROUNDING:
                value_scales = tl.load(key_scales + PARTS - 1, wanted, 0.0)
                weights *= boosted(tl.where(value_scales == value_scales, value_scales, 0.0), ROUNDING)[None, :]
            elif LATENT:
                cached = tl.where(cached.to(tl.float32) == cached.to(tl.float32), cached, 0.0)
            part_values = part_values * fading[:, None]
            part_values = tl.dot(weights.to(cached.dtype), cached, part_values, input_precision="ieee")
        part_values = restored(part_values, ROUNDING)
        if spread != 0:
            parts = rows * segments + segment
            tl.store(partial_values + parts[:, None] * head_dim + dims, part_values, inside)
            tl.store(partial_sums + 2 * parts, part_largest, live)
            tl.store(partial_sums + 2 * parts + 1, part_total, live)
        else:
            largest, total, values = _fold(largest, total, values, part_largest, part_total, part_values)
    if spread == 0:
        if SINKS:
            total, values = _with_sink(largest, total, values, tl.load(sinks + heads))
        tl.store(out + rows[:, None] * head_dim + dims, _mean(total, values).to(out.dtype.element_ty), inside)


@triton.jit
def merge(
    partial_values: tl.tensor,
    partial_sums: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    spans: tl.tensor,
    token_count: tl.tensor,
    heads: tl.tensor,
    head_dim: tl.tensor,
    segments: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    cross: tl.tensor,
    sinks: tl.tensor,
    SINKS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    SEGMENT: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Fold the segments that a spread `attend` left for one token and `HEADS` of its heads."""
    token = tl.program_id(0).to(tl.int64)
    if token >= tl.load(token_count):
        return
    record = tokens + token * TOKEN_WORDS
    low, high = _visible(
        spans + tl.load(record + OWNER) * SPAN_WORDS, tl.load(record + POSITION), causal, window, cross
    )
    if GROUPS:
        low, high = _in_group(record, low, high, causal)
    each = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    dims = tl.arange(0, DIM)[None, :]
    rows, live = token * heads + each, each < heads
    inside = live[:, None] & (dims < head_dim)

    largest, total, values = _empty(HEADS, DIM)
    for segment in range(low // SEGMENT, tl.cdiv(high, SEGMENT)):
        parts = rows * segments + segment
        part_largest = tl.load(partial_sums + 2 * parts, live, 0.0)
        part_total = tl.load(partial_sums + 2 * parts + 1, live, 0.0)
        part_values = tl.load(partial_values + parts[:, None] * head_dim + dims, inside, 0.0)
        largest, total, values = _fold(largest, total, values, part_largest, part_total, part_values)
    if SINKS:
        total, values = _with_sink(largest, total, values, tl.load(sinks + each, live, 0.0))
    tl.store(out + rows[:, None] * head_dim + dims, _mean(total, values).to(out.dtype.element_ty), inside)


@triton.jit
def _wide_scores(
    queries: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    wanted: tl.tensor,
    head_dim: tl.tensor,
    STEP: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """q·k from a column of pointers to each, `STEP` elements at a time."""
    scores = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for done in range(0, head_dim, STEP):
        dims = done + tl.arange(0, STEP)[None, :]
        query = boosted(tl.load(queries + dims, live[:, None] & (dims < head_dim), 0.0), ROUNDING)
        key = widened(keys + dims, wanted[:, None] & (dims < head_dim), queries, ROUNDING)
        scores = tl.dot(query, tl.trans(key), scores, input_precision="ieee")
    return scores


@triton.jit
def _tile(
    number: tl.tensor,
    per_tile: tl.tensor,
    anchors: tl.tensor,
    tokens: tl.tensor,
    spans: tl.tensor,
    token_count: tl.tensor,
    span_count: tl.tensor,
) -> tuple:
    """A tile's span, the offset of its first token in that span, and how many tokens it has, which may be none.

    Every span has a program for its first tile. Its others are found with no search: every `per_tile`-th token of the
    batch is an anchor, whose program takes the next tile to start in the anchor's span. Late, long tiles go first.
    """
    anchored = number < anchors
    anchor = (anchors - number) * per_tile
    exists = tl.where(anchored, anchor < tl.load(token_count), number - anchors < tl.load(span_count))
    owner = tl.load(tokens + anchor * TOKEN_WORDS + OWNER, anchored & exists, 0)
    span = spans + tl.where(anchored | ~exists, owner, number - anchors) * SPAN_WORDS
    offset = tl.where(anchored, tl.cdiv(anchor - tl.load(span + FIRST), per_tile) * per_tile, 0)
    size = tl.minimum(tl.load(span + END) - tl.load(span + START) - offset, per_tile)
    return span, offset, tl.where(exists & ~(anchored & (offset == 0)), size, 0)


@triton.jit
def _visible(span: tl.tensor, position: tl.tensor, causal: tl.tensor, window: tl.tensor, cross: tl.tensor) -> tuple:
    """The first key that a query sees, and one past the last."""
    end = tl.minimum(tl.load(span + tl.where(cross != 0, SOURCE_LENGTH, END)), position + window)
    return tl.maximum(position + 1 - window, 0), tl.where(causal != 0, position + 1, end)


@triton.jit
def _in_group(record: tl.tensor, low: tl.tensor, high: tl.tensor, causal: tl.tensor) -> tuple:
    """What `_visible` becomes for a token that may be in a group. See `Attention.groups`."""
    start, end = tl.load(record + GROUP), tl.load(record + GROUP + 1)
    confined = tl.where(end > 0, tl.minimum(high, end), high)
    return tl.where(causal != 0, low, tl.maximum(low, start)), tl.where(causal != 0, tl.maximum(high, end), confined)


@triton.jit
def _empty(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple:
    return tl.full((ROWS,), -INFINITY, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM), tl.float32)


@triton.jit
def _fading(largest: tl.tensor, raised: tl.tensor) -> tl.tensor:
    """What a state's sums are multiplied by when its largest score is raised: exactly 1 if it is not."""
    return tl.where(largest == raised, 1.0, tl.exp2(largest - raised))


@triton.jit
def _fold(
    largest: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    part_largest: tl.tensor,
    part_total: tl.tensor,
    part_values: tl.tensor,
) -> tuple:
    raised = tl.maximum(largest, part_largest)
    old, new = _fading(largest, raised), _fading(part_largest, raised)
    return raised, total * old + part_total * new, values * old[:, None] + part_values * new[:, None]


@triton.jit
def _with_sink(largest: tl.tensor, total: tl.tensor, values: tl.tensor, sink: tl.tensor) -> tuple:
    """Folds in one more key, of that score and with a value of zero."""
    raised = tl.maximum(largest, sink * LOG2_E)
    old = _fading(largest, raised)
    return total * old + _fading(sink * LOG2_E, raised), values * old[:, None]


@triton.jit
def _mean(total: tl.tensor, values: tl.tensor) -> tl.tensor:
    return values / tl.where(total == 0, 1.0, total)[:, None]
