"""What goes into an engine, and what comes out."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from ...models.special_tokens import Thinking
from ...models.vision.tile import Tile
from ..settings.sampling import SamplingParams

Handle = int  # what an engine calls a request that it has taken. It never uses one twice
CUT_OFF = ("length", "repetition")  # the finish reasons of an answer that did not end by itself


class Beginning(NamedTuple):
    """The first tokens of an answer, from an earlier job, with the records that the request asks for."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
    entropies: list[float]


@dataclass
class Request:
    """One input row, tokenized. It gets one result for each of its `samples`."""

    id: str | int  # for the log only: it need not be unique, and decides no token
    prompt: list[int]
    sampling: SamplingParams
    _: KW_ONLY
    # With the seed and the sample's number, it decides the sampling noise. A job gives the row's id, so that rows
    # differ, or None for a row that has a seed of its own.
    noise_key: str | int | None
    continuation: list[int] | None = None  # score these tokens after the prompt, and generate nothing
    samples: Sequence[int] = (0,)  # which of 0 to `sampling.n` − 1 to make
    begun: dict[int, Beginning] = field(default_factory=dict)  # by sample: tokens that need not be picked again
    thinking: Thinking | None = None  # if given, constraints and stop strings wait for its end, and the cap holds
    first_part: int = 0  # how many tokens are a cross-encoder's query, or a prefix that pooling may leave out
    dimensions: int | None = None  # an embedding keeps so many, and is normalized again
    adapter: str | None = None  # a name in `model.adapters`
    choices: list[list[int]] | None = None  # the tokens of each of `sampling.choices`; None tokenizes each by itself
    attempt: int = 0  # a retry's number, which gives it other noise
    tiles: tuple[Tile, ...] = ()  # of its images, in the order of the prompt's runs of placeholders

    def failures(self, handle: Handle, error: str, retry: bool = False) -> "list[Output]":
        """An error result for each sample."""
        failed = partial(Result, finish_reason="error", prompt_tokens=len(self.prompt), error=error, retry=retry)
        return [Output(handle, failed(sample), last=sample == self.samples[-1]) for sample in self.samples]


class TopLogprob(NamedTuple):
    id: int
    token: str
    logprob: float


@dataclass
class Result:
    """One sample of one request. A field that was not asked for is None."""

    sample: int
    _: KW_ONLY
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "repetition", "error"] = "stop"
    prompt_tokens: int = 0
    logprobs: list[float] | None = None
    top_logprobs: list[list[TopLogprob]] | None = None
    prompt_logprobs: list[float | None] | None = None
    entropy: list[float] | None = None
    mean_entropy: float | None = None
    logprob: float | None = None
    is_greedy: bool | None = None
    choice_probs: dict[str, float] | None = None
    confidence: float | None = None
    error: str | None = None
    retry: bool = False  # the error came from a speed setting, so a resumed job tries the row again
    embedding: bytes | None = None  # float32
    score: float | None = None
    choice_mass: float | None = None
    attempts: int | None = None  # how often the sample was drawn
    rejected_answers: list[str] | None = None  # those that were drawn again because a validator rejected them


class Output(NamedTuple):
    """A result, addressed to its request."""

    handle: Handle
    result: Result
    last: bool  # the request has no more results to come
