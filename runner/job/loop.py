"""Keeps an engine fed with tasks, and turns what it finishes into lines of results."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from ...ops.host import available_memory
from ..engine.protocol import RequestQueue
from ..engine.request import Handle, Request, Result
from ..prompts.task import Task
from ..store.lines import Answer, Derive, answer_of, failed_answers
from .retries import Retries

# At most this many rows are prepared between two steps, so that a run of bad ones delays no result and no signal.
_ROWS_PER_STEP = 1024
_BYTES_PER_STEP = 16 << 20  # a failure or a duplicate is answered at once, and its line repeats the data of its row
_LINE_BYTES = 512
_TILE_BYTES_PER_STEP = 64 << 20  # so that the engine begins while the next images are being cut
_MEMORY_FOR_TILES = 4  # a request holds its pixels until it ends, and together they take at most one part in so many

RejectedAnswer = Callable[[Task, Result], str | None]  # the answer's text, if a validator rejects it


class Source(NamedTuple):
    """How the results of one job's tasks are treated."""

    derive: Derive | None = None
    rejected_answer: RejectedAnswer | None = None


class _HeldTiles:
    """The pixels of the requests that are under way. Those that share an image share its tiles."""

    def __init__(self) -> None:
        self.bytes = 0
        self._holders: Counter[int] = Counter()  # by a tile's identity

    @property
    def has_room(self) -> bool:
        return not self.bytes or self.bytes < self._most_bytes

    @cached_property
    def _most_bytes(self) -> int:
        return available_memory() // _MEMORY_FOR_TILES

    def count(self, task: Task, change: int) -> None:
        for tile in task.request.tiles if isinstance(task.request, Request) else ():
            before = self._holders.pop(id(tile), 0)
            if after := before + change:
                self._holders[id(tile)] = after
            self.bytes += tile.pixels.nbytes * (bool(after) - bool(before))


def answer(
    engine: RequestQueue,
    tasks: Iterable[Task],
    derive: Derive | None = None,
    has_room: Callable[[], bool] = lambda: True,
    rejected_answer: RejectedAnswer | None = None,
) -> Iterator[list[Answer]]:
    """`answer_together` for tasks of one source."""
    steps = answer_together(engine, ((0, task) for task in tasks), [Source(derive, rejected_answer)], has_room)
    return (answers.get(0, []) for answers in steps)


def answer_together(
    engine: RequestQueue,
    tasks: Iterable[tuple[int, Task]],
    sources: Sequence[Source],
    has_room: Callable[[], bool] = lambda: True,
) -> Iterator[dict[int, list[Answer]]]:
    """Yield what each step finishes. Tasks and answers go with the index of their source.

    Tasks are drawn only while the engine and the caller have room for them.
    """
    queue, waiting = Retries(engine), iter(tasks)
    running: dict[Handle, tuple[int, Task]] = {}
    running_ids: set[tuple[int, str | int]] = set()  # rows from Python are streamed, so nothing has compared their ids
    exhausted, tiles = False, _HeldTiles()
    while not exhausted or queue.busy:
        answers: dict[int, list[Answer]] = defaultdict(list)
        drawn_bytes, most_tiles = 0, tiles.bytes + _TILE_BYTES_PER_STEP
        for _ in range(0 if exhausted else _ROWS_PER_STEP):
            if drawn_bytes > _BYTES_PER_STEP or tiles.bytes > most_tiles:
                break
            if queue.busy and not (has_room() and tiles.has_room and queue.wants_more):
                break
            if (drawn := next(waiting, None)) is None:
                exhausted = True
                break
            at, task = drawn
            derive, rejected_answer = sources[at]
            drawn_bytes += rough_bytes(task.row.data)
            if isinstance(task.request, Request) and (at, task.row.id) not in running_ids:
                running[queue.add(task.request, rejected_answer and partial(rejected_answer, task))] = drawn
                running_ids.add((at, task.row.id))
                tiles.count(task, +1)
                continue
            cause = task.request if isinstance(task.request, str) else "an earlier row has the same id"
            answers[at] += failed_answers(task, cause, derive)
            drawn_bytes += len(task.samples) * (_LINE_BYTES + len(cause))
        for handle, result, last in queue.step() if queue.busy else ():
            at, task = running.pop(handle) if last else running[handle]
            answers[at].append(answer_of(task, result, sources[at].derive))
            if last:
                running_ids.remove((at, task.row.id))
                tiles.count(task, -1)
        yield answers


def rough_bytes(value: Any) -> int:
    """About how much memory a line of results takes, or a part of one."""
    if isinstance(value, dict):
        return 64 * len(value) + sum(map(rough_bytes, value.values()))
    if isinstance(value, list):
        are_numbers = bool(value) and isinstance(value[0], int | float)  # tokens and vectors, which are long
        return 32 * len(value) if are_numbers else sum(map(rough_bytes, value))
    return 32 + (len(value) if isinstance(value, str | bytes) else 0)
