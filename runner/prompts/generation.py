"""Tokenizes a row into a request for a model that generates, and decides whether that model thinks first."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from enum import Enum, auto
from functools import cached_property

from loguru import logger

from ...models.special_tokens import Thinking
from ...models.vision.tile import Tile
from ...ops import SetupError
from ..engine.request import Request
from ..readers.records import Record, RowError
from ..settings.sampling import CONSTRAINTS, SamplingParams
from ..text.choice_tokens import ends_in_special_token, spaced, tokens_after, with_space
from ..text.thinking import thinking_after, thinking_of
from ..text.tokenizer import Tokenizer
from .cutting import ImageCutter, ImageUnavailable
from .near_misses import NearMisses
from .overlong import ContextLimit, Tokenized
from .placeholders import check_placeholders, count_tokens, with_placeholders
from .prompt_text import PromptText, PromptWriter
from .row_spec import RowParser, RowSpec, Text
from .task import ParseContext, Task

# The characters at a prompt's end that parsing its answer looks at. They hold its last marks and its last tokens.
_ENDING = 256
_NAMES_IMAGES = re.compile(r"(image|img|photo|picture)s?([ _](path|file|url)s?)?", re.I)

Prompt = PromptText | list[int]


class Start(Enum):
    """Where an answer starts."""

    FREELY = auto()  # the model thinks or not as it likes, and the engine need not know
    AFTER_THINKING = auto()  # the engine caps the thinking, and holds constraints and stop strings until it ends
    AT_ONCE = auto()  # the prompt is written to end past the place at which the model would think


class GenerationPrompter:
    """With `parse`, stop strings wait until the model has thought. With `wants_reasoning`, constraints do."""

    def __init__(
        self,
        parser: RowParser,
        tokenizer: Tokenizer,
        *,
        context: int,
        today: date,
        parse: bool,
        wants_reasoning: bool,
        cutter: ImageCutter | None,
    ) -> None:
        checkpoint, settings = parser.checkpoint, parser.settings
        if settings.prompt_name is not None:
            raise SetupError(f"input.prompt_name is set, but {checkpoint.name} is no embedding model. Leave it null.")
        self.parser, self.tokenizer = parser, tokenizer
        self._parse, self._wants_reasoning, self._cutter = parse, wants_reasoning, cutter
        self.writer = PromptWriter(checkpoint, settings, today)
        limit = ContextLimit(tokenizer, checkpoint, context, truncates=settings.overlong == "truncate")
        self._prompt_tokenizer = PromptTokenizer(tokenizer, limit)
        self._near_misses, self._context = NearMisses(), context
        self._has_instructed = bool(settings.prompt_columns or settings.ask)  # or the log has told of the default
        self._may_overlook_images = settings.image is None and checkpoint.has_vision_tower
        if parser.sampling.reasoning_tokens is not None and self.thinking is None:
            raise SetupError(self._cannot_think(parser.sampling))

    @cached_property
    def thinking(self) -> Thinking | None:
        return thinking_of(self.parser.checkpoint, self.tokenizer)

    def task(self, spec: RowSpec, samples: Sequence[int]) -> Task:
        if spec.data and not self.parser.settings.prompt_columns:
            self._near_misses.notice(spec)
        if self._may_overlook_images and not spec.images:
            self._warn_of_unnamed_images(spec)
        try:
            prompt, sampling = self.writer.write(spec), _sampling_of(spec)
            tokens, thinking, tiles = self._with_images(spec, prompt, sampling)
        except ValueError as error:
            return Task(spec, samples, str(error), parses=self.parses(spec), retry=isinstance(error, ImageUnavailable))
        request = Request(
            spec.id,
            tokens.prompt,
            sampling,
            noise_key=None if "seed" in spec.own else spec.id,
            continuation=tokens.continuation,
            samples=list(samples),
            thinking=thinking,
            adapter=spec.adapter,
            choices=tokens.choices,
            tiles=tiles,
        )
        return Task(spec, samples, request, tokens.truncated, self._parses(spec, prompt))

    def parses(self, spec: RowSpec) -> bool:
        with suppress(ValueError):
            if spec.sampling.constrained:  # only then does the prompt matter
                return self._parses(spec, self.writer.write(spec))
        return spec.implies_parse

    def parse_context(self, spec: RowSpec, truncated: bool) -> ParseContext | None:
        if spec.continuation is not None:
            return None
        with suppress(ValueError):
            prompt, sampling = self.writer.write(spec), _sampling_of(spec)
            if isinstance(prompt, PromptText) and not truncated:  # only all its tokens tell where a prompt was cut
                prompt = _ending_of(prompt)
            tokens, thinking = self._tokenized(spec, prompt, sampling)
            if not sampling.constrained:  # the model may think, whether or not the engine is told
                thinking = self._thinking_after(tokens.prompt, prompt)
            return ParseContext(tokens.prompt, sampling, thinking)
        return None

    def _parses(self, spec: RowSpec, prompt: Prompt) -> bool:
        """A constrained answer that was told to think first would be of no use with the thinking left before it."""
        told_to_think = isinstance(prompt, PromptText) and prompt.wants_thinking and self.thinking
        return bool(told_to_think and spec.sampling.constrained) or spec.implies_parse

    def _start(self, spec: RowSpec, prompt: Prompt, sampling: SamplingParams) -> Start:
        """Where the user wants the answer to start. Whether the prompt allows that shows only in its tokens."""
        wish = prompt.wants_thinking if isinstance(prompt, PromptText) else None
        if spec.continuation is not None:
            return Start.FREELY if self._scores_thinking(spec.continuation, wish) else Start.AT_ONCE
        capped = sampling.reasoning_tokens is not None
        if capped and self.thinking is None:
            raise RowError(self._cannot_think(sampling))
        if sampling.constrained:  # it would bind the thinking too, so the model thinks only if it is asked to
            asked = capped or wish or self._wants_reasoning or spec.implies_parse
            return Start.AFTER_THINKING if asked and wish is not False and self.thinking else Start.AT_ONCE
        stops_wait = sampling.stop and (self._parse or spec.implies_parse)
        return Start.AFTER_THINKING if (capped or stops_wait) and self.thinking else Start.FREELY

    def _scores_thinking(self, continuation: str | list[int], wish: bool | None) -> bool:
        """Whether a continuation is scored from where the thinking would start, and not as the answer alone."""
        if (marks := self.thinking) is None:
            return False
        if not isinstance(continuation, str):
            continuation = self.tokenizer.decode([id for id in continuation if 0 <= id < self.tokenizer.size], False)
        has_thought = continuation.lstrip().startswith(marks.opening.strip()) or marks.closing in continuation
        return has_thought or bool(wish and not marks.channels_after)

    def _with_images(
        self, spec: RowSpec, prompt: Prompt, sampling: SamplingParams
    ) -> tuple[Tokenized, Thinking | None, tuple[Tile, ...]]:
        """`_tokenized`, with the placeholders of the row's images, and their tiles."""
        if not spec.images:
            return *self._tokenized(spec, prompt, sampling), ()
        if self._cutter is None:
            raise RowError("the row has an image, and only text is read here")
        if not self._has_instructed and (instruction := self.parser.instruction) and isinstance(spec.prompt, Text):
            self._has_instructed = spec.prompt.parts == [instruction]
            if self._has_instructed:
                logger.info('Images without a prompt get "{}" For another, set input.template.', instruction)
        vision, cuts = self._cutter.vision, self._cutter.cuts(spec)
        if (count := count_tokens(cuts)) >= self._context:
            raise RowError(
                f"its images take {count:,} tokens, and the context has {self._context:,}: lower model.image_tokens"
            )
        tokens, thinking = self._tokenized(spec, with_placeholders(prompt, cuts, vision, self.tokenizer), sampling)
        check_placeholders(tokens, cuts, vision, self.tokenizer)
        return tokens, thinking, tuple(tile for tiles, _ in cuts for tile in tiles)

    def _warn_of_unnamed_images(self, spec: RowSpec) -> None:
        if name := next(filter(_NAMES_IMAGES.fullmatch, map(str, spec.data)), None):
            self._may_overlook_images = False
            logger.warning("The rows' field {0} is only data. For the model to see it, set input.image={0}.", name)

    def _tokenized(self, spec: RowSpec, prompt: Prompt, sampling: SamplingParams) -> tuple[Tokenized, Thinking | None]:
        """The row's tokens, and the marks of the thinking that the engine must wait for, if any."""
        start, fit = self._start(spec, prompt, sampling), self._prompt_tokenizer.fit
        if start is not Start.AFTER_THINKING:
            return fit(prompt, start is Start.AT_ONCE, spec.continuation, sampling), None
        tokens = fit(prompt, False, None, replace(sampling, choices=None))  # the thinking takes up to max_tokens
        thinking = self._thinking_after(tokens.prompt, prompt)
        if sampling.constrained:
            if isinstance(prompt, PromptText) and not _can_wait(prompt, sampling, thinking):
                return fit(prompt, True, None, sampling), None
        elif thinking and thinking.channels_after and spec.tools:  # a call comes on another channel than an answer
            thinking = replace(thinking, gap=thinking.channels_after)
        return tokens, thinking

    def _thinking_after(self, tokens: list[int], prompt: Prompt) -> Thinking | None:
        started = prompt.started if isinstance(prompt, PromptText) else None
        return self.thinking and thinking_after(tokens, started, self.thinking, self.tokenizer)

    def _cannot_think(self, sampling: SamplingParams) -> str:
        return (
            f"sampling.reasoning_tokens is {sampling.reasoning_tokens}, but {self.parser.checkpoint.name} has no marks"
            " for thinking in its chat template or its vocabulary: leave it null, or use a model that thinks."
        )


