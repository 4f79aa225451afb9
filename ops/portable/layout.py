"""A batch as padded index tensors. The host does a step's bookkeeping once, for all layers."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..backend import Attention
from ..batch import NULL_BLOCK, NULL_SLOT, Batch
from .buckets import QUERY_TILE, Buckets, NoBuckets, Shape
from .memory import Memory, Tensor, paddle
from .tensors import cut

_UNSEEN = -1e30  # added to a score; it is finite, so that a pass in which a query sees nothing makes no NaN


def padded(values: np.ndarray, length: int, fill: float = 0) -> np.ndarray:
    """`values` with its first axis lengthened."""
    result = np.full((length, *values.shape[1:]), fill, values.dtype)
    result[: len(values)] = values
    return result


def _uploaded(memory: Memory, columns: list[np.ndarray], length: int) -> list[Tensor]:
    """Each column as int32, padded with zeros, in one copy."""
    records = memory.upload(padded(np.stack(columns, axis=1, dtype=np.int32), length))
    return [column.reshape([-1]) for column in cut(memory, records, [1] * len(columns), axis=1)]


class Layout:
    """One step's tokens. Padding is token 0 at position 0, written to the null block.

    Each span is cut into tiles of `shape.tile_queries` queries, and a short last tile repeats its last query.
    """

    def __init__(self, memory: Memory, batch: Batch, buckets: Buckets | NoBuckets, least: Shape | None = None) -> None:
        """`least` pads an empty batch to a shape that is to be warmed up."""
        self.memory, self.batch, self.pads = memory, batch, buckets.pads
        self.live_tokens, self.live_picks = batch.count("tokens"), batch.count("picks")
        tokens, spans = batch.tokens[: self.live_tokens], batch.spans[: batch.count("spans")]
        height = 1 if len(tokens) == len(spans) else QUERY_TILE
        place_in_tile = (tokens["position"] - spans["start"][tokens["span"]]) % height
        firsts = np.flatnonzero(place_in_tile == 0)
        longest = max(spans["end"].max(initial=0), spans["source_length"].max(initial=0))
        blocks = -(-int(longest) // batch.capacity.block_size)
        self.shape = buckets.fit(
            least or Shape(len(tokens), self.live_picks, len(firsts), height, blocks), batch.capacity
        )

        self.tile_spans = spans[tokens["span"][firsts]]
        lasts = self.tile_spans["first"] + self.tile_spans["end"] - self.tile_spans["start"] - 1
        self.tile_tokens = np.minimum(firsts[:, None] + np.arange(self.shape.tile_queries), lasts[:, None])
        tiled_rows = (np.cumsum(place_in_tile == 0) - 1) * height + place_in_tile
        self.ids, self.positions, self.slots, self.window_slots, self.tiled_rows = _uploaded(
            memory,
            [*(tokens[name] for name in ("id", "position", "slot", "window_slot")), tiled_rows],
            self.shape.tokens,
        )
        self.pick_rows = memory.upload(padded(batch.picks["row"][: self.live_picks], self.shape.picks))
        self._views: dict[tuple[bool, bool, bool, int | None, bool], View] = {}

    def view(self, attention: Attention, windowed: bool = False) -> "View":
        kind = (attention.cross, attention.causal, attention.groups, attention.window, windowed)
        if kind not in self._views:
            self._views[kind] = View(self, attention, windowed)
        return self._views[kind]

    @cached_property
    def adapters(self) -> tuple[Tensor, Tensor]:
        """The adapter of each token, and of each pick, as float32 columns."""
        batch = self.batch
        of_tokens = batch.spans["adapter"][batch.tokens["span"][: self.live_tokens], None].astype(np.float32)
        of_picks = of_tokens[batch.picks["row"][: self.live_picks]]
        upload = self.memory.upload
        return upload(padded(of_tokens, self.shape.tokens)), upload(padded(of_picks, self.shape.picks))

    @cached_property
    def gather_slots(self) -> Tensor:
        return self.memory.upload(padded(self.batch.tokens["gather_slot"][: self.live_tokens], self.shape.tokens))

    @cached_property
    def coordinates(self) -> list[Tensor]:
        return _uploaded(self.memory, list(self.batch.tokens["coordinates"][: self.live_tokens].T), self.shape.tokens)

    @cached_property
    def lanes(self) -> "Lanes":
        return Lanes(self)


class Saving(NamedTuple):
    """Where a scan is to save each lane's recurrent state, and after which token."""

    slots: Tensor  # [lanes]
    after: Tensor  # [lanes]: so many of its tokens, or 0 for never
    turns: set[int]  # the values in `after`


class Lanes:
    """The spans as `scan` walks them, one in each lane. They are padded to the number of tiles, which is warmed up."""

    def __init__(self, layout: Layout) -> None:
        spans = layout.batch.spans[: layout.batch.count("spans")]
        lengths = spans["end"] - spans["start"]
        self.count = layout.shape.tiles if layout.pads else max(len(spans), 1)
        self.turns = int(lengths.max(initial=1))
        slots = [spans["state_to"], spans["snapshot"]]
        ends = [spans["state_end"], spans["snapshot_end"]]
        after = [np.where(slot == NULL_SLOT, 0, end - spans["start"]) for slot, end in zip(slots, ends, strict=True)]
        self.firsts, self.lengths, self.state_from, *savings = _uploaded(
            layout.memory, [spans["first"], lengths, spans["state_from"], *slots, *after], self.count
        )
        turns = [set(counts.tolist()) or {1} for counts in after]  # an empty batch warms up the storing too
        self.savings = list(map(Saving, savings[:2], savings[2:], turns))


