"""Decides which sequences get how many tokens and which blocks. It has no phases and no tensors.

A prefill, a chunk of one, a decode, a draft and the recomputation after a preemption are all "compute what is missing,
within the budget". A step may be planned while the one before it runs: steps run in order, so it can count on that
one's keys and picks. A pick is one position's logits and the token that is sampled from them.
"""

from collections import abc, deque
from dataclasses import dataclass, field

import numpy as np

from ...models.vision.tile import Tile
from ...ops import Span
from ..text.grammar_state import prepare_masks
from .cache.blocks import BlockPool
from .cache.forks import Fork, Forks
from .encoder import EncoderStage
from .executor import StepOutput
from .images import TileCache
from .sequence import Sequence
from .statistics import Statistics


@dataclass(frozen=True)
class Budget:
    """What one step may hold. Each running sequence may always have one pick, and one token if it is decoding."""

    sequences: int
    prompt_tokens: int  # tokens that are recomputed after a preemption count too
    extra_picks: int  # for scored tokens and drafts
    chunked: bool = True
    block_ratio: float = 1.0  # the share of the pool up to which new sequences are admitted
    encoder_tokens: int = 0
    tile_tokens: int = 0  # of the image tiles that the cache holds, and so the most that a step reads
    uncut_tokens: int = 0  # of the largest tile that a chunk must not cut, and may exceed `prompt_tokens` for


@dataclass
class StepPlan:
    """One step. `spans[i]` belongs to `sequences[i]`."""

    sequences: list[Sequence] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    encoder_spans: list[Span] = field(default_factory=list)  # they run first
    tiles: list[tuple[Tile, np.ndarray]] = field(default_factory=list)  # these too, each into its slots
    copies: list[tuple[int, int]] = field(default_factory=list)  # of blocks, before that: each a source and a target
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    prompt_tokens: int = 0
    extra_picks: int = 0
    picks: int = 0

    def add(self, sequence: Sequence, span: Span) -> None:
        self.sequences.append(sequence)
        self.spans.append(span)
        sequence.planned, sequence.last_pick = span.end, self.picks + span.picks - 1
        self.picks += span.picks
        self.extra_picks += max(0, span.picks - 1)


def _held_origin(sequence: Sequence) -> Fork | None:
    return next((fork for fork in sequence.origins if fork.tables), None)


