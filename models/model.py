"""What the runner needs from a loaded model, whatever its family."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..ops import Batch
from ..ops.backend import Cache, Rows, RowStore


class CacheGroups(NamedTuple):
    """The bytes that a model caches for a sequence, summed over the layers of each kind."""

    paged: int  # for each token, in layers that see every position
    windowed: int = 0  # for each token, in sliding-window layers
    window: int = 0  # the widest of their windows, in tokens
    recurrent: int = 0  # for each slot of recurrent state

    @property
    def bytes_per_token(self) -> int:
        return self.paged + self.windowed


class Encoder(NamedTuple):
    """An encoder-decoder's encoder, which reads the prompt. The decoder's own tokens begin with `start_token`."""

    start_token: int
    # Runs one whole prompt in each span, and leaves the keys and values of cross-attention in the span's blocks.
    encode: Callable[[Batch, Sequence[Cache]], None]


class Tower(Protocol):
    """A vision tower, and the store from which its decoder gathers the rows of images' tokens."""

    bytes_per_slot: int

    def allocate(self, slots: int) -> None:
        """Make the store, and capture the tower's steps. Call it once, before the decoder's step is captured.

        `slots` counts slot 0, which is the gather slot of every token of text.
        """

    def encode(self, tiles: Sequence[tuple[Any, np.ndarray]]) -> None:
        """Leave the rows of each `Tile`'s tokens in the slots that come with it, in order with the decoder's steps."""


class Model(Protocol):
    """Weights on a backend, and the forward pass over them."""

    max_length: int  # the most positions that a sequence, or an encoder's input, may have
    vocab_size: int  # the width of the logits, which may be more than the tokenizer has tokens
    cache_groups: CacheGroups

    @property
    def encoder(self) -> Encoder | None:
        """None unless the model is an encoder-decoder."""

    @property
    def tower(self) -> Tower | None:
        """None unless the model was loaded from a checkpoint `with_vision`."""

    def new_caches(self, blocks: int, block_size: int, window_blocks: int | None = None, slots: int = 1) -> list[Cache]:
        """Windowed layers get `window_blocks` blocks, or else `blocks`. Each count includes the null block or slot."""

    def paged(self, caches: Sequence[Cache], windowed: bool) -> list[Cache | RowStore]:
        """All that keeps something for each position, in the sliding windows' blocks or else in the main ones."""

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        """Cache the batch's keys and values, and return a row of logits for each of its picks."""


class Tap(Protocol):
    """Receives a decoder's hidden states for every token of every step, as a draft head needs them."""

    layers: Sequence[int]  # whose inputs it receives, in order; the number of layers stands for the last one's output
    store: RowStore  # where it keeps them, by the decoder's KV-cache slots

    def write(self, tapped: Sequence[Rows], batch: Batch) -> None: ...
