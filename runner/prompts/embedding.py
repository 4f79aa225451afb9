"""Turns a row into a request for an embedder, a cross-encoder or a classifier, as their own libraries tokenize it."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import date

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.presets import card_prompts
from ...models.embedders import qwen3_reranker
from ...models.embedders.pipeline import Pipeline
from ...ops import SetupError
from ..engine.request import Request
from ..quoting import listed, shown
from ..readers.document_files import with_default_column
from ..readers.records import RowError
from ..settings.input import InputSettings, PairSettings
from ..settings.sampling import CONSTRAINTS, SamplingParams
from ..text.framing import Framed, Framer
from ..text.template import ChatTemplate
from ..text.tokenizer import Tokenizer
from ..text.turns import Turn
from .near_misses import NearMisses
from .prompt_text import PromptText, PromptWriter
from .row_spec import RowParser, RowSpec
from .task import Task

_NO_ANSWER = SamplingParams(max_tokens=0)
# These ask for something of generated tokens. The other sampling keys only steer them, and are passed over.
_OF_TOKENS = (
    *CONSTRAINTS,
    *("n", "logprobs", "top_logprobs", "prompt_logprobs", "reasoning_tokens", "stop_on_repeat", "retries"),
)


def settings_for(checkpoint: Checkpoint, settings: InputSettings) -> InputSettings:
    """The settings by which this model's rows are read."""
    if isinstance(settings, PairSettings):
        return settings
    field = checkpoint.pipeline.field if checkpoint.pipeline else None
    named = [f"input.{key}" for key in ("query_column", "document_column") if getattr(settings, key) is not None]
    if field != "score" and not named:
        settings = with_default_column(settings)
        settings.require_a_field()
        return settings
    if field in (None, "embedding"):
        may_be_one = field is None and checkpoint.config.get("model_type") == "qwen3"
        raise SetupError(
            f"{named[0]} is set, but {checkpoint.name} is no reranker. Use input.column or input.template."
            + " For a copy of Qwen3-Reranker, set model.reranker=qwen3." * may_be_one
        )
    if settings.pieces or settings.history or settings.prompt is not None:
        given = settings.prompt_setting if settings.prompt is None else "input.prompt"
        if field != "score":
            raise SetupError(f"{given} gives one text, and {named[0]} one of a pair. Leave out one of them.")
        raise SetupError(
            f"{given} is set, but {checkpoint.name} scores pairs. Give rows with query and document, "
            "or name other fields with input.query_column and input.document_column."
        )
    pair = PairSettings(**{key.name: getattr(settings, key.name) for key in fields(settings)})
    if len(pair.prompt_columns) == 1:
        raise SetupError(f"input.query_column and input.document_column are both {listed(pair.prompt_columns)}.")
    return pair


