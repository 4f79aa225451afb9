"""Finds the files that `input.path` stands for: one file, a glob, a folder of shards, or any of these behind a URL."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from ...ops import SetupError
from .records import listed

STANDARD_INPUT = "-"
FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
}
_PACKED = re.compile(r"\.(gz|zstd?|xz|bz2)$")
_URL = re.compile(r"[a-z][a-z0-9+]+://")
_WILDCARD = re.compile(r"[*?[]")
# What Spark, Excel, a file manager, the hub and `datasets` leave beside the data.
_NOT_DATA = re.compile(
    r"([._]|~\$).*|(readme|licen[cs]e)(\.(txt|rst))?|.*\.(md|crc)|thumbs\.db|desktop\.ini|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)


class Shard(NamedTuple):
    path: str  # for a message about the whole file
    name: str | None  # for one about a row, which stays the same when the input moves; None for a lone file
    open: Callable[[], IO[bytes]]
    is_job: bool = False  # these are a job's results

    @property
    def format(self) -> str | None:
        """As far as its name tells."""
        return FORMAT_OF_SUFFIX.get(PurePosixPath(_PACKED.sub("", self.path.lower())).suffix)


def is_remote(path: str) -> bool:
    return bool(_URL.match(path)) and not os.path.exists(path)  # noqa: PTH110  (a long URL would make Path raise)


def find_shards(path: str) -> list[Shard]:
    """In the order in which people number them. Raises SetupError if there are none."""
    if not is_remote(path):
        local = Path(path).expanduser()
        if not local.is_dir() and (local.exists() or not _WILDCARD.search(path)):  # it may be a pipe
            return [Shard(path, None, lambda: local.open("rb"))]
    import fsspec

    with remote_faults(path):
        files, place = fsspec.url_to_fs(path) if is_remote(path) else (fsspec.filesystem("file"), str(local.absolute()))
        if _WILDCARD.search(path) and not files.exists(place):
            return _matches(files, place, path)
        if files.isdir(place):
            return _contents(files, place.rstrip("/"), path)
        return [Shard(path, None, partial(files.open, place, "rb"))]


@contextmanager
def remote_faults(path: str) -> Iterator[None]:
    """Each file system raises its own client's errors, which have no common base."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SetupError) or not is_remote(path):
            raise
        raise SetupError(
            f"input.path is {path}, which cannot be read: {type(error).__name__}: {error}\n"
            "Check the address, the network and your login, or download the files."
        ) from None


def _matches(files: Any, pattern: str, path: str) -> list[Shard]:
    if is_remote(path):
        root = _WILDCARD.split(pattern)[0].rpartition("/")[0]
        found = [match[len(root) + 1 :] for match in files.glob(pattern)]
    else:  # the folders that exist are no part of the pattern, whatever their names hold
        root = str(next(filter(Path.is_dir, Path(pattern).parents))).rstrip("/")
        found = glob.glob(pattern[len(root) + 1 :], root_dir=f"{root}/", recursive=True)  # noqa: PTH207
    names = [it for it in found if files.isfile(f"{root}/{it}") and not any(map(_NOT_DATA.fullmatch, it.split("/")))]
    if not names:
        raise SetupError(f"input.path is {path}, which matches no file of rows. Check the pattern.")
    return _shards(files, root, names, path.removesuffix(pattern[len(root) + 1 :]).removesuffix("/") or ".")


def _contents(files: Any, folder: str, path: str) -> list[Shard]:
    """Folders within it are not entered, as they often hold other splits."""
    path = path.rstrip("/")
    entries = [entry.rstrip("/").rpartition("/")[2] for entry in files.ls(folder, detail=False)]
    if "job.json" in entries and "rows.digests" in entries:
        if "results.partial.jsonl" in entries or "results.jsonl" not in entries:
            raise SetupError(f"input.path is {path}, a job that is not finished. Run its command again to finish it.")
        return [Shard(f"{path}/results.jsonl", None, partial(files.open, f"{folder}/results.jsonl", "rb"), True)]
    if "state.json" in entries and "dataset_info.json" in entries:  # `datasets` keeps its caches there too
        try:
            entries = [file["filename"] for file in json.loads(files.cat_file(f"{folder}/state.json"))["_data_files"]]
        except (ValueError, KeyError, TypeError):
            raise SetupError(f"{path}/state.json is damaged. Use input.path={path}/data-*.arrow.") from None
        return _shards(files, folder, entries, path)
    entries = sorted(name for name in entries if not _NOT_DATA.fullmatch(name))
    shards = _shards(files, folder, [name for name in entries if not files.isdir(f"{folder}/{name}")], path)
    if not shards:
        cure = f"Name one of its folders ({listed(entries)}), or use {path}/**." if entries else "Name another."
        raise SetupError(f"input.path is {path}, a folder with no file of rows. {cure}")
    if len(kinds := {shard.format: shard.name for shard in shards}) > 1:
        raise SetupError(
            f"input.path is {path}, a folder with files of several kinds, such as {listed(kinds.values())}.\n"
            f"Say which hold the rows with a pattern, as in 'input.path={path}/*.jsonl'."
        )
    return shards


def _shards(files: Any, folder: str, names: list[str], shown: str) -> list[Shard]:
    return [
        Shard(f"{shown}/{name}", name, partial(files.open, f"{folder}/{name}", "rb"))
        for name in sorted(names, key=_natural)
    ]


def _natural(name: str) -> tuple[list[Any], str]:
    """part-2 comes before part-10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))], name
