"""What draft models and draft heads share: a KV cache of their own, and the packing of their work into steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...models.model import Model
from ...ops import Backend, Capacity, Entropy, Picks, Sampler, Seat, Span
from ..engine.cache.blocks import BlockTable
from ..engine.drafting import SequenceView
from ..engine.executor import Executor
from ..engine.sizing import new_pool
from .cost_curve import CostCurve
from .proposal import Proposal

_WARM_UP_TOKENS = (1, 1, 48, 48)


class Prediction(NamedTuple):
    """What a draft model makes of one position."""

    token: int  # its own pick, or NO_TOKEN
    probability: float
    draft_probability: float  # of the draft token at that position, if there is one


@dataclass(slots=True)
class CachedSequence:
    """What a draft model's KV cache holds of one sequence."""

    sampler: Sampler
    table: BlockTable
    encoder_table: BlockTable = field(default_factory=BlockTable)  # for an encoder-decoder
    seat: Seat = field(default_factory=Seat)
    tokens: list[int] = field(default_factory=list)  # the model's inputs, which are all computed
    verified: int = 0  # how many of them are the sequence's own; the rest were drafts

    def span(self, start: int, end: int, picks: int) -> Span:
        return Span(self.tokens, start, end, self.table.blocks, picks, self.sampler, seat=self.seat)


@dataclass(slots=True)
class _Step:
    """The spans that will run together."""

    spans: list[tuple[CachedSequence, Span]] = field(default_factory=list)
    outputs: list[list[Prediction]] = field(default_factory=list)  # for each pick, the list that its prediction joins
    tokens: int = 0

    def add(self, cached: CachedSequence, span: Span, predictions: list[Prediction]) -> None:
        self.spans.append((cached, span))
        self.outputs += [predictions] * span.picks
        self.tokens += span.end - span.start


