"""Finds the files that `input.path` stands for: one file, a glob, a folder of shards, or any of these behind a URL."""

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from ...ops import SetupError
from ..quoting import listed
from .file_names import FORMAT_OF_SUFFIX, WILDCARD, format_of, is_visible, natural
from .job_folders import PLACES, RESULTS, JobFolder, check_array, merged_results
from .partitions import is_partition, partitions_of
from .urls import file_part, file_system, is_remote, masked, open_file, remote_faults

STANDARD_INPUT = "-"
_RESULT_FILES = ("results", "results.partial", "batch_output")  # without their suffixes
# What a file manager, the hub and `datasets` leave beside the data.
_NOTE = re.compile(  # only a file is one: `label=notes.md` may be a folder of rows
    r"(readme|licen[cs]e)(\.(txt|rst))?|.*\.(md|crc)|thumbs\.db|desktop\.ini|dataset_(infos?|dict)\.json", re.I
)


class Shard(NamedTuple):
    """One file of the input."""

    path: str  # for a message about the whole file, so without a URL's secrets
    name: str | None  # for one about a row, which stays the same when the input moves; None for a lone file
    open: Callable[[], IO[bytes]]
    is_job: bool = False  # these are a job's results
    partition: dict[str, Any] | None = None  # the columns in the names of its folders
    parts: tuple[str, ...] = ()  # the files that it is merged from, if `path` is no file

    @property
    def format(self) -> str | None:
        """The format that the file's name tells, if any."""
        return format_of(self.path)


def find_shards(path: str) -> list[Shard]:
    """The input's files, in the order in which people number them. Raises SetupError if there are none."""
    if path == STANDARD_INPUT:
        return [Shard(path, None, lambda: open(sys.stdin.fileno(), "rb", closefd=False))]
    if not is_remote(path):
        local = Path(path).expanduser()
        if not local.is_dir() and (local.exists() or not WILDCARD.search(path)):  # it may be a pipe
            return [Shard(path, None, lambda: local.open("rb"))]
    import fsspec

    with remote_faults(path):
        files, place = file_system(path) if is_remote(path) else (fsspec.filesystem("file"), str(local.absolute()))
        if WILDCARD.search(file_part(path)) and not files.exists(place):
            return _matches(files, place, path)
        if not (is_remote(path) and "?" in path) and files.isdir(place):
            return _contents(files, place.rstrip("/"), path)
        return [Shard(masked(path), None, partial(open_file, files, place))]


def _matches(files: Any, pattern: str, path: str) -> list[Shard]:
    if is_remote(path):
        root = WILDCARD.split(pattern)[0].rpartition("/")[0]
        found = [match[len(root) + 1 :] for match in files.glob(pattern)]
    else:  # the folders that exist are no part of the pattern, whatever their names hold
        root = str(next(filter(Path.is_dir, Path(pattern).parents))).rstrip("/")
        found = _local_matches(root, pattern[len(root) + 1 :])
    shown = path.removesuffix(pattern[len(root) + 1 :]).removesuffix("/") or "."
    visible = {name.rstrip("/") for name in found if is_visible(name)}
    folders = {name for name in visible if files.isdir(f"{root}/{name}")}
    names = data_files(list(visible - folders))
    homes = {name.rpartition("/")[0] for name in names if PurePosixPath(name).stem in _RESULT_FILES} - {""}
    if jobs := _array_among(files, root, folders | homes, shown):
        if folders or any(name.endswith(RESULTS) for name in names):
            within = {job.place for job in jobs}
            beside = [name for name in names if f"{root}/{name}".rpartition("/")[0] not in within]
            return _array_results(jobs, beside, path)
        check_array(jobs, path)  # of which the pattern takes the copies, such as results.csv
    if not names:
        raise SetupError(f"input.path is {path}, which matches no file of rows. Check the pattern.")
    return _shards(files, root, names, shown)


def _local_matches(root: str, pattern: str) -> list[str]:
    """What a pattern matches. A folder that cannot be entered is refused, as `glob` would silently pass over it."""
    search = partial(glob.glob, root_dir=f"{root}/", recursive=True)
    steps = pattern.split("/")
    for depth in range(1, len(steps) + (steps[-1] == "**")):
        for entry in (Path(f"{root}/{name}") for name in search("/".join(steps[:depth])) if is_visible(name)):
            if not entry.exists() and not entry.suffix and not _NOTE.fullmatch(entry.name):
                raise _dangling(entry)
            if entry.is_dir() and not os.access(entry, os.R_OK | os.X_OK):
                raise SetupError(
                    f"input.path takes in {entry}, a folder that you may not read. Change its permissions."
                )
    return search(pattern)


