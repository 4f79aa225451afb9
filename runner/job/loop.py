"""Keeps a runner fed with tasks, and turns what it finishes into lines of results."""

from collections.abc import Callable, Iterable, Iterator

from ..engine.request import Request, Result
from ..engine.worker import Profile as Profile  # these two were released under this path
from ..engine.worker import Stepper
from ..engine.worker import Worker as Worker
from ..input.rows import Row
from ..input.task import Task
from ..output.answers import Answer, Line, answer_of

# So many rows at most are prepared between two steps, so that a run of bad ones delays no result and no signal.
_ROWS_PER_STEP = 1024


def answer(
    worker: Stepper, tasks: Iterable[Task], derive: Callable[[Row, Line], Line] | None = None
) -> Iterator[list[Answer]]:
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
                answers += [answer_of(task, failure, derive) for failure in failures]
        for result in worker.step() if worker.busy else ():
            task = running[result.id]
            answers.append(answer_of(task, result, derive))
            task.answered += 1
            if task.answered == len(task.samples):
                del running[result.id]
        yield answers
