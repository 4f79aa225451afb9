"""What the scheduler runs: tokens, of which some are computed, and a reason to want their logits."""

from abc import ABC, abstractmethod
from collections import abc

from ...ops import Picks, Sampler, Seat, Span
from .blocks import BlockTable, digest

NOT_FINITE = (
    "the model's logits are not finite here, or no token is allowed: check its weights, or try model.dtype=float32."
)


class Sequence(ABC):
    """Eviction resets only what `rewind` does and the tables, so all else that a sequence has gathered survives it."""

    known: int  # positions whose tokens are known and are to be computed
    next_row: int  # the first position whose logits are still wanted; all from there on are
    least_positions: int  # it will compute at least so many, and
    most_positions: int  # at most so many
    horizon = 0  # up to here, a position can be planned before its token is known

    def __init__(self, tokens: list[int], source: abc.Sequence[int], sampler: Sampler) -> None:
        self.tokens = tokens  # the prompt and the output; for an encoder-decoder, the start token and the output
        self.source = source  # the encoder's input
        self.sampler = sampler
        self.prompt_length = sampler.prompt_length
        salt = digest(source) if source else b""
        self.table = BlockTable(salt)
        self.source_table = BlockTable(salt + b"source")
        self.computed = 0  # positions whose keys and values are cached
        self.planned = 0  # those, and the ones in steps that are not yet committed
        self.last_row = 0  # of the picks, in the last step that it was planned in
        self.seat = Seat()
        self.decoding = False  # it is running, and all that it lacks is its latest pick
        self.may_outgrow = False  # the pool
        self.arrival = 0
        self.reused: int | None = None  # tokens that the prefix cache gave it on admission
        self.finished = False
        self.error: str | None = None
        self.retry = False

    def fail(self, error: str, retry: bool = False) -> None:
        self.finished, self.error, self.retry = True, error, retry

    def rewind(self) -> None:
        """It has lost its blocks."""
        self.computed, self.planned, self.decoding, self.seat = 0, 0, False, Seat()

    def span(self, end: int, draft: abc.Sequence[int] = ()) -> Span:
        """Its part of a step: the positions from `planned` to `end`, and then the draft."""
        tokens = [*self.tokens, *draft] if draft else self.tokens
        end += len(draft)
        start = self.planned
        wanted = end - (start if start > self.next_row else self.next_row)
        return Span(
            tokens,
            start,
            end,
            self.table.blocks,
            wanted if wanted > 0 else 0,
            self.sampler,
            None,
            self.source_table.blocks,
            len(self.source),
            self.seat,
            self.last_row if start == self.known else -1,
        )

    @abstractmethod
    def advance(self, span: Span, picks: Picks, first: int) -> int:
        """Take the span's picks, from row `first` on, and update `computed`. Returns how many tokens it gained."""