class PromptTokenizer:
    """Tokenizes a prompt together with its continuation or choices, since tokens may span the join."""

    def __init__(self, tokenizer: Tokenizer, limit: ContextLimit) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        framed, bare = tokenizer.encode("a", True), tokenizer.encode("a", False)
        first = framed.index(bare[0]) if bare else len(framed)
        self._special_tokens = framed[:first], framed[first + len(bare) :]  # before a plain text, and after it

    def fit(
        self, prompt: Prompt, at_once: bool, continuation: str | list[int] | None, sampling: SamplingParams
    ) -> Tokenized:
        """With `input.overlong=truncate`, the prompt is cut until the answer fits the context too."""
        if continuation or sampling.choices:
            self._limit.refuse_huge_answers(continuation, sampling)
        if isinstance(prompt, PromptText):
            return self.fit_text(prompt, at_once, continuation, sampling)
        if isinstance(continuation, str):
            continuation = self._tokenizer.encode(continuation, False)
        whole = Tokenized(prompt, continuation)
        return self._limit.cut_tokens(whole, sampling) if self._limit.truncates else whole

    def fit_text(
        self, prompt: PromptText, at_once: bool, continuation: str | list[int] | None, sampling: SamplingParams
    ) -> Tokenized:
        limit = self._limit

        def tokenize(parts: Sequence[str]) -> Tokenized | None:
            text = prompt.render(parts, at_once)
            if len(text) > limit.short_text and limit.is_far_too_long(text):
                return None
            if sampling.choices and limit.holds_answer:
                text, choices = self._choices_after(text, sampling.choices, prompt.answer_space)
                return self._encode(text, prompt.templated, None)._replace(choices=choices)
            return self._encode(text, prompt.templated, continuation)

        if limit.truncates:
            return limit.cut_text(prompt.parts, tokenize, continuation, sampling)
        if (whole := tokenize(prompt.parts)) is None:
            raise limit.far_too_long("prompt")
        return whole

    def _choices_after(self, text: str, choices: list[str], space: str | None) -> tuple[str, list[list[int]]]:
        """The prompt, which may have handed a space over to the choices, and their tokens."""
        if space is None and ends_in_special_token(self._tokenizer, text):
            return text, [self._tokenizer.encode(choice, False) for choice in choices]
        text, texts = spaced(text, choices) if space is None else (text, with_space(space, choices))
        return text, tokens_after(self._tokenizer, text, texts)

    def _encode(self, text: str, templated: bool, continuation: str | list[int] | None) -> Tokenized:
        encode = self._tokenizer.encode
        alone, (start, end) = encode(text, False), ([], []) if templated else self._special_tokens
        if not isinstance(continuation, str):
            return Tokenized(alone if templated else _between(start, alone, end), continuation)
        if not self._limit.holds_answer:
            return Tokenized(_between(start, alone, end), encode(continuation, False))
        # The two are tokenized as one text. A token that spans the join counts with the continuation.
        whole = encode(text + continuation, False)
        shared = next((place for place, id in enumerate(alone) if whole[place : place + 1] != [id]), len(alone))
        prompt = _between(start, whole[:shared], [])
        # Unless that token is the very first, which nothing could predict.
        return Tokenized(prompt, whole[shared:]) if prompt else Tokenized(alone, encode(continuation, False))


