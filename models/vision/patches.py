"""A tile's patches on the host: their order, their pixels and their position embeddings.

tile (3 × 2 tokens, each 2 × 2 patches)      order
 0  1 |  4  5 |  8  9                        A token's patches follow each other, so that merging them reads
 2  3 |  6  7 | 10 11                        neighbouring slots. Tokens go row by row or, if the tower has
------+-------+------                        windows, window by window. Attention does not mind the order.
12 13 | 16 17 | 20 21
14 15 | 18 19 | 22 23
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from .cutters import Size
from .tile import Tile

Colour: TypeAlias = tuple[float, ...]  # one number each for red, green and blue
ROW, COLUMN = 0, 1  # the axes of a patch's coordinates


class Arrangement(NamedTuple):
    """The order in which a tower takes the patches of a tile."""

    size: Size  # in patches
    tokens: np.ndarray  # [tokens]: each one's number in the prompt's order, which is row by row
    coordinates: np.ndarray  # [patches, 3]: row, column, 0
    windows: np.ndarray | None  # [patches, 2]: the start and end of its window, in this order


Positions: TypeAlias = Callable[[Arrangement], np.ndarray]  # float32 position embeddings, [patches, width]


@dataclass(frozen=True)
class Patches:
    """Describes how a tile is divided."""

    side: int  # pixels
    merge: int  # patches along a token's side
    gain: Colour  # a pixel's byte becomes byte × gain + offset
    offset: Colour
    window: int | None = None  # tokens along the side of an attention window

    @property
    def per_token(self) -> int:
        return self.merge * self.merge

    @property
    def width(self) -> int:
        """The numbers in a patch: by row, then column, then colour."""
        return self.side * self.side * 3

    def arrangement(self, grid: Size) -> Arrangement:
        return _arrangement(grid, self.merge, self.window)

    def pixels(self, tile: Tile) -> np.ndarray:
        """float32 [patches, width]. As in a convolution, pixels beyond the last whole patch are dropped."""
        (rows, columns), merge, side = tile.grid, self.merge, self.side
        whole = tile.pixels[: rows * merge * side, : columns * merge * side]
        by_token = whole.reshape(rows, merge, side, columns, merge, side * 3).transpose(0, 3, 1, 4, 2, 5)
        ordered = by_token.reshape(tile.tokens, -1)[self.arrangement(tile.grid).tokens]
        values = ordered.reshape(-1, self.width).astype(np.float32)
        values *= np.tile(np.array(self.gain, np.float32), side * side)
        values += np.tile(np.array(self.offset, np.float32), side * side)
        return values


@lru_cache(64)
def _arrangement(grid: Size, merge: int, window: int | None) -> Arrangement:
    tokens, windows = np.arange(grid[0] * grid[1]), None
    if window:
        owners = tokens // grid[1] // window * grid[1] + tokens % grid[1] // window
        tokens = np.argsort(owners, kind="stable")
        owners = owners[tokens].repeat(merge * merge)
        windows = np.stack([owners.searchsorted(owners, "left"), owners.searchsorted(owners, "right")], axis=1)
    token_places, places_within = np.divmod(tokens[:, None], grid[1]), np.divmod(np.arange(merge * merge), merge)
    rows, columns = ((outer * merge + inner).ravel() for outer, inner in zip(token_places, places_within, strict=True))
    coordinates = np.stack([rows, columns, np.zeros_like(rows)], axis=1)
    return Arrangement((grid[0] * merge, grid[1] * merge), tokens, coordinates, windows)


def interpolated(table: np.ndarray, aligns_corners: bool) -> Positions:
    """A learned [side, side, width] table, stretched bilinearly to each tile. One of the tile's size stays as it is."""
    table = table.astype(np.float32)

    def stretched(values: np.ndarray, count: int) -> np.ndarray:
        """Along the first axis."""
        index, last = np.arange(count), len(values) - 1
        places = index * last / max(count - 1, 1) if aligns_corners else (index + 0.5) * (last + 1) / count - 0.5
        places = places.clip(0, last)
        below = places.astype(np.int64)
        share = (places - below).astype(np.float32)[:, None, None]
        return values[below] * (1 - share) + values[np.minimum(below + 1, last)] * share

    def positions(order: Arrangement) -> np.ndarray:
        by_column = stretched(stretched(table, order.size[ROW]).swapaxes(0, 1), order.size[COLUMN])
        return by_column[order.coordinates[:, COLUMN], order.coordinates[:, ROW]]

    return positions


def by_axis(rows: np.ndarray, columns: np.ndarray) -> Positions:
    """The sum of a learned vector for the patch's row and one for its column."""
    rows, columns = rows.astype(np.float32), columns.astype(np.float32)
    return lambda order: rows[order.coordinates[:, ROW]] + columns[order.coordinates[:, COLUMN]]
