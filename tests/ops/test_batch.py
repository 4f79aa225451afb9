"""A batch that remembers its sequences holds what the definition of each record says, whatever happened to them."""

import random

import numpy as np

from paddlewheel.ops import NO_TOKEN, Batch, Capacity, Sampler, Seat, Span
from paddlewheel.ops.sampling import position_key

LENGTH, SIZE = 700, 16


class Text:
    def __init__(self, rng):
        self.tokens, self.blocks, self.seat, self.end = [], [], Seat(), 0
        held = tuple(rng.sample(range(50), rng.choice([0, 3])))
        penalty, temperature = rng.choice([0, 0.5]), rng.choice([0, 0.7])
        self.sampler = Sampler(
            temperature, presence_penalty=penalty, key=rng.getrandbits(64), held_tokens=held, held_until=90
        )

    def span(self, rng):
        """It may first take back some tokens and their blocks, as after a rejected draft."""
        start = max(self.end - rng.choice([0, 0, 0, 1, 20]), 0)
        self.end = end = min(start + rng.choice([1, 1, 1, 5, 120]), LENGTH)
        self.tokens[start:] = rng.choices(range(50), k=end - start + rng.randrange(2))
        del self.blocks[-(-start // SIZE) :]
        self.blocks += rng.choices(range(1, 999), k=-(-end // SIZE) - len(self.blocks))
        picks = min(rng.choice([0, 1, 1, 3]), end - start)
        masks = np.array([rng.choices(range(99), k=2) for _ in range(picks)]) if picks and rng.random() < 0.2 else None
        return Span(self.tokens, start, end, self.blocks, picks, self.sampler, masks, seat=self.seat)


def check(batch, spans):
    def stored(offset, length):
        return batch.used[batch.offsets["heap"] :][offset : offset + length].tolist()

    tokens, picks = iter(enumerate(batch.tokens)), iter(batch.picks)
    for number, (span, record) in enumerate(zip(spans, batch.spans, strict=False)):
        assert (record["start"], record["end"]) == (span.start, span.end)
        assert stored(record["table"], len(span.blocks)) == span.blocks
        for position, (row, token) in zip(range(span.start, span.end), tokens, strict=False):
            slot = span.blocks[position // SIZE] * SIZE + position % SIZE
            assert token.tolist()[:6] == (span.tokens[position], position, slot, number, slot, 0)
            assert row == record["first"] + position - span.start
            if (nth := position - span.end + span.picks) < 0:
                continue
            pick, sampler, after = next(picks), span.sampler, position + 1
            assert (pick["row"], pick["given"]) == (row, [*span.tokens, NO_TOKEN][after])
            assert stored(pick["history"], pick["history_length"]) == span.tokens[: after * sampler.penalizes]
            assert stored(pick["held"], pick["held_length"]) == list(sampler.held_tokens) * (after < 90)
            assert pick["mask"] < 0 if span.masks is None else stored(pick["mask"], 2) == span.masks[nth].tolist()
            key = int(pick["key_high"]) << 32 | int(pick["key_low"])
            assert not sampler.temperature or key == position_key(sampler.key, after)
    assert batch.count("picks") == sum(span.picks for span in spans)


def test_records_follow_sequences_that_grow_take_back_pause_leave_and_run_ahead():
    rng, batch = random.Random(0), Batch(Capacity(4 * 120, 4, 12, LENGTH, SIZE, 50))
    texts = [Text(rng) for _ in range(6)]
    for _ in range(400):
        texts = [Text(rng) if text.end == LENGTH or rng.random() < 0.02 else text for text in texts]
        spans = [text.span(rng) for text in rng.sample(texts, rng.randint(0, 4))]
        unknown = [span for span in spans if span.picks == span.end - span.start == len(span.tokens) - span.start == 1]
        unknown = [span for span in unknown if span.masks is None]
        picked = [span.tokens.pop() for span in unknown]
        for row, span in enumerate(unknown):
            span.fed = row
        batch.fill(spans)
        batch.feed(np.array(picked, np.int32))
        for span, token in zip(unknown, picked, strict=True):
            span.tokens.append(token)
        check(batch, spans)
