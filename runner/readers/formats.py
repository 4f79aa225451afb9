"""Opens the input, tells its format and streams its records."""

import codecs
import copy
import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import IO

import filetype
from loguru import logger

from ...ops import SetupError
from ..settings.input import InputSettings
from .arrow_rows import FILE_MARK, STREAM_MARK, read_arrow_file, read_arrow_stream, read_parquet
from .document_files import find_documents
from .documents import read_documents
from .field_names import folded, respelled
from .header import HEADER_SEARCH_LINES, starts_as_table
from .json_rows import read_json_document, read_json_lines, starts_across_lines
from .partitions import settings_within, with_partition
from .pictures import read_pictures
from .query import input_table, query_records
from .records import MAX_ROW_BYTES, TOO_LARGE, Record, lines_of
from .result_rows import read_results, stored_results
from .shards import Shard, find_shards
from .splitting import CHUNK, SOURCE_ID
from .table_rows import read_delimited
from .unpacking import HEAD_BYTES, spooled, unpacked
from .urls import remote_faults
from .workbooks import OLE_MARK, ZIP_MARK, read_workbook

EXAMPLE_PROMPTS = Path(__file__).with_name("example_prompts.jsonl")

_TAR = [filetype.get_type(ext="tar")]
_END_KEPT = 1 << 20  # characters, of a line that is too long to be held
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"])')


def read_records(settings: InputSettings) -> Generator[Record, None, None]:
    """Every row of the input, readable or not. A fault of a whole file raises SetupError."""
    if settings.sql is None:
        records = read_files(settings)
    else:
        own = {"input": input_table(lambda: read_files(settings), settings)}
        records = query_records(settings, own if settings.tables is None else settings.tables)
    with closing(records):
        yield from islice(records, settings.limit)


def read_files(settings: InputSettings) -> Generator[Record, None, None]:
    """The records of each file in turn. Readers get a copy of the settings whose `path` is that file, for messages."""
    if settings.prompt is not None:
        yield Record(1, {settings.text_field: settings.prompt})
        return
    settings = _of_the_file(settings)
    try:
        listing, names, are_pictures = find_documents(settings)
        if listing is not None:
            read = read_pictures if are_pictures else read_documents
            yield from (respelled(record, settings) for record in read(listing, names, settings))
            return
        for place, shard in enumerate(find_shards(str(EXAMPLE_PROMPTS) if settings.path is None else settings.path)):
            if settings.chunk_tokens and settings.format == "auto" and shard.format == "text" and not place:
                logger.warning("Each line of {} is a row. To cut whole files, set input.format=files.", shard.path)
            settings.path = shard.path
            with remote_faults(shard.path):
                yield from _read_shard(shard, settings)
    except OSError as error:
        raise SetupError(
            f"input.path is {settings.path}, which cannot be read: {error.strerror or error}.\n"
            "Give a file of prompts, a folder or a pattern of such files, or - for standard input."
        ) from None


def _of_the_file(settings: InputSettings) -> InputSettings:
    """A copy of the settings, which looks for no field that only chunks have."""
    return (
        settings_within(dict.fromkeys((SOURCE_ID, CHUNK)), settings) if settings.chunk_tokens else copy.copy(settings)
    )


def _read_shard(shard: Shard, settings: InputSettings) -> Iterator[Record]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(shard.open())
            if shard.is_job and settings.sql is not None:  # a query sees each sample's id, and the failures
                yield from stored_results(file)
            elif shard.is_job:
                yield from (respelled(record, settings) for record in read_results(file))
            elif shard.name is None:
                yield from _read(file, shard.format, settings, stack)
            else:
                records = _read(file, shard.format, settings_within(shard.partition or {}, settings), stack)
                if shard.partition:
                    records = with_partition(records, shard.partition, settings)
                line_of = lines_of(shard.name)
                yield from (Record(line_of(record.line), record.fields, record.error) for record in records)
    except UnicodeDecodeError as error:
        around = error.object[max(error.start - 30, 0) : error.end + 10]
        raise _wrong_encoding(settings, f"{error.reason} in {repr(around)[1:]}") from None
    except UnicodeError as error:
        raise _wrong_encoding(settings, str(error)) from None
    except SetupError as error:
        if shard.name is None or shard.path in str(error):
            raise
        raise SetupError(f"In {shard.path}: {error}") from None


