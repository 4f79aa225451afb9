"""A sequence that grows by its own picks, and the rules by which it stops."""

from collections import abc
from dataclasses import dataclass

import numpy as np

from ....ops import NO_TOKEN, Sampler, Span
from ...settings.sampling import SamplingParams
from ...text.decoding import decode_after
from ...text.grammar_state import Grammar, MaskRequest
from ...text.stops import StopStrings
from ...text.tokenizer import Tokenizer
from ..executor import StepOutput
from ..request import Beginning
from ..sequence import NOT_FINITE, Prompt, Sequence
from .repetition import RepetitionDetector
from .thinking import ThinkingTracker
from .token_records import TokenRecords


@dataclass(slots=True)
class Stopping:
    """Decides when an output ends, and why. With a grammar, no end token or stop string does.

    `push` is not called for a plain sequence's ordinary tokens, so a new rule that needs them must turn `plain` off.
    """

    max_tokens: int  # already cut to what the context has room for
    min_tokens: int = 0
    end_tokens: abc.Collection[int] = ()
    strings: StopStrings | None = None
    grammar: Grammar | None = None
    thinking: ThinkingTracker | None = None
    repetition: RepetitionDetector | None = None
    until_answer: bool = False  # the output ends with the thinking
    by_token: bool = False  # the last token is an end token
    repeated: bool = False  # it ended because it only repeats itself
    text: str | None = None  # what came before the stop string, if there was one

    @classmethod
    def by_text(
        cls, sampling: SamplingParams, limit: int, tokenizer: Tokenizer, context: list[int], ends: abc.Sequence[int]
    ) -> "Stopping":
        """Stops at an end token, at a stop string, or after `limit` tokens."""
        end_tokens = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else ends)}
        strings = StopStrings(tokenizer, context, sampling.stop) if sampling.stop else None
        return cls(limit, sampling.min_tokens, end_tokens, strings)

    @property
    def stopped(self) -> bool:
        """Whether the output ended by itself, as opposed to being cut off."""
        thinking = self.thinking
        return self.by_token or self.text is not None or bool(self.until_answer and thinking and thinking.over)

    @property
    def fewest_tokens(self) -> int:
        if self.grammar or self.until_answer:
            return 1
        may_stop = self.end_tokens or self.strings or self.repetition
        return min(self.min_tokens + 1, self.max_tokens) if may_stop else self.max_tokens

    @property
    def unmasked_tokens(self) -> int:
        """How many of the first tokens are sure to need no mask, whichever they turn out to be."""
        thinking = self.thinking
        if self.grammar or self.until_answer:
            return 0
        return self.max_tokens if thinking is None or thinking.cap is None or thinking.over else thinking.cap

    def masks(self, draft: abc.Sequence[int], generated: int) -> np.ndarray | None:
        """The tokens allowed next, and after each draft token while the draft is legal. None allows them all."""
        held = self.min_tokens - generated
        if self.thinking and not self.thinking.over:
            return self.thinking.masks(draft, held, self.grammar)
        return self.grammar.masks(draft, held) if self.grammar else None

    def push(self, token: int, generated: int) -> bool:
        """Whether `token`, which makes `generated` tokens, is the last. Raises ValueError if the grammar broke."""
        in_answer = self.thinking is None or self.thinking.push(token)
        if self.grammar:
            self.by_token = in_answer and self.grammar.push(token)
        elif token in self.end_tokens:  # the sampler holds these back until `min_tokens`
            self.by_token = True
        elif self.strings:
            text = self.strings.push(token)
            self.text = text if in_answer and generated > self.min_tokens else None
            if self.thinking and not in_answer and not self.thinking.undecided:
                self.strings.forget()
        if self.repetition:
            self.repeated = self.repetition.push(token) and generated > self.min_tokens
        return generated == self.max_tokens or self.stopped or self.repeated

    def text_of(self, tokens: abc.Sequence[int], tokenizer: Tokenizer, context: abc.Sequence[int]) -> str:
        """The text of the output's `tokens`, without the end token or the stop string."""
        if self.text is not None:
            return self.text
        return decode_after(tokenizer, context, tokens[:-1] if self.by_token else tokens)


class Generation(Sequence):
    """One sample. Its last token never goes through the model, and so needs no position."""

    def __init__(self, prompt: Prompt, sampler: Sampler, stopping: Stopping) -> None:
        super().__init__(prompt, sampler)
        self.stopping = stopping
        self.records = TokenRecords(sampler) if sampler.logprobs or sampler.entropy or sampler.top_logprobs else None
        self.known, self.first_logit_position = self.prompt_length, self.prompt_length - 1
        self.max_positions = self.prompt_length - 1 + stopping.max_tokens
        watched = stopping.strings or stopping.thinking or stopping.repetition
        self.grammar = stopping.grammar
        self.plain = not (watched or self.records)
        self.stop_tokens = {NO_TOKEN, *stopping.end_tokens}
        self.finished = stopping.max_tokens == 0
        self._limit_run_ahead()

    @property
    def remaining(self) -> int:
        """How many more tokens `max_tokens` and the context allow."""
        return self.max_positions + 1 - self.known

    def min_positions(self) -> int:
        return max(self.prompt_length - 1 + self.stopping.fewest_tokens, self.known)

    def go_on_from(self, beginning: Beginning) -> None:
        """Take the tokens that an earlier job picked, until one of them stops this output.

        That leaves it as a preemption would. Noise and penalties follow from the tokens, and the stops see each one.
        """
        for token in beginning.tokens:
            if self.finished:
                break
            self._append(token)
        if self.records:
            self.records.start_with(beginning, self.known - self.prompt_length)
        self.first_logit_position = self.known - 1

    def mask_request(self, draft: abc.Sequence[int]) -> MaskRequest | None:
        grammar, thinking = self.grammar, self.stopping.thinking
        if grammar is None or (thinking and not thinking.over):
            return None
        return MaskRequest(grammar, draft, self.stopping.min_tokens - (self.known - self.prompt_length))

    def span(self, end: int, draft: abc.Sequence[int] = ()) -> Span:
        """With masks where a constraint needs them. The draft is then cut before its first illegal token."""
        if end < self.known or (masks := self.stopping.masks(draft, self.known - self.prompt_length)) is None:
            return super().span(end, draft)
        span = super().span(end, draft[: len(masks) - 1])
        span.masks = masks
        return span

    def advance(self, span: Span, output: StepOutput, first: int) -> int:
        """Keep the longest prefix of the draft that equals the picks, and the pick after it."""
        picks, before = output.picks, self.known
        for pick in range(first, first + span.picks):
            position = self.first_logit_position = self.known
            token = picks.tokens.item(pick)
            if token == NO_TOKEN or (self.records and not self.records.add(picks, pick)):
                self.fail(NOT_FINITE)
                break
            self._append(token)
            if position == span.end or self.finished or token != span.tokens[position]:
                break
        return self.known - before

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self.known += 1
        try:
            self.finished = self.stopping.push(token, self.known - self.prompt_length)
        except ValueError as error:
            self.fail(str(error))
        if self.stopping.thinking:
            self._limit_run_ahead()

    def _limit_run_ahead(self) -> None:
        """A mask depends on the token before it, so a masked pick cannot be planned until that token is known."""
        unmasked = self.stopping.unmasked_tokens
        self.run_ahead_limit = min(self.prompt_length - 1 + unmasked, self.max_positions) if unmasked else 0
