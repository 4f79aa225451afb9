"""Runs spans through one model: one flat batch, one forward pass, sampled on the device."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter

from ...models.model import EncoderDecoder, Model
from ...ops import Backend, Batch, Capacity, Picks, Span
from .profiler import Profiler


class Executor:
    """A model with its cache. The target has one, and so has each draft model."""

    def __init__(
        self, backend: Backend, model: Model, capacity: Capacity, num_blocks: int, profiler: Profiler | None = None
    ) -> None:
        """Blocks 1 to `num_blocks` are for sequences; block 0 is the null block."""
        self.seconds = 0.0  # that the last `execute` took, without the encoder
        self._backend = backend
        self._phase = (profiler or Profiler(backend)).phase
        self._batch = Batch(capacity)
        caches = model.new_caches(num_blocks + 1, capacity.block_size)
        self._forward = backend.capture(self._batch, partial(model.forward, self._batch, caches))
        if isinstance(model, EncoderDecoder):
            self._encode = backend.capture(self._batch, partial(model.encode, self._batch, caches))

    def encode(self, sources: Sequence[Span]) -> None:
        """Run an encoder-decoder's encoder on whole sources."""
        with self._phase("prepare"):
            self._batch.fill(sources)
        with self._phase("forward"):
            self._encode()

    def execute(self, spans: Sequence[Span], sources: Sequence[Span] = ()) -> Picks:
        """Compute the spans, once any sources that they read have been encoded."""
        if sources:
            self.encode(sources)
        start = perf_counter()
        with self._phase("prepare"):
            self._batch.fill(spans)
        with self._phase("forward"):
            logits = self._forward()
        with self._phase("sample"):
            picks = self._backend.sample(logits, self._batch)
        self.seconds = perf_counter() - start
        return picks