def _read(file: IO[bytes], named: str | None, settings: InputSettings, stack: ExitStack) -> Iterator[Record]:
    """The records of one file. `named` is the format that its name tells, if any."""
    head, stream, packed = stack.enter_context(unpacked(file, settings.path))
    if b"\0" in head and filetype.match(head, _TAR):  # text, which has no zero bytes, may spell tar's mark
        raise SetupError(f"input.path is {settings.path}, which is an archive. To read its files, unpack it.")
    kind: str | None = settings.format
    if head.startswith((ZIP_MARK, OLE_MARK)):
        if kind not in ("auto", "xlsx"):
            raise SetupError(f"input.format is {kind}, but {settings.path} is a workbook or an archive. Leave it out.")
        kind = "xlsx"
    if kind == "auto":
        kind = "arrow" if head.startswith((FILE_MARK + b"\0", STREAM_MARK)) else named
        kind = kind or ("parquet" if head.startswith(b"PAR1") else None)
    if settings.sheet is not None and kind != "xlsx":
        raise SetupError(f"input.sheet is set, but {settings.path} is no workbook. Leave it out.")
    if kind not in ("parquet", "arrow", "xlsx"):
        return _read_text(stream, head, kind, settings)
    if kind == "arrow" and not head.startswith(FILE_MARK):
        return read_arrow_stream(stream, settings)
    if packed or not file.seekable():  # these keep their index at the end
        file = spooled(stream, stack)
    if kind == "xlsx":
        return read_workbook(file, head, settings)
    return (read_parquet if kind == "parquet" else read_arrow_file)(file, settings)


def _read_text(stream: IO[bytes], start: bytes, kind: str | None, settings: InputSettings) -> Iterator[Record]:
    encoding = _checked_encoding(start, settings)
    head = start.decode(encoding, "replace").lstrip("\ufeff")
    if kind == "text" and settings.format == "auto":
        _refuse_rows_called_text(head, settings)
    kind = _json_layout(head, kind) if kind in ("json", "jsonl") else kind or _format_of_text(head, settings)
    if kind == "jsonl":  # a bad byte fails only its line
        newline = "\r" if "\r" in head.strip() and "\n" not in head else "\n"
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline)
        return (respelled(record, settings) for record in read_json_lines(_bounded_lines(text), settings.encoding))
    text = io.TextIOWrapper(stream, encoding)
    if kind == "json":
        chunks = iter(lambda: text.read(HEAD_BYTES), "")
        return (respelled(record, settings) for record in read_json_document(chunks, settings.text_field))
    lines = _noting_joins(_bounded_lines(text), settings.file_name)
    return _read_prompt_lines(lines, settings.text_field) if kind == "text" else read_delimited(lines, settings)


def _checked_encoding(head: bytes, settings: InputSettings) -> str:
    """The codec for `input.encoding`, unless a byte-order mark or zero bytes show that the text has another."""
    codec, evident = codecs.lookup(settings.encoding).name, json.detect_encoding(head)
    if evident != "utf-8" and not codec.startswith(family := "-".join(evident.split("-")[:2])):
        raise SetupError(
            f"{settings.path} starts like {family} text, but input.encoding is {settings.encoding}.\n"
            f"Set input.encoding={evident.removesuffix('-sig')}."
        )
    return evident if evident in ("utf-8-sig", "utf-16", "utf-32") else codec  # these drop the mark


def _bounded_lines(text: IO[str]) -> Iterator[str]:
    """Each line with its line feed. One that is far past the limit loses its middle, and is never held whole.

    Its two ends still tell a table whether it leaves a quote open, as the cut parts no pair of quotes.
    """
    while line := text.readline(MAX_ROW_BYTES + 1):
        while len(line) > MAX_ROW_BYTES and not line.endswith(("\n", "\r")) and (more := text.readline(MAX_ROW_BYTES)):
            line += more
            if len(line) > MAX_ROW_BYTES + _END_KEPT:
                line = line[:MAX_ROW_BYTES].rstrip('"').ljust(MAX_ROW_BYTES + 1) + line[-_END_KEPT:].lstrip('"')
        yield line


def _noting_joins(lines: Iterator[str], file: str) -> Iterator[str]:
    """The lines, with a warning if `cat` seems to have run one file's unended last line into the next file's first."""
    for number, line in enumerate(lines, 1):
        yield line
        if "\ufeff" in line.lstrip("\ufeff"):
            cure = "If two files were joined there, add a line break before it."
            logger.warning("Line {} of {} holds a byte-order mark. {}", number, file, cure)
            break
    yield from lines


def _read_prompt_lines(lines: Iterator[str], field: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_BYTES:
            yield Record(number, {}, TOO_LARGE)
        elif (prompt := line.lstrip("\ufeff").removesuffix("\n")).strip():
            yield Record(number, {field: prompt})


def _format_of_text(head: str, settings: InputSettings) -> str:
    """The format by the first lines, for standard input and for a name that says nothing."""
    if _JSON_START.match(head):
        return _json_layout(head, "json")
    needs_header = settings.column is not None or len(settings.prompt_columns) > 1
    if needs_header or _is_table(head, settings):
        return "csv"
    logger.info("The input is read as text, with a prompt on each line. If it is not, set input.format.")
    return "text"


def _refuse_rows_called_text(head: str, settings: InputSettings) -> None:
    """Refuse a table or JSON that is saved as `.txt`. Read as text, each line would silently become a prompt."""
    keys = (f'"{folded(name)}"' for name in settings.prompt_columns or settings.prompt_fields)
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
    """`json` or `jsonl`, by the first line, since people call JSON Lines `.json` and arrays `.jsonl`."""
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
