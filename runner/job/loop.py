"""Keeps a runner fed with tasks, and turns what it finishes into lines of results."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..engine.request import Request, Result
from ..engine.statistics import Statistics
from .rows import Row

# So many rows at most are prepared between two steps, so that a run of bad ones delays no result and no signal.
_ROWS_PER_STEP = 1024
_OPTIONAL_FIELDS = (
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "entropy",
    "mean_entropy",
    "logprob",
    "is_greedy",
    "choice_probs",
    "confidence",
)


class Profile(Protocol):
    def phase(self, name: str) -> AbstractContextManager[None]: ...

    def table(self) -> str: ...

    def write(self, path: Path) -> None: ...


class Worker(Protocol):
    """What a job needs of a runner, or of a pool of them."""

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Result]: ...

    @property
    def wants_more(self) -> bool: ...

    @property
    def busy(self) -> bool: ...

    @property
    def statistics(self) -> Statistics: ...

    @property
    def profiler(self) -> Profile: ...

    @property
    def backend_name(self) -> str: ...

    @property
    def exact(self) -> bool: ...


@dataclass(slots=True)
class Task:
    """A row that is ready for the runner, or the reason why it is not."""

    row: Row
    samples: Sequence[int]  # those to be made
    request: Request | str
    data: dict[str, Any]  # the row's other fields
    truncated: bool = False
    answered: int = 0


class Answer(NamedTuple):
    number: int  # of the row
    line: dict[str, Any]  # as `results.jsonl` holds it


def answer(worker: Worker, tasks: Iterable[Task]) -> Iterator[list[Answer]]:
    """After each step, what it finished. Tasks are drawn only as the worker has room for them."""
    waiting = iter(tasks)
    running: dict[str | int, Task] = {}
    exhausted = False
    while not exhausted or worker.busy:
        answers: list[Answer] = []
        for _ in range(0 if exhausted else _ROWS_PER_STEP):
            if worker.busy and not worker.wants_more:
                break
            if (task := next(waiting, None)) is None:
                exhausted = True
                break
            if isinstance(task.request, Request) and task.row.id not in running:
                running[task.row.id] = task
                worker.add(task.request)
            else:
                cause = task.request if isinstance(task.request, str) else "an earlier row has the same id"
                failures = (Result(task.row.id, sample, finish_reason="error", error=cause) for sample in task.samples)
                answers += [_answer(task, failure) for failure in failures]
        for result in worker.step() if worker.busy else ():
            task = running[result.id]
            answers.append(_answer(task, result))
            task.answered += 1
            if task.answered == len(task.samples):
                del running[result.id]
        yield answers


def _answer(task: Task, result: Result) -> Answer:
    line: dict[str, Any] = {
        "id": result.id,
        "sample": result.sample,
        "text": result.text,
        "token_ids": result.token_ids,
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
    }
    for name in _OPTIONAL_FIELDS:
        if (value := getattr(result, name)) is not None:
            line[name] = value
    if result.top_logprobs is not None:
        line["top_logprobs"] = [[entry._asdict() for entry in top] for top in result.top_logprobs]
    if task.truncated:
        line["truncated"] = True
    if result.error is not None:
        line["error"] = f"line {task.row.line}: {result.error}"
    if result.retry:
        line["retry"] = True
    if task.data:
        line["input"] = task.data
    return Answer(task.row.number, line)
