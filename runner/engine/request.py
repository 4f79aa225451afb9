"""What goes into the runner and what comes out."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass
class SamplingParams:
    """The `sampling` section of the config, which each row may override."""

    max_tokens: int = 512
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    n: int = 1
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    json_schema: Any = None
    regex: str | None = None
    choices: list[str] | None = None


@dataclass
class Request:
    """One row, tokenized. It yields one result for each of its samples."""

    id: str | int
    prompt: list[int]
    sampling: SamplingParams
    own_seed: bool = False  # the row brought its own seed, so its noise does not depend on its id
    continuation: list[int] | None = None  # score these tokens after the prompt, and generate nothing
    samples: list[int] | None = None  # which of 0 to n − 1 to make; None makes them all


class TopLogprob(NamedTuple):
    id: int
    token: str
    logprob: float


@dataclass
class Result:
    """One sample of one request. A field that was not asked for is None."""

    id: str | int
    sample: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "error"] = "stop"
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
