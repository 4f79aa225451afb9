"""The unit that the scheduler runs: a list of tokens with a block table, and a reason to want some of its logits."""

from abc import ABC, abstractmethod
from collections import abc
from typing import NamedTuple

from ...ops import Sampler, Seat, Span
from ..text.grammar_state import Grammar, MaskRequest
from .cache.blocks import BlockTable
from .cache.forks import Fork
from .executor import StepOutput
from .images import NO_IMAGES, PromptImages

NOT_FINITE = (
    "the model's logits are not finite here, or no token is allowed: check its weights, or try model.dtype=float32."
)


class Attachment(NamedTuple):
    """A part of a prompt that goes through an encoder, such as T5's input. Its output is cached by `digest`."""

    digest: bytes
    tokens: abc.Sequence[int]


class Prompt(NamedTuple):
    """What a sequence starts from. An encoder-decoder's has the start token, and its input as the one attachment."""

    tokens: list[int]
    attachments: tuple[Attachment, ...] = ()
    images: PromptImages = NO_IMAGES


class Sequence(ABC):
    """A subclass says which logits it wants, and takes them in `advance`. Four positions say how far it has come:

        0               planned       first_logit_position                  known            max_positions
        ├── in KV cache ───┼──── to compute ────┼── to compute, with logits ──┼── not yet picked ──┤

        0 ≤ planned ≤ first_logit_position < known ≤ max_positions

    That holds until it finishes, except that a step moves `planned` when it is planned, and the other two only when it
    is committed. In decoding, `planned`, `first_logit_position` and `known` − 1 are all the latest token's position.
    Preemption takes the blocks and puts `planned` back to 0. All else survives it.
    """

    first_logit_position: int
    known: int  # positions whose tokens are known and go through the model
    max_positions: int
    run_ahead_limit = 0  # a position before this one can be planned while its token is still being picked
    plain = False  # the scheduler itself may append a pick that is not the last and is none of `stop_tokens`
    stop_tokens: abc.Container[int] = ()
    grammar: Grammar | None = None  # if it is `plain`, this must go on with the pick too
    adapter = 0
    fork: Fork | None = None  # gets its KV cache when it finishes. No step of it may be under way then
    origins: tuple[Fork, ...] = ()  # until it starts: the fork that it is a branch of, and any to fall back on

    def __init__(self, prompt: Prompt, sampler: Sampler) -> None:
        self.tokens = list(prompt.tokens)  # the prompt, and then the output
        self.prompt_length = len(prompt.tokens)
        self.attachments, self.images = prompt.attachments, prompt.images
        self.encoder_tokens = prompt.attachments[0].tokens if prompt.attachments else ()  # for cross-attention
        self.sampler = sampler
        self.table = BlockTable(b"".join(attachment.digest for attachment in prompt.attachments), self.images.digests)
        self.attachment_tables = [BlockTable(attachment.digest + b"encoder") for attachment in prompt.attachments]
        self.finished = False
        self.error: str | None = None
        self.retry = False  # the error came from a speed setting

        # The scheduler's own
        self.planned = 0
        self.decoding = False  # it is running, and only its latest token is missing from the KV cache
        self.last_pick = 0  # the index of its last pick, among those of the last step that it was planned in
        self.arrival = 0  # its number in the order of arrival
        self.may_outgrow_pool = False
        self.cached_tokens: int | None = None  # that the prefix cache gave it when it was first admitted
        self.seat = Seat()
        self._spare_span: Span | None = None
        self._running_span: Span | None = None

    @property
    def tables(self) -> list[BlockTable]:
        return [self.table, *self.attachment_tables]

    def min_positions(self) -> int:
        """How many positions it is sure to need, however early it stops."""
        return self.max_positions

    def check(self, uncommitted: int = 0) -> None:
        """Assert the inequality above, given how many of its positions are in steps that are not yet committed."""
        assert 0 <= self.planned - uncommitted <= self.first_logit_position < self.known <= self.max_positions

    def use_adapter(self, number: int, fingerprint: str) -> None:
        """Call this before it is scheduled. It then shares cached blocks only with the same adapter's sequences."""
        self.adapter = number
        for table in self.tables:
            table.salt += fingerprint.encode()

    def fail(self, error: str, retry: bool = False) -> None:
        self.finished, self.error, self.retry = True, error, retry

    def leave_origin(self) -> None:
        """It has started, or never will."""
        if self.origins:
            self.origins[0].branches -= 1
            self.origins = ()

    def rewind(self) -> None:
        """Forget what was in the KV cache, once the blocks have been released."""
        self.planned, self.decoding, self.seat = 0, False, Seat()
        self._spare_span = self._running_span = None

    def mask_request(self, draft: abc.Sequence[int]) -> MaskRequest | None:
        """What its next decoding span will ask of its grammar, if anything."""
        return None

    def span(self, end: int, draft: abc.Sequence[int] = ()) -> Span:
        """Its part of a step: the positions from `planned` to `end`, and then the draft."""
        tokens = [*self.tokens, *draft] if draft else self.tokens
        start, end = self.planned, end + len(draft)
        picks = max(0, end - max(start, self.first_logit_position))
        span = Span(tokens, start, end, self.table.blocks, picks, self.sampler, seat=self.seat, adapter=self.adapter)
        if self.attachments:
            span.source_blocks, span.source_length = self.attachment_tables[0].blocks, len(self.encoder_tokens)
        if self.images.spatial:
            span.coordinate_offset = self.images.coordinate_offset
        return span

    def run_ahead(self, pick: int) -> Span:
        """Plan the position of the token that the running step is picking. `pick` is the index of its own pick.

        Nearly every span of a job on a GPU is made here, so two objects take turns: one is planned as the other runs.
        """
        start = self.planned
        span = self._spare_span or self.span(start + 1)
        self._spare_span, self._running_span = self._running_span, span
        span.start, span.end, span.fed = start, start + 1, self.last_pick
        self.planned, self.last_pick = start + 1, pick
        return span

    @abstractmethod
    def advance(self, span: Span, output: StepOutput, first: int) -> int:
        """Take the span's picks, from index `first` on, and move `first_logit_position` past those that it keeps.

        Returns how many tokens it gained.
        """
