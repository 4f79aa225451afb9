"""The sizes that a step is padded to, on a device that compiles a graph for each shape."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ..batch import Capacity
from ..errors import SetupError

QUERY_TILE = 16  # queries of one sequence that share a reading of its keys; 1 in a step that only decodes
KEY_TILE = 256  # positions read at a time, where no bucket says otherwise


class Shape(NamedTuple):
    """All that decides the shapes of a step's tensors."""

    tokens: int
    picks: int
    tiles: int  # of queries: one for each decoding sequence, and several for a long span
    tile_queries: int
    blocks: int  # that each tile reads at a time


class NoBuckets:
    """Every step runs at its own size."""

    pads = False

    def fit(self, needed: Shape, capacity: Capacity) -> Shape:
        blocks = min(needed.blocks, max(KEY_TILE // capacity.block_size, 1))
        return Shape(*(max(size, 1) for size in needed._replace(blocks=blocks)))

    def warm_up_shapes(self, capacity: Capacity) -> Iterator[Shape]:
        return iter(())


@dataclass(frozen=True)
class Buckets:
    """A step takes the smallest bucket that holds it. Above the largest, it takes all of the batch's capacity."""

    tokens: Sequence[int]
    sequences: Sequence[int]  # for picks and for tiles of queries
    blocks: Sequence[int]  # a context that is longer than the largest is read in several passes
    pads = True

    def __post_init__(self) -> None:
        for name, sizes in vars(self).items():
            if not isinstance(sizes, Sequence) or not sizes or any(type(size) is not int or size < 1 for size in sizes):
                raise SetupError(f"device.buckets.{name}={sizes}: give a list of positive whole numbers, like [8,32].")

    def fit(self, needed: Shape, capacity: Capacity) -> Shape:
        ladders = self._ladders(capacity, 1 if needed.tile_queries == 1 else QUERY_TILE)
        steps = zip(needed, ladders, strict=True)
        return Shape(*(next((size for size in ladder if size >= least), ladder[-1]) for least, ladder in steps))

    def warm_up_shapes(self, capacity: Capacity) -> Iterator[Shape]:
        """Shapes that between them show each operator every size that it can meet.

        No operator sees more than two buckets, so it is enough to cover those pairs, and not all combinations.
        """
        seen: set[tuple[object, ...]] = set()
        for queries in (1, QUERY_TILE):
            for shape in map(Shape._make, product(*self._ladders(capacity, queries))):
                pairs = {
                    ("select", shape.tokens, shape.picks),
                    ("tile", shape.tokens, shape.tiles, queries),
                    ("attend", shape.blocks, shape.tiles, queries),
                }
                if not pairs <= seen and self._can_occur(shape, capacity):
                    seen |= pairs
                    yield shape

    def _can_occur(self, shape: Shape, capacity: Capacity) -> bool:
        """Whether some number of tokens in the shape's bucket can come with its picks and tiles."""
        ladders = self._ladders(capacity, shape.tile_queries)
        least = Shape(
            *(max((s + 1 for s in ladder if s < size), default=1) for size, ladder in zip(shape, ladders, strict=True))
        )
        return max(least.tokens, least.picks, least.tiles) <= min(shape.tokens, shape.tiles * shape.tile_queries)

    def _ladders(self, capacity: Capacity, tile_queries: int) -> list[list[int]]:
        """The sizes of each field of a shape."""
        tiles = capacity.spans + (capacity.tokens // tile_queries if tile_queries > 1 else 0)
        return [
            _ladder(self.tokens, capacity.tokens),
            _ladder(self.sequences, capacity.picks),
            _ladder(self.sequences, min(tiles, capacity.tokens)),
            [tile_queries],
            _ladder(self.blocks, min(max(self.blocks), -(-capacity.length // capacity.block_size))),
        ]


def _ladder(buckets: Sequence[int], most: int) -> list[int]:
    return [*sorted({size for size in buckets if size < most}), max(most, 1)]
