"""Attention with the arithmetic of `attention.attend`, bit for bit, in kernels shaped for one kind of work each.

All of them stream keys through `_walk`: one loop with no drain between segments, whose loads run tiles ahead.
`planned` takes its work from the step's plan (see `planning`). `spread` serves steps too small to fill the GPU.
"""

import triton
import triton.language as tl

from .attention import LOG2_E, _empty, _fading, _fold, _mean, _tile, _visible
from .planning import ALONE, TASK_WORDS, read_task
from .records import FIRST, INFINITY, SOURCE_TABLE, START, TABLE


@triton.jit
def planned(
    queries: tl.tensor,  # [tokens, KV_HEADS, GROUP, HEAD_DIM]
    cache: tl.tensor,  # [KV_HEADS, slots, 2, HEAD_DIM]
    bias: tl.tensor,  # [heads, 2 × reach + 1]
    out: tl.tensor,  # like `queries`
    state_values: tl.tensor,  # [sharers, heads, 2, HEAD_DIM]: the folded segments, then the segment under way
    state_sums: tl.tensor,  # [sharers, heads, 2, 2]
    tasks: tl.tensor,
    task_count: tl.tensor,
    sharers: tl.tensor,
    heap: tl.tensor,
    slots: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    TALL: tl.constexpr,  # only tall tasks hand over, and only short ones resume
    BIASED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    DIM: tl.constexpr,  # covers `HEAD_DIM`
) -> None:
    """A program takes one key-value head of one task. Tall tasks may outnumber the grid, which then takes turns."""
    left = tl.load(task_count) * KV_HEADS - tl.program_id(0)
    if left <= 0:
        return
    for turn in tl.range(tl.cdiv(left, tl.num_programs(0)) if TALL else 1, disable_licm=True):
        program = turn * tl.num_programs(0) + tl.program_id(0)
        first, size, position, table, low, high, place = read_task(tasks + program // KV_HEADS * TASK_WORDS)
        kv_head, each = program % KV_HEADS, tl.arange(0, QUERIES)
        offsets, heads, live = each // GROUP, kv_head * GROUP + each % GROUP, each < size * GROUP
        hands_over, resumes = TALL and place != ALONE, not TALL and place != ALONE
        states = 2 * ((place + offsets) * (KV_HEADS * GROUP) + heads)

        folded, part = _empty(QUERIES, DIM), _empty(QUERIES, DIM)
        if resumes:
            folded = _load_state(state_values, state_sums, states, live, HEAD_DIM, DIM)
            part = _load_state(state_values, state_sums, states + 1, live, HEAD_DIM, DIM)
        tokens = first + offsets
        if TALL:
            tokens = tl.where(hands_over, tl.load(sharers + place + offsets, live & hands_over, 0), tokens)
        query = _load(queries, tokens * (KV_HEADS * GROUP) + heads, live, HEAD_DIM, DIM)

        keys = (cache + kv_head.to(tl.int64) * slots * (2 * HEAD_DIM), heap + table, low, high)
        sight = (position, size, causal, window)
        scoring = (scale, bias + heads * (2 * reach + 1) + reach, reach)
        folded, part = _walk(folded, part, query, keys, sight, scoring, BIASED, GROUP, HEAD_DIM, BLOCK, KEYS, SEGMENT)

        if hands_over:
            _store_state(state_values, state_sums, states, live, folded, HEAD_DIM)
            _store_state(state_values, state_sums, states + 1, live, part, HEAD_DIM)
        else:
            _, total, values = _fold(*folded, *part)
            means = _mean(total, values).to(out.dtype.element_ty)
            _store(out, (first + offsets) * (KV_HEADS * GROUP) + heads, live, means, HEAD_DIM)


@triton.jit
def spread(
    queries: tl.tensor,
    cache: tl.tensor,
    bias: tl.tensor,
    partial_values: tl.tensor,  # [tokens, heads, segments, HEAD_DIM], for `attention.merge`
    partial_sums: tl.tensor,  # [tokens, heads, segments, 2]
    tokens: tl.tensor,
    spans: tl.tensor,
    heap: tl.tensor,
    token_count: tl.tensor,
    span_count: tl.tensor,
    anchors: tl.tensor,
    slots: tl.tensor,
    segments: tl.tensor,
    causal: tl.tensor,
    window: tl.tensor,
    cross: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    BIASED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes one key-value head, a few consecutive tokens of one span, and every so many of their segments."""
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    span, offset, size = _tile(number, QUERIES // GROUP, anchors, tokens, spans, token_count, span_count)
    position = tl.load(span + START) + offset
    low, _ = _visible(span, position, causal, window, cross)
    _, high = _visible(span, position + size - 1, causal, window, cross)
    first_segment = low // SEGMENT + tl.program_id(1)
    if (size <= 0) | (first_segment * SEGMENT >= high):
        return
    each = tl.arange(0, QUERIES)
    heads, live = kv_head * GROUP + each % GROUP, each < size * GROUP
    rows = (tl.load(span + FIRST) + offset + each // GROUP) * (KV_HEADS * GROUP) + heads
    table = heap + tl.load(span + tl.where(cross != 0, SOURCE_TABLE, TABLE))
    query = _load(queries, rows, live, HEAD_DIM, DIM)

    head_cache = cache + kv_head.to(tl.int64) * slots * (2 * HEAD_DIM)
    sight = (position, size, causal, window)
    scoring = (scale, bias + heads * (2 * reach + 1) + reach, reach)
    for segment in range(first_segment, tl.cdiv(high, SEGMENT), tl.num_programs(1)):
        keys = (head_cache, table, tl.maximum(segment * SEGMENT, low), tl.minimum((segment + 1) * SEGMENT, high))
        empty = _empty(QUERIES, DIM)
        part = _walk(empty, empty, query, keys, sight, scoring, BIASED, GROUP, HEAD_DIM, BLOCK, KEYS, 0)[1]
        _store_state(partial_values, partial_sums, rows * segments + segment, live, part, HEAD_DIM)


@triton.jit
def _walk(
    folded: tl.tuple,
    part: tl.tuple,
    query: tl.tensor,
    keys: tl.tuple,
    sight: tl.tuple,
    scoring: tl.tuple,
    BIASED: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SEGMENT: tl.constexpr,  # 0 if the keys lie in one segment
) -> tuple:
    """Advance two softmax states over the keys from `low` to `high`: the whole segments, and the one under way."""
    head_cache, table, low, high = keys
    position, size, causal, window = sight
    scale, bias, reach = scoring
    each, dims = tl.arange(0, KEYS), tl.arange(0, query.shape[1])[None, :]
    positions = (position + tl.arange(0, query.shape[0]) // GROUP)[:, None]
    # Every query sees the keys between these two.
    common_low = position + size - window
    common_high = tl.where(causal != 0, tl.minimum(position + 1, high), high)

    begin = low // KEYS * KEYS
    blocks = _blocks(table, begin, high, BLOCK, KEYS)
    for step in range(tl.cdiv(high - begin, KEYS)):
        tile = begin + step * KEYS
        places = tl.full((KEYS,), blocks[0], tl.int32)
        for number in tl.static_range(1, len(blocks)):
            places = tl.where(each // BLOCK == number, blocks[number], places)
        places = places * BLOCK + (tile % BLOCK if BLOCK > KEYS else 0) + each % BLOCK
        entries = head_cache + places.to(tl.int64)[:, None] * (2 * HEAD_DIM) + dims
        # Slots that no query sees may hold NaN. A copy has a predicate anyway, so this costs one comparison a row.
        readable = ((tile - low + each).to(tl.uint32) < (high - low).to(tl.uint32))[:, None] & (dims < HEAD_DIM)
        key, value = tl.load(entries, readable, 0.0), tl.load(entries + HEAD_DIM, readable, 0.0)
        # Looked up a turn early, or the compiler would spend half of its stages on waiting for the table.
        blocks = _blocks(table, tile + KEYS, high, BLOCK, KEYS)

        scores = tl.dot(query, tl.trans(key)) * (scale * LOG2_E)
        if BIASED:
            distances = tl.minimum(tl.maximum(tile + each[None, :] - positions, -reach), reach)
            scores += tl.load(bias[:, None] + distances) * LOG2_E
        if (tile < common_low) | (tile + KEYS > common_high):
            highs = tl.where(causal != 0, positions + 1, high) - tile
            scores = tl.where((each[None, :] > positions - window - tile) & (each[None, :] < highs), scores, -INFINITY)
        # A branch of its own: inside the one above, it makes ptxas wait after every tensor-core instruction.
        if SEGMENT != 0 and tile % SEGMENT == 0:
            folded, part = _fold(*folded, *part), _empty(query.shape[0], query.shape[1])

        largest, total, values = part
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - tl.where(raised == -INFINITY, 0.0, raised)[:, None])
        fading = _fading(largest, raised)
        total = total * fading + tl.sum(weights, 1)
        part = raised, total, tl.dot(weights.to(value.dtype), value, values * fading[:, None])
    return folded, part


@triton.jit
def _blocks(table: tl.tensor, tile: tl.tensor, high: tl.tensor, BLOCK: tl.constexpr, KEYS: tl.constexpr) -> tuple:
    """The blocks that hold a tile's keys, a scalar each."""
    blocks: tl.tuple = ()
    for offset in tl.static_range(0, KEYS, BLOCK):
        blocks += (tl.load(table + tile // BLOCK + offset // BLOCK, tile + offset < high, 0),)
    return blocks


@triton.jit
def _load(matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, DIM)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * WIDTH + dims, live[:, None] & (dims < WIDTH), 0.0)


@triton.jit
def _store(matrix: tl.tensor, rows: tl.tensor, live: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * WIDTH + dims, values, live[:, None] & (dims < WIDTH))


@triton.jit
def _load_state(
    values: tl.tensor, sums: tl.tensor, rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tuple:
    largest, total = tl.load(sums + 2 * rows, live, 0.0), tl.load(sums + 2 * rows + 1, live, 0.0)
    # Adding a product of zeros puts the values in a tensor core's layout here. Otherwise the compiler does so after the
    # caller's branch, through shared memory, and every task pays for it.
    zeros = tl.zeros((rows.shape[0], 16), tl.bfloat16), tl.zeros((16, DIM), tl.bfloat16)
    return largest, total, tl.dot(*zeros, _load(values, rows, live, WIDTH, DIM))


@triton.jit
def _store_state(
    values: tl.tensor, sums: tl.tensor, rows: tl.tensor, live: tl.tensor, state: tl.tuple, WIDTH: tl.constexpr
) -> None:
    tl.store(sums + 2 * rows, state[0], live)
    tl.store(sums + 2 * rows + 1, state[1], live)
    _store(values, rows, live, state[2], WIDTH)
