"""Where a kernel finds things in the uploaded batch: sizes and fields of its records, in int32 words."""

import numpy as np
import triton
import triton.language as tl

from ...batch import NO_MASK, NULL_SLOT, PICK, SPAN, TOKEN
from ...sampling import NO_TOKEN, Entropy
from ..sampling import RESULT


def _layout(record: np.dtype, names: str) -> list[tl.constexpr]:
    """The record's size, then the offset of each named field."""
    assert record.fields is not None
    offsets = [record.fields[name][1] for name in names.split()]
    return [tl.constexpr(size // 4) for size in (record.itemsize, *offsets)]


TOKEN_WORDS, ID, POSITION, SLOT, OWNER, WINDOW_SLOT = _layout(TOKEN, "id position slot span window_slot")
_, GATHER_SLOT, COORDINATES, GROUP = _layout(TOKEN, "gather_slot coordinates group")
SPAN_WORDS, FIRST, START, END, TABLE, ADAPTER = _layout(SPAN, "first start end table adapter")
_, SOURCE_LENGTH, SOURCE_TABLE, WINDOW_TABLE = _layout(SPAN, "source_length source_table window_table")
_, STATE_FROM, STATE_TO, STATE_END = _layout(SPAN, "state_from state_to state_end")
_, SNAPSHOT, SNAPSHOT_END = _layout(SPAN, "snapshot snapshot_end")

PICK_WORDS, ROW, GIVEN, KEY_LOW, KEY_HIGH, MASK = _layout(PICK, "row given key_low key_high mask")
_, HISTORY, HISTORY_LENGTH, PROMPT_LENGTH = _layout(PICK, "history history_length prompt_length")
_, HELD, HELD_LENGTH, BIASED, BIASED_LENGTH = _layout(PICK, "held held_length biased biased_length")
_, TEMPERATURE, TOP_K, TOP_P, MIN_P = _layout(PICK, "temperature top_k top_p min_p")
_, REPETITION, PRESENCE, FREQUENCY = _layout(PICK, "repetition_penalty presence_penalty frequency_penalty")
_, WANTS_LOGPROBS, WANTS_TOP, WANTS_ENTROPY = _layout(PICK, "logprobs top_logprobs entropy")
_, CANDIDATES, CANDIDATES_LENGTH, CANDIDATES_TO = _layout(PICK, "candidates candidates_length candidates_to")

RESULT_WORDS, PICKED, LOGPROB, GIVEN_LOGPROB, ENTROPY = _layout(RESULT, "tokens logprobs given_logprobs entropies")
_, TOP_TOKENS, TOP_LOGPROBS = _layout(RESULT, "top_tokens top_logprobs")

NO_SLOT = tl.constexpr(NULL_SLOT)
UNMASKED = tl.constexpr(NO_MASK)
NOTHING = tl.constexpr(NO_TOKEN)
OF_SAMPLING = tl.constexpr(int(Entropy.SAMPLING))
OF_MODEL = tl.constexpr(int(Entropy.MODEL))
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def live_rows(count: tl.tensor, skip: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """How many rows of a piece are live: the piece starts at row `skip` of `*count`, and holds `limit` at most."""
    return tl.minimum(tl.load(count) - skip, limit)


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def store_float(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))
