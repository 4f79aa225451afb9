"""What a file's name tells: its format, whether it is hidden, and its place among others."""

import re
from pathlib import PurePosixPath
from typing import Any

from .urls import file_part

FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
}
WILDCARD = re.compile(r"[*?[]")

_PACKED = re.compile(r"\.(gz|zstd?|xz|bz2)$")
# What Spark, Excel, a file manager, the hub and `datasets` leave beside the data.
_HIDDEN = re.compile(r"(\.|~\$).*|_(temporary|delta_log|change_data|spark_metadata)|__macosx|__pycache__", re.I)


def suffix_of(path: str) -> str:
    """The name's ending in lower case, less that of its compression."""
    return PurePosixPath(_PACKED.sub("", file_part(path).lower())).suffix


def format_of(path: str) -> str | None:
    return FORMAT_OF_SUFFIX.get(suffix_of(path))


def is_visible(name: str) -> bool:
    return not any(map(_HIDDEN.fullmatch, name.split("/")))


def escaped(name: str) -> str:
    """A file's name as valid text, with `\\xe9` for a byte that is not UTF-8, as in an archive from Windows."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def natural(name: str) -> tuple[list[Any], str]:
    """A key for sorting, by which part-2 comes before part-10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))], name
