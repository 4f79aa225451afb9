"""A model for the scheduler's tests: each cache slot holds a checksum of all that its keys would depend on."""

import numpy as np

from paddlewheel.ops import NO_TOKEN, Picks, Sampler
from paddlewheel.runner.engine.cache.blocks import BlockPool, block_hash
from paddlewheel.runner.engine.cache.states import StatePool
from paddlewheel.runner.engine.cache.windows import WindowPool
from paddlewheel.runner.engine.executor import StepOutput
from paddlewheel.runner.engine.requests.generation import Generation, Stopping
from paddlewheel.runner.engine.requests.scoring import Scoring
from paddlewheel.runner.engine.scheduler import Budget, Scheduler
from paddlewheel.runner.engine.sequence import Attachment, Prompt
from paddlewheel.runner.engine.statistics import Statistics

VOCABULARY = 101
END = 0
_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 30, 16_384)


def checksums(tokens, salt=0):
    return np.cumsum((np.array(tokens) + 1) * _WEIGHTS[: len(tokens)]) + salt


def salt_of(source):
    return 3 * int(checksums(source)[-1]) if len(source) else 0


def answer(prompt, max_tokens, source=(), ends=()):
    """What the model generates, worked out with no cache and no scheduler."""
    total, tokens = int(checksums(prompt, salt_of(source))[-1]), []
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in ends):
        tokens.append(total % VOCABULARY)
        total += (tokens[-1] + 1) * int(_WEIGHTS[len(prompt) + len(tokens) - 1])
    return tokens


def prompt_of(tokens, source):
    return Prompt(list(tokens), (Attachment(block_hash(source), source),) if source else ())


def generation(prompt, max_tokens, source=(), ends=()):
    sampler = Sampler(prompt_length=len(prompt))
    return Generation(prompt_of(prompt, source), sampler, Stopping(max_tokens, end_tokens=ends))


def scoring(prompt, continuation, source=()):
    return Scoring(prompt_of(prompt, source), continuation)


def as_seen(tokens, images):
    """The tokens, with a tile's pixels in place of its placeholders. A tile here has one pixel for each token."""
    tokens = list(tokens)
    for tile, start, end, _ in images.placements:
        tokens[start:end] = tile.pixels[..., 0].ravel().tolist()
    return tokens


def copy_blocks(cache, pairs):
    sources, targets = ([pair[side] for pair in pairs] for side in (0, 1))
    assert len(set(targets)) == len(targets) and set(targets).isdisjoint([0, *sources])
    cache[targets] = cache[sources]


