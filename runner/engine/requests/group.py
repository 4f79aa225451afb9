"""What the requests of a model that predicts tokens have in common: a prompt that is computed once, and results."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from hashlib import blake2b

from ...text.decoding import opens_text
from ...text.spelling import Speller
from ..cache.forks import Fork
from ..model_info import ModelInfo
from ..request import Request, Result, TopLogprob
from ..sequence import Sequence
from ..statistics import Statistics
from .scoring import Scoring
from .state import Progress


def sampler_key(request: Request, sample: int) -> int:
    """The 64 bits from which a sample's noise follows, the same in every process. Through JSON, 1 and "1" differ."""
    text = json.dumps([request.sampling.seed, request.noise_key, sample, *[request.attempt] * (request.attempt > 0)])
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), "little")


class Group(ABC):
    """A `RequestState` whose subclass says which sequences answer the prompt.

    If several do, or if the prompt is to be scored, a stem goes first. It computes all of the prompt but the last
    token, whose logits each answer needs for itself, and the answers are its branches.
    """

    def __init__(self, request: Request, model_info: ModelInfo, statistics: Statistics, answers: int = 1) -> None:
        """Raises ValueError if the request cannot run. `answers` is how many sequences `_answers` will make."""
        model_info.check(request)
        self._request, self._model_info, self._statistics = request, model_info, statistics
        self._prompt = model_info.prompt_of(request)
        self._counted_prompt = False
        self._stem: Scoring | None = None
        tokens = self._prompt.tokens
        if request.sampling.prompt_logprobs or (answers > 1 and len(tokens) > 1):
            unscored = 1 if request.sampling.prompt_logprobs else len(tokens) - 1
            self._stem = Scoring(self._prompt._replace(tokens=tokens[:unscored]), tokens[unscored:])
            self._stem.fork = Fork(answers)

    def sequences(self) -> Iterator[Sequence]:
        return self._adapted([self._stem] if self._stem else self._answers())

    def finish(self, sequence: Sequence) -> Progress:
        if sequence is not self._stem:
            results, follow_ups = self._finish(sequence)
            return Progress(results, follow_ups and self._adapted(follow_ups))
        if sequence.error and self._request.sampling.prompt_logprobs:
            return Progress([self._failure(sample, sequence) for sample in self._request.samples])
        return Progress([], self._adapted(self._answers(), sequence.fork))

    def positions_after_prompt(self) -> tuple[int, int]:
        fewest, most = self._answer_positions()
        shared = not self._prompt.attachments  # the first of them is the prompt's last, unless an encoder has that
        return max(fewest - shared, 0), max(most - shared, 0)

    @abstractmethod
    def _answers(self) -> Iterable[Sequence]:
        """The sequences that start from the prompt."""

    @abstractmethod
    def _finish(self, sequence: Sequence) -> Progress:
        """Take back one of those, or of their follow-ups."""

    @abstractmethod
    def _answer_positions(self) -> tuple[int, int]:
        """The fewest and the most positions that give logits for the answers."""

    def _adapted(self, sequences: Iterable[Sequence], origin: Fork | None = None) -> Iterator[Sequence]:
        for sequence in sequences:
            if self._request.adapter is not None:
                sequence.use_adapter(*self._model_info.adapters[self._request.adapter])
            if origin:
                sequence.origins = (origin,)
            yield sequence

    def _failure(self, sample: int, failed: Sequence) -> Result:
        length = len(self._request.prompt)
        return Result(sample, finish_reason="error", prompt_tokens=length, error=failed.error, retry=failed.retry)

    def _result(
        self,
        sample: int,
        first: Sequence,
        tokens: list[int],
        logprobs: Iterable[float],
        top_logprobs: Iterable[list[tuple[int, float]]],
    ) -> Result:
        """A result with these tokens, and the records that the request asks for. `first` began its answer."""
        sampling, tokenizer = self._request.sampling, self._model_info.tokenizer
        result = Result(sample, token_ids=list(tokens), prompt_tokens=len(self._request.prompt))
        if sampling.logprobs:
            result.logprobs = list(logprobs)
        if sampling.top_logprobs:
            spell, opens = Speller(tokenizer), opens_text(tokenizer, self._prompt.tokens)
            result.top_logprobs = []
            for token, top in zip(tokens, top_logprobs, strict=True):
                result.top_logprobs.append([TopLogprob(id, spell(id, opens).text, logprob) for id, logprob in top])
                opens = opens and spell(token).special
        if self._stem and sampling.prompt_logprobs:
            result.prompt_logprobs = [None, *self._stem.records.logprobs]
        computed_prompt = first if self._counted_prompt else self._stem or first
        self._counted_prompt = True
        self._statistics.prompt_tokens += result.prompt_tokens
        self._statistics.cached_prompt_tokens += min(computed_prompt.cached_tokens or 0, result.prompt_tokens)
        return result
