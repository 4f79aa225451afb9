"""What every kind of draft head shares: the store of hidden states, and a forward pass that reads and adds to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ops import Batch, Precision
from ...ops.backend import Cache, Rows
from ..decoder import DecoderModel
from ..layers.caches import Caches, Paged
from ..layers.linear import Embedding, Layer, Projection, RowLayout
from ..layers.loader import Loader
from ..model import CacheGroups


@dataclass(frozen=True)
class HeadLayers:
    """A head's loaded layers. Its position p pairs the hidden state at p with the token at p + 1."""

    tapped: Sequence[int]  # the target's layers that it reads: see `Tap`
    combine: Callable[[Sequence[Rows], RowLayout], Rows]  # makes one hidden state of those layers' inputs
    width: int  # of a hidden state
    embedding: Embedding
    cache: Paged
    block: Callable[[Rows, Rows, Cache, Batch], Rows]  # of the embedded tokens and the hidden states
    norm: Layer
    passes_normed: bool  # whether the hidden state for the next position is taken after that norm
    output: Projection
    target_ids: np.ndarray | None = None  # for a reduced vocabulary, the target's id of each output


class Head:
    """The target's `Tap`, and a `Model` of its own.

    Hidden states stay on the device, in a store with two halves. The target's are in the first, by its KV-cache slots,
    so they are shared and evicted with its keys. The head's own are in the second, by the slots of its own KV cache.
    """

    encoder = None
    tower = None

    def __init__(self, parts: HeadLayers, loader: Loader, target: DecoderModel) -> None:
        self.layers, self.target_ids = parts.tapped, parts.target_ids
        self.max_length, self.vocab_size = target.max_length, target.vocab_size
        self._parts, self._backend, self._stored = parts, loader.backend, Precision(loader.precision.dtype)
        self._caches = Caches(loader.backend, loader.precision, [replace(parts.cache, window=None)], target.max_length)
        self.paged = self._caches.paged
        self.cache_groups = CacheGroups(self._caches.groups.paged + 2 * parts.width * self._stored.itemsize)

    def new_caches(self, blocks: int, block_size: int, window_blocks: int | None = None, slots: int = 1) -> list[Cache]:
        """Makes the store too, so it comes before the target's step is captured. The target has as many `blocks`."""
        self.own_offset = blocks * block_size  # where the second half begins
        self.store = self._backend.new_store(2 * self.own_offset, self._parts.width, self._stored)
        return self._caches.allocate(blocks, block_size)

    def write(self, tapped: Sequence[Rows], batch: Batch) -> None:
        self._backend.store(self._parts.combine(tapped, RowLayout(batch)), self.store, batch)

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """Logits for the picks. Each token reads the hidden state in its `gather_slot`, and stores its own."""
        ops, parts, tokens = self._backend, self._parts, RowLayout(batch)
        x = parts.block(parts.embedding(tokens), ops.gather(self.store, batch), caches[0], batch)
        normed = parts.norm(x, tokens)
        ops.store(normed if parts.passes_normed else x, self.store, batch, self.own_offset)
        return parts.output(ops.select(normed, batch), RowLayout(batch, picked=True))
