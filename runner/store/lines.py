"""A result as a line of `results.jsonl`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from ..engine.request import Result
from ..prompts.row_spec import RowSpec
from ..prompts.task import Task

Line = dict[str, Any]
Derive = Callable[[RowSpec, Line], Line]  # adds the fields that follow from a row and its answer
IsRejudged = Callable[[RowSpec, Line], bool]  # whether today's validators would have kept another attempt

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
    "choice_mass",
    "attempts",
    "rejected_answers",
)


class Answer(NamedTuple):
    number: int  # of the row
    line: Line


def answer_of(task: Task, result: Result, derive: Derive | None = None) -> Answer:
    line: Line = {
        "id": task.row.id,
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
    if result.embedding is not None:
        line["embedding"] = shortest(np.frombuffer(result.embedding, np.float32))
    if result.score is not None:
        line["score"] = shortest(np.float32(result.score))
    if task.parses:
        line["reasoning"] = None  # tells the pass that derives fields, which most jobs are spared, to come here
    if task.truncated:
        line["truncated"] = True
    if result.error is not None:
        line["error"] = f"line {task.row.line}: {result.error}"
    if result.retry:
        line["retry"] = True
    if task.row.data:
        line["input"] = task.row.data
    return Answer(task.row.number, line if derive is None else derive(task.row, line))


def failed_answers(task: Task, cause: str, derive: Derive | None = None) -> list[Answer]:
    """A failure for each sample of a task that never reaches the engine."""
    failures = (Result(sample, finish_reason="error", error=cause, retry=task.retry) for sample in task.samples)
    return [answer_of(task, failure, derive) for failure in failures]


def as_result_of(task: Task, line: Line) -> Line:
    """A stored line's answer, with the id and the data of the task's row."""
    answer = {name: value for name, value in line.items() if name != "input"}
    return answer | {"id": task.row.id} | ({"input": task.row.data} if task.row.data else {})


def shortest(values: np.ndarray | np.float32) -> Any:
    """float32 values as the Python floats with the shortest decimals that give them back: 9 digits at most, not 17."""
    return orjson.loads(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))
