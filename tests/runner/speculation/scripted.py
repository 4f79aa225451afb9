"""Stand-ins for texts, drafters and the target, with a clock that only they move."""

from dataclasses import dataclass, field

from paddlewheel.ops import Sampler
from paddlewheel.runner.engine.drafting import Verdict
from paddlewheel.runner.speculation.branch import Branch, common_prefix
from paddlewheel.runner.speculation.costs import CostCurve
from paddlewheel.runner.speculation.draft_model import Opinion


@dataclass(eq=False)
class Row:
    """A text whose output is known beforehand."""

    tokens: list[int]
    output: list[int] = field(default_factory=list)
    source: list[int] = field(default_factory=list)

    def __post_init__(self):
        self.sampler = Sampler(prompt_length=len(self.tokens))
        self.whole = self.tokens + self.output

    @property
    def remaining(self):
        return len(self.whole) - len(self.tokens)


def proposal(ngrams, text, count, guessed=()):
    """The first tokens that an n-gram drafter offers."""
    guesses = ngrams.guesses(Branch(text, count, list(guessed)))
    return [guess.token for _, guess in zip(range(count), guesses, strict=False)]


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class TimedModel:
    """A draft model that takes `cost(rows)` seconds. `pick(text, position)` gives its token and its probability."""

    def __init__(self, clock, cost, pick, name="model"):
        self.name, self.costs, self.calls, self.rows = name, CostCurve(), 0, 0
        self._clock, self._cost, self._pick, self._computed = clock, cost, pick, {}
        for rows in (1, 1, 48, 48):
            self.costs.record(rows, cost(rows))

    def backlog(self, text):
        return max(len(text.tokens) - len(self._computed.get(text, ())), 1)

    def review(self, starts):
        opinions, rows = [], 0
        for branch, start in starts.items():
            text, tokens = branch.text, branch.text.tokens + branch.tokens
            first = len(text.tokens) + start
            rows += len(tokens) - min(common_prefix(self._computed.get(text, ()), tokens), first - 1)
            self._computed[text] = tokens
            opinions.append([self.opinion(text, tokens, position) for position in range(first, len(tokens) + 1)])
        self._clock.now += self._cost(rows)
        self.costs.record(rows, self._cost(rows))
        self.calls, self.rows = self.calls + 1, self.rows + rows
        return opinions

    def opinion(self, text, tokens, position):
        token, probability = self._pick(text, position)
        return Opinion(token, probability, probability if tokens[position : position + 1] == [token] else 0.0)

    def release(self, text):
        self._computed.pop(text, None)


def simulate(drafter, clock, cost, rows, batch, recurrent=False):
    """Run a job whose target takes `cost(rows)` seconds a step. Returns its time and each step's draft lengths."""
    waiting, running, lengths, began = rows[::-1], [], [], clock.now
    repeated = 0
    while waiting or running:
        limits = [text.remaining - 1 for text in running]
        drafts = [draft.tokens for draft in drafter.propose(running, limits)] if drafter else [[]] * len(running)
        arrivals = [waiting.pop() for _ in range(min(batch - len(running), len(waiting)))]
        size = repeated + sum(len(text.tokens) for text in arrivals) + sum(len(draft) + 1 for draft in drafts)
        verdicts = []
        for text, draft in zip(running + arrivals, drafts + [[]] * len(arrivals), strict=True):
            accepted = common_prefix(draft, text.whole[len(text.tokens) :])
            text.tokens = text.whole[: len(text.tokens) + accepted + 1]
            verdicts.append(Verdict(text, len(draft), accepted, accepted if recurrent and text.remaining else 0))
        repeated = sum(verdict.repeated for verdict in verdicts)
        seconds = cost(size)
        clock.now += seconds
        lengths.append([len(draft) for draft in drafts])
        if drafter:
            drafter.observe(verdicts[: len(running)], size, seconds)
            for text in running + arrivals:
                if not text.remaining:
                    drafter.release(text, True)
        running = [text for text in running + arrivals if text.remaining]
    return clock.now - began, lengths
