"""Computes a sample of a job's rows again, and holds each result against its stored line."""

import json
import random
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

from loguru import logger

from ...ops import SetupError
from ..engine.request import Result
from ..job.loop import answer
from ..prompts.task import Task
from ..quoting import shown
from ..readers.images.pinning import DIGESTS
from ..readers.records import Record
from ..results.derived import Deriver
from ..store.journal import result_line
from ..store.lines import Line, answer_of
from ..store.request_digest import request_digest
from .finding import Finding, Verdict
from .rebuild import Rebuilt

_SHOWN = 5  # differences
_LETTERS_BEFORE = 20  # that are shown of two texts before they part
_ABSENT = object()
# Pydantic validators are code of the job's caller. These fields of an answer that they rejected cannot be made again.
_OF_A_REJECTION = ("parsed", "validation_error", "answer", "correct")


def compare_sample(job: Rebuilt, size: int, seed: int, damaged: list[int]) -> Finding:
    """The rows of the `damaged` lines join the sample."""
    total = len(job.first_slots) - 1
    numbers = set(random.Random(seed).sample(range(total), min(size, total)))
    numbers.update(bisect_right(job.first_slots, line) - 1 for line in damaged)
    comparison = _Comparison(job)
    if numbers:
        logger.info("Computing {:,} of the {:,} rows in {} again", len(numbers), total, job.folder.path)
        comparison.run(sorted(numbers))
    isa = f" ({job.engine.isa})" if job.engine.isa else ""
    sample = f"{len(numbers):,} of {total:,} rows, with --seed {seed}, on {job.engine.arithmetic()[0]}{isa}"
    if comparison.differing:
        lines = [f"{comparison.differing:,} of {comparison.compared:,} results differ, in {sample}."]
        lines += [text for _, text in comparison.first_differences] + ([job.doubt] if job.doubt else [])
        return Finding(job.folder.path, Verdict.CANNOT_TELL if job.doubt else Verdict.DIFFERS, "\n".join(lines))
    lines = [f"{comparison.compared:,} results have the same bytes, in {sample}."]
    if comparison.failed:
        lines.append(f"Results that had failed, and so have nothing to compare: {comparison.failed:,}.")
    if comparison.unfinished:
        lines.append(f"{comparison.unfinished:,} of those have an answer here. Run the job again to finish them.")
    if comparison.rejected:
        lines.append(f"Rejected by a validator, so that only the answer was compared: {comparison.rejected:,}.")
    if job.rows is None:
        lines.append(
            "The input is not at hand, so the rows were taken from each result's `input`. Fields that no prompt uses,"
            " such as a gold label, were not checked."
        )
    is_open = comparison.unfinished or (comparison.failed and not comparison.compared)
    verdict = Verdict.CANNOT_TELL if is_open else Verdict.AGREES
    return Finding(job.folder.path, verdict, "\n".join(lines))


