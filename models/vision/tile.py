"""A resized part of an image, which a vision tower encodes by itself."""

import hashlib
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Tile:
    """Tiles are equal if their digests are, which cover the grid, the shape and every pixel."""

    digest: bytes
    pixels: np.ndarray = field(compare=False, repr=False)  # uint8 RGB, [height, width, 3]
    grid: tuple[int, int] = field(compare=False)  # the rows and columns of its tokens

    @classmethod
    def of(cls, pixels: np.ndarray, grid: tuple[int, int]) -> "Tile":
        pixels = np.ascontiguousarray(pixels, np.uint8)
        digest = hashlib.sha256(np.array([*grid, *pixels.shape], "<i4").tobytes())
        digest.update(pixels.data)
        return cls(digest.digest()[:16], pixels, grid)

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]
