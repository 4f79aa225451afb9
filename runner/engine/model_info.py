"""What turning requests into sequences, and sequences into results, needs to know of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.embedders.pipeline import Pipeline
from ...models.vision.vision import Vision
from ..settings.sampling import SamplingParams
from ..text.grammar import Grammars
from ..text.tokenizer import Tokenizer
from .cache.blocks import block_hash
from .images import PromptImages
from .request import Request
from .sequence import Attachment, Prompt


@dataclass
class ModelInfo:
    tokenizer: Tokenizer
    grammars: Grammars
    end_tokens: Sequence[int]
    vocab_size: int
    max_length: int
    start_token: int | None  # of an encoder-decoder
    can_grow: bool  # whether model.max_length is short of the model's limit
    handover_token: int | None  # ends a tool call, and never an answer
    pipeline: Pipeline | None  # of a model that makes vectors
    adapters: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # by name: a number and a fingerprint
    vision: Vision | None = None  # if the model was opened to see images
    _checked_sampling: SamplingParams | None = field(default=None, init=False)

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, max_length: int) -> "ModelInfo":
        """As much as is known without weights, which is enough to check requests. Loading sets the true start token."""
        end_tokens = list(checkpoint.end_tokens)
        return cls(
            tokenizer,
            Grammars(tokenizer, min(tokenizer.size, checkpoint.vocab_size), end_tokens),
            end_tokens,
            checkpoint.vocab_size,
            max_length,
            start_token=0 if checkpoint.is_encoder_decoder else None,
            can_grow=checkpoint.takes_more_than(max_length),
            handover_token=checkpoint.handover_token,
            pipeline=checkpoint.pipeline,
            vision=checkpoint.vision,
        )

    def prompt_of(self, request: Request) -> Prompt:
        """A request's prompt as the model takes it. An encoder-decoder's tokens go to its encoder."""
        tokens = request.prompt
        if request.tiles and self.vision:
            return Prompt(tokens, images=PromptImages.of(tokens, request.tiles, self.vision))
        if self.start_token is None:
            return Prompt(tokens)
        return Prompt([self.start_token], (Attachment(block_hash(tokens), tokens),))

    def check(self, request: Request) -> None:
        """Raise ValueError if this model cannot take the request. No message depends on a speed setting."""
        sampling = request.sampling
        if sampling is not self._checked_sampling:  # most requests share the job's
            sampling.check()
            self._checked_sampling = sampling
        if not request.prompt:
            raise ValueError("the prompt has no tokens: give it some text.")
        self._check_ids("the prompt", request.prompt)
        self._check_ids("sampling.stop_token_ids", sampling.stop_token_ids)
        self._check_ids("sampling.logit_bias", list(sampling.biases))
        if sampling.prompt_logprobs and self.start_token is not None:
            raise ValueError(
                "sampling.prompt_logprobs is true, but an encoder-decoder does not predict its input:"
                " score a continuation instead."
            )
        if request.tiles and not self.vision:
            raise ValueError("the prompt has an image, but the model was loaded without a vision tower.")
        if request.tiles and sampling.prompt_logprobs:
            raise ValueError(
                "sampling.prompt_logprobs is true, but the prompt has an image, whose positions are no tokens to"
                " predict: score a continuation instead."
            )
        generates = sampling.max_tokens > 0 and request.continuation is None and sampling.choices is None
        room = self.max_length - (generates and self.start_token is None and self.pipeline is None)
        if len(request.prompt) > room:
            cure = "lower model.image_tokens" if request.tiles else "set input.overlong=truncate"
            raise ValueError(
                f"the prompt has {len(request.prompt)} tokens, and a context of {self.max_length} has room for {room}:"
                f" shorten it, {'raise model.max_length, ' * self.can_grow}or {cure}."
            )

    def check_scored(self, context: Sequence[int], scored: Sequence[int], name: str) -> None:
        """Raise ValueError if these tokens cannot be scored after the context."""
        self._check_ids(name, scored)
        room = self.max_length + 1 - len(context)  # the last token is only predicted, so it needs no position
        if len(scored) > room:
            after, which = ("after the prompt ", "one of them") if self.start_token is None else ("", "it")
            raise ValueError(
                f"{name} has {len(scored)} tokens, and {after}a context of {self.max_length} has room for {room}:"
                f" shorten {which}{', or raise model.max_length' * self.can_grow}."
            )

    def _check_ids(self, name: str, tokens: Sequence[int]) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise ValueError(f"{name} holds {token!r}: this model's token ids go from 0 to {self.vocab_size - 1}.")
