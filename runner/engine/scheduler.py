"""Decides which sequences get how many tokens and which blocks. It has no phases and no tensors.

A prompt, a chunk of one, a decode, a draft and a recovery are all "compute what is missing, within the budget".
"""

from collections import abc, deque
from dataclasses import dataclass, field

from ...ops import Picks, Span
from .blocks import BlockPool
from .sequence import Sequence
from .statistics import Statistics


@dataclass(frozen=True)
class Budget:
    """What one step may hold. Each running sequence may always have one pick, and one token if it is decoding."""

    sequences: int
    prompt_tokens: int  # recomputed tokens and an encoder's count too
    extra_picks: int  # for scored tokens and drafts
    chunked: bool = True
    block_ratio: float = 1.0  # the share of the pool up to which new sequences are admitted


@dataclass
class Plan:
    """One step. `spans[i]` belongs to `sequences[i]`."""

    sequences: list[Sequence] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    sources: list[Span] = field(default_factory=list)  # for the encoder, which runs first
    evicted: list[Sequence] = field(default_factory=list)
    prompt_tokens: int = 0
    extra_picks: int = 0


class Scheduler:
    def __init__(self, pool: BlockPool, budget: Budget, statistics: Statistics) -> None:
        self.pool = pool
        self.budget = budget
        self.statistics = statistics
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.evicted: list[tuple[Sequence, int]] = []  # a stack, with the free blocks that each one waits for
        self._arrivals = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.evicted)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, or fail it if the pool can never hold it."""
        self._fail_if_over_pool(sequence, sequence.least_positions)
        if not sequence.finished:
            sequence.arrival = self._arrivals = self._arrivals + 1
            self.waiting.append(sequence)

    def decoding(self) -> dict[Sequence, int]:
        """The sequences that can take a draft, each with the most draft tokens that there is room for."""
        spare = max(0, self.pool.free - sum(map(self._lacks_block, self.running)))
        return {sequence: self._draft_room(sequence, spare) for sequence in self.running if sequence.decoding}

    def plan(self, drafts: abc.Mapping[Sequence, abc.Sequence[int]]) -> Plan:
        plan = Plan()
        self._grow(plan)
        decoding = [sequence for sequence in self.running if sequence.decoding]
        # Prompts go strictly one after another, so each finds in the cache all that it shares with those before it.
        if all(self._prefill(sequence, plan) for sequence in self.running if not sequence.decoding):
            while (sequence := self._admit(plan)) and self._prefill(sequence, plan):
                pass
        for sequence in decoding:  # last, so that drafts get only the blocks that nobody else wants
            self._decode(sequence, drafts.get(sequence, ()), plan)
        return plan

    def commit(self, plan: Plan, picks: Picks) -> list[Sequence]:
        """Hand out the picks, take back the blocks of rejected drafts, and return the sequences that have finished."""
        pool, statistics = self.pool, self.statistics
        finished, row = [], 0
        for sequence, span in zip(plan.sequences, plan.spans, strict=True):
            gained = sequence.advance(span, picks, row)
            row += span.picks
            statistics.generated_tokens += gained
            statistics.generating_steps += gained > 0
            pool.publish(sequence.table, sequence.tokens, sequence.computed)
            if sequence.computed < span.end:
                pool.resize(sequence.table, sequence.computed)
            self._fail_if_over_pool(sequence, sequence.known)
            if sequence.finished:
                self._release(sequence)
                finished.append(sequence)
        if finished:
            self.running = [sequence for sequence in self.running if not sequence.finished]
        statistics.steps += 1
        return finished

    def _grow(self, plan: Plan) -> None:
        """Give a block to each sequence that crosses a block's edge, evicting others while too few are free."""
        needy = dict.fromkeys(filter(self._lacks_block, self.running))
        if len(needy) > self.pool.free:
            victims = sorted(self.running, key=lambda sequence: (self._decode_blocks(sequence), sequence.arrival))
            # The only one left always finds its block, since one that outgrows the pool has failed by now.
            while len(needy) > self.pool.free:
                victim = victims.pop()
                needy.pop(victim, None)
                self._evict(victim)
                plan.evicted.append(victim)
            self.running = [sequence for sequence in self.running if sequence.table.blocks]
        for sequence in needy:
            self.pool.resize(sequence.table, sequence.known)

    def _evict(self, sequence: Sequence) -> None:
        former = len(sequence.table.blocks) + len(sequence.source_table.blocks)
        ever = min(self._blocks(sequence, sequence.most_positions), self.pool.size)
        self._release(sequence)
        self.evicted.append((sequence, min(former + 1, ever)))
        self.statistics.preemptions += 1

    def _admit(self, plan: Plan) -> Sequence | None:
        """Start the sequence that was evicted last, or else the one that has waited longest, if there is room."""
        pool, budget = self.pool, self.budget
        if len(self.running) == budget.sequences or plan.prompt_tokens >= budget.prompt_tokens:
            return None
        if self.evicted:
            sequence, wanted = self.evicted[-1]
            if pool.free < wanted or not self._start(sequence, plan, pool.free):
                return None
            return self.evicted.pop()[0]
        room_to_grow = pool.size - int(budget.block_ratio * pool.size) if self.running else 0
        if self.waiting and self._start(self.waiting[0], plan, pool.free - room_to_grow):
            return self.waiting.popleft()
        return None

    def _start(self, sequence: Sequence, plan: Plan, free: int) -> bool:
        """Reserve blocks for all of its known tokens, if that takes at most `free` and the step has room for it."""
        pool, source = self.pool, sequence.source
        hits = pool.match(sequence.table, sequence.tokens, sequence.next_row)
        padded = [*source, *[-1] * (-len(source) % pool.block_size)]
        source_hits = pool.match(sequence.source_table, padded, len(padded))
        if len(source_hits) < pool.blocks_for(len(source)):  # an encoder runs whole or not at all
            source_hits = []
        to_encode = 0 if source_hits else len(source)
        computed = len(hits) * pool.block_size
        indivisible = to_encode + (0 if self.budget.chunked else sequence.known - computed)
        if plan.prompt_tokens and plan.prompt_tokens + indivisible > self.budget.prompt_tokens:
            return False
        if pool.cost(hits, sequence.known) + pool.cost(source_hits, len(source)) > free:
            return False

        pool.claim(sequence.table, hits)
        pool.claim(sequence.source_table, source_hits)
        pool.resize(sequence.table, sequence.known)
        if to_encode:
            pool.resize(sequence.source_table, to_encode)
            pool.publish(sequence.source_table, padded, len(padded))
            plan.sources.append(Span(source, 0, to_encode, sequence.source_table.blocks))
            plan.prompt_tokens += to_encode
        sequence.computed = computed
        if sequence.reused is None:
            sequence.reused = len(source) - to_encode if source else computed
        self.running.append(sequence)
        return True

    def _prefill(self, sequence: Sequence, plan: Plan) -> bool:
        """Plan as many of its missing tokens as the budget allows, one at least. True if that is all of them."""
        budget = self.budget
        end = min(sequence.known, sequence.next_row + 1 + budget.extra_picks - plan.extra_picks)
        if budget.chunked:
            end = min(end, sequence.computed + max(1, budget.prompt_tokens - plan.prompt_tokens))
        plan.prompt_tokens += end - sequence.computed
        self._enter(sequence, sequence.span(end), plan)
        # Each layer writes all of a step's keys before it attends, so these blocks can be shared within this step.
        self.pool.publish(sequence.table, sequence.tokens, end)
        return end == sequence.known

    def _decode(self, sequence: Sequence, draft: abc.Sequence[int], plan: Plan) -> None:
        if draft:
            draft = draft[: min(self._draft_room(sequence, self.pool.free), self.budget.extra_picks - plan.extra_picks)]
        span = sequence.span(sequence.known, draft)
        if draft:
            self.pool.resize(sequence.table, span.end)
        self._enter(sequence, span, plan)

    @staticmethod
    def _enter(sequence: Sequence, span: Span, plan: Plan) -> None:
        plan.sequences.append(sequence)
        plan.spans.append(span)
        plan.extra_picks += max(0, span.picks - 1)

    def _draft_room(self, sequence: Sequence, free: int) -> int:
        covered = (self.pool.blocks_for(sequence.known) + free) * self.pool.block_size
        return min(min(covered, sequence.most_positions) - sequence.known, self.budget.extra_picks)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.table)
        self.pool.release(sequence.source_table)
        sequence.computed, sequence.decoding = 0, False

    def _fail_if_over_pool(self, sequence: Sequence, positions: int) -> None:
        if not sequence.finished and self._blocks(sequence, positions) > self.pool.size:
            sequence.fail(
                f"cache.num_blocks is {self.pool.size}, too few for this row: raise it to"
                f" {self._blocks(sequence, sequence.most_positions)}, or free some memory if it is null.",
                retry=True,
            )

    def _lacks_block(self, sequence: Sequence) -> bool:
        return sequence.known > len(sequence.table.blocks) * self.pool.block_size

    def _decode_blocks(self, sequence: Sequence) -> int:
        return len(sequence.table.blocks) - self.pool.blocks_for(sequence.prompt_length)

    def _blocks(self, sequence: Sequence, positions: int) -> int:
        return self.pool.blocks_for(positions) + self.pool.blocks_for(len(sequence.source))
