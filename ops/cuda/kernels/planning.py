"""Turns a step's spans into two lists of tasks for `streaming.planned`, once for all layers.

A span of a few tokens is one task of the short list. A longer one is cut into tasks of the tall list. Short spans that
share a prefix pool their tokens in tall tasks over that prefix, and their own tasks resume where those stopped.
The plan only says who computes what, so no choice made here can change a bit.
"""

import triton
import triton.language as tl

from .attention import _visible
from .records import END, FIRST, SOURCE_TABLE, SPAN_WORDS, START, TABLE

# A task: its first token, how many tokens, the first one's position, the heap offset of a block table, the first key,
# one past the last, and its first place among the sharers.
TASK_WORDS, LOW, HIGH = tl.constexpr(8), tl.constexpr(4), tl.constexpr(5)
ALONE = tl.constexpr(-1)  # the place of a task that shares nothing
SHORT_LIST, TALL_LIST = tl.constexpr(0), tl.constexpr(1)
_FIELDS = tl.constexpr(7)
_FEWEST_TILES = tl.constexpr(2)  # in a prefix that repays the handing over of its state


@triton.jit
def match(
    spans: tl.tensor,
    heap: tl.tensor,
    span_count: tl.tensor,
    prefixes: tl.tensor,  # [3, SPANS]: the length of each span's prefix, its last block, and the keys that it saves
    task_counts: tl.tensor,  # [2]
    block_size: tl.tensor,
    short_tokens: tl.tensor,  # the most in a short task
    tall_tokens: tl.tensor,
    shares: tl.tensor,
    KEYS: tl.constexpr,
    SPANS: tl.constexpr,  # covers the batch's spans
) -> None:
    """A program picks the prefix, in whole key tiles, that its span gains most by sharing.

    Tables that have one block at one place have the same keys up to there, so bisection finds a common length.
    """
    own, each = tl.program_id(0), tl.arange(0, SPANS)
    if own == 0:
        tl.store(task_counts + tl.arange(0, 2), 0)
    if own >= tl.load(span_count):
        return
    span, others, live = spans + own * SPAN_WORDS, spans + each * SPAN_WORDS, each < tl.load(span_count)
    size, sizes = _size(span, True), _size(others, live)
    table, tables = heap + tl.load(span + TABLE), heap + tl.load(others + TABLE, live, 0)

    # In key tiles, the common length lies from `least` to `most`. The first look settles it if nothing is shared.
    most = tl.minimum(tl.load(span + START), tl.load(others + START, live, 0)) // KEYS
    may_share = (shares != 0) & (size <= short_tokens) & (sizes <= short_tokens) & (each != own)
    most = tl.where(may_share & (most >= _FEWEST_TILES), most, 0)
    same = _same_block(table, tables, _FEWEST_TILES * KEYS, block_size, most > 0)
    least, most = tl.where(same, _FEWEST_TILES, 0), tl.where(same, most, 0)
    while tl.max(most - least) > 0:
        middle = (least + most + 1) // 2
        same = _same_block(table, tables, middle * KEYS, block_size, least < most)
        least, most = tl.where(same, middle, least), tl.where(same, most, tl.maximum(middle - 1, least))

    best, best_saving, length = 0, 0, tl.max(least) * KEYS
    while length > 0:
        mates = least * KEYS >= length
        members = 1 + tl.sum(mates.to(tl.int32))
        saving = length * (members - tl.cdiv(size + tl.sum(tl.where(mates, sizes, 0)), tall_tokens)) // members
        best, best_saving = tl.where(saving > best_saving, length, best), tl.maximum(saving, best_saving)
        length = tl.max(tl.where(mates, 0, least)) * KEYS
    tl.store(prefixes + own, best)
    tl.store(prefixes + SPANS + own, tl.load(table + (best - 1) // block_size, best > 0, 0))
    tl.store(prefixes + 2 * SPANS + own, best_saving)


@triton.jit
def cut(
    spans: tl.tensor,
    span_count: tl.tensor,
    prefixes: tl.tensor,
    tasks: tl.tensor,  # [2, room, TASK_WORDS], in no order
    task_counts: tl.tensor,
    sharers: tl.tensor,  # [tokens]: the tokens of the spans that share, group by group
    room: tl.tensor,
    short_tokens: tl.tensor,
    tall_tokens: tl.tensor,
    abreast: tl.tensor,  # how many tasks fill the GPU
    causal: tl.tensor,
    window: tl.tensor,
    cross: tl.tensor,
    SPANS: tl.constexpr,
) -> None:
    """A program lists its span's tasks. Spans that picked the same prefix are a group."""
    own, each = tl.program_id(0), tl.arange(0, SPANS)
    if own >= tl.load(span_count):
        return
    span, live = spans + own * SPAN_WORDS, each < tl.load(span_count)
    first, start, size = tl.load(span + FIRST), tl.load(span + START), _size(span, True)
    table = tl.load(span + tl.where(cross != 0, SOURCE_TABLE, TABLE))
    lists = (tasks, task_counts, room)

    length, resumed, place = tl.load(prefixes + own), 0, tl.full((), ALONE, tl.int32)
    if length > 0:
        lengths, blocks = tl.load(prefixes + each, live, 0), tl.load(prefixes + SPANS + each, live, 0)
        block, sizes = tl.load(prefixes + SPANS + own), _size(spans + each * SPAN_WORDS, live)
        mates = (blocks == block) & (lengths == length)
        tokens = tl.sum(tl.where(mates, sizes, 0))
        # The short tasks all wait for the longest shared one, so it must take less time than the step saves.
        if (tokens > size) & (length * abreast <= tl.sum(tl.load(prefixes + 2 * SPANS + each, live, 0))):
            group = tl.sum(tl.where((blocks < block) | ((blocks == block) & (lengths < length)), sizes, 0))
            offset = tl.sum(tl.where(mates & (each < own), sizes, 0))
            resumed, place = length, group + offset
            for token in range(size):
                tl.store(sharers + place + token, first + token)
            tile = tl.cdiv(offset, tall_tokens) * tall_tokens
            if tile < offset + size:  # a tile is listed by the span that holds its first token
                task = (first, tl.minimum(tokens - tile, tall_tokens), length, table, 0, length, group + tile)
                _write(_appended(lists, TALL_LIST, 1), task, True)

    short = size <= short_tokens
    count = tl.cdiv(size, tall_tokens)
    records = _appended(lists, tl.where(short, SHORT_LIST, TALL_LIST), count)
    for done in range(0, count, SPANS):
        skipped = (done + each) * tall_tokens
        taken = tl.minimum(size - skipped, tall_tokens)
        low = tl.maximum(_visible(span, start + skipped, causal, window, cross)[0], resumed)
        high = _visible(span, start + skipped + taken - 1, causal, window, cross)[1]
        tiles = (first + skipped, taken, start + skipped, table, low, high, place)
        _write(records + (done + each) * TASK_WORDS, tiles, taken > 0)


@triton.jit
def rank(
    tasks: tl.tensor,
    task_counts: tl.tensor,
    ranked: tl.tensor,  # like `tasks`
    room: tl.tensor,
    TASKS: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    """Sort each list by counting, the most keys first: programs start in order, and light ones fill the end."""
    count, start = tl.load(task_counts + tl.program_id(1)), tl.program_id(1) * room * TASK_WORDS
    if tl.program_id(0) * TASKS >= count:
        return
    own = tl.program_id(0) * TASKS + tl.arange(0, TASKS)[:, None]
    weight, places = _weight(tasks + start, own, count), tl.zeros((TASKS,), tl.int32)
    for done in range(0, count, RIVALS):
        rivals = done + tl.arange(0, RIVALS)[None, :]
        weights = _weight(tasks + start, rivals, count)
        places += tl.sum(((weights > weight) | ((weights == weight) & (rivals < own))).to(tl.int32), 1)
    words = start + tl.arange(0, TASK_WORDS)[None, :]
    records = tl.load(tasks + own * TASK_WORDS + words, own < count)
    tl.store(ranked + places[:, None] * TASK_WORDS + words, records, own < count)


@triton.jit
def read_task(record: tl.tensor) -> tuple:
    task: tl.tuple = ()
    for field in tl.static_range(_FIELDS):
        task += (tl.load(record + field),)
    return task


@triton.jit
def _write(records: tl.tensor, task: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(records + field, task[field], live)


@triton.jit
def _appended(lists: tl.tuple, which: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The first of `count` new records."""
    tasks, task_counts, room = lists
    return tasks + (which * room + tl.atomic_add(task_counts + which, count, sem="relaxed")) * TASK_WORDS


@triton.jit
def _weight(tasks: tl.tensor, numbers: tl.tensor, count: tl.tensor) -> tl.tensor:
    records = tasks + numbers * TASK_WORDS
    return tl.load(records + HIGH, numbers < count, -1) - tl.load(records + LOW, numbers < count, 0)


@triton.jit
def _size(span: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(span + END, live, 0) - tl.load(span + START, live, 0)


@triton.jit
def _same_block(
    table: tl.tensor, tables: tl.tensor, length: tl.tensor, block_size: tl.tensor, asked: tl.tensor
) -> tl.tensor:
    """Where `asked`: whether the last of `length` keys lies in the same block in `table` and in each of `tables`."""
    place = tl.where(asked, (length - 1) // block_size, 0)
    return asked & (tl.load(table + place, asked, 0) == tl.load(tables + place, asked, 0))
