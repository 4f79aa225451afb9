"""When a generation ends, and why."""

from collections.abc import Collection
from dataclasses import dataclass

from ..text.grammar import Grammar
from ..text.stops import StopStrings


@dataclass(slots=True)
class Stopping:
    """Sees each generated token in turn. With a grammar, only the grammar and `max_tokens` end the text."""

    max_tokens: int  # already cut to what the context has room for
    min_tokens: int = 0
    end_tokens: Collection[int] = ()
    strings: StopStrings | None = None
    grammar: Grammar | None = None
    count: int = 0
    by_token: bool = False  # the last token is an end token
    text: str | None = None  # what came before the stop string, if there was one

    @property
    def stopped(self) -> bool:
        """Whether the text ended by itself, as opposed to being cut off."""
        return self.by_token or self.text is not None

    @property
    def fewest_tokens(self) -> int:
        if self.grammar:
            return 1
        return min(self.min_tokens + 1, self.max_tokens) if self.end_tokens or self.strings else self.max_tokens

    def push(self, token: int) -> bool:
        """Whether `token` is the last. Raises ValueError if the grammar broke."""
        self.count += 1
        if self.grammar:
            self.by_token = self.grammar.push(token)
        elif token in self.end_tokens:  # the sampler holds these back until `min_tokens`
            self.by_token = True
        elif self.strings:
            text = self.strings.push(token)
            self.text = text if self.count > self.min_tokens else None
        return self.count == self.max_tokens or self.stopped
