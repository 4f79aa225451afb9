"""Sampling's first pass: penalties and masks, and the greedy pick."""

import triton
import triton.language as tl

from .records import (
    FREQUENCY,
    HELD,
    HELD_LENGTH,
    HISTORY,
    HISTORY_LENGTH,
    INFINITY,
    MASK,
    PRESENCE,
    PROMPT_LENGTH,
    REPETITION,
    UNMASKED,
    load_float,
)

# A token's mark: these two flags, below the number of times that it was generated.
IN_PROMPT = tl.constexpr(1)
IS_HELD = tl.constexpr(2)
GENERATED = tl.constexpr(4)


@triton.jit
def adjust(
    raw: tl.tensor,
    adjusted: tl.tensor,
    pick: tl.tensor,
    heap: tl.tensor,
    width: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple:
    """Write the penalized logits, with −∞ for removed tokens.

    Returns the largest raw logit (+∞ if there is a NaN), the largest adjusted one, and its token.
    """
    marks = adjusted.to(tl.pointer_type(tl.int32))  # each mark is read just before its logit replaces it
    marked = (tl.load(pick + HISTORY_LENGTH) > 0) | (tl.load(pick + HELD_LENGTH) > 0)
    if marked:
        _mark(marks, pick, heap, width, BLOCK)
    repetition = load_float(pick + REPETITION)
    presence, frequency = load_float(pick + PRESENCE), load_float(pick + FREQUENCY)
    mask = tl.load(pick + MASK)

    raw_best = tl.full((BLOCK,), -INFINITY, tl.float32)
    best, best_ids = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(raw + ids, ids < width, -INFINITY)
        raw_best = tl.maximum(raw_best, tl.where(values == values, values, INFINITY))
        if marked:
            mark = tl.load(marks + ids, ids < width, 0)
            times = mark // GENERATED
            values = tl.where(
                mark > 0, tl.where(values < 0, values * repetition, tl.div_rn(values, repetition)), values
            )
            values = tl.where(times > 0, values - (presence + times * frequency), values)
            values = tl.where((mark & IS_HELD) == 0, values, -INFINITY)
        if mask != UNMASKED:
            words = tl.load(heap + mask + (ids >> 5), ids < vocabulary, 0)
            values = tl.where(((words >> (ids & 31)) & 1) != 0, values, -INFINITY)
        values = tl.where(ids < vocabulary, values, -INFINITY)
        tl.store(adjusted + ids, values, ids < width)
        best, best_ids = tl.maximum(values, best), tl.where(values > best, ids, best_ids)
    tl.debug_barrier()  # later passes read what other threads stored
    largest, token = first_best(best, best_ids)
    return tl.max(raw_best), largest, token


@triton.jit
def first_best(values: tl.tensor, ids: tl.tensor) -> tuple:
    """The largest value, and the lowest id that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, 0x7FFFFFFF))


@triton.jit
def _mark(marks: tl.tensor, pick: tl.tensor, heap: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The atomics are on integers, so their order does not matter."""
    for start in range(0, width, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(marks + ids, 0, ids < width)
    tl.debug_barrier()

    history, length = heap + tl.load(pick + HISTORY), tl.load(pick + HISTORY_LENGTH)
    for start in range(0, length, BLOCK):
        each = start + tl.arange(0, BLOCK)
        ids = tl.load(history + each, each < length, -1)
        known, generated = (ids >= 0) & (ids < width), each >= tl.load(pick + PROMPT_LENGTH)
        tl.atomic_add(marks + ids, GENERATED, known & generated, "relaxed", "cta")
        tl.atomic_or(marks + ids, IN_PROMPT, known & ~generated, "relaxed", "cta")

    held, length = heap + tl.load(pick + HELD), tl.load(pick + HELD_LENGTH)
    for start in range(0, length, BLOCK):
        each = start + tl.arange(0, BLOCK)
        ids = tl.load(held + each, each < length, -1)
        tl.atomic_or(marks + ids, IS_HELD, (ids >= 0) & (ids < width), "relaxed", "cta")
    tl.debug_barrier()