class Pass(NamedTuple):
    """The keys that every tile of queries reads in one pass of attention."""

    positions: Tensor  # [keys]
    slots: Tensor  # [tiles × keys]
    mask: Tensor  # [tiles × queries, 1, keys], to be added to the scores


class View:
    """The keys that each tile of queries sees under one kind of attention, `shape.blocks` blocks in each pass.

    Positions here count from the start of the tile's first visible block, so a window skips what lies before it.
    """

    def __init__(self, layout: Layout, attention: Attention, windowed: bool = False) -> None:
        self._memory, self._blocks = layout.memory, layout.shape.blocks
        self._block_size = size = layout.batch.capacity.block_size
        if (
            windowed and attention.window and attention.causal
        ):  # no pass is wider than the blocks that a tile's windows can touch
            self._blocks = min(self._blocks, 1 + -(-(attention.window + layout.shape.tile_queries - 2) // size))
        tokens = layout.batch.tokens[layout.tile_tokens]  # [tiles, queries]
        positions, (low, high) = tokens["position"], _visible(tokens, layout.tile_spans, attention)
        skipped = low[:, :1] // size
        positions, low, high = (values - skipped * size for values in (positions, low, high))
        self._passes = max(-(-int(high.max(initial=0)) // (self._blocks * size)), 1)

        table = "source_table" if attention.cross else "window_table" if windowed else "table"
        block_starts, tables = _block_starts(layout, table, slack=self._passes * self._blocks)
        entry = tables[:, None] + skipped
        first_slot = block_starts[entry] + low[:, :1]
        fields = [layout.tile_tokens, positions, low, high, low[:, :1], high[:, -1:], entry, first_slot]
        records = self._memory.upload(padded(np.concatenate(fields, axis=1, dtype=np.int32), layout.shape.tiles))
        parts = cut(self._memory, records, [field.shape[1] for field in fields], axis=1)
        self.tokens, self.positions = parts[0].reshape([-1]), parts[1].reshape([-1, 1])
        self._low, self._high = (part.reshape([-1, 1, 1]) for part in parts[2:4])
        self._tile_low, self._tile_high, self._entry, self._first_slot = parts[4:]
        self._block_starts = self._memory.upload(block_starts)
        self._only_pass = list(self._compute_passes()) if self._passes == 1 else None

    def passes(self) -> Iterable[Pass]:
        """Layers share a single pass. Several are made afresh, since keeping them would take tokens × length."""
        return self._only_pass or self._compute_passes()

    def _compute_passes(self) -> Iterator[Pass]:
        """An unwritten slot may hold NaN, which no weight of zero would hide: the tile's first key is read instead."""
        memory, width = self._memory, self._blocks * self._block_size
        entries, keys = self._entry + memory.count(self._blocks), memory.count(width)
        for _ in range(self._passes):
            starts = paddle.index_select(self._block_starts, entries.reshape([-1]))
            slots = (starts.reshape([-1, 1]) + memory.count(self._block_size)).reshape([-1, width])
            written = paddle.logical_and(keys >= self._tile_low, keys < self._tile_high)
            slots = paddle.where(written, slots, self._first_slot.expand(slots.shape))
            unseen = paddle.logical_or(keys < self._low, keys >= self._high)
            yield Pass(keys, slots.reshape([-1]), unseen.cast("float32") * _UNSEEN)
            entries, keys = entries + memory.full([1], self._blocks, "int32"), keys + memory.full([1], width, "int32")


def _visible(tokens: np.ndarray, spans: np.ndarray, attention: Attention) -> tuple[np.ndarray, np.ndarray]:
    """The first position that each query sees, and one past the last."""
    positions, zeros = tokens["position"], np.zeros_like(tokens["position"])
    if attention.cross:
        return zeros, zeros + spans["source_length"][:, None]
    start, end = np.moveaxis(tokens["group"], -1, 0) if attention.groups else (zeros, zeros)
    if attention.causal:
        low, high = zeros, np.maximum(positions + 1, end)
    else:
        low, high = start, np.where(end, end, spans["end"][:, None])
        high = np.minimum(high, positions + attention.window) if attention.window else high
    return np.maximum(low, positions + 1 - attention.window) if attention.window else low, high


def _block_starts(layout: Layout, table: str, slack: int) -> tuple[np.ndarray, np.ndarray]:
    """The first slot of each block, for all spans end to end, and where each tile's span begins in that list."""
    batch, capacity = layout.batch, layout.batch.capacity
    spans = batch.spans[: batch.count("spans")]
    lengths = -(-spans["source_length" if table == "source_table" else "end"] // capacity.block_size)
    offsets = np.cumsum(lengths) - lengths
    entries = np.repeat(spans[table] - offsets, lengths) + np.arange(lengths.sum())
    most = -(-capacity.length // capacity.block_size)  # a pass is no longer, so the slack is under twice this
    blocks = padded(
        batch.heap[entries], (capacity.spans + 2) * most if layout.pads else len(entries) + slack, NULL_BLOCK
    )
    return blocks * capacity.block_size, offsets[batch.tokens["span"][layout.tile_tokens[:, 0]]]
