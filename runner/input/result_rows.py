"""Rows from an earlier job's results, so that jobs can be chained."""

import io
import re
from collections.abc import Iterator
from typing import IO

from .json_rows import read_json_lines
from .records import Record, bounded_lines

RESULT_START = re.compile(rb'\{"id": (?:-?\d+|"[^"\\]*(?:\\.[^"\\]*)*"), "sample": (\d+),')


def read_results(file: IO[bytes]) -> Iterator[Record]:
    """A result has no `prompt`, so a job on these needs a column or a template, which makes all their fields data."""
    several = any(start and int(start[1]) for start in map(RESULT_START.match, file))
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8", errors="surrogateescape", newline="\n")
    for record in read_json_lines(bounded_lines(text), "utf-8"):
        fields = record.fields
        if several and "id" in fields:
            fields["id"] = f"{fields['id']}/{fields.get('sample', 0)}"
        yield (
            record._replace(error=f"it failed in the earlier job, at {fields['error']}")
            if "error" in fields
            else record
        )
