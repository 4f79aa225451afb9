"""A request to a model that makes a vector of its prompt: an embedding, a score, or the logits of its labels."""

from collections.abc import Iterator
from math import fsum, sqrt

import numpy as np

from ....models.embedders.pipeline import Pipeline
from ....ops import Sampler, Span
from ....ops.elementary import exp
from ..executor import StepOutput
from ..request import Request, Result
from ..sequence import Prompt, Sequence
from ..statistics import Statistics
from .choices import probabilities
from .state import Progress


class Pooling(Sequence):
    """A sequence with one pick, at its last position, for which the step gives a vector."""

    def __init__(self, tokens: list[int], first_part: int) -> None:
        super().__init__(Prompt(tokens), Sampler(prompt_length=first_part))
        self.known = self.max_positions = len(tokens)
        self.first_logit_position = len(tokens) - 1
        self.vector = np.empty(0, np.float32)

    def advance(self, span: Span, output: StepOutput, first: int) -> int:
        if span.picks:
            self.vector, self.first_logit_position, self.finished = output.vectors[first], self.known, True
            if not np.isfinite(self.vector).all():
                self.fail("the model's output is not finite here: check its weights, or try model.dtype=float32.")
        return 0


class PoolingGroup:
    """A `RequestState` with one sequence, whose vector serves every sample."""

    def __init__(self, request: Request, pipeline: Pipeline, statistics: Statistics) -> None:
        self._samples, self._pipeline, self._statistics = request.samples, pipeline, statistics
        self._sequence = Pooling(request.prompt, request.first_part)
        self._dimensions = request.dimensions or (pipeline.width if pipeline.shortened else None)

    def sequences(self) -> Iterator[Sequence]:
        yield self._sequence

    def positions_after_prompt(self) -> tuple[int, int]:
        return 0, 0

    def finish(self, sequence: Sequence) -> Progress:
        return Progress([self._result(sample) for sample in self._samples])

    def _result(self, sample: int) -> Result:
        sequence, pipeline = self._sequence, self._pipeline
        result = Result(sample, prompt_tokens=sequence.known)
        if sequence.error:
            result.finish_reason, result.error, result.retry = "error", sequence.error, sequence.retry
            return result
        vector = sequence.vector
        if pipeline.field == "embedding":
            result.embedding = (shortened(vector, self._dimensions) if self._dimensions else vector).tobytes()
        elif pipeline.field == "score":
            result.score = _sigmoid(vector.item()) if pipeline.sigmoid else vector.item()
        else:
            logits = vector.tolist()
            shares = map(_sigmoid, logits) if pipeline.sigmoid else probabilities(logits)
            result.choice_probs = dict(zip(pipeline.labels, shares, strict=True))
            result.text = pipeline.labels[logits.index(max(logits))]
            result.confidence = result.choice_probs[result.text]
        self._statistics.prompt_tokens += sequence.known
        self._statistics.cached_prompt_tokens += sequence.cached_tokens or 0
        return result


def shortened(vector: np.ndarray, dimensions: int) -> np.ndarray:
    """A float32 vector's first values, scaled to length 1. The sum is exact, so every processor gets the same bits."""
    kept = vector[:dimensions].astype(np.float64)
    return (kept / (sqrt(fsum((kept * kept).tolist())) or 1)).astype(np.float32)


def _sigmoid(x: float) -> float:
    small = exp(-abs(x))
    return float(np.float32((1 if x >= 0 else small) / (1 + small)))
