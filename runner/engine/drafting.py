"""What the engine asks of a speculative-decoding method. The methods themselves are in runner/speculation/."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.model import CacheGroups, Model
from ...ops import Backend, Capacity, Precision, Sampler
from .cache.blocks import BlockTable


class SequenceView(Protocol):
    """What a drafter may read of a sequence. It is hashable by identity, and its tokens only ever grow."""

    tokens: list[int]  # the prompt and the output so far; for an encoder-decoder, the start token and the output
    encoder_tokens: Sequence[int]  # the encoder's input, if the model has an encoder
    sampler: Sampler
    table: BlockTable  # the target's, which covers every token but the last
    adapter: int

    @property
    def remaining(self) -> int:
        """How many more tokens `max_tokens` and the context allow."""


@dataclass(slots=True)
class Draft:
    """The tokens that are proposed to follow a sequence."""

    tokens: list[int] = field(default_factory=list)
    drafters: list[str] = field(default_factory=list)  # who proposed each token, for the acceptance statistics


class Verification(NamedTuple):
    """How one draft fared in the target's step, in tokens."""

    verified: int  # fewer than were drafted, if the scheduler cut the draft short
    accepted: int
    recomputed: int = 0  # accepted tokens that the next step computes again, for a recurrent state


class Drafter(Protocol):
    """Proposes tokens for the target to verify. Nothing that it does can change a result, only the number of steps."""

    max_draft_tokens: int

    @property
    def cache_groups(self) -> Sequence[CacheGroups]:
        """What each of its draft models caches, so that the engine leaves memory for it."""

    def allocate(self, capacity: Capacity, num_blocks: int) -> None:
        """Give each draft model a block pool like the target's, in place of any that it had, and warm it up."""

    def wants_to_draft(self, batch_size: int) -> bool:
        """Whether to call `propose` for the next step. If not, that step can be planned while the one before runs."""

    def propose(self, sequences: Sequence[SequenceView], limits: Sequence[int]) -> list[Draft]:
        """A draft, possibly empty, for each decoding sequence, of at most its limit in tokens."""

    def observe(self, verifications: Sequence[Verification], step_tokens: int, step_seconds: float) -> None:
        """Learn from each step of the target. The sequences already hold the accepted tokens, and the target's own."""

    def charge_idle(self, seconds: float) -> None:
        """The device stood idle for so long, the drafter's own work included, because drafting kept steps apart."""

    def release(self, sequence: SequenceView, finished: bool) -> None:
        """Forget a sequence that has finished or been preempted. It may never have been drafted for."""


class Speculation(Protocol):
    """A method's settings, which build its drafter."""

    @property
    def quantization(self) -> str | None:
        """That of its draft models, which the device must be able to make."""

    def check(self, target: Checkpoint) -> None:
        """Raise SetupError if the method cannot serve this target. Loads no weights."""

    def load(self, backend: Backend, target: Checkpoint, model: Model, precision: Precision) -> Drafter | None:
        """Load any draft models. None means no speculation."""
