"""How likely the target is to accept a guess, learned from its verdicts."""

from math import exp, log
from operator import mul

from .branch import Guess

_FIRST_WEIGHTS = (0.0, 1.0, 1.0, 0.0, 0.0)  # take the drafter at its word
_FIRST_RATE = 0.7
_FIRST_RATE_WEIGHT = 4  # in verdicts
_WINDOW = 200  # verdicts


class Acceptance:
    """One drafter's record, given that the guesses before were accepted: a mean, and an online logistic regression."""

    def __init__(self) -> None:
        self.verdicts = 0
        self.rate = _FIRST_RATE
        self._weights = list(_FIRST_WEIGHTS)

    def chance(self, guess: Guess, position: int, sampled: bool) -> float:
        return self._predict(_features(guess, position, sampled))

    def learn(self, guess: Guess, position: int, sampled: bool, accepted: bool) -> None:
        self.verdicts += 1
        weight = 1 / min(self.verdicts + _FIRST_RATE_WEIGHT, _WINDOW)
        self.rate += weight * (accepted - self.rate)
        features = _features(guess, position, sampled)
        step = 0.4 * weight**0.5 * (accepted - self._predict(features))
        self._weights = [old + step * feature for old, feature in zip(self._weights, features, strict=True)]

    def _predict(self, features: tuple[float, ...]) -> float:
        return 1 / (1 + exp(-max(sum(map(mul, self._weights, features)), -30)))


def _features(guess: Guess, position: int, sampled: bool) -> tuple[float, ...]:
    odds = (guess.confidence + 0.01) / (1.01 - guess.confidence)
    return 1.0, log(odds), guess.support, 1 / (1 + position), sampled
