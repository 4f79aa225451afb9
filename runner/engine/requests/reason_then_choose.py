"""A request with choices whose model thinks first: each sample thinks, and the choices are scored after that."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ....ops import Entropy
from ..cache.forks import Fork
from ..model_info import ModelInfo
from ..request import Request, Result
from ..sequence import Sequence
from ..statistics import Statistics
from .choice_group import ChoiceGroup
from .generation import Generation
from .sample_group import SampleGroup
from .state import Progress


class ReasonThenChoose:
    """A `RequestState` made of a `SampleGroup` that thinks, and then a `ChoiceGroup` for each sample."""

    def __init__(self, request: Request, model_info: ModelInfo, statistics: Statistics) -> None:
        """Raises ValueError if the request cannot run."""
        self._request, self._model_info = request, model_info
        sampling = request.sampling
        longest = len(model_info.prompt_of(request).tokens) + max(map(len, self._chooser(Result(0)).choices))
        limit = min(sampling.max_tokens, model_info.max_length + 1 - longest)
        thinking = replace(request, sampling=replace(sampling, choices=None, min_tokens=0, max_tokens=limit))
        self._thinker = SampleGroup(thinking, model_info, Entropy.OFF, statistics, until_answer=True)
        self._choosers: dict[Sequence, tuple[ChoiceGroup, Result]] = {}  # by a choice's sequence, with the thinking

    def sequences(self) -> Iterator[Sequence]:
        return self._thinking(self._thinker.sequences())

    def finish(self, sequence: Sequence) -> Progress:
        if sequence in self._choosers:
            chooser, thought = self._choosers.pop(sequence)
            choices, follow_ups = chooser.finish(sequence)
            return Progress([_joined(thought, it) for it in choices], self._choosing(follow_ups, chooser, thought))
        thoughts, follow_ups = self._thinker.finish(sequence)
        if not isinstance(sequence, Generation):  # the stem
            return Progress(thoughts, self._thinking(follow_ups))
        (thought,), fork = thoughts, sequence.fork or Fork(0)
        if thought.finish_reason != "stop":
            fork.branches = 0
            return Progress([thought])
        if len(thought.token_ids) == 1 and not (self._request.thinking and self._request.thinking.opened):
            thought = replace(thought, text="", token_ids=[], logprobs=[], top_logprobs=[])  # it would not think
            fork.branches = 0  # the choices need the prompt's last logits again
        chooser = self._chooser(thought)
        (root,) = chooser.sequences()
        root.origins = (fork,) if fork.branches else ()
        return Progress([], self._choosing([root], chooser, thought))

    def positions_after_prompt(self) -> tuple[int, int]:
        fewest, most = self._thinker.positions_after_prompt()
        return fewest, most + len(self._request.samples) * (1 + self._chooser(Result(0)).positions_after_prompt()[1])

    def _thinking(self, sequences: Iterable[Sequence]) -> Iterator[Sequence]:
        for sequence in sequences:
            sequence.fork = sequence.fork or Fork(branches=1)
            yield sequence

    def _choosing(self, sequences: Iterable[Sequence], chooser: ChoiceGroup, thought: Result) -> Iterator[Sequence]:
        for sequence in sequences:
            self._choosers[sequence] = chooser, thought
            yield sequence

    def _chooser(self, thought: Result) -> ChoiceGroup:
        request = self._request
        sampling, prompt = replace(request.sampling, prompt_logprobs=False), request.prompt + thought.token_ids
        asked = replace(request, prompt=prompt, sampling=sampling, samples=[thought.sample])
        return ChoiceGroup(asked, self._model_info, Statistics())  # the thinker has counted the prompt


def _joined(thought: Result, choice: Result) -> Result:
    result = replace(choice, prompt_tokens=thought.prompt_tokens)
    if choice.error is None:
        result.prompt_logprobs = thought.prompt_logprobs
        for name in ("text", "token_ids", "logprobs", "top_logprobs"):
            if getattr(choice, name) is not None:
                setattr(result, name, getattr(thought, name) + getattr(choice, name))
    return result
