"""Finds a cached block that begins as a sequence goes on, so that a prefix hit need not end at a block's edge."""

from collections.abc import Sequence
from typing import NamedTuple

Key = int | bytes  # of a position: its token, or the digest of an image tile that begins there


class Successor(NamedTuple):
    block: int
    keys: Sequence[Key]

    def common(self, keys: Sequence[Key]) -> int:
        """How many leading keys it has in common with these."""
        pairs = enumerate(zip(self.keys, keys, strict=False))
        return next((count for count, (own, other) in pairs if own != other), min(len(self.keys), len(keys)))


class Successors:
    """For each cached prefix, the block that last followed it. Rows come in sorted order, so that is the most alike."""

    def __init__(self) -> None:
        self.written: dict[bytes, Successor] = {}  # by the prefix's hash
        self.unwritten: dict[bytes, Successor] = {}  # the step being planned writes these, so it cannot copy them
        self._prefix_of: dict[int, bytes] = {}

    def add(self, prefix: bytes, successor: Successor, is_written: bool) -> None:
        (self.written if is_written else self.unwritten)[prefix] = successor
        self._prefix_of[successor.block] = prefix

    def end_step(self) -> None:
        self.written |= self.unwritten
        self.unwritten.clear()

    def forget(self, block: int) -> None:
        prefix = self._prefix_of.pop(block)
        if prefix in self.written and self.written[prefix].block == block:
            del self.written[prefix]
