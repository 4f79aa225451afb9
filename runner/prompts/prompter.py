"""What a job needs of the code that turns a `RowSpec` into a `Request`, for any kind of model."""

from collections.abc import Sequence
from datetime import date
from typing import Protocol

from ...models.special_tokens import Thinking
from ...ops import SetupError
from ..text.tokenizer import Tokenizer
from .cutting import ImageCutter
from .embedding import EmbeddingPrompter
from .generation import GenerationPrompter
from .row_spec import RowParser, RowSpec
from .task import ParseContext, Task


class Prompter(Protocol):
    parser: RowParser
    tokenizer: Tokenizer

    @property
    def thinking(self) -> Thinking | None:
        """The marks in which the model thinks. None if it cannot."""

    def task(self, spec: RowSpec, samples: Sequence[int]) -> Task:
        """The request for those samples of the row. A bad row raises nothing: its task holds the cause."""

    def parses(self, spec: RowSpec) -> bool:
        """`Task.parses`, without tokenizing the prompt."""

    def parse_context(self, spec: RowSpec, truncated: bool) -> ParseContext | None:
        """None if the row generates no text. Unless the prompt was truncated, only its end is tokenized."""


def prompter_for(
    parser: RowParser,
    tokenizer: Tokenizer,
    *,
    context: int,
    today: date,
    parse: bool = False,
    wants_reasoning: bool = False,
    cutter: ImageCutter | None = None,
) -> Prompter:
    """The prompter for the parser's model. `context` is in tokens, and `today` is the date that a template prints."""
    if pipeline := parser.checkpoint.pipeline:
        if parser.settings.ask is not None:
            raise SetupError(
                f"input.ask is set, but {parser.checkpoint.name} makes no text, so it answers no question."
                " Use a model that generates."
            )
        return EmbeddingPrompter(parser, tokenizer, pipeline, context)
    return GenerationPrompter(
        parser, tokenizer, context=context, today=today, parse=parse, wants_reasoning=wants_reasoning, cutter=cutter
    )
