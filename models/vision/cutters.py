"""Resizes an image and cuts it into tiles, with the very pixels that transformers' Pillow processors give.

Sizes are (height, width). The arithmetic on them keeps transformers' order, as its rounding decides the pixels.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from .tile import Tile

if TYPE_CHECKING:
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]
Cut: TypeAlias = tuple[tuple[Tile, ...], str]  # the tiles, and the text that stands for them in a prompt

_PAGE_DPI = 144  # for a model that takes any size: enough for footnotes, and about 2 million pixels a page


class Cutter(Protocol):
    @property
    def most_tokens(self) -> int:
        """Of one tile."""

    def cut(self, image: "Image") -> Cut: ...

    def page_dpi(self, height: float, width: float) -> float:
        """The resolution at which a page of so many inches has the pixels that the model can use."""


@dataclass(frozen=True)
class Crops:
    """Idefics3's: the image is stretched to a grid of square tiles, and a last tile shows the whole of it."""

    placeholder: str
    resample: int
    edge: int  # pixels of the longer side, before both are rounded up to whole tiles
    side: int  # pixels of a tile's side
    tokens_per_side: int
    splits: bool = True  # otherwise there is only the last tile
    most_tiles: int | None = None  # of one image, the last tile included

    @property
    def most_tokens(self) -> int:
        return self.tokens_per_side * self.tokens_per_side

    def cut(self, image: "Image") -> Cut:
        side, around, run = self.side, "<fake_token_around_image>", self.placeholder * self.most_tokens
        size, (rows, columns) = self._plan(image.height, image.width)
        image = _resized(_resized(image, size, self.resample), (rows * side, columns * side), self.resample)
        crops, text = [], ""
        if rows * columns > 1:
            crops = [crop for row in np.vsplit(np.asarray(image), rows) for crop in np.hsplit(row, columns)]
            for row in range(1, rows + 1):
                text += "".join(f"{around}<row_{row}_col_{column}>{run}" for column in range(1, columns + 1)) + "\n"
            text += "\n"
        crops.append(np.asarray(_resized(image, (side, side), self.resample)))
        grid = (self.tokens_per_side, self.tokens_per_side)
        return tuple(Tile.of(crop, grid) for crop in crops), f"{text}{around}<global-img>{run}{around}"

    def page_dpi(self, height: float, width: float) -> float:
        size, _ = self._plan(height, width)
        return max(size) / max(height, width)

    def _plan(self, height: float, width: float) -> tuple[Size, Size]:
        """The size after the first resizing, and the grid. The longer side loses tiles until the grid fits."""
        side, edge = self.side, self.edge
        while True:
            size = _with_longer_side(height, width, edge, even=True)
            stretched = _with_longer_side(*size, math.ceil(max(size) / side) * side)
            rows, columns = (math.ceil(length / side) for length in stretched)
            if not self.splits:
                return size, (1, 1)
            if rows * columns == 1 or not self.most_tiles or rows * columns + 1 <= self.most_tiles:
                return size, (rows, columns)
            edge = (max(rows, columns) - 1) * side


@dataclass(frozen=True)
class Whole(ABC):
    """One tile shows the whole image. Subclasses choose its grid."""

    text: tuple[str, str, str]  # before the placeholders, one placeholder, and after them
    resample: int
    token_side: int  # pixels
    most_tokens: int

    def cut(self, image: "Image") -> Cut:
        rows, columns = self.grid(image.height, image.width)
        resized = _resized(image, (rows * self.token_side, columns * self.token_side), self.resample)
        before, placeholder, after = self.text
        return (Tile.of(np.asarray(resized), (rows, columns)),), before + placeholder * (rows * columns) + after

    @abstractmethod
    def grid(self, height: int, width: int) -> Size:
        """The rows and columns of tokens for an image of this size."""

    def page_dpi(self, height: float, width: float) -> float:
        return math.sqrt(self.most_tokens / (height * width)) * self.token_side


@dataclass(frozen=True)
class Square(Whole):
    """Gemma 3's: every image is stretched to one square."""

    def grid(self, height: int, width: int) -> Size:
        return math.isqrt(self.most_tokens), math.isqrt(self.most_tokens)

    def page_dpi(self, height: float, width: float) -> float:
        """The shorter side fills the square, unless the page is a narrow strip."""
        return math.isqrt(self.most_tokens) * self.token_side / max(min(height, width), max(height, width) / 4)


@dataclass(frozen=True)
class Filling(Whole):
    """Gemma 4's: the image keeps its shape, and grows or shrinks to fill its tokens."""

    def grid(self, height: int, width: int) -> Size:
        side, most = self.token_side, self.most_tokens
        factor = math.sqrt(most * side * side / (height * width))
        rows, columns = math.floor(factor * height / side), math.floor(factor * width / side)
        if not rows:
            return 1, min(width // height, most)
        return (rows, columns) if columns else (min(height // width, most), 1)


@dataclass(frozen=True)
class Native(Whole):
    """Qwen's and PaddleOCR-VL's: the image keeps its size, to the nearest token, within bounds on its area."""

    least_pixels: int
    most_pixels: int
    widens: bool = False  # an image that is thinner than a token is first enlarged

    def grid(self, height: int, width: int) -> Size:
        side = self.token_side
        if self.widens and height < side:
            height, width = side, round(width * side / height)
        if self.widens and width < side:
            height, width = round(height * side / width), side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side * side > self.most_pixels:
            excess = math.sqrt(height * width / self.most_pixels)
            rows, columns = (max(math.floor(length / excess / side), 1) for length in (height, width))
        elif rows * columns * side * side < self.least_pixels:
            lack = math.sqrt(self.least_pixels / (height * width))
            rows, columns = (math.ceil(length * lack / side) for length in (height, width))
        # Rounding up may have broken a tight limit. transformers lets it pass, but a step has no room for that.
        while rows * columns > self.most_tokens:
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return rows, columns

    def page_dpi(self, height: float, width: float) -> float:
        return min(super().page_dpi(height, width), _PAGE_DPI)


def _with_longer_side(height: float, width: float, length: int, even: bool = False) -> Size:
    """A size of the same shape. With `even`, the other side is rounded up to an even number."""
    ratio = width / height
    other = int(length / ratio if width >= height else length * ratio)
    other = max(other + other % 2 * even, 1)
    return (other, length) if width >= height else (length, other)


def _resized(image: "Image", size: Size, resample: int) -> "Image":
    return image if size == (image.height, image.width) else image.resize(size[::-1], resample)
