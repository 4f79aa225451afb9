"""The most frequent successor of each token, in bounded memory."""

from collections.abc import Sequence
from itertools import pairwise

from .automaton import Continuation


class Bigrams:
    """Counts pairs of tokens. Once it holds `most_pairs` beyond each token's favourite, it forgets those."""

    def __init__(self, most_pairs: int = 1 << 18) -> None:
        self._most_pairs = most_pairs
        self._counts: dict[tuple[int, int], int] = {}
        self._totals: dict[int, int] = {}
        self._favourites: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._counts)

    def learn(self, tokens: Sequence[int]) -> None:
        counts, totals, favourites = self._counts, self._totals, self._favourites
        for pair in pairwise(tokens):
            first, second = pair
            counts[pair] = count = counts.get(pair, 0) + 1
            totals[first] = totals.get(first, 0) + 1
            if count >= counts[first, favourites.setdefault(first, second)]:
                favourites[first] = second
        if len(counts) > len(favourites) + self._most_pairs:
            # Halved, so that a newcomer can overtake a favourite of the past.
            self._counts = {pair: (counts[pair] + 1) // 2 for pair in favourites.items()}
            self._totals = {first: (total + 1) // 2 for first, total in totals.items()}

    def continuation(self, token: int) -> Continuation | None:
        if (favourite := self._favourites.get(token)) is None:
            return None
        return Continuation(favourite, self._counts[token, favourite], self._totals[token], 1)