def _contents(files: Any, folder: str, path: str) -> list[Shard]:
    """A folder's files of rows. Of its inner folders only partitions are entered, as others may be other splits."""
    path = path.rstrip("/")
    entries = _entries(files, folder)
    if "steps.json" in entries or ("job.json" in entries and "rows.digests" in entries):
        if not (job := JobFolder(files, folder, path)).is_finished:
            raise SetupError(f"input.path is {path}, a job that is not finished. Run its command again to finish it.")
        return [Shard(masked(f"{path}/{RESULTS}"), None, job.open, job.holds_answers)]
    if "state.json" in entries and "dataset_info.json" in entries:  # `datasets` keeps its caches there too
        try:
            entries = [file["filename"] for file in json.loads(files.cat_file(f"{folder}/state.json"))["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{path}/state.json is damaged. Use input.path={path}/data-*.arrow.") from None
        return _shards(files, folder, entries, path)
    entries = sorted(filter(is_visible, entries))
    inner = [name for name in entries if files.isdir(f"{folder}/{name}")]
    loose = sorted(set(entries).difference(inner))
    if jobs := _array_among(files, folder, inner, path):
        return _array_results(jobs, data_files(loose), path)
    names = [*loose, *filter(is_partition, inner)]
    shards = _shards(files, folder, data_files([file for name in names for file in _walk(files, folder, name)]), path)
    if not shards:
        cure = f"Name one of its folders ({listed(inner)}), or use {path}/**." if inner else "Name another."
        raise SetupError(f"input.path is {path}, a folder with no file of rows. {cure}")
    if len(kinds := {shard.format: shard.name for shard in shards}) > 1:
        raise SetupError(
            f"input.path is {path}, a folder with files of several kinds, such as {listed(kinds.values())}.\n"
            f"Say which hold the rows with a pattern, as in 'input.path={path}/*.jsonl'. "
            "To read pictures and PDFs, set input.format=images."
        )
    return shards


def _array_among(files: Any, root: str, folders: Iterable[str], shown: str) -> list[JobFolder]:
    """The folders whose jobs ran with `input.shard`, in its order."""
    jobs = (JobFolder(files, f"{root}/{name}", f"{shown}/{name}") for name in sorted(folders))
    return sorted((job for job in jobs if job.shard), key=lambda job: job.shard or ())


def _array_results(jobs: list[JobFolder], beside: list[str], path: str) -> list[Shard]:
    """A job array's results. `beside` are the other files that `path` takes in."""
    if rows := [name for name in beside if format_of(name) and PurePosixPath(name).name != "sweep.csv"]:
        raise SetupError(
            f"input.path is {masked(path)}, which takes in both a job array and files of rows, such as"
            f" {listed(rows[:1])}.\nUse a pattern that matches only the one or the other."
        )
    check_array(jobs, path)
    results = tuple(masked(f"{job.path}/{RESULTS}") for job in jobs)
    if all(job.has(PLACES) for job in jobs):
        return [Shard(masked(path), None, partial(merged_results, jobs), is_job=True, parts=results)]
    return [  # steps may have joined or dropped rows, so theirs have no places
        Shard(file, "/".join(file.split("/")[-2:]), job.open, job.holds_answers)
        for job, file in zip(jobs, results, strict=True)
    ]


def _entries(files: Any, folder: str) -> list[str]:
    if _is_local(files):  # fsspec leaves out a link whose target is missing
        return [entry.name for entry in Path(f"{folder}/").iterdir()]
    return [entry.rstrip("/").rpartition("/")[2] for entry in files.ls(folder, detail=False)]


def _walk(files: Any, root: str, name: str) -> Iterator[str]:
    """The file of that name, or all those in the folder."""
    if not files.isdir(f"{root}/{name}"):
        yield name
        return
    for entry in filter(is_visible, _entries(files, f"{root}/{name}")):
        yield from _walk(files, root, f"{name}/{entry}")


def data_files(names: list[str]) -> list[str]:
    """The files that hold rows. A leading underscore marks a note, like `_SUCCESS`, unless it has the data's format."""
    names = [name for name in names if not _NOTE.fullmatch(PurePosixPath(name).name)]
    marked = {name for name in names if PurePosixPath(name).name.startswith("_")}
    kinds = {format_of(name) for name in names if name not in marked} or set(FORMAT_OF_SUFFIX.values())
    return [name for name in names if name not in marked or format_of(name) in kinds - {None}]


def _shards(files: Any, folder: str, names: list[str], shown: str) -> list[Shard]:
    names = sorted(names, key=natural)
    for name in names if _is_local(files) else ():
        if (file := Path(f"{folder}/{name}")).is_symlink() and not file.exists():
            raise _dangling(file)
    shards = []
    for name, partition in zip(names, partitions_of(names), strict=True):
        own = name if _is_local(files) else name.partition("?")[0]  # a link on an index page may be signed
        opener = partial(open_file, files, f"{folder}/{name}")
        shards.append(Shard(masked(f"{shown}/{name}"), own, opener, partition=partition))
    return shards


def _is_local(files: Any) -> bool:
    return getattr(files, "local_file", False)


def _dangling(link: Path) -> SetupError:
    return SetupError(f"input.path takes in {link}, a link to {link.readlink()}, which is missing. Mend or remove it.")
