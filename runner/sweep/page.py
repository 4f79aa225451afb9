"""`sweep.html`: the table, speed against each varied setting, and the answers that differ."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import groupby, islice, takewhile
from string import ascii_letters
from typing import IO, Any, NamedTuple

from ..input.readers import read_records
from ..input.sample import sampled
from ..output.folder import Folder
from ..report.page import clipped, prompt_of, render
from .table import FIGURES, Job, Table, results_of

_MOST_COLUMNS = 6  # of answers
_MOST_ROWS = 20
_SHARED_LETTERS = 120  # shown before two answers part
_OWN_LETTERS = 400


class Plot(NamedTuple):
    key: str
    figure: str
    values: dict[str, list[float]]  # for each value of the setting, the figure of each job that has it


class Difference(NamedTuple):
    id: str | int
    prompt: str
    shared: str  # how all the answers start
    endings: list[str]


def sweep_page(table: Table, name: str) -> bytes:
    compared = _one_for_each_result(table)[:_MOST_COLUMNS]
    with closing(_differences(compared)) as differences:
        shown = list(islice(differences, _MOST_ROWS + 1)) if len(compared) > 1 else []
    return render(
        "sweep.html",
        name=name,
        table=table,
        plots=list(_plots(table)),
        compared=[(job, _what_sets_apart(job, table)) for job in compared],
        differences=shown[:_MOST_ROWS],
        more=len(shown) > _MOST_ROWS,
        results_of=results_of,
    )


def _plots(table: Table) -> Iterator[Plot]:
    generating = all(job.summary["generated_tokens"] for job in table.finished)
    names = ["tokens_per_second" if generating else "rows_per_second"]
    if len({job.summary.get("mean_entropy") for job in table.finished} - {None}) > 1:
        names.append("mean_entropy")
    for figure in (figure for figure in FIGURES if figure.name in names):
        for key in table.varied:
            values: dict[str, list[float]] = {}
            for job in table.finished:
                if (value := figure.of(job.summary)) is not None:
                    values.setdefault(job.overrides.get(key, ""), []).append(value)
            if len({frozenset(figures) for figures in values.values()}) > 1:  # a speed setting moves no entropy
                yield Plot(key, figure.heading, {value: values[value] for value in sorted(values, key=_by_size)})


def _by_size(value: str) -> float:
    """Numbers in order, and after them the rest as they came."""
    try:
        return float(value)
    except ValueError:
        return float("inf")


def _one_for_each_result(table: Table) -> list[Job]:
    """Of those that answer the same rows as the first."""
    jobs = [group[0] for group in table.groups.values()]
    sources = [job.input and (job.input.path, job.input.prompt, job.input.sample) for job in jobs]
    return [job for job, source in zip(jobs, sources, strict=True) if source == sources[0]]


def _what_sets_apart(job: Job, table: Table) -> list[str]:
    """The varied settings that all jobs with these results share."""
    group = table.groups[job.summary["results_sha256"]]
    shared = (key for key in table.varied if len({other.overrides.get(key) for other in group}) == 1)
    return [f"{key}={job.overrides[key]}" for key in shared if key in job.overrides]


def _differences(jobs: Sequence[Job]) -> Generator[Difference, None, None]:
    """For each row, the first sample in which the jobs do not all agree."""
    settings = jobs[0].input
    assert settings is not None
    with ExitStack() as stack:
        files = [stack.enter_context(Folder(job.folder).results.open("rb")) for job in jobs]
        records = sampled(stack.enter_context(closing(read_records(settings))), settings)
        for record, *answers in zip(records, *map(_by_row, files), strict=False):
            for results in zip(*answers, strict=False):
                if len(set(texts := [_as_text(result) for result in results])) > 1:
                    yield _difference(results[0]["id"], prompt_of(record.fields, settings), texts)
                    break


def _difference(id: str | int, prompt: str, texts: list[str]) -> Difference:
    shared = "".join(letters[0] for letters in takewhile(lambda it: len(set(it)) == 1, zip(*texts, strict=False)))
    shared = shared.rstrip(ascii_letters)  # back to the start of the word
    endings = [text[len(shared) :] for text in texts]
    endings = [ending[:_OWN_LETTERS] + "…" * (len(ending) > _OWN_LETTERS) for ending in endings]
    return Difference(id, clipped(prompt), "…" * (len(shared) > _SHARED_LETTERS) + shared[-_SHARED_LETTERS:], endings)


def _by_row(file: IO[bytes]) -> Iterator[list[dict[str, Any]]]:
    return (list(samples) for _, samples in groupby(map(json.loads, file), lambda result: result["id"]))


def _as_text(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"Failed at {result['error']}"
    figures = (f" ({name} {result[name]:.3f})" for name in ("confidence", "logprob") if name in result)
    return str(result["text"]) + "".join(figures)
