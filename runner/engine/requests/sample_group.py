"""The usual kind of request: it generates samples."""

from collections.abc import Iterator
from dataclasses import replace
from math import fsum

from ....ops import Entropy, Sampler
from ...text.grammar_state import Grammar
from ..model_info import ModelInfo
from ..request import Request
from ..sequence import Sequence
from ..statistics import Statistics
from .generation import Generation, Stopping
from .group import Group, sampler_key
from .repetition import RepetitionDetector
from .state import Progress
from .thinking import ThinkingTracker
from .token_records import TokenRecords


class SampleGroup(Group):
    """A sequence for each sample."""

    def __init__(
        self,
        request: Request,
        model_info: ModelInfo,
        entropy: Entropy,
        statistics: Statistics,
        until_answer: bool = False,
    ) -> None:
        """Raises ValueError if the request cannot run. With `until_answer`, a sample is only the model's thinking."""
        super().__init__(request, model_info, statistics, len(request.samples) if request.sampling.max_tokens else 0)
        self._entropy, self._until_answer = entropy, until_answer
        self._under_way: dict[Sequence, tuple[int, Generation]] = {}  # each with its sample
        self._grammar()  # a bad one is refused here, once for all samples

    def _answers(self) -> Iterator[Sequence]:
        """Made on demand, so that a large `n` takes memory only for the samples under way."""
        for sample in self._request.samples:
            generation = self._generation(sample)
            if sample in self._request.begun:
                generation.go_on_from(self._request.begun[sample])
            self._under_way[generation] = sample, generation
            yield generation

    def _answer_positions(self) -> tuple[int, int]:
        stopping, count = self._stopping(), len(self._request.samples)
        return count * min(stopping.fewest_tokens, stopping.max_tokens), count * stopping.max_tokens

    def _finish(self, sequence: Sequence) -> Progress:
        sample, generation = self._under_way.pop(sequence)
        if generation.error:
            return Progress([self._failure(sample, generation)])
        tokens, stopping = generation.tokens[generation.prompt_length :], generation.stopping
        records = generation.records or TokenRecords(generation.sampler)
        result = self._result(sample, generation, tokens, records.logprobs, records.top_logprobs)
        result.finish_reason = "stop" if stopping.stopped else "repetition" if stopping.repeated else "length"
        result.text = stopping.text_of(tokens, self._model_info.tokenizer, self._prompt.tokens)
        if self._entropy:
            result.entropy = records.entropies
            result.mean_entropy = fsum(records.entropies) / len(records.entropies) if records.entropies else None
        return Progress([result])

    def _generation(self, sample: int) -> Generation:
        sampling, model_info, length = self._request.sampling, self._model_info, len(self._prompt.tokens)
        stopping = self._stopping()
        sampler = Sampler(
            temperature=float(sampling.temperature),
            top_k=max(sampling.top_k, 0),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            key=sampler_key(self._request, sample),
            prompt_length=length,
            logprobs=sampling.logprobs,
            top_logprobs=sampling.top_logprobs,
            entropy=self._entropy,
            logit_bias=tuple(sampling.biases.items()),
        )
        if sampling.min_tokens:
            held = tuple(sorted(token for token in stopping.end_tokens if token < model_info.vocab_size))
            sampler = replace(sampler, held_tokens=held, held_until=length + sampling.min_tokens)
        return Generation(self._prompt, sampler, stopping)

    def _stopping(self) -> Stopping:
        sampling, model_info, grammar = self._request.sampling, self._model_info, self._grammar()
        context = self._prompt.tokens
        limit = min(sampling.max_tokens, model_info.max_length - len(context))
        if constrained := bool(grammar or self._until_answer):
            stopping = Stopping(limit, sampling.min_tokens, grammar=grammar, until_answer=self._until_answer)
        else:
            stopping = Stopping.by_text(sampling, limit, model_info.tokenizer, context, model_info.end_tokens)
        if sampling.stop_on_repeat:
            stopping.repetition = RepetitionDetector(sampling.stop_on_repeat)
        if thinking := self._request.thinking:
            ends = {*model_info.end_tokens, *sampling.stop_token_ids}
            stopping.thinking = ThinkingTracker(thinking, sampling.reasoning_tokens, constrained, ends, model_info)
        return stopping

    def _grammar(self) -> Grammar | None:
        sampling, grammars = self._request.sampling, self._model_info.grammars
        if (schema := sampling.schema_text) is not None:
            return grammars.start("json_schema", schema, sampling.stop_token_ids)
        return None if sampling.regex is None else grammars.start("regex", sampling.regex, sampling.stop_token_ids)
