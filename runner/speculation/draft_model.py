"""A smaller model with a paged cache of its own, which gives its opinion of drafts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ...models.model import Model
from ...ops import Backend, Capacity, Entropy, Sampler, Span
from ..engine.blocks import BlockPool, BlockTable, digest
from ..engine.drafting import Text
from ..engine.executor import Executor
from .branch import Branch, common_prefix
from .costs import CostCurve

_WARM_UP_ROWS = (1, 1, 48, 48)


class Opinion(NamedTuple):
    """What a model makes of one position."""

    token: int  # its own pick, or NO_TOKEN
    probability: float
    given_probability: float  # of the guess that stands there, if one does


@dataclass(slots=True)
class _Lane:
    """What the model has cached of one text."""

    sampler: Sampler
    table: BlockTable
    source: BlockTable = field(default_factory=BlockTable)
    tokens: list[int] = field(default_factory=list)  # all of them computed
    settled: int = 0  # leading tokens that are the text's own; the rest were guesses


class DraftModel:
    """It computes nothing until it is asked about a text, and then whatever it lacks, the prompt included."""

    def __init__(self, name: str, backend: Backend, model: Model, clock: Callable[[], float] = perf_counter) -> None:
        self.name = name
        self.costs = CostCurve()
        self.cache_bytes_per_token = model.cache_bytes_per_token
        self._backend, self._model, self._clock = backend, model, clock
        self._lanes: dict[Text, _Lane] = {}

    def allocate(self, capacity: Capacity, num_blocks: int) -> None:
        length, size = min(capacity.length, self._model.max_length), capacity.block_size
        self._capacity = replace(capacity, length=length, vocabulary=min(capacity.vocabulary, self._model.token_rows))
        self._executor = Executor(self._backend, self._model, self._capacity, num_blocks)
        self.pool = BlockPool(num_blocks, size, retained=length // size)
        self._warm_up()

    def backlog(self, text: Text) -> int | None:
        """About how many tokens it must compute before it can draft for the text. None: the text is too long for it."""
        if not self._fits(text):
            return None
        lane = self._lane(text)
        if lane.tokens:
            return max(len(text.tokens) - len(lane.tokens), 1)
        shared = self.pool.match(lane.table, text.tokens, len(text.tokens) - 1)
        return len(text.source) + len(text.tokens) - len(shared) * self.pool.block_size

    def review(self, starts: dict[Branch, int]) -> list[list[Opinion]]:
        """For each branch, an opinion of every guess from its start on, and one of the position after them.

        There are fewer where the model's context ends, and none if its pool is full.
        """
        spans = [self._plan(branch, start) for branch, start in starts.items()]
        opinions = iter(self._run([span for span in spans if span]))
        return [list(islice(opinions, span.picks)) if span else [] for span in spans]

    def release(self, text: Text) -> None:
        if lane := self._lanes.pop(text, None):
            self.pool.release(lane.table)
            self.pool.release(lane.source)

    def _fits(self, text: Text) -> bool:
        length = self._capacity.length
        return len(text.tokens) <= length and len(text.source) <= min(length, self._capacity.tokens)

    def _lane(self, text: Text) -> _Lane:
        if text not in self._lanes:
            # The target's own sampler, and so its noise: two models that agree on the odds then pick the same token.
            sampler = replace(text.sampler, logprobs=True, top_logprobs=0, entropy=Entropy.OFF)
            self._lanes[text] = _Lane(sampler, BlockTable(salt=digest(text.source)))
        return self._lanes[text]

    def _plan(self, branch: Branch, start: int) -> Span | None:
        """Roll the text's cache back to what the branch begins with, and take blocks for the rest."""
        text, lane, known = branch.text, self._lane(branch.text), len(branch.text.tokens)
        first_pick, end = known + start - 1, min(known + len(branch.guesses), self._capacity.length)
        if first_pick >= end or not self._fits(text) or not self._reserve(text, lane, end):
            return None
        fresh = self._embeddable(text.tokens[lane.settled :] + branch.tokens)
        computed = lane.settled + common_prefix(lane.tokens[lane.settled :], fresh)
        lane.tokens[lane.settled :] = fresh[: end - lane.settled]
        lane.settled = known
        # Spans run in order, so a later one may already share these blocks.
        self.pool.publish(lane.table, text.tokens, known - 1)
        return Span(
            lane.tokens,
            min(computed, first_pick),
            end,
            lane.table.blocks,
            picks=end - first_pick,
            sampler=lane.sampler,
            source_blocks=lane.source.blocks,
            source_length=len(text.source),
        )

    def _reserve(self, text: Text, lane: _Lane, end: int) -> bool:
        pool, new = self.pool, not lane.tokens
        shared = pool.match(lane.table, text.tokens, len(text.tokens) - 1) if new else []
        held = len(lane.table.blocks) + len(lane.source.blocks)
        if pool.cost(shared, end) + pool.blocks_for(len(text.source)) - held > pool.free:
            return False
        if new:
            pool.claim(lane.table, shared)
            lane.settled = len(shared) * pool.block_size
            lane.tokens = self._embeddable(text.tokens[: lane.settled])
        if new and text.source:
            pool.resize(lane.source, len(text.source))
            self._executor.encode([Span(self._embeddable(text.source), 0, len(text.source), lane.source.blocks)])
        pool.resize(lane.table, end)
        return True

    def _embeddable(self, tokens: Sequence[int]) -> list[int]:
        """A prompt given as ids may use the target's padding rows, which this model may lack."""
        rows = self._model.token_rows
        return [token if token < rows else 0 for token in tokens]

    def _run(self, spans: list[Span]) -> list[Opinion]:
        opinions: list[Opinion] = []
        for batch in _batches(spans, self._capacity):
            began = self._clock()
            picks = self._executor.execute(batch)
            self.costs.record(sum(span.end - span.start for span in batch), self._clock() - began)
            # A value that is unspecified, or comes from a NaN, must not reach the controller's sums.
            own, given = np.exp(np.fmin([picks.logprobs, picks.given_logprobs], 0)).tolist()
            opinions += map(Opinion, picks.tokens.tolist(), own, given)
        return opinions

    def _warm_up(self) -> None:
        """Touch the weights, and give the cost curve a point at each end."""
        table = BlockTable()
        most = min(self._capacity.length, self._capacity.tokens, self.pool.size * self.pool.block_size)
        for rows in _WARM_UP_ROWS:
            tokens = [0] * min(rows, most)
            self.pool.resize(table, len(tokens))
            # An encoder-decoder's cross-attention needs something to read. What it finds does not matter.
            self._run([Span(tokens, 0, len(tokens), table.blocks, 1, source_blocks=table.blocks, source_length=1)])
        self.pool.release(table)


def _batches(spans: list[Span], capacity: Capacity) -> Iterator[list[Span]]:
    """Pack the spans, in order, into as few steps as hold them. A span may be split between steps."""
    batch: list[Span] = []
    tokens, picks = capacity.tokens, capacity.picks
    for span in spans:
        start, first_pick = span.start, span.end - span.picks
        while start < span.end:
            if not tokens or not picks or len(batch) == capacity.spans:
                yield batch
                batch, tokens, picks = [], capacity.tokens, capacity.picks
            end = min(span.end, start + tokens, max(start, first_pick) + picks)
            batch.append(replace(span, start=start, end=end, picks=max(end - max(start, first_pick), 0)))
            tokens, picks, start = tokens - (end - start), picks - batch[-1].picks, end
    if batch:
        yield batch
