"""One step's work, flattened into one preallocated int32 buffer that a backend reads in place or uploads once.

    | counts | tokens: a record each | spans: a record each | picks: a record each | heap: ragged lists |

Every offset is fixed by the capacity, so a captured step can be replayed on new contents.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .sampling import MAX_HELD_TOKENS, NO_TOKEN, Sampler, position_key

NULL_BLOCK = 0  # never given to a sequence, so padding may write to it
NO_MASK = -1

COUNTS = np.dtype([(name, np.int32) for name in ("tokens", "spans", "picks", "heap")])
TOKEN = np.dtype(
    [
        ("id", np.int32),
        ("position", np.int32),
        ("slot", np.int32),  # block × block_size + offset: where its key and value go
        ("span", np.int32),
    ]
)
SPAN = np.dtype(
    [
        ("first", np.int32),  # index of its first token in the batch
        ("start", np.int32),  # position of that token
        ("end", np.int32),  # one past the position of its last token
        ("table", np.int32),  # heap offset of its block table
        ("source_length", np.int32),
        ("source_table", np.int32),
    ]
)
PICK = np.dtype(
    [
        ("row", np.int32),  # index of the token whose logits it reads
        ("given", np.int32),  # the token that really follows, or NO_TOKEN
        ("key_low", np.uint32),  # the halves of `position_key`
        ("key_high", np.uint32),
        ("history", np.int32),  # heap offset of the tokens to penalize
        ("history_length", np.int32),
        ("held", np.int32),  # heap offset of the tokens that it may not pick
        ("held_length", np.int32),
        ("mask", np.int32),  # heap offset of a bit for each token (bit t % 32 of word t // 32; 1 allows), or NO_MASK
        ("prompt_length", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("logprobs", np.int32),
        ("top_logprobs", np.int32),
        ("entropy", np.int32),
    ]
)
_GREEDY = Sampler()
_SMALLEST_TEMPERATURE = 1e-30  # a positive temperature stays positive, with a finite inverse, in float32


@dataclass(frozen=True)
class Capacity:
    """The most that one step may hold."""

    tokens: int
    spans: int
    picks: int
    length: int  # of one sequence, and of its source
    block_size: int
    vocabulary: int  # ids from here on are never picked

    @property
    def mask_words(self) -> int:
        return -(-self.vocabulary // 32)

    @property
    def heap(self) -> int:
        tables = 2 * -(-self.length // self.block_size)
        return self.spans * (tables + self.length + MAX_HELD_TOKENS) + self.picks * self.mask_words


@dataclass(slots=True)
class Span:
    """The part of one sequence that a step computes: `tokens[start:end]`, which is not empty."""

    tokens: Sequence[int]  # the whole sequence from position 0, draft included; may go on past `end`
    start: int
    end: int
    blocks: Sequence[int]  # its block table, covering `end` positions at least
    picks: int = 0  # pick a next token after each of the last `picks` positions
    sampler: Sampler = _GREEDY
    masks: np.ndarray | None = None  # int32 [picks, mask_words]
    source_blocks: Sequence[int] = ()  # where the encoder's output is cached
    source_length: int = 0


class Batch:
    """Record arrays over one buffer. Each is as long as the capacity allows; `counts` says how much is live."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        sections = {
            "counts": (COUNTS, 1),
            "tokens": (TOKEN, capacity.tokens),
            "spans": (SPAN, capacity.spans),
            "picks": (PICK, capacity.picks),
            "heap": (np.dtype(np.int32), capacity.heap),
        }
        edges = np.cumsum([0] + [count * record.itemsize // 4 for record, count in sections.values()]).tolist()
        self.offsets: dict[str, int] = dict(zip(sections, edges, strict=False))  # in int32 words
        self.buffer = np.zeros(edges[-1], np.int32)
        parts = np.split(self.buffer, edges[1:-1])
        views = [part.view(record) for part, (record, _) in zip(parts, sections.values(), strict=True)]
        self.counts, self.tokens, self.spans, self.picks, self.heap = views
        self._heap_used = 0

    def count(self, section: str) -> int:
        """How many `tokens`, `spans`, `picks` or `heap` words are live."""
        return int(self.counts[section][0])

    @property
    def used(self) -> np.ndarray:
        """The part of the buffer that a device needs."""
        return self.buffer[: self.offsets["heap"] + self._heap_used]

    def fill(self, spans: Sequence[Span]) -> None:
        """Replace the contents."""
        size = self.capacity.block_size
        tokens: list[tuple[int, ...]] = []
        records: list[tuple[int, ...]] = []
        picks: list[tuple[Any, ...]] = []
        self._heap_used = 0
        for number, span in enumerate(spans):
            table = self._store(span.blocks[: -(-span.end // size)])
            source_table = self._store(span.source_blocks)
            records.append((len(tokens), span.start, span.end, table, span.source_length, source_table))
            ids, blocks = span.tokens, span.blocks
            tokens += [(ids[p], p, blocks[p // size] * size + p % size, number) for p in range(span.start, span.end)]
            if span.picks:
                picks += self._pick_records(span, len(tokens) - span.end)
        self.tokens[: len(tokens)] = tokens
        self.spans[: len(records)] = records
        self.picks[: len(picks)] = picks
        self.counts[0] = (len(tokens), len(records), len(picks), self._heap_used)

    def _pick_records(self, span: Span, row_of_position_zero: int) -> list[tuple[Any, ...]]:
        sampler, penalizes = span.sampler, span.sampler.penalizes
        history = self._store(span.tokens[: span.end] if penalizes else ())
        held = self._store(sampler.held_tokens)
        settings = (
            sampler.prompt_length,
            sampler.temperature and max(sampler.temperature, _SMALLEST_TEMPERATURE),
            min(sampler.top_k, self.capacity.vocabulary),
            sampler.top_p,
            sampler.min_p,
            sampler.repetition_penalty,
            sampler.presence_penalty,
            sampler.frequency_penalty,
            sampler.logprobs,
            sampler.top_logprobs,
            sampler.entropy,
        )
        records = []
        for number, position in enumerate(range(span.end - span.picks + 1, span.end + 1)):  # of the picked token
            key = position_key(sampler.key, position) if sampler.temperature else 0
            records.append(
                (
                    row_of_position_zero + position - 1,
                    span.tokens[position] if position < len(span.tokens) else NO_TOKEN,
                    key & 0xFFFFFFFF,
                    key >> 32,
                    history,
                    position if penalizes else 0,
                    held,
                    len(sampler.held_tokens) if position < sampler.held_until else 0,
                    NO_MASK if span.masks is None else self._store(span.masks[number]),
                    *settings,
                )
            )
        return records

    def _store(self, values: Sequence[int] | np.ndarray) -> int:
        """Append to the heap and return the offset."""
        offset = self._heap_used
        if len(values):
            self._heap_used += len(values)
            self.heap[offset : self._heap_used] = values
        return offset
