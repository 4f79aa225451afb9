"""Drafts with an MTP layer or EAGLE-3 head, which starts from the target's hidden states and goes on from its own."""

from dataclasses import replace

import numpy as np

from ...models.draft_heads.head import Head
from ...ops import NO_TOKEN, Backend, Capacity, Picks, Sampler, Span
from ...ops.sampling import POSITION_STRIDE
from ..engine.cache.blocks import BlockTable, block_hash
from ..engine.drafting import SequenceView
from .model_drafter import CachedSequence, ModelDrafter, Prediction
from .proposal import Proposal, common_prefix
from .reduced_vocabulary import resample, top_tokens_sampler


class HeadDrafter(ModelDrafter):
    """Predicts one token in each step, since every draft position needs the hidden state that the one before it left.

    The head's position p reads the hidden state at p and the token at p + 1. So its inputs lack a sequence's first
    token, and a block's hash covers all that the block has read.
    """

    _skipped = 1

    def __init__(self, name: str, backend: Backend, head: Head) -> None:
        super().__init__(name, backend, head)
        self._head = head

    def allocate(self, capacity: Capacity, num_blocks: int) -> None:
        self._target_vocabulary = capacity.vocabulary
        outputs = capacity.vocabulary if self._head.target_ids is None else len(self._head.target_ids)
        super().allocate(replace(capacity, picks=capacity.spans, vocabulary=outputs), num_blocks)

    def backlog(self, sequence: SequenceView) -> int:
        """Accepted draft tokens count too: they are computed again, from the target's hidden states."""
        computed = self._cache_of(sequence).verified or len(self._prefix_hits(sequence)) * self.pool.block_size
        return max(len(sequence.tokens) - 1 - computed, 1)

    def review(self, starts: dict[Proposal, int]) -> list[list[Prediction]]:
        """The predictions end at the first draft token that the head would not have picked."""
        reviews: dict[Proposal, list[Prediction]] = {proposal: [] for proposal in starts}
        depths = {proposal: min(self._next_depth(proposal), start) for proposal, start in starts.items()}
        while depths:
            step = [(proposal, depth, self._enqueue_pick(proposal, depth)) for proposal, depth in depths.items()]
            self._run()
            depths = {}
            for proposal, depth, predictions in step:
                for token, probability, _ in predictions:
                    agrees = proposal.tokens[depth : depth + 1] == [token]
                    if depth >= starts[proposal]:
                        reviews[proposal].append(Prediction(token, probability, probability * agrees))
                    if depth < starts[proposal] or agrees:
                        depths[proposal] = depth + 1
        return list(reviews.values())

    def _new_sequence(self, sequence: SequenceView, sampler: Sampler) -> CachedSequence:
        """The sampler's positions move back by one, so that the head draws the target's noise for the same token."""
        prompt_length, held_until = sampler.prompt_length - 1, max(sampler.held_until - 1, 0)
        sampler = replace(
            sampler, key=sampler.key + POSITION_STRIDE, prompt_length=prompt_length, held_until=held_until
        )
        if self._head.target_ids is not None and not self._backend.exact:  # `resample` cannot mimic its way of drawing
            sampler = replace(sampler, temperature=0.0)
        salt = block_hash(sequence.table.keys(sequence.tokens, 0, 1), sequence.table.salt)
        return CachedSequence(sampler, BlockTable(salt, {at - 1: it for at, it in sequence.table.digests.items()}))

    def _next_depth(self, proposal: Proposal) -> int:
        """How many draft tokens precede the first pick whose position is not in the cache."""
        cached = self._cache_of(proposal.sequence)
        if cached.verified < len(proposal.sequence.tokens) - 1:
            return 0
        return common_prefix(cached.tokens[cached.verified :], proposal.tokens) + 1

    def _enqueue_pick(self, proposal: Proposal, depth: int) -> list[Prediction]:
        """Ask for the token that follows `depth` draft tokens. If there is room, the list gets it in `_run`."""
        sequence, known, size = proposal.sequence, len(proposal.sequence.tokens) - 1, self.pool.block_size
        predictions: list[Prediction] = []
        if cached := self._reserve(sequence, end := known + depth):
            if depth:
                start, slots = end - 1, [self._head.own_offset + _slot(cached.table, end - 2, size)]
            else:
                start = min(cached.verified, end - 1)
                slots = [_slot(sequence.table, position, size) for position in range(start, end)]
            cached.tokens[cached.verified :] = sequence.tokens[cached.verified + 1 :] + proposal.tokens[:depth]
            cached.verified = known
            span = cached.span(start, end, picks=1)
            span.adapter, span.gather_slots = sequence.adapter, slots
            if self._head.target_ids is not None:
                span.sampler = top_tokens_sampler(cached.sampler)
            self._enqueue(cached, cached.tokens, span, predictions)
        return predictions

    def _target_tokens(self, picks: Picks, spans: list[tuple[CachedSequence, Span]]) -> tuple[np.ndarray, np.ndarray]:
        if self._head.target_ids is None:
            return picks.tokens, picks.logprobs
        draws = [(cached.sampler, span.end) for cached, span in spans if span.picks]
        tokens, logprobs = resample(picks, self._head.target_ids, draws)
        return np.where(tokens < self._target_vocabulary, tokens, NO_TOKEN), logprobs


def _slot(table: BlockTable, position: int, block_size: int) -> int:
    return table.blocks[position // block_size] * block_size + position % block_size
