"""Follows one generation through its thinking, and forces the closing marker at `sampling.reasoning_tokens`."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ....models.special_tokens import Thinking
from ...text.grammar_state import Grammar
from ...text.spelling import Speller
from ..model_info import ModelInfo


class _Phase(Enum):
    BEFORE = auto()  # the model may yet open its thinking
    THINKING = auto()
    CLOSED = auto()
    ANSWER = auto()  # the last token was the answer's


class _State(NamedTuple):
    phase: _Phase  # once the forced tokens are through
    forced: tuple[int, ...] = ()
    tail: str = ""  # the end of the text, where a marker may have begun
    spent: int = 0  # tokens of thinking


class ThinkingTracker:
    """A state machine over the output's tokens, which knows whether the model is thinking or answering.

    Markers such as `</think>` are found in the text, as a vocabulary may spell them in several tokens and several ways.
    If the answer is `constrained`, the output cannot end during the thinking, and a closing marker that the model has
    nearly written is finished for it, so that the answer starts on a token of its own.
    """

    def __init__(
        self, thinking: Thinking, cap: int | None, constrained: bool, ends: Collection[int], model_info: ModelInfo
    ) -> None:
        self.cap, self._constrained = cap, constrained
        self._markers = thinking
        self._tokenizer, self._spell = model_info.tokenizer, Speller(model_info.tokenizer)
        self._opening = self._encoded(thinking.opening)
        self._anything = np.full(-(-min(model_info.tokenizer.size, model_info.vocab_size) // 32), -1, np.int32)
        self._no_end = ~self._only(ends) if constrained else self._anything
        self._state = _State(_Phase.BEFORE)
        if thinking.opened:
            self._state = self._start_thinking()
        elif constrained and thinking.channels_after:  # no answer can come without a header
            self._state = self._start_thinking(self._opening)

    @property
    def undecided(self) -> bool:
        return self._state.phase is _Phase.BEFORE

    @property
    def over(self) -> bool:
        """Whether the thinking is over, with none of its closing marker left to force."""
        return self._state.phase in (_Phase.CLOSED, _Phase.ANSWER) and not self._state.forced

    def push(self, token: int) -> bool:
        """Move past a picked token, and say whether it belongs to the answer."""
        self._state = self._after(self._state, token)
        return self._state.phase is _Phase.ANSWER

    def masks(self, draft: Sequence[int], held: int, grammar: Grammar | None) -> np.ndarray | None:
        """As `Grammar.masks`, with `grammar` constraining only the answer. None if they would allow anything."""
        state, masks = self._state, []
        for done in range(len(draft) + 1):
            state = self._after(state, draft[done - 1]) if done else state
            if state.forced:
                masks.append(self._only(state.forced[:1]))
            elif state.phase is _Phase.THINKING:
                masks.append(self._no_end)
            elif grammar is None:
                masks.append(self._anything)
            elif state.phase is _Phase.BEFORE:  # the first token: it opens the thinking, or the answer
                return grammar.masks((), held) | self._only(self._opening[:1])
            else:
                return np.vstack([*masks, grammar.masks(draft[done:], held - done)])
        return None if all(mask is self._anything for mask in masks) else np.stack(masks)

    def _after(self, state: _State, token: int) -> _State:
        if state.forced:
            return state._replace(forced=state.forced[1:])
        if state.phase is _Phase.ANSWER:
            return state
        text = state.tail + self._spell(token).text
        if state.phase is _Phase.THINKING:
            return self._in_thinking(text, state.spent + 1)
        if state.phase is _Phase.CLOSED:
            return _State(_Phase.ANSWER) if self._constrained or text.strip() else state
        if self._constrained:
            return self._start_thinking(self._opening[1:]) if token == self._opening[0] else _State(_Phase.ANSWER)
        opening, text = self._markers.opening.strip(), text.lstrip()
        if text.startswith(opening):
            return self._start_thinking()
        return _State(_Phase.BEFORE, tail=text) if opening.startswith(text) else _State(_Phase.ANSWER)

    def _start_thinking(self, forced: tuple[int, ...] = ()) -> _State:
        """The state in which the thinking begins, once the `forced` tokens are through."""
        state = self._in_thinking("", 0)
        return state._replace(forced=forced + state.forced)

    def _in_thinking(self, text: str, spent: int) -> _State:
        closing, gap = self._markers.closing, self._markers.gap
        if closing in text:
            return self._closed(gap.removeprefix(text.partition(closing)[2]) if self._constrained else "")
        begun = next(size for size in reversed(range(len(closing))) if text.endswith(closing[:size]))
        if (self._constrained and begun == len(closing) - 1) or spent == self.cap:
            return self._closed((closing[begun:] if begun else self._markers.pause + closing) + gap)
        return _State(_Phase.THINKING, (), closing[:begun], spent)

    def _closed(self, forced: str) -> _State:
        return _State(_Phase.CLOSED, self._encoded(forced))

    def _encoded(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _only(self, tokens: Collection[int]) -> np.ndarray:
        mask = np.zeros(len(self._anything), np.uint32)
        for token in tokens:
            mask[token // 32 : token // 32 + 1] |= np.uint32(1 << token % 32)
        return mask.view(np.int32)