class _Comparison:
    """It holds the stored lines only of the rows that are under way."""

    def __init__(self, job: Rebuilt) -> None:
        self.compared = self.differing = self.failed = self.rejected = 0
        self.unfinished = 0  # failures that are blamed on a speed setting, and that have an answer here
        self.first_differences: list[tuple[int, str]] = []  # by their lines
        self._job, self._parser = job, Deriver(job.prompter, parse=True)
        self._waiting: dict[tuple[int, int], tuple[Task, bytes]] = {}  # by the row's number and the sample's

    def run(self, numbers: list[int]) -> None:
        for answers in answer(self._job.engine.load(), self._tasks(numbers), rejected_answer=self._rejected_answer):
            for number, line in answers:
                task, stored = self._waiting.pop((number, line["sample"]))
                self._compare(self._job.first_slots[number] + line["sample"], stored, task, line)

    def _tasks(self, numbers: list[int]) -> Iterator[Task]:
        job, place = self._job, 0
        with job.folder.results.open("rb") as results, job.folder.requests.open("rb") as requests:
            for number in numbers:
                first, end = job.first_slots[number], job.first_slots[number + 1]
                lines, place = list(islice(results, first - place, end - place)), end
                row = self._row_in(_loaded(lines[0]), number) if job.rows is None else job.rows[number]
                task = job.prompter.task(job.prompter.parser.parse(row), range(len(lines)))
                requests.seek(8 * first)
                is_same_request = requests.read(8) == request_digest(task).to_bytes(8, "little")
                if not (is_same_request or "error" in _loaded(lines[0])):
                    if isinstance(task.request, str) and DIGESTS in row.fields:
                        raise SetupError(f"The row with the id {shown(row.id)} cannot be computed: {task.request}.")
                    raise SetupError(
                        f"The row with the id {shown(row.id)} now makes another request than the job's, as when a"
                        " release corrects a prompt, or job.json was edited.\nVerify it with the release that wrote it."
                    )
                self._waiting |= {(number, sample): (task, line) for sample, line in enumerate(lines)}
                yield task

    def _row_in(self, line: Line, number: int) -> Record:
        """Under a template or a column, a result has all the fields of its row."""
        id, fields = line.get("id", number), line.get("input")
        fields = (fields if isinstance(fields, dict) else {}) | {self._job.prompter.parser.settings.id_field: id}
        return Record(number + 1, fields, None, number, id if isinstance(id, str | int) else number)

    def _rejected_answer(self, task: Task, result: Result) -> str | None:
        """Stands in for the job's validators, by the answers that its line says they rejected."""
        rejected = _loaded(self._waiting[task.row.number, result.sample][1]).get("rejected_answers")
        if not isinstance(rejected, list):
            return None
        text = self._parser(task.row, answer_of(task, result).line)["text"]
        return text if text in rejected else None

    def _compare(self, slot: int, text: bytes, task: Task, line: Line) -> None:
        stored = _loaded(text)
        if "error" in stored and ("error" in line or "retry" in stored):
            self.failed += 1
            self.unfinished += "error" not in line
            return
        if "retry" in line:
            raise SetupError(f"The row with the id {shown(line['id'])} cannot be computed here: {line['error']}")
        computed = self._job.deriver(task.row, json.loads(result_line(line)))
        if "validation_error" in stored and self._job.has_validators:
            self.rejected += 1
            stored, computed = ({k: v for k, v in it.items() if k not in _OF_A_REJECTION} for it in (stored, computed))
            text = result_line(stored)
        self.compared += 1
        if result_line(computed) != text:
            self.differing += 1
            cause = first_difference(stored, computed) if stored else "it is no JSON object"
            where = f"Line {slot + 1} (id {shown(line['id'])}, sample {line['sample']})"
            found = slot, f"{where}: {cause or 'its values are right, but it was saved anew'}."
            self.first_differences = sorted([*self.first_differences, found])[:_SHOWN]


def first_difference(stored: Any, computed: Any, path: str = "") -> str | None:
    """The first field or item in which two values differ, in words."""
    if isinstance(stored, dict) and isinstance(computed, dict):
        parts = ((f"{path}.{key}", stored.get(key, _ABSENT), computed.get(key, _ABSENT)) for key in computed | stored)
    elif isinstance(stored, list) and isinstance(computed, list):
        pairs = zip_longest(stored, computed, fillvalue=_ABSENT)
        parts = ((f"{path}[{at}]", *pair) for at, pair in enumerate(pairs))
    elif repr(stored) == repr(computed):
        return None
    else:
        if isinstance(stored, str) and isinstance(computed, str):
            parting = next(at for at, (one, other) in enumerate(zip_longest(stored, computed)) if one != other)
            if (start := parting - _LETTERS_BEFORE) > 0:
                stored, computed = f"...{stored[start:]}", f"...{computed[start:]}"
        then, now = ("absent" if value is _ABSENT else shown(value) for value in (stored, computed))
        return f"{path.removeprefix('.')} is {then} in the folder, and {now} here"
    return next(filter(None, (first_difference(then, now, inner) for inner, then, now in parts)), None)


def _loaded(text: bytes) -> Line:
    """Empty if the line is damaged beyond reading."""
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return line if isinstance(line, dict) else {}