def waits_for_thinking(parser: RowParser, rows: Iterable[Record], constraints: bool) -> bool:
    """Whether `output.parse` makes any row's stop strings, or with `constraints` its constraint, wait for thinking."""
    if parser.sampling.stop or (constraints and parser.sampling.constrained):
        return True
    waiting = {"stop", *((*CONSTRAINTS, "response_format") if constraints else ())}
    return any(spec.own.keys() & waiting and not spec.implies_parse for spec in map(parser.parse, rows))


def _sampling_of(spec: RowSpec) -> SamplingParams:
    """A tool call that the row demands takes the place of the config's constraint."""
    if "tool_choice" in spec.own and spec.tools and spec.tools.required:
        return replace(spec.sampling, json_schema=spec.tools.schema, regex=None, choices=None)
    return spec.sampling


def _can_wait(prompt: PromptText, sampling: SamplingParams, thinking: Thinking | None) -> bool:
    """Whether a constraint can wait for thinking. It cannot if the prompt has closed the thinking already.

    Nor do choices that go on from plain text in mid-line, unless `reasoning_tokens` demands it.
    """
    if thinking is None:
        return False
    if prompt.templated or thinking.opened or sampling.choices is None or sampling.reasoning_tokens is not None:
        return True
    return spaced(prompt.render(prompt.parts, False), sampling.choices)[1] == sampling.choices


def _ending_of(prompt: PromptText) -> PromptText:
    def render(parts: Sequence[str], at_once: bool) -> str:
        text = prompt.render(parts, at_once)
        # The end of a text that is hardly longer could take more tokens than all of it, and so be truncated.
        return text[-_ENDING:] if len(text) > 2 * _ENDING else text

    return prompt._replace(render=render)


def _between(start: list[int], ids: list[int], end: list[int]) -> list[int]:
    """A text that spells out its own start or end token gets no second one."""
    return ([] if ids[: len(start)] == start else start) + ids + ([] if ids[-len(end) :] == end else end)
