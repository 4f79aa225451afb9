"""Where a prompt's image tiles lie, and the cache of their encoded rows, which a step reads in place of embeddings."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...models.vision.tile import Tile
from ...models.vision.vision import Vision
from ...ops import Span


class Placement(NamedTuple):
    """A tile at the positions from `start` to `end`."""

    tile: Tile
    start: int
    end: int
    offset: int  # under M-RoPE, coordinate − position for the text that follows it


@dataclass(frozen=True)
class PromptImages:
    """A prompt's tiles in order. `spatial` and `both_ways` are as in `Vision`."""

    placements: tuple[Placement, ...] = ()
    spatial: bool = False
    both_ways: bool = False

    @classmethod
    def of(cls, tokens: list[int], tiles: Sequence[Tile], vision: Vision) -> "PromptImages":
        """Give each tile the next run of placeholders. Raises ValueError if they do not match."""
        placements, end, offset = [], 0, 0
        for tile in tiles:
            start = next((at for at in range(end, len(tokens)) if tokens[at] == vision.placeholder), len(tokens))
            end = start + tile.tokens
            offset += max(tile.grid) - tile.tokens if vision.spatial else 0
            placements.append(Placement(tile, start, end, offset))
        filled = all(tokens[it.start : it.end].count(vision.placeholder) == it.tile.tokens for it in placements)
        if not filled or tokens[end : end + 1] == [vision.placeholder]:
            raise ValueError(
                f"the prompt has {tokens.count(vision.placeholder)} image placeholders, which do not match the"
                f" {sum(tile.tokens for tile in tiles)} tokens of its images: give it one marker for each image."
            )
        if end == len(tokens):
            raise ValueError("the prompt ends with an image: add the text that the model is to go on from.")
        return cls(tuple(placements), vision.spatial, vision.both_ways)

    def __bool__(self) -> bool:
        return bool(self.placements)

    @property
    def digests(self) -> dict[int, bytes]:
        """By each tile's first position. Block hashes form a chain, so the rest of the tile needs none."""
        return {it.start: it.tile.digest for it in self.placements}

    @property
    def coordinate_offset(self) -> int:
        """Of the text after the last tile."""
        return self.placements[-1].offset if self.placements else 0

    def within(self, start: int, end: int) -> list[Placement]:
        return [it for it in self.placements if it.start < end and start < it.end]

    def uncut(self, end: int) -> tuple[int, int]:
        """The nearest places at or before `end`, and at or after it, where a span may end."""
        cut = self.within(end, end) if self.both_ways else []
        return (cut[0].start, cut[0].end) if cut else (end, end)

    def fill(self, span: Span, slots: Mapping[Tile, np.ndarray]) -> None:
        """Give a span of the prompt its gather slots, coordinates and groups."""
        positions = np.arange(span.start, span.end, dtype=np.int32)
        gathered, groups = np.zeros_like(positions), np.zeros((len(positions), 2), np.int32)
        coordinates = positions[:, None].repeat(3, axis=1)
        offset = 0
        for tile, start, end, following in self.placements:
            if start < span.end and span.start < end:
                inside = (start <= positions) & (positions < end)
                numbers = positions[inside] - start
                gathered[inside], groups[inside] = slots[tile][numbers], (start, end)
                coordinates[inside] = start + offset + np.stack([0 * numbers, *np.divmod(numbers, tile.grid[1])], 1)
            coordinates[positions >= end] += following - offset
            offset = following
        span.gather_slots = gathered
        span.coordinates, span.groups = coordinates if self.spatial else None, groups if self.both_ways else None


NO_IMAGES = PromptImages()


class TileCache:
    """The slots of the tower's store, 1 to `size`, for the tiles that were used last.

    A tile is encoded just before the first step that reads it, and is safe from eviction only while that step is
    planned. Steps run in order, so no sequence holds a tile, and one that is preempted has nothing to give back.
    """

    def __init__(self, size: int) -> None:
        self._free = np.arange(1, size + 1, dtype=np.int32)
        self._slots_of: OrderedDict[bytes, np.ndarray] = OrderedDict()  # by digest, least recently used first
        self._room = size  # slots that the step being planned does not read
        self.in_step: dict[Tile, np.ndarray] = {}
        self._unencoded: list[tuple[Tile, np.ndarray]] = []

    def reach(self, images: PromptImages, start: int, end: int) -> int:
        """How far a span from `start` can go towards `end`, with room for all the tiles of its step."""
        room, counted = self._room, set(self.in_step)
        for tile, first, *_ in images.within(start, end):
            room -= 0 if tile in counted else tile.tokens
            counted.add(tile)
            if room < 0:
                return max(first, start)
        return end

    def claim(self, images: PromptImages, span: Span) -> None:
        """Find or make room for the tiles of a span that is within `reach`, and fill it in."""
        tiles = dict.fromkeys(it.tile for it in images.within(span.start, span.end) if it.tile not in self.in_step)
        for tile in sorted(tiles, key=lambda tile: tile.digest not in self._slots_of):  # or a miss could evict a hit
            if tile.digest not in self._slots_of:
                self._slots_of[tile.digest] = self._take(tile.tokens)
                self._unencoded.append((tile, self._slots_of[tile.digest]))
            self._slots_of.move_to_end(tile.digest)
            self.in_step[tile] = self._slots_of[tile.digest]
            self._room -= tile.tokens
        images.fill(span, self.in_step)

    def end_step(self) -> list[tuple[Tile, np.ndarray]]:
        """The tiles to encode before the step that has just been planned, each with its slots."""
        self._room += sum(tile.tokens for tile in self.in_step)
        unencoded, self._unencoded, self.in_step = self._unencoded, [], {}
        return unencoded

    def _take(self, count: int) -> np.ndarray:
        while len(self._free) < count:
            self._free = np.concatenate([self._free, self._slots_of.popitem(last=False)[1]])
        taken, self._free = self._free[:count].copy(), self._free[count:]
        return taken