class ModelDrafter(ABC):
    """A level of the cascade. It computes nothing for a sequence until it is asked to review, not even the prompt."""

    _skipped = 0  # leading tokens of a sequence that are not among the model's inputs

    def __init__(self, name: str, backend: Backend, model: Model) -> None:
        self.name = name
        self.costs = CostCurve()
        self.cache_groups = model.cache_groups
        self._backend, self._model = backend, model
        self._cached: dict[SequenceView, CachedSequence] = {}
        self._step = _Step()

    @abstractmethod
    def review(self, starts: dict[Proposal, int]) -> list[list[Prediction]]:
        """For each proposal, a prediction for each draft position from its start on, and for the one after the draft.

        A list may end early, and is empty if the pool is full.
        """

    @abstractmethod
    def backlog(self, sequence: SequenceView) -> int | None:
        """About how many tokens it must compute before it can draft for the sequence. None if it never can."""

    @abstractmethod
    def _new_sequence(self, sequence: SequenceView, sampler: Sampler) -> CachedSequence: ...

    def allocate(self, capacity: Capacity, num_blocks: int) -> None:
        length, vocabulary = min(capacity.length, self._model.max_length), self._model.vocab_size
        self._capacity = replace(capacity, length=length, vocabulary=min(capacity.vocabulary, vocabulary), images=False)
        self.pool = new_pool(self.cache_groups, capacity, num_blocks, True, length // capacity.block_size, thrifty=True)
        self._executor = Executor(self._backend, self._model, self._capacity, num_blocks, None, *self.pool.group_sizes)
        self._warm_up()

    def release(self, sequence: SequenceView) -> None:
        if cached := self._cached.pop(sequence, None):
            self.pool.release(cached.table)
            self.pool.release(cached.encoder_table)

    def _cache_of(self, sequence: SequenceView) -> CachedSequence:
        if sequence not in self._cached:
            # The target's sampler, and so its noise: two models that agree on the distribution pick the same token.
            sampler = replace(sequence.sampler, logprobs=True, top_logprobs=0, entropy=Entropy.OFF)
            self._cached[sequence] = self._new_sequence(sequence, sampler)
        return self._cached[sequence]

    def _prefix_hits(self, sequence: SequenceView) -> list[int]:
        """The cached blocks that the sequence begins with. Its last token is always computed, for its logits."""
        tokens = sequence.tokens[self._skipped :]
        return self.pool.match(self._cache_of(sequence).table, tokens, len(tokens) - 1)

    def _reserve(self, sequence: SequenceView, end: int, keep_free: int = 0) -> CachedSequence | None:
        """Make the sequence's block table cover `end` positions, or return None if the pool has no room."""
        pool, cached = self.pool, self._cache_of(sequence)
        if cached.table.blocks:
            if pool.blocks_for(end) - len(cached.table.blocks) > pool.free:
                return None
            pool.resize(cached.table, end)
        elif pool.allocate(cached.table, hits := self._prefix_hits(sequence), end, keep_free):
            cached.verified = len(hits) * pool.block_size
            cached.tokens = self._embeddable(sequence.tokens[self._skipped : self._skipped + cached.verified])
        return cached if cached.table.blocks else None

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A prompt given as ids may use those that pad the target's embedding, which a draft model may lack."""
        vocab_size = self._model.vocab_size
        return [token if token < vocab_size else 0 for token in tokens]

    def _enqueue(self, cached: CachedSequence, tokens: list[int], span: Span, predictions: list[Prediction]) -> bool:
        """Pack the span into as few steps as hold it, and run all but the last. False if it cannot be finished.

        Blocks are hashed by `tokens`, short of the last verified one, whose logits a later review may want again.
        """
        table, capacity = cached.table, self._capacity
        done, first_pick = table.resumes_at(span.start), span.end - span.picks
        while True:
            step, start, unpicked = self._step, table.resumes_at(done), max(done, first_pick)
            picks_left = capacity.picks - len(step.outputs)
            end = min(span.end, start + capacity.tokens - step.tokens, unpicked + picks_left)
            if end > done and picks_left and len(step.spans) < capacity.spans:
                end = self.pool.prefill(table, tokens, end, cached.verified - 1)
                if end > done:
                    slots = span.gather_slots[start - span.start : end - span.start]
                    chunk = replace(span, start=start, end=end, picks=max(end - unpicked, 0), gather_slots=slots)
                    step.add(cached, chunk, predictions)
                    done = end
            if done == span.end or not step.spans:
                return done == span.end
            self._run()

    def _run(self) -> None:
        """Run what has been enqueued, and hand out the predictions."""
        step, self._step = self._step, _Step()
        if not step.spans:
            return
        self.pool.seal((cached.table, span, cached.verified - 1) for cached, span in step.spans)
        began = perf_counter()
        picks = self._executor.execute([span for _, span in step.spans])
        tokens, logprobs = self._target_tokens(picks, step.spans)
        self.costs.record(step.tokens, perf_counter() - began)
        # A value that is unspecified, or comes from a NaN, must not reach the controller's sums.
        own, drafted = np.exp(np.fmin([logprobs, picks.given_logprobs], 0)).tolist()
        for predictions, prediction in zip(step.outputs, map(Prediction, tokens.tolist(), own, drafted), strict=True):
            predictions.append(prediction)

    def _target_tokens(self, picks: Picks, spans: list[tuple[CachedSequence, Span]]) -> tuple[np.ndarray, np.ndarray]:
        """The picked tokens as ids of the target's vocabulary, and their log-probabilities."""
        return picks.tokens, picks.logprobs

    def _warm_up(self) -> None:
        """Touch the weights, and give the cost curve a point at each end."""
        pool, table = self.pool, BlockTable()
        most = min(self._capacity.length, self._capacity.tokens, pool.spare * pool.block_size)
        for count in _WARM_UP_TOKENS:
            zeros = [0] * min(count, most)
            pool.allocate(table, [], len(zeros))
            pool.extend(table, len(zeros))
            # Cross-attention and a head's gather need something to read. What they find does not matter.
            span = Span(zeros, 0, len(zeros), table.blocks, 1, source_blocks=table.blocks, source_length=1)
            span.gather_slots = zeros
            self._step.add(CachedSequence(span.sampler, table, verified=len(zeros)), span, [])
            self._run()
            pool.release(table)
