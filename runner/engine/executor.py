"""Runs spans through one model: one flat batch, one forward pass, sampled on the device."""

from collections.abc import Sequence
from functools import partial

from ...models.model import EncoderDecoder, Model
from ...ops import Backend, Batch, Capacity, Picks, Span


class Executor:
    """A model with its cache. The target has one, and so has each draft model."""

    def __init__(self, backend: Backend, model: Model, capacity: Capacity, num_blocks: int) -> None:
        """Blocks 1 to `num_blocks` are for sequences; block 0 is the null block."""
        self._backend = backend
        self._batch = Batch(capacity)
        caches = model.new_caches(num_blocks + 1, capacity.block_size)
        self._forward = backend.capture(self._batch, partial(model.forward, self._batch, caches))
        if isinstance(model, EncoderDecoder):
            self._encode = backend.capture(self._batch, partial(model.encode, self._batch, caches))

    def encode(self, sources: Sequence[Span]) -> None:
        """Run an encoder-decoder's encoder on whole sources."""
        self._batch.fill(sources)
        self._encode()

    def execute(self, spans: Sequence[Span]) -> Picks:
        self._batch.fill(spans)
        return self._backend.sample(self._forward(), self._batch)