class Scheduler:
    """A sequence is waiting, running or preempted. Each step is one call of `plan`, and later one of `commit`."""

    def __init__(self, pool: BlockPool, budget: Budget, statistics: Statistics) -> None:
        self.pool = pool
        self.budget = budget
        self.statistics = statistics
        self.waiting: deque[Sequence] = deque()
        self.follow_ups: deque[Sequence] = deque()  # they wait too, but go first, since their requests hold blocks
        self.running: list[Sequence] = []
        self.preempted: list[tuple[Sequence, int]] = []  # a stack, with the free blocks that each one waits for
        self.forks = Forks(pool)
        self._encoder = EncoderStage(pool, budget.encoder_tokens)
        self._tiles = TileCache(budget.tile_tokens)
        self._arrivals = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.follow_ups or self.preempted)

    def add(self, sequence: Sequence, follows_up: bool = False) -> None:
        """Queue a sequence, or fail it if the pool can never hold it."""
        self._fail_if_over_pool(sequence, sequence.min_positions())
        if sequence.finished:
            sequence.leave_origin()
            return
        sequence.may_outgrow_pool = self._blocks_for(sequence, sequence.max_positions) > self.pool.size
        sequence.arrival = self._arrivals = self._arrivals + 1
        (self.follow_ups if follows_up else self.waiting).append(sequence)
        if not _held_origin(sequence):
            self.pool.expect(sequence.table, sequence.tokens, sequence.first_logit_position)

    def ready(self) -> list[Sequence]:
        """The sequences that can decode a token: one that is known, or one that the running step is picking."""
        return [it for it in self.running if it.decoding and (it.planned < it.run_ahead_limit or it.planned < it.known)]

    def draft_limits(self) -> dict[Sequence, int]:
        """The sequences that can take a draft, each with the most draft tokens that there is room for."""
        ready = self.ready()
        spare = max(0, self.pool.spare - len(self._needing_a_block(ready)))
        return {sequence: self._draft_limit(sequence, spare) for sequence in ready}

    def may_plan_ahead(self) -> bool:
        """Whether to plan the next step before the running one, which has no drafts, is committed.

        Not if that would preempt. Nor if some sequences must wait for their picks and the others do not fill a step:
        two small steps read the weights twice, which costs more than the wait for Python.
        """
        pool, ready = self.pool, self.ready()
        if pool.spare < len(ready) and pool.spare < len(self._needing_a_block(ready)):
            return False
        if len(ready) == len(self.running) or not any(
            not sequence.run_ahead_limit and sequence.decoding and sequence.planned == sequence.known
            for sequence in self.running
        ):
            return True
        admissible = 0
        if self.waiting and not self.preempted:
            admissible = (pool.free - self._watermark()) // self._blocks_for(self.waiting[0], self.waiting[0].known)
        return len(ready) + len(self.follow_ups) + min(admissible, len(self.waiting)) >= self.budget.sequences

    def plan(self, drafts: abc.Mapping[Sequence, abc.Sequence[int]]) -> StepPlan:
        """The next step. It may be empty, if the one before is not yet committed."""
        plan = StepPlan()
        decoding = self._grow_or_preempt(plan)
        prefilling = [it for it in self.running if not it.decoding and it.planned < it.known]
        # Prompts go strictly one after another, so each finds in the cache all that it shares with those before it.
        all_prefilled = all(self._prefill(sequence, plan) for sequence in prefilling)
        decoding = self._fit_in_batch(decoding, plan)
        if all_prefilled:
            self._admit_while_room(plan, self.budget.sequences - len(decoding))
        if masked := [wanted for it in decoding if it.grammar and (wanted := it.mask_request(drafts.get(it, ())))]:
            prepare_masks(masked)
        for sequence in decoding:  # last, so that drafts get only the blocks that nobody else wants
            if sequence.planned == sequence.known:
                plan.sequences.append(sequence)
                plan.spans.append(sequence.run_ahead(plan.picks))
                plan.picks += 1
            elif draft := drafts.get(sequence):
                plan.add(sequence, self._span_with_draft(sequence, draft, plan))
            else:
                plan.add(sequence, sequence.span(sequence.known))
        self.pool.seal((it.table, span, it.known) for it, span in zip(plan.sequences, plan.spans, strict=True))
        plan.tiles = self._tiles.end_step()
        self.statistics.encoded_image_tokens += sum([tile.tokens for tile, _ in plan.tiles])
        plan.copies = self.pool.take_copies()
        plan.window_copies = self.pool.windows.take_copies() if self.pool.windows else []
        self.statistics.computed_tokens += sum([span.end - span.start for span in plan.spans + plan.encoder_spans])
        return plan

    def commit(self, plan: StepPlan, output: StepOutput) -> list[Sequence]:
        """Hand out the picks, take back the blocks of rejected drafts, and return the sequences that have finished."""
        pool, statistics, size = self.pool, self.statistics, self.pool.block_size
        finished: list[Sequence] = []
        end = plain_tokens = 0
        picked = output.picks.tokens.tolist()
        for sequence, span in zip(plan.sequences, plan.spans, strict=True):
            first, end, known = end, end + span.picks, sequence.known
            if sequence.finished:  # in the step before, after this one was planned
                continue
            is_plain = sequence.plain and end - first == 1 and known < sequence.max_positions
            is_plain = is_plain and picked[first] not in sequence.stop_tokens
            if is_plain and (sequence.grammar is None or sequence.grammar.goes_on_with(picked[first])):
                sequence.tokens.append(picked[first])  # nearly every token of a job, so it is spared `advance`
                computed = sequence.first_logit_position = known
                sequence.known, plain_tokens = known + 1, plain_tokens + 1
            else:
                gained = sequence.advance(span, output, first)
                statistics.generated_tokens += gained
                statistics.generating_steps += gained > 0
                computed = sequence.first_logit_position
                if computed < span.end:  # the rest of the span was a rejected draft
                    pool.resize(sequence.table, computed)
                    sequence.planned = computed
                else:
                    computed = span.end
            if computed // size > sequence.table.published:
                pool.publish(sequence.table, sequence.tokens, computed)
            if sequence.may_outgrow_pool:
                self._fail_if_over_pool(sequence, sequence.known)
            if sequence.finished:
                if sequence.fork and not sequence.error:
                    self.forks.hold(sequence.fork, sequence.tables, sequence.table.resumes_at(computed))
                else:
                    self._release(sequence)
                finished.append(sequence)
        if finished:
            self.running = [sequence for sequence in self.running if not sequence.finished]
        statistics.generated_tokens += plain_tokens
        statistics.generating_steps += plain_tokens
        statistics.steps += 1
        return finished

    # Decoding

    def _needing_a_block(self, ready: list[Sequence]) -> list[Sequence]:
        size = self.pool.block_size
        return [it for it in ready if not it.planned % size and it.planned == len(it.table.blocks) * size]

    def _grow_or_preempt(self, plan: StepPlan) -> list[Sequence]:
        """Give a block to each ready sequence that needs one, preempting while too few are free. Returns the ready."""
        ready = self.ready()
        growing = dict.fromkeys(self._needing_a_block(ready))
        while len(growing) > self.pool.spare and self.forks.drop_one():
            pass
        if len(growing) > self.pool.spare:
            victims = sorted(self.running, key=lambda sequence: (self._output_blocks(sequence), sequence.arrival))
            # The only one left always finds its block, since one that outgrows the pool has failed by now.
            while len(growing) > self.pool.spare:
                victim = victims.pop()
                growing.pop(victim, None)
                self._preempt(victim)
                plan.preempted.append(victim)
            self.running = [sequence for sequence in self.running if sequence.table.blocks]
            ready = self.ready()
        for sequence in growing:
            self.pool.extend(sequence.table, sequence.planned + 1)
        return ready

    def _preempt(self, sequence: Sequence) -> None:
        held = sum(len(table.blocks) for table in sequence.tables)
        most = min(self._blocks_for(sequence, sequence.max_positions), self.pool.size)
        self._release(sequence)
        self.preempted.append((sequence, min(held + 1, most)))
        self.statistics.preemptions += 1

    def _fit_in_batch(self, decoding: list[Sequence], plan: StepPlan) -> list[Sequence]:
        """The decoding sequences that the batch has room for. The others wait for a later step.

        With recurrent state, accepted draft tokens are computed again in a sequence's next span. Those of the waiting
        sequences are charged to this step's drafts, so that they cannot pile up beyond what one step holds.
        """
        room = self.budget.sequences - len(plan.spans)
        plan.extra_picks += sum(it.planned - it.table.resumes_at(it.planned) for it in decoding[room:])
        return decoding[:room]

    def _span_with_draft(self, sequence: Sequence, draft: abc.Sequence[int], plan: StepPlan) -> Span:
        limit = min(self._draft_limit(sequence, self.pool.spare), self._picks_left(plan))
        span = sequence.span(sequence.known, draft[:limit])
        self.pool.extend(sequence.table, span.end)
        return span

    def _draft_limit(self, sequence: Sequence, free_blocks: int) -> int:
        covered = (self.pool.blocks_for(sequence.known) + free_blocks) * self.pool.block_size
        return min(min(covered, sequence.max_positions) - sequence.known, self.budget.extra_picks)

    # Admission and prefill

    def _admit_while_room(self, plan: StepPlan, room: int) -> None:
        """Start sequences, for as many spans as there is `room`.

        A sequence that would find more in the cache one step later keeps its room, and its turn. A prompt takes room
        for all of its branches, so that no more prompts hold blocks than the batch can go on from.
        """
        deferred: list[tuple[deque[Sequence], Sequence]] = []
        room -= len(plan.spans)
        while room > 0:
            queue = self.follow_ups or self.waiting
            if queue and not self.preempted and self._should_wait(queue[0]):
                deferred.append((queue, sequence := queue.popleft()))
            elif (started := self._admit_next(queue, plan)) and self._prefill(started, plan):
                sequence = started
            else:
                break
            branches = sequence.fork.branches if sequence.fork and queue is self.waiting else 0
            room -= max(branches, 1)
        for queue, sequence in reversed(deferred):
            queue.appendleft(sequence)

    def _should_wait(self, sequence: Sequence) -> bool:
        table, limit = sequence.table, sequence.first_logit_position
        return not _held_origin(sequence) and self.pool.should_wait(table, sequence.tokens, limit)

    def _admit_next(self, queue: deque[Sequence], plan: StepPlan) -> Sequence | None:
        """Start the sequence that was preempted last, or else the first in the queue, if there is room.

        Forks give way if nothing else is running, so that whatever fits the pool alone does start.
        """
        if plan.prompt_tokens >= self.budget.prompt_tokens or not (self.preempted or queue):
            return None
        sequence, wanted = self.preempted[-1] if self.preempted else (queue[0], 0)
        keep_free = 0 if self.preempted else self._watermark()
        while not (self.pool.free >= wanted and self._allocate(sequence, plan, keep_free)):
            if self.running or not self.forks.drop_one():
                return None
        sequence.leave_origin()
        self.running.append(sequence)
        return self.preempted.pop()[0] if self.preempted else queue.popleft()

    def _watermark(self) -> int:
        """The blocks that admission leaves free, for the running sequences to grow into."""
        return self.pool.size - int(self.budget.block_ratio * self.pool.size) if self.running else 0

    def _allocate(self, sequence: Sequence, plan: StepPlan, keep_free: int) -> bool:
        """Start it from a fork if one is held, or else from the prefix cache.

        Minor forks make room for a branch while the batch is under half full. Beyond that they save more than it gains.
        """
        while fork := _held_origin(sequence):
            if not self._fits_step(sequence, position := fork.tables[0].frozen_at, plan):
                return False
            if self.forks.branch(fork, sequence.tables, sequence.known, whole=not self.budget.chunked):
                sequence.planned = sequence.cached_tokens = position
                return True
            if 2 * len(self.running) >= self.budget.sequences or not self.forks.drop_one(only_minor=True):
                return False
        return self._start(sequence, plan, keep_free)

    def _fits_step(self, sequence: Sequence, cached: int, plan: StepPlan) -> bool:
        """Without chunked prefill, a prompt that would exceed the budget waits for a step of its own."""
        total = plan.prompt_tokens + sequence.known - cached
        return self.budget.chunked or not plan.prompt_tokens or total <= self.budget.prompt_tokens

    def _start(self, sequence: Sequence, plan: StepPlan, keep_free: int) -> bool:
        """Allocate blocks for all of its known tokens, if the step has room for it and `keep_free` blocks remain."""
        pool, whole = self.pool, not self.budget.chunked
        hits = pool.match(sequence.table, sequence.tokens, sequence.first_logit_position)
        cached = len(hits) * pool.block_size
        if not self._fits_step(sequence, cached, plan):
            return False
        if sequence.attachments:
            free_blocks = pool.free - keep_free - pool.cost(hits, sequence.known)
            if not self._encoder.reserve(sequence, plan.encoder_spans, free_blocks):
                return False
        if not pool.allocate(sequence.table, hits, sequence.known, keep_free=keep_free, whole=whole):
            for table in sequence.attachment_tables:
                pool.release(table)
            return False
        cached += pool.copy_partial_hit(sequence.table, sequence.tokens, sequence.first_logit_position)
        sequence.planned = cached
        if sequence.attachments:  # these are then the request's prompt
            cached = self._encoder.plan(sequence, plan.encoder_spans)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        return True

    def _prefill(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Plan as many of its missing tokens as the budget and the pool allow. True if that is all of them."""
        budget, start = self.budget, sequence.planned
        end = min(sequence.known, max(start, sequence.first_logit_position) + 1 + self._picks_left(plan))
        if budget.chunked:
            end = min(end, start + max(1, budget.prompt_tokens - plan.prompt_tokens))
        if images := sequence.images:
            if (end := self._tiles.reach(images, start, images.uncut(end)[1])) == start:
                return False  # other prompts' tiles fill the cache, for this step only
            end = max(start, images.uncut(self.pool.reach(sequence.table, end))[0])
        if end > start:
            end = self.pool.prefill(sequence.table, sequence.tokens, end, sequence.known, whole=not budget.chunked)
        if end == start:  # no sliding-window block is free. Unless a fork gives some up, a sequence must end first
            return self.forks.drop_one() and self._prefill(sequence, plan)
        plan.prompt_tokens += end - start
        plan.add(sequence, sequence.span(end))
        if images:
            self._tiles.claim(images, plan.spans[-1])
        sequence.decoding = sequence.known == end < sequence.max_positions
        return end == sequence.known

    # Accounting

    def _picks_left(self, plan: StepPlan) -> int:
        return max(0, self.budget.extra_picks - plan.extra_picks)

    def _release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            self.pool.release(table)
        sequence.rewind()

    def _fail_if_over_pool(self, sequence: Sequence, positions: int) -> None:
        if not sequence.finished and self._blocks_for(sequence, positions) > self.pool.size:
            has_states = bool(self.pool.group_sizes[1])
            sequence.fail(
                f"cache.num_blocks is {self.pool.size}, too few for this row: raise it to"
                f" {self._blocks_for(sequence, sequence.max_positions)}, or free some memory if it is null."
                + (" Fewer states, by a lower scheduler.max_batch_size, leave more." if has_states else ""),
                retry=True,
            )

    def _output_blocks(self, sequence: Sequence) -> int:
        return len(sequence.table.blocks) - self.pool.blocks_for(sequence.prompt_length)

    def _blocks_for(self, sequence: Sequence, positions: int) -> int:
        """The blocks that it takes to hold that many positions of the sequence, and its attachments."""
        return sum(map(self.pool.blocks_for, [positions, *(len(it.tokens) for it in sequence.attachments)]))