class EmbeddingPrompter:
    """The `Prompter` of a model that generates nothing. Only a reranker's prompts may go through a chat template."""

    thinking = None

    def __init__(self, parser: RowParser, tokenizer: Tokenizer, pipeline: Pipeline, context: int) -> None:
        checkpoint, settings = parser.checkpoint, parser.settings
        self.parser, self.tokenizer, self._context = parser, tokenizer, context
        self._makes = f"{checkpoint.name} makes {pipeline.makes} and no text"
        self._pipeline, self._plain = pipeline, replace(_NO_ANSWER, choices=list(pipeline.labels) or None)
        fits = {"system": pipeline.templated, "gold": pipeline.labels}
        unfit = [f"input.{key}" for key in fits if not fits[key] and getattr(settings, key) is not None]
        if unfit := unfit + [f"sampling.{key}" for key in self._asked_of_tokens(parser.sampling)]:
            raise SetupError(f"{unfit[0]} is set, but {self._makes}. Leave it out.")
        # A decoder may have kept the chat template of the model that it was made from.
        self._writer = PromptWriter(checkpoint, settings, date.min, uses_template=False)
        self._near_misses = NearMisses()
        self._pairs = isinstance(settings, PairSettings)
        self._template = _pair_template(checkpoint, pipeline) if pipeline.templated else None
        self._framer = Framer(tokenizer, context, self._pairs, pipeline.lower_case)
        if self._framer.room < 1:
            raise SetupError(f"model.max_length is {context}, which the special tokens alone fill. Raise it.")
        self._prefix, self._prefixed_already = _prefixes(checkpoint.name, pipeline, settings.prompt_name)
        self._skipped = self._framer.opening(self._prefix) if self._prefix else 0
        around = self._rendered(self._pair_turns(["", ""])) if self._template else self._prefix
        room = self._framer.room - len(tokenizer.encode(around, False))
        if (settings.chunk_tokens or 0) > room and settings.overlong != "truncate":
            raise SetupError(
                f"input.chunk_tokens is {settings.chunk_tokens}, but {checkpoint.name} has room for {room} tokens of "
                f"text. Use {room} or fewer, and leave room for the rest of the prompt."
            )

    def task(self, spec: RowSpec, samples: Sequence[int]) -> Task:
        if spec.data and not self.parser.settings.prompt_columns:
            self._near_misses.notice(spec)
        try:
            framed = self._tokenized(spec)
        except ValueError as error:
            return Task(spec, samples, str(error))
        request = Request(spec.id, framed.tokens, _NO_ANSWER, noise_key=spec.id, samples=list(samples))
        request.first_part, request.dimensions = framed.first_part, spec.own.get("dimensions")
        return Task(spec, samples, request, framed.cut)

    def parses(self, spec: RowSpec) -> bool:
        return False

    def parse_context(self, spec: RowSpec, truncated: bool) -> None:
        return None

    def _tokenized(self, spec: RowSpec) -> Framed:
        prompt = self._writer.write(spec)
        if spec.own and (unfit := [*spec.own.keys() & {"continuation"}, *self._asked_of_tokens(spec.sampling)]):
            raise RowError(f"{unfit[0]} is set, but {self._makes}: remove it")
        framed = self._framed(spec, prompt)
        if framed.cut and self.parser.settings.overlong != "truncate":
            raise self._overlong()
        while len(framed.tokens) > 1 and framed.tokens[-1] == self._pipeline.padding:
            framed = framed._replace(tokens=framed.tokens[:-1])
        has_one_token_type = self._template or (self._pipeline.labels and not self._pairs)
        return framed._replace(first_part=len(framed.tokens)) if has_one_token_type else framed

    def _asked_of_tokens(self, sampling: SamplingParams) -> list[str]:
        """The keys that are set, of those that need generated tokens. A classifier's own labels may be the choices."""
        return [key for key in _OF_TOKENS if getattr(sampling, key) not in (None, getattr(self._plain, key))]

    def _framed(self, spec: RowSpec, prompt: PromptText | list[int]) -> Framed:
        if not isinstance(prompt, PromptText):
            return self._framer.ids(prompt, self.parser.checkpoint.end_tokens)
        if self._template:
            return self._templated(spec, prompt.parts)
        if self._pairs:
            query, document = prompt.parts
            return self._framer.pair(self._prefix + query, document)
        framed = self._framer.text(prompt.parts, lambda parts: self._prefixed(prompt.render(parts, False)))
        return framed._replace(first_part=self._skipped)

    def _templated(self, spec: RowSpec, pair: list[str]) -> Framed:
        if pair[0].startswith(qwen3_reranker.OPENING):  # scripts for other engines write the prompt out
            if self.parser.settings.system is not None:
                raise RowError("the query holds the whole prompt, which leaves no place for input.system: drop one")
            return self._framer.text(pair, "".join)
        if self.parser.settings.system is None:
            return self._framer.templated(pair, lambda pair: self._rendered(self._pair_turns(pair)))
        parts, turns_of = self._writer.with_system(spec, pair, self._pair_turns)
        return self._framer.templated(parts, lambda parts: self._rendered(turns_of(parts)))

    def _pair_turns(self, pair: Sequence[str]) -> list[Turn]:
        """The checkpoint's prompt is the instruction, unless `input.system` gives one."""
        instructed = self._prefix and self.parser.settings.system is None
        turns = [("system", self._prefix)] * bool(instructed) + [("query", pair[0]), ("document", pair[1])]
        return [{"role": role, "content": content} for role, content in turns]

    def _rendered(self, turns: list[Turn]) -> str:
        assert self._template
        return self._template.render(turns, {"add_generation_prompt": False}, date.min)

    def _prefixed(self, text: str) -> str:
        return text if self._prefixed_already and self._prefixed_already.match(text) else self._prefix + text

    def _overlong(self) -> RowError:
        what, length = "query and document are" if self._pairs else "text is", self._context
        grow = f"raise model.max_length (up to {self.parser.checkpoint.max_length}), "
        split = "lower" if self.parser.settings.chunk_tokens else "split the text into several rows with"
        return RowError(
            f"the {what} longer than the model's limit of {length} tokens: {split} input.chunk_tokens, "
            f"{grow * self.parser.checkpoint.takes_more_than(length)}or set input.overlong=truncate to drop the rest"
        )


def _pair_template(checkpoint: Checkpoint, pipeline: Pipeline) -> ChatTemplate:
    special_tokens = checkpoint.tokenizer_files.special_tokens
    template = ChatTemplate(pipeline.template, special_tokens) if pipeline.template else ChatTemplate.of(checkpoint)
    if template is None or not template.prints("query", "document"):
        raise SetupError(
            f"{checkpoint.name} scores pairs through a chat template, but has none that takes the roles query and "
            "document. Use a template that prints both."
        )
    return template


def _prefixes(model: str, pipeline: Pipeline, name: str | None) -> tuple[str, re.Pattern[str] | None]:
    """What goes before each text, and the starts by which a text shows that it has its prefix already.

    Other tools leave the prompts of a model card to the user, so a text may well come with one. Those in a checkpoint's
    files always go before it, as in sentence-transformers. Where a prompt is asked for by name, no other counts.
    """
    card = card_prompts(model)
    prompts = pipeline.prompts | {key: text for key, text in card.texts.items() if not pipeline.prompts.get(key)}
    known = [text for text in card.texts.values() if name is None or text == prompts.get(name)]
    if name is None:
        name = pipeline.default_prompt or card.default or ""
    if name and name not in prompts:
        cure = f"Use one of {listed(prompts)}" if prompts else "Put the text in input.template"
        raise SetupError(f"input.prompt_name is {shown(name)}, and {model} has no such prompt. {cure}.")
    starts = "|".join(re.escape(text.strip()) for text in known)
    return prompts.get(name, ""), re.compile(rf"\s*({starts})") if starts else None
