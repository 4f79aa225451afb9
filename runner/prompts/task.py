"""What a prompter hands on: a row's request for the engine, and what it takes to parse the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...models.special_tokens import Thinking
from ..engine.request import Request
from ..settings.sampling import SamplingParams
from .row_spec import RowSpec


@dataclass(slots=True)
class Task:
    """Keeps a row with its request until its results are written."""

    row: RowSpec
    samples: Sequence[int]  # those to be made
    request: Request | str  # or why the row has none
    truncated: bool = False
    parses: bool = False  # its answers are parsed even without `output.parse`
    retry: bool = False  # the cause of its failure may pass, so a resumed job tries the row again


class ParseContext(NamedTuple):
    """How a row's answers were generated, which tells where their reasoning and tool calls are."""

    prompt_end: list[int]  # the prompt's last tokens, after which an answer is decoded
    sampling: SamplingParams
    thinking: Thinking | None  # None if the prompt leaves no room for any
