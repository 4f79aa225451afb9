"""What turning requests into sequences, and sequences into results, needs to know of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..text.grammar import Grammars
from ..text.tokenizer import Tokenizer
from .request import Request


@dataclass(frozen=True)
class Context:
    """How many tokens fit, and what to do about more."""

    length: int
    is_encoder_decoder: bool
    can_grow: bool  # model.max_length is known to be short of the model's limit

    def check_prompt(self, request: Request) -> None:
        sampling = request.sampling
        generates = sampling.max_tokens > 0 and request.continuation is None and sampling.choices is None
        room = self.length - (generates and not self.is_encoder_decoder)
        if len(request.prompt) > room:
            raise ValueError(
                f"the prompt has {len(request.prompt)} tokens, and a context of {self.length} has room for {room}:"
                f" shorten it, {'raise model.max_length, ' * self.can_grow}or set input.overlong=truncate."
            )

    def check_scored(self, before: int, scored: int, name: str) -> None:
        """`before` counts the decoder's tokens, so not an encoder's input."""
        room = self.length + 1 - before  # the last token is only predicted, so it needs no position
        if scored > room:
            after, which = ("", "it") if self.is_encoder_decoder else ("after the prompt ", "one of them")
            raise ValueError(
                f"{name} has {scored} tokens, and {after}a context of {self.length} has room for {room}:"
                f" shorten {which}{', or raise model.max_length' * self.can_grow}."
            )


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    grammars: Grammars
    end_tokens: Sequence[int]
    token_rows: int
    max_length: int
    start_token: int | None = None  # of an encoder-decoder

    def split(self, prompt: list[int]) -> tuple[list[int], Sequence[int]]:
        """What the decoder starts with, and the encoder's input."""
        return (prompt, ()) if self.start_token is None else ([self.start_token], prompt)

    def check(self, request: Request) -> None:
        """Raise ValueError if this model cannot take the request. No message depends on a speed setting."""
        sampling = request.sampling
        sampling.check()
        if not request.prompt:
            raise ValueError("the prompt has no tokens: give it some text.")
        self._check_ids("the prompt", request.prompt)
        self._check_ids("sampling.stop_token_ids", sampling.stop_token_ids)
        if sampling.prompt_logprobs and self.start_token is not None:
            raise ValueError(
                "sampling.prompt_logprobs is true, but an encoder-decoder does not predict its input:"
                " score a continuation instead."
            )
        self._context.check_prompt(request)

    def check_scored(self, context: Sequence[int], scored: Sequence[int], name: str) -> None:
        """Raise ValueError if these tokens cannot be scored after the context."""
        self._check_ids(name, scored)
        self._context.check_scored(len(context), len(scored), name)

    @cached_property
    def _context(self) -> Context:
        is_encoder_decoder = self.start_token is not None  # whose positions are relative, and so have no limit
        return Context(self.max_length, is_encoder_decoder, can_grow=is_encoder_decoder)

    def _check_ids(self, name: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.token_rows:
                raise ValueError(f"{name} holds {token!r}: this model's token ids go from 0 to {self.token_rows - 1}.")
