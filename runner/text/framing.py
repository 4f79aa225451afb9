"""Puts an embedding model's text, or a cross-encoder's two, between the special tokens and within a length limit.

Only as much of a long text is tokenized as can matter, so its size does not decide the memory that it takes.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 16  # a text that is longer than this allows is tried in part first
_LONGEST_TOKEN = 256  # characters. A tokenizer that takes more for a token drops spaces, or gives up on long words
_LONG_RUN = re.compile(r"(?<!\s)(\s{1000})\s+|(?<![^\W_])([^\W_]{1000})[^\W_]+", re.ASCII)
_PIECE = 1 << 16  # characters that are tokenized at a time, to count a whole text's tokens


class Framed(NamedTuple):
    tokens: list[int]
    cut: bool  # whether tokens had to go to meet the limit
    first_part: int = 0  # of a pair: the tokens that have the first token type


class Framer:
    """Adds the special tokens, and truncates as sentence-transformers does: from a text's end, and never those."""

    def __init__(self, tokenizer: Tokenizer, length: int, pairs: bool, lower_case: bool) -> None:
        self._tokenizer, self._length, self._lower_case = tokenizer, length, lower_case
        ids, type_ids, own = tokenizer.sample_frame(pairs)
        half, seconds = len(own) // 2, sum(type_ids)
        start, end = tokenizer.extra_start, tokenizer.extra_end
        self._start, self._end = start + ids[: own[0]], ids[own[-1] + 1 :] + end
        self._middle = end + ids[own[half - 1] + 1 : own[half]] + start if pairs else []
        self._second_specials = seconds - half + len(start + end) if seconds else None  # with the second token type
        self.room = length - len(self._start + self._middle + self._end)
        self._enough = 2 * length + 64  # so far past the limit, a cut through a word changes no token before it

    def text(self, parts: Sequence[str], render: Callable[[Sequence[str]], str]) -> Framed:
        """Frame `render(parts)`. If it is too long, the longest part loses its end, and what follows that stays."""
        text = render(parts)
        own = self._own_tokens(text)
        if cut := len(own) > self.room:
            own = self._with_longest_cut(parts, render, text) or own[: self.room]
        return Framed(self._start + own + self._end, cut)

    def pair(self, query: str, document: str) -> Framed:
        """Frame a cross-encoder's two texts. The longer is cut first, and if both must be, it keeps the odd token."""
        first, second = self._first_tokens(query), self._first_tokens(document)
        lengths = len(first), len(second)
        if min(lengths) >= self._enough:
            lengths = self._count(query), self._count(document)
        shorter = min(*lengths, self.room // 2)
        kept = (self.room - shorter, shorter) if lengths[0] > lengths[1] else (shorter, self.room - shorter)
        first, second = first[: kept[0]], second[: kept[1]]
        tokens = self._start + first + self._middle + second + self._end
        second_part = 0 if self._second_specials is None else len(second) + self._second_specials
        return Framed(tokens, sum(lengths) > self.room, len(tokens) - second_part)

    def templated(self, parts: Sequence[str], render: Callable[[Sequence[str]], str]) -> Framed:
        """The tokens of a chat template, which brings its own special ones. The longest parts lose their ends first."""
        if len(whole := self._first_tokens(render(parts))) <= self._length:
            return Framed(whole, False)

        def tokens(kept: int) -> list[int]:
            return self._first_tokens(render([part[:kept] for part in parts]))

        most = min(max(map(len, parts)), self._length * _LONGEST_TOKEN)
        too_many = bisect_left(range(most), True, key=lambda kept: len(tokens(kept)) > self._length)
        if too_many < 2:
            raise ValueError(f"the model's own prompt alone fills {self._length} tokens: raise model.max_length")
        return Framed(tokens(too_many - 1), True)

    def ids(self, tokens: list[int], end_tokens: Collection[int]) -> Framed:
        """A row's own token ids, which gain no special token. If cut, they keep their closing ones, for pooling."""
        if len(tokens) <= self._length:
            return Framed(tokens, False)
        is_framed = self._end and tokens[-len(self._end) :] == self._end
        end = self._end if is_framed else tokens[-1:] if tokens[-1] in end_tokens else []
        return Framed(tokens[: self._length - len(end)] + end, True)

    def opening(self, prompt: str) -> int:
        """How many tokens a prompt takes at the start of a framed text, the special ones included."""
        return len(self._start + self._own_tokens(prompt))

    def _with_longest_cut(
        self, parts: Sequence[str], render: Callable[[Sequence[str]], str], text: str
    ) -> list[int] | None:
        """The tokens with the longest part cut to fit. None if that part ends the text, or the rest leaves no room."""
        place = max(range(len(parts)), key=lambda place: len(parts[place]))
        longest = parts[place]
        if text.endswith(longest):
            return None

        def tokens(kept: int) -> list[int]:
            return self._own_tokens(render([*parts[:place], longest[:kept], *parts[place + 1 :]]))

        too_many = bisect_left(range(len(longest)), True, key=lambda kept: len(tokens(kept)) > self.room)
        return tokens(too_many - 1) if too_many > 1 else None

    def _own_tokens(self, text: str) -> list[int]:
        """A text's tokens, less an extra start or end token that it spells out, since framing adds those."""
        tokens, start, end = self._first_tokens(text), self._tokenizer.extra_start, self._tokenizer.extra_end
        if start and tokens[:1] == start:
            del tokens[0]
        if end and tokens[-1:] == end:
            del tokens[-1]
        return tokens

    def _first_tokens(self, text: str) -> list[int]:
        """The tokens of the whole text, or of a start that reaches well past the limit."""
        length = self._length * _CHARACTERS_PER_TOKEN
        while len(tokens := self._tokens(text[:length])) < self._enough and length < len(text):
            if length > self._enough * _LONGEST_TOKEN:  # such a tokenizer makes the same of a run's start as of the run
                text = _LONG_RUN.sub(r"\1\2", text)
            length *= 4
        return tokens

    def _count(self, text: str) -> int:
        """A text's length in tokens, counted piece by piece. A word that spans two pieces may be miscounted."""
        return sum(len(self._tokens(text[start : start + _PIECE])) for start in range(0, len(text), _PIECE))

    def _tokens(self, text: str) -> list[int]:
        if self._lower_case:  # letter by letter, as the tokenizers library does: a final Σ stays σ
            text = "".join(map(str.lower, text))
        return self._tokenizer.encode(text, False)
