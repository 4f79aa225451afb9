"""One sequence's place in a grammar, and the masks of a whole batch, which are computed on every core."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher


class MaskThreads:
    """Computes masks of one width on `count` threads, which start with the first mask."""

    def __init__(self, count: int, words: int) -> None:
        self.count, self.words = count, words

    def fill(self, masks: np.ndarray, rows: list[tuple[LLMatcher, int]]) -> None:
        """Write each matcher's next mask to its row. Each thread takes a run of consecutive matchers."""
        self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks.strides[0], len(masks))

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self.count)


class Grammar:
    """One sequence's state in a grammar.

    Copies of a matcher share one lexer, which breaks for all of them when any reaches a limit on its work, even over
    a draft. So after an error a sequence tries again alone, on a matcher from `recompile` and without drafts.
    """

    def __init__(
        self, start: LLMatcher, threads: MaskThreads, end_tokens: Collection[int], recompile: Callable[[], LLMatcher]
    ) -> None:
        self._threads, self._recompile = threads, recompile
        self._alone = False
        self._matcher, self._lexer = start.deep_copy(), id(start)
        self._end_tokens = end_tokens
        self._end_bits = [(token // 32, 1 << token % 32) for token in end_tokens if token // 32 < threads.words]
        self._tokens: list[int] = []
        self._prepared: np.ndarray | None = None

    def masks(self, draft: Sequence[int], held: int) -> np.ndarray:
        """A bitmask for the next token, and one after each draft token for as long as the draft is legal.

        The first `held` masks allow an end token only where nothing else may follow. After `prepare_masks`, the draft
        may be shorter than it was there, but no different.
        """
        if self._prepared is None:
            prepare_masks([MaskRequest(self, draft, held)])
        masks, self._prepared = self._prepared, None
        assert masks is not None
        return masks[: len(draft) + 1]

    def push(self, token: int) -> bool:
        """Move past a picked token, and say whether it ended a complete text. Raises ValueError on a dead end."""
        if self._alone:
            self._matcher.compute_bitmask()  # a mask renews its allowance of work, and a draft had none here
        if token in self._end_tokens and not self._matcher.is_error() and self._matcher.is_accepting():
            return True
        self._matcher.consume_token(token)
        if self._matcher.is_error():
            if self._alone:
                raise ValueError(f"the grammar cannot go on ({reason(self._matcher)}): simplify the schema or regex.")
            self._go_alone()
            return self.push(token)
        self._tokens.append(token)
        return False

    def goes_on_with(self, token: int) -> bool:
        """A short way past a picked token that neither ends nor breaks anything. If it is False, call `push`."""
        if self._alone or token in self._end_tokens or not self._matcher.consume_token(token):
            return False
        self._tokens.append(token)
        return True

    def _go_alone(self) -> None:
        """Change to a matcher that shares nothing, and bring it to where the sequence is."""
        self._matcher, self._alone = self._recompile(), True
        for token in self._tokens:
            self._matcher.compute_bitmask()
            self._matcher.consume_token(token)

    def _allow_ending(self, words: memoryview, first: int, held: bool) -> None:
        """Set the end tokens' bits in the mask at word `first`. If `held`, they are set only if no other bit is."""
        if held:
            for word, bit in self._end_bits:
                words[first + word] &= ~bit
            if np.asarray(words[first : first + self._threads.words]).any():
                return
        for word, bit in self._end_bits:
            words[first + word] |= bit

    def _takes(self, token: int) -> bool:
        """Move past a draft's token, if it is legal."""
        return not self._alone and token not in self._end_tokens and bool(self._matcher.try_consume_tokens([token]))


class MaskRequest(NamedTuple):
    """The arguments of a coming call of `Grammar.masks`."""

    grammar: Grammar
    draft: Sequence[int]
    held: int


def prepare_masks(requests: Sequence[MaskRequest]) -> None:
    """Compute the masks of many sequences together, a draft position at a time. Each grammar keeps its own."""
    requests = sorted(requests, key=attrgetter("grammar._lexer"))  # a lexer serves one thread at a time
    threads = requests[0].grammar._threads
    *firsts, rows = accumulate((len(request.draft) + 1 for request in requests), initial=0)
    masks = np.empty((rows, threads.words), np.int32)
    words = masks.data.cast("B").cast("I")
    live, legal, broken = list(zip(requests, firsts, strict=True)), 0, []
    while live:
        threads.fill(masks, [(request.grammar._matcher, first + legal) for request, first in live])
        going_on = []
        for request, first in live:
            grammar, draft, held = request
            matcher = grammar._matcher
            if matcher.is_accepting():
                grammar._allow_ending(words, (first + legal) * threads.words, held > legal)
            if legal < len(draft) and grammar._takes(draft[legal]):
                going_on.append((request, first))
                continue
            if legal:
                matcher.rollback(legal)
            grammar._prepared = masks[first : first + legal + 1]
            if matcher.is_error() and not grammar._alone:
                broken.append(request)
        live, legal = going_on, legal + 1
    for request in broken:
        request.grammar._go_alone()
        prepare_masks([request])


def reason(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]
