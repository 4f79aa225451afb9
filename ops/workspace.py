"""Buffers for activations, reused as soon as the model lets go of them."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

Buffer = TypeVar("Buffer")


class Lease(Generic[Buffer]):
    """Keeps a buffer from being handed out again for as long as this object lives."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


class Workspace(Generic[Buffer]):
    """A free list for each size.

    Operations run, and are replayed, in the order in which the model issued them. So once the model has dropped an
    activation, no later operation reads it, and all layers end up sharing a handful of buffers.
    """

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate = allocate
        self._free: dict[int, list[Buffer]] = defaultdict(list)

    def lease(self, size: int) -> Lease[Buffer]:
        free = self._free[size]
        lease = Lease(free.pop() if free else self._allocate(size))
        weakref.finalize(lease, free.append, lease.buffer)
        return lease