class FakeGroups:
    """Windowed and recurrent layers. A state is the checksum of all that it has taken in."""

    def __init__(self, block_size, window, window_blocks, slots):
        self._size, self._window = block_size, window
        self._cache = np.full((window_blocks + 1, block_size), -1)
        self._states = np.array([0] + [-1] * slots)

    def copy(self, pairs):
        copy_blocks(self._cache, pairs)

    def run(self, spans, sums):
        if self._window:
            self._attend(spans, sums)
        if len(self._states) > 1:
            self._scan(spans, sums)

    def _attend(self, spans, sums):
        def slots(span, start):
            positions = np.arange(max(start, 0), span.end)
            return np.array(span.window_blocks)[positions // self._size], positions % self._size

        written = []
        for span, expected in zip(spans, sums, strict=True):
            blocks, offsets = slots(span, span.start)
            self._cache[blocks, offsets] = expected[span.start : span.end]
            written += set(blocks.tolist())
        assert len(written) == len(set(written)) and 0 not in written
        for span, expected in zip(spans, sums, strict=True):
            first = max(span.start + 1 - self._window, 0)
            assert np.array_equal(self._cache[slots(span, first)], expected[first : span.end])

    def _scan(self, spans, sums):
        written = [slot for span in spans for slot in (span.recurrence.state_to, span.recurrence.snapshot) if slot]
        assert len(written) == len(set(written))
        for span, expected in zip(spans, sums, strict=True):
            source, target, end, snapshot, snapshot_end = span.recurrence
            assert source == target or source not in written
            assert self._states[source] == (expected[span.start - 1] if span.start else 0)
            for slot, position in ((target, end), (snapshot, snapshot_end)):
                if slot:
                    assert span.start < position <= span.end
                    self._states[slot] = expected[position - 1]


class FakeEngine:
    """A scheduler and the model, which asserts that every slot is written by one span and read with its content."""

    def __init__(
        self, blocks, block_size=4, prefix=True, sequences=8, prompt_tokens=64, extra_picks=16,
        window=0, window_blocks=0, slots=0, retained=None, partial_hits=False, **budget
    ):  # fmt: skip
        windows = WindowPool(window_blocks, block_size, window, retained) if window else None
        states = StatePool(slots, block_size, retained) if slots else None
        self.pool = BlockPool(blocks, block_size, prefix, None, windows, states, partial_hits)
        self._groups = FakeGroups(block_size, window, window_blocks, slots)
        budget = Budget(sequences, prompt_tokens, extra_picks, **{"encoder_tokens": prompt_tokens} | budget)
        self.scheduler = Scheduler(self.pool, budget, Statistics())
        self._uncommitted = []  # plans that have run
        self.computed_tokens = 0
        self._cache = np.full((blocks + 1, block_size), -1)
        self._tile_store = np.full(budget.tile_tokens + 1, -1)

    def add(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def step(self, drafts=None):
        plan = self.scheduler.plan(drafts or {})
        self.finish(plan)
        return plan

    def finish(self, plan):
        self.commit(plan, self.execute(plan))

    def commit(self, plan, picks):
        """Then the pool audits itself, and each unfinished sequence checks its positions."""
        scheduler = self.scheduler
        scheduler.commit(plan, StepOutput(picks))
        self.pool.check(table for holder in (*scheduler.running, *scheduler.forks) for table in holder.tables)
        self._uncommitted = [it for it in self._uncommitted if it is not plan]
        ahead = {
            sequence: span.end - span.start
            for later in self._uncommitted
            for sequence, span in zip(later.sequences, later.spans, strict=True)
        }
        for sequence in (*scheduler.running, *scheduler.waiting, *scheduler.follow_ups, *dict(scheduler.preempted)):
            sequence.check(ahead.get(sequence, 0))

    def run(self):
        plans = []
        while self.scheduler.busy:
            plans.append(self.step())
        return plans

    def copy(self, plan):
        copy_blocks(self._cache, plan.copies)
        self._groups.copy(plan.window_copies)

    def execute(self, plan, before=None):
        assert plan.spans, "a step did nothing"
        self._uncommitted.append(plan)
        self.copy(plan)
        encoding = plan.encoder_spans
        self._write(encoding, [checksums(span.tokens) + salt_of(span.tokens) + 1 for span in encoding])
        texts = [[*span.tokens, before.tokens[span.fed]] if span.fed >= 0 else span.tokens for span in plan.spans]
        texts = [as_seen(text, it.images) for it, text in zip(plan.sequences, texts, strict=True)]
        self._splice(plan, texts)
        sums = [checksums(text, salt_of(it.encoder_tokens)) for it, text in zip(plan.sequences, texts, strict=True)]
        self._write(plan.spans, sums)
        self._groups.run(plan.spans, sums)
        tokens, given, candidates = [], [], []
        for sequence, span, expected in zip(plan.sequences, plan.spans, sums, strict=True):
            assert np.array_equal(self._read(span.blocks, span.end), expected[: span.end])
            if source := sequence.encoder_tokens:
                encoded = checksums(source) + salt_of(source) + 1
                assert np.array_equal(self._read(span.source_blocks, span.source_length), encoded)
            for row in range(span.end - span.picks, span.end):
                tokens.append(expected[row] % VOCABULARY)
                given.append(-span.tokens[row + 1] if row + 1 < len(span.tokens) else NO_TOKEN)
                candidates.append([-token for token in span.candidates] + [0] * (16 - len(span.candidates)))
        unused = np.zeros(len(tokens))
        return Picks(
            np.array(tokens, int), unused, np.array(given, float), unused, unused, unused, np.array(candidates)
        )

    def _splice(self, plan, texts):
        for tile, slots in plan.tiles:
            assert slots.all()
            self._tile_store[slots] = tile.pixels[..., 0].ravel()
        for span, text in zip(plan.spans, texts, strict=True):
            slots = span.gather_slots if len(span.gather_slots) else np.zeros(span.end - span.start, int)
            own = [*span.tokens, text[-1]][span.start : span.end]  # a fed token is not yet among them
            assert np.where(slots, self._tile_store[slots], own).tolist() == text[span.start : span.end]
            assert span.groups is None or span.groups.max() <= span.end

    def _write(self, spans, values):
        size, written = self.pool.block_size, []
        for span, value in zip(spans, values, strict=True):
            assert span.start < span.end
            positions = np.arange(span.start, span.end)
            self._cache[np.array(span.blocks)[positions // size], positions % size] = value[positions]
            written += span.blocks[span.start // size : -(-span.end // size)]
            self.computed_tokens += len(positions)
        assert len(written) == len(set(written)) and 0 not in written

    def _read(self, blocks, length):
        return self._cache[blocks].ravel()[:length]
