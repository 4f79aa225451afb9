"""One step's work, flattened into one preallocated int32 buffer that a backend reads in place or uploads once.

A span is the run of one sequence's tokens that the step computes. A pick is a position after which a token is sampled.

    | counts | tokens: a record each | spans: a record each | picks: a record each | heap: ragged lists |

Every offset is fixed by the capacity, so a captured step can be replayed on new contents. A sequence's block table,
history and sampling settings stay in the heap between steps (see `Seat`), so a step writes only what is new.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from .sampling import MAX_BIASES, MAX_CANDIDATES, MAX_HELD_TOKENS, NO_TOKEN, Sampler, position_key

NULL_BLOCK = 0  # never given to a sequence, so padding may write to it
NULL_SLOT = 0  # of recurrent state or stored rows: reading it gives zeros, and what is written to it is lost
NO_MASK = -1


class Recurrence(NamedTuple):
    """The slots of recurrent state that a span reads and writes. See `Backend.scan`."""

    state_from: int = NULL_SLOT
    state_to: int = NULL_SLOT
    state_end: int = 0
    snapshot: int = NULL_SLOT
    snapshot_end: int = 0


COUNTS = np.dtype([(name, np.int32) for name in ("tokens", "spans", "picks", "heap")])
TOKEN = np.dtype(
    [
        ("id", np.int32),  # or ~row, if it is that row of the last step's picks, which `feed` puts in its place
        ("position", np.int32),
        ("slot", np.int32),  # block × block_size + offset: where its key and value go
        ("span", np.int32),
        ("window_slot", np.int32),  # the same in a windowed cache
        ("gather_slot", np.int32),  # the row that `Backend.gather` reads for it
        ("coordinates", np.int32, 3),  # these two are as in `Span`, and filled in only for a capacity with `images`
        ("group", np.int32, 2),
    ]
)
SPAN = np.dtype(
    [
        ("first", np.int32),  # index of its first token in the batch
        ("start", np.int32),  # position of that token
        ("end", np.int32),  # one past the position of its last token
        ("table", np.int32),  # heap offset of its block table
        ("source_length", np.int32),  # these two are of the encoder's output, for cross-attention
        ("source_table", np.int32),
        ("window_table", np.int32),
        ("adapter", np.int32),
        *((name, np.int32) for name in Recurrence._fields),
    ]
)
PICK = np.dtype(
    [
        ("row", np.int32),  # index of the token whose logits it reads
        ("given", np.int32),  # the token that follows in the span, such as a draft to verify, or NO_TOKEN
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
        ("biased", np.int32),  # heap offset of the tokens with a logit bias, followed by their biases as float32
        ("biased_length", np.int32),
        ("candidates", np.int32),  # heap offset of the tokens whose log-probabilities it gives
        ("candidates_length", np.int32),
        ("candidates_to", np.int32),  # where those start in `Picks.candidate_logprobs`, read row by row
    ]
)
_SEAT = np.dtype(
    [
        ("span", SPAN),  # this record and the next hold the fields that are the same in every step
        ("pick", PICK),
        ("key", np.uint64),
        ("held_until", np.int32),
        ("penalizes", np.int32),
    ]
)
_SEATS_PER_SPAN = 3  # with more than this, most belong to finished sequences, and the heap is rebuilt
_GROWTH = 128  # a seat has room for at least so many more positions
_GREEDY = Sampler()
_SMALLEST_TEMPERATURE = 1e-30  # a positive temperature stays positive, with a finite inverse, in float32


@dataclass(frozen=True)
class Capacity:
    """The most that one step may hold."""

    tokens: int
    spans: int
    picks: int
    length: int  # of one sequence, and of its encoder input
    block_size: int
    vocabulary: int  # ids from here on are never picked
    images: bool = False  # spans have coordinates and groups, and each may have gather slots or not

    @property
    def mask_words(self) -> int:
        return -(-self.vocabulary // 32)

    @property
    def heap(self) -> int:
        tables = 3 * -(-self.length // self.block_size)
        lists = self.length + MAX_HELD_TOKENS + 2 * MAX_BIASES + MAX_CANDIDATES
        return self.spans * (tables + lists) + self.picks * self.mask_words


@dataclass(slots=True)
class Seat:
    """Where a batch keeps one sequence's block table, history and settings between steps. Only the batch changes it.

    A sequence's spans may pass the same seat for as long as the tokens and blocks before each span stay as they were.
    """

    era: object = None  # the seat is valid only until the batch rebuilds its heap, and starts a new era
    number: int = 0
    table: int = 0  # heap offset
    window_table: int = 0
    room: int = 0  # how many positions its lists can hold
    covered: int = 0  # how many positions its stored block table covers
    end: int = 0  # where its last span ended


@dataclass(slots=True)
class Span:
    """The part of one sequence that a step computes: `tokens[start:end]`, which is not empty.

    Two spans with one block at one place in their tables have the same keys up to there, and a kernel may count on it.
    """

    tokens: Sequence[int]  # the whole sequence from position 0, draft included; may go on past `end`
    start: int
    end: int
    blocks: Sequence[int]  # its block table, covering `end` positions at least
    picks: int = 0  # pick a next token after each of the last `picks` positions
    sampler: Sampler = _GREEDY
    masks: np.ndarray | None = None  # int32 [picks, mask_words]
    source_blocks: Sequence[int] = ()  # the block table of the encoder's output, for cross-attention
    source_length: int = 0  # positions of that output
    seat: Seat | None = None
    fed: int = -1  # if not negative, its only token is this row of the last step's picks, and it has no `masks`
    # The block table for sliding-window caches, indexed like `blocks`; None means `blocks`. A block that lies wholly
    # before the window of the span's first query may be the null block, or another sequence's by now.
    window_blocks: Sequence[int] | None = None
    recurrence: Recurrence | None = None
    adapter: int = 0  # the number of its LoRA adapter: see `Backend.adapt`
    # For `Backend.gather`: one for each token. Without `Capacity.images`, all of a step's spans have them, or none.
    gather_slots: Sequence[int] | np.ndarray = ()
    candidates: Sequence[int] = ()  # tokens that may follow its last position, whose log-probabilities it wants
    coordinates: np.ndarray | None = None  # [tokens, 3], for RoPE with `axes`; None: position + `coordinate_offset`
    coordinate_offset: int = 0
    # [tokens, 2]: the start and end of the run of positions that each token is in, such as an image, or zeros if it is
    # in none. A span never ends within a group, and starts within one only under causal attention.
    # See `Attention.groups`.
    groups: np.ndarray | None = None


class _HeapFull(ValueError):
    """The lists do not fit the capacity."""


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
        self._seats = np.zeros((_SEATS_PER_SPAN + 1) * capacity.spans, _SEAT)
        self._numbers = np.arange(max(capacity.tokens, capacity.spans, capacity.picks), dtype=np.int32)
        self._clear_heap()

    def count(self, section: str) -> int:
        """How many `tokens`, `spans`, `picks` or `heap` words are live."""
        return int(self.counts[section][0])

    @property
    def most_candidates(self) -> int:
        """The most that any live pick has."""
        return int(self.picks["candidates_length"][: self.count("picks")].max(initial=0))

    @property
    def used(self) -> np.ndarray:
        """The part of the buffer that a device needs."""
        return self.buffer[: self.offsets["heap"] + self.count("heap")]

    def fill(self, spans: Sequence[Span]) -> None:
        """Replace the contents with these spans."""
        if self._seated > _SEATS_PER_SPAN * len(spans):
            self._clear_heap()
        try:
            self._fill(spans)
        except _HeapFull:
            self._clear_heap()
            self._fill(spans)

    def feed(self, picked: np.ndarray) -> None:
        """Fill in the tokens of `fed` spans from the last step's picks. A device with a queue does so in its copy."""
        ids, picks = self.tokens["id"], self.picks[: self.count("picks")]
        rows, lengths = picks["row"], picks["history_length"]
        fed = np.flatnonzero(ids[rows] < 0)
        ids[rows[fed]] = np.maximum(picked[~ids[rows[fed]]], 0)  # a row that failed has no token, and is dropped
        kept = fed[lengths[fed] > 0]
        self.heap[picks["history"][kept] + lengths[kept] - 1] = ids[rows[kept]]

    def _clear_heap(self) -> None:
        self._era, self._seated, self._heap_used = object(), 0, 0

    def _fill(self, spans: Sequence[Span]) -> None:
        """Write the records. This loop is all that Python does for each sequence; NumPy does the rest."""
        era = self._era
        ids: list[int] = []
        facts: list[int] = []
        masks: dict[int, np.ndarray] = {}  # by the span's number
        candidates: dict[int, Sequence[int]] = {}  # likewise
        for span in spans:
            seat, start, end = span.seat, span.start, span.end
            if seat is None or seat.era is not era or seat.end != start or seat.covered < end:
                seat = self._seat(span)
            seat.end = end
            if span.fed >= 0:
                ids.append(~span.fed)
                facts += (seat.number, start, end, 1, NO_TOKEN)
                continue
            ids.extend(span.tokens[start:end])
            facts += (seat.number, start, end, span.picks, span.tokens[end] if end < len(span.tokens) else NO_TOKEN)
            if span.masks is not None:
                masks[len(facts) // 5 - 1] = span.masks[: span.picks]
            if span.candidates:
                candidates[len(facts) // 5 - 1] = span.candidates
        numbers, starts, ends, picks, following = _words(facts).reshape(-1, 5).T
        seats = np.asarray(self._seats.take(numbers))
        self._write_tokens(_words(ids), seats, starts, ends)
        if spans and spans[0].recurrence is not None:
            recurrences = list(chain.from_iterable([span.recurrence or () for span in spans]))
            words = self.spans[: len(spans)].view(np.int32).reshape(len(spans), -1)
            words[:, -len(Recurrence._fields) :] = _words(recurrences).reshape(len(spans), -1)
        if self.capacity.images:
            self._write_images(spans, self.tokens[: len(ids)])
        elif spans and len(spans[0].gather_slots):
            self.tokens["gather_slot"][: len(ids)] = _words([slot for span in spans for slot in span.gather_slots])
        self._write_picks(seats, picks, following)
        lasting = self._heap_used
        if masks:
            self._write_masks(masks, picks)
        if candidates:
            self._write_candidates(candidates, picks)
        self.counts[0] = (len(ids), len(spans), picks.sum(), self._heap_used)
        self._heap_used = lasting

    def _write_tokens(self, ids: np.ndarray, seats: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        spans, tokens, lengths = self.spans[: len(seats)], self.tokens[: len(ids)], ends - starts
        firsts = lengths.cumsum() - lengths
        spans[:] = seats["span"]
        spans["first"], spans["start"], spans["end"] = firsts, starts, ends
        owners = self._numbers[: len(seats)].repeat(lengths)
        positions = self._numbers[: len(ids)] + (starts - firsts)[owners]
        places, offsets = np.divmod(positions, self.capacity.block_size)
        tokens["id"], tokens["position"], tokens["span"] = ids, positions, owners
        for slot, table in (("slot", "table"), ("window_slot", "window_table")):
            tokens[slot] = self.heap[spans[table][owners] + places] * self.capacity.block_size + offsets
        if np.count_nonzero(seats["penalizes"]):
            kept = np.flatnonzero(seats["penalizes"][owners])
            self.heap[seats["pick"]["history"][owners[kept]] + positions[kept]] = ids[kept]

    def _write_images(self, spans: Sequence[Span], tokens: np.ndarray) -> None:
        offsets = _words([span.coordinate_offset for span in spans])
        tokens["coordinates"] = (tokens["position"] + offsets[tokens["span"]])[:, None]
        tokens["gather_slot"], tokens["group"] = NULL_SLOT, 0
        for span, first in zip(spans, self.spans["first"][: len(spans)].tolist(), strict=True):
            if len(span.gather_slots):
                tokens["gather_slot"][first : first + span.end - span.start] = span.gather_slots
            if span.coordinates is not None:
                tokens["coordinates"][first : first + span.end - span.start] = span.coordinates
            if span.groups is not None:
                tokens["group"][first : first + span.end - span.start] = span.groups

    def _write_picks(self, seats: np.ndarray, counts: np.ndarray, following: np.ndarray) -> None:
        spans, seats = self.spans[: len(seats)], seats.repeat(counts)
        picks, owners = self.picks[: len(seats)], self._numbers[: len(spans)].repeat(counts)
        later = (counts.cumsum() - 1)[owners] - self._numbers[: len(seats)]  # picks of the same span
        positions = spans["end"][owners] - later  # of the picked tokens
        rows = (spans["first"] - spans["start"] - 1)[owners] + positions
        picks[:] = seats["pick"]
        picks["row"] = rows
        picks["given"] = np.where(later, self.tokens["id"].take(rows + 1, mode="clip"), following[owners])
        picks["history_length"] = positions * seats["penalizes"]
        picks["held_length"] *= positions < seats["held_until"]
        if np.count_nonzero(picks["temperature"]):
            keys = position_key(seats["key"], positions.astype(np.uint64))
            picks["key_low"], picks["key_high"] = keys & 0xFFFFFFFF, keys >> 32

    def _write_masks(self, masks: dict[int, np.ndarray], counts: np.ndarray) -> None:
        lengths, words = counts[list(masks)], self.capacity.mask_words
        rows = self._numbers[: lengths.sum()]
        first = self._store((), len(rows) * words)
        np.concatenate(list(masks.values()), out=self.heap[first : self._heap_used].reshape(-1, words))
        picks = rows + (counts.cumsum()[list(masks)] - lengths.cumsum()).repeat(lengths)
        self.picks["mask"][picks] = first + rows * words

    def _write_candidates(self, candidates: dict[int, Sequence[int]], counts: np.ndarray) -> None:
        picks, last = self.picks, counts.cumsum()[list(candidates)] - 1
        lengths = _words([len(tokens) for tokens in candidates.values()])
        first = self._store(list(chain.from_iterable(candidates.values())))
        picks["candidates"][last], picks["candidates_length"][last] = first + lengths.cumsum() - lengths, lengths
        picks["candidates_to"][last] = last * lengths.max()

    def _seat(self, span: Span) -> Seat:
        """The span's seat, brought up to date: with the history before the span, and the blocks up to its end."""
        seat, size = span.seat or Seat(), self.capacity.block_size
        if seat.era is not self._era or seat.end < span.start or seat.room < span.end:
            self._place(seat, span)
        first, last = min(seat.covered, span.start) // size, -(-span.end // size)
        self.heap[seat.table + first : seat.table + last] = span.blocks[first:last]
        if span.window_blocks is not None:
            self.heap[seat.window_table + first : seat.window_table + last] = span.window_blocks[first:last]
        seat.covered = min(last * size, seat.room)
        return seat

    def _place(self, seat: Seat, span: Span) -> None:
        sampler, capacity = span.sampler, self.capacity
        growth = max(span.end // 4, _GROWTH) if span.seat else 0
        room = max(min(span.end + growth, capacity.length), span.end)
        table = self._store((), -(-room // capacity.block_size))
        seat.window_table = table if span.window_blocks is None else self._store((), -(-room // capacity.block_size))
        history = self._store(span.tokens[: span.start], room) if sampler.penalizes else 0
        lists = (history, 0, self._store(sampler.held_tokens), len(sampler.held_tokens), NO_MASK)
        settings = (
            sampler.prompt_length,
            sampler.temperature and max(sampler.temperature, _SMALLEST_TEMPERATURE),
            min(sampler.top_k, capacity.vocabulary),
            sampler.top_p,
            sampler.min_p,
            sampler.repetition_penalty,
            sampler.presence_penalty,
            sampler.frequency_penalty,
            sampler.logprobs,
            sampler.top_logprobs,
            sampler.entropy,
            self._store(_bias_words(sampler.logit_bias)) if sampler.logit_bias else 0,
            len(sampler.logit_bias),
        )
        source = span.source_length, self._store(span.source_blocks)
        self._seats[self._seated] = (
            (0, 0, 0, table, *source, seat.window_table, span.adapter, *Recurrence()),
            (0, 0, 0, 0, *lists, *settings, 0, 0, 0),
            sampler.key % 2**64,
            min(sampler.held_until, 2**31 - 1),
            sampler.penalizes,
        )
        seat.era, seat.number, seat.table, seat.room, seat.covered = self._era, self._seated, table, room, 0
        self._seated += 1

    def _store(self, values: Sequence[int] | np.ndarray, room: int = 0) -> int:
        """Append to the heap, with room for so many words at least, and return the offset."""
        offset, count = self._heap_used, len(values)
        self._heap_used += max(count, room)
        if self._heap_used > len(self.heap):
            raise _HeapFull("the spans' tables, histories and masks exceed the batch's capacity")
        if count:
            self.heap[offset : offset + count] = values
        return offset


def _bias_words(biases: Sequence[tuple[int, float]]) -> np.ndarray:
    tokens, amounts = zip(*biases, strict=True)
    return np.concatenate([np.array(tokens, np.int32), np.array(amounts, np.float32).view(np.int32)])


def _words(values: list[int]) -> np.ndarray:
    """A list as an int32 array. This is several times as fast as `np.array`."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)
