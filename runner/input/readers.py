"""Opens the input, tells its format and streams its records."""

import codecs
import gzip
import io
import json
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

from loguru import logger

from ...ops import SetupError
from .field_names import folded, respelled
from .header import HEADER_SEARCH_LINES, starts_as_table
from .json_rows import read_json_document, read_json_lines, starts_across_lines
from .parquet_rows import read_parquet
from .records import MAX_ROW_BYTES, TOO_LARGE, Record, bounded_lines
from .settings import PROMPT_FIELDS, InputSettings
from .table_rows import read_delimited

STANDARD_INPUT = "-"
EXAMPLE_PROMPTS = Path(__file__).with_name("example_prompts.jsonl")

_FORMAT_OF_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
}
_UNREAD_FORMATS = {  # by their first bytes
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save it as CSV, or unpack it",
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "compressed, but not with gzip. Unpack it into input.path=-",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file. Save it as Parquet",
}
_ENCODING_OF_MARK = {  # UTF-32's come first, as one starts like UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_HEAD_BYTES = 1 << 16


def read_records(settings: InputSettings) -> Generator[Record, None, None]:
    """Every row of the input, readable or not. A fault of the whole file raises SetupError."""
    if settings.prompt is not None:
        yield Record(1, {settings.text_field: settings.prompt})
        return
    path = EXAMPLE_PROMPTS if settings.path is None else Path(settings.path).expanduser()
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if settings.path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            yield from islice(_read(file, path, settings, stack), settings.limit)
    except UnicodeDecodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end + 10]
        raise _wrong_encoding(settings, f"{error.reason} in {repr(around)[1:]}") from None
    except UnicodeError as error:
        raise _wrong_encoding(settings, str(error)) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"input.path is {settings.path}, a damaged gzip file: {error}.") from None
    except OSError as error:
        raise SetupError(
            f"input.path is {settings.path}, which cannot be read: {error.strerror or error}.\n"
            "Give the path of a file of prompts, or - for standard input."
        ) from None


def _read(file: IO[bytes], path: Path, settings: InputSettings, stack: ExitStack) -> Iterator[Record]:
    head = file.read(_HEAD_BYTES)
    stream: IO[bytes] = io.BufferedReader(_Rejoined(head, file), _HEAD_BYTES)
    if head.startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=stream))
        head = file.read(_HEAD_BYTES)
        stream = io.BufferedReader(_Rejoined(head, file), _HEAD_BYTES)
    for marks, what in _UNREAD_FORMATS.items():
        if head.startswith(marks):
            raise SetupError(f"input.path is {settings.path}, which is {what}.")
    marked = next((encoding for marks, encoding in _ENCODING_OF_MARK.items() if head.startswith(marks)), "")
    if not codecs.lookup(settings.encoding).name.startswith(marked):
        raise SetupError(
            f"{settings.path} starts with the byte-order mark of {marked}, but input.encoding is {settings.encoding}.\n"
            f"Set input.encoding={marked}."
        )

    kind: str | None = settings.format
    if kind == "auto":
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        kind = _FORMAT_OF_SUFFIX.get(suffix, "parquet" if head.startswith(b"PAR1") else None)
    if kind != "parquet":
        return _read_text(stream, head.decode(settings.encoding, "replace").lstrip("\ufeff"), kind, settings)
    if isinstance(file, gzip.GzipFile) or not file.seekable():  # Parquet keeps its index at the end
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, file)
    return read_parquet(file, settings)


def _read_text(stream: IO[bytes], head: str, kind: str | None, settings: InputSettings) -> Iterator[Record]:
    if "\0" in head[:4]:
        raise _wrong_encoding(settings, "it starts with zero bytes")
    if kind == "text" and settings.format == "auto":
        _refuse_rows_called_text(head, settings)
    kind = _json_layout(head, kind) if kind in ("json", "jsonl") else kind or _format_of_text(head, settings)
    if kind == "jsonl":
        newline = "\r" if "\r" in head.strip() and "\n" not in head else "\n"
        text = io.TextIOWrapper(stream, settings.encoding, errors="surrogateescape", newline=newline)
        return (respelled(record, settings) for record in read_json_lines(bounded_lines(text), settings.encoding))
    text = io.TextIOWrapper(stream, settings.encoding)
    pieces = iter(lambda: text.read(_HEAD_BYTES), "") if kind == "json" else bounded_lines(text)
    pieces = chain([next(pieces, "").removeprefix("\ufeff")], pieces)
    if kind == "json":
        return (respelled(record, settings) for record in read_json_document(pieces, settings.text_field))
    pieces = _noting_joins(pieces)
    if kind == "text":
        return _read_prompt_lines(pieces, settings.text_field)
    return read_delimited(pieces, settings)


def _noting_joins(lines: Iterator[str]) -> Iterator[str]:
    """Where a file lacks its last line break, `cat` runs its last line into the next file's first."""
    for number, line in enumerate(lines, 1):
        yield line
        if "\ufeff" in line.lstrip("\ufeff"):
            logger.warning(
                "Line {} holds a byte-order mark. If two files were joined there, add a line break before it.", number
            )
            break
    yield from lines


def _read_prompt_lines(lines: Iterator[str], field: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_BYTES:
            yield Record(number, {}, TOO_LARGE)
        elif (prompt := line.lstrip("\ufeff").removesuffix("\n")).strip():
            yield Record(number, {field: prompt})


def _format_of_text(head: str, settings: InputSettings) -> str:
    """For standard input, and for a name that says nothing."""
    if _JSON_START.match(head):
        return _json_layout(head, "json")
    needs_header = settings.column is not None or len(settings.prompt_columns) > 1
    if needs_header or _is_table(head, settings):
        return "csv"
    logger.info("The input is read as text, with a prompt on each line. If it is not, set input.format.")
    return "text"


def _refuse_rows_called_text(head: str, settings: InputSettings) -> None:
    """Excel saves tables as `.txt`, and Notepad anything. As text, each line would be a prompt, and none would fail."""
    keys = (f'"{folded(name)}"' for name in settings.prompt_columns or PROMPT_FIELDS)
    if _JSON_START.match(head) and any(key in folded(head) for key in keys):
        kind = "json"
    elif _is_table(head, settings):
        kind = "csv"
    else:
        return
    raise SetupError(
        f"{settings.path} is named like text, but starts like {'JSON' if kind == 'json' else 'a table'}.\n"
        f"Set input.format={kind}, or input.format=text to make each whole line a prompt."
    )


def _is_table(head: str, settings: InputSettings) -> bool:
    lines = head.splitlines(keepends=True)[:HEADER_SEARCH_LINES]
    return settings.header_line is not None or starts_as_table(lines, settings)


def _json_layout(head: str, named: str) -> str:
    """People call JSON Lines `.json` and arrays `.jsonl`, so the first line decides between the two."""
    first, _, rest = head.strip().partition("\n")
    if not first.startswith("["):
        return "json" if (first.strip() == "{" and named == "json") or starts_across_lines(head) else "jsonl"
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return "json" if named == "json" or re.match(r"\[\s*(\{|$)", first) else "jsonl"
    return "jsonl" if rest and named == "jsonl" else "json"


def _wrong_encoding(settings: InputSettings, evidence: str) -> SetupError:
    return SetupError(
        f"{settings.path} is not {settings.encoding} text: {evidence}.\n"
        "Set input.encoding to the file's encoding (Excel writes cp1252 or utf-16), or save it as UTF-8."
    )


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
