"""Rows from tables: CSV, TSV and Parquet."""

import csv
import json
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import IO, Any, NamedTuple, get_type_hints

from loguru import logger

from ...ops import SetupError
from ..engine.request import SamplingParams
from .field_names import folded, job_spelling
from .records import MAX_ROW_BYTES, TOO_LARGE, Record, listed, shown
from .settings import PROMPT_FIELDS, SAMPLING_KEYS, InputSettings

HEADER_SEARCH_LINES = 50
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udfff"  # half a character, which decoded text never holds
_TYPED_FIELDS = {"messages", "prompt_token_ids", "response_format", *SAMPLING_KEYS}
_SETTING_TYPES = get_type_hints(SamplingParams)


class Header(NamedTuple):
    start: int  # the index of its first line, from 0
    end: int  # the index of the line after it
    separator: str
    cells: list[str]
    padded: bool  # a space follows each separator, as in a file typed by hand


def read_delimited(lines: Iterator[str], settings: InputSettings) -> Iterator[Record]:
    """The rows under the header. Cells stay text, except under a name such as `max_tokens` or `messages`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    head = list(islice(lines, HEADER_SEARCH_LINES + (settings.header_line or 0)))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, settings)
    names = _column_names(header.cells, settings)
    unnamed = [name for name, cell in zip(names, header.cells, strict=True) if not cell.strip()]
    typed = [] if settings.prompt_columns else [name for name in names if name in _TYPED_FIELDS]
    optional = [] if settings.prompt_columns else [name for name in names if name in ("prompt", "continuation")]
    for line, cells in _cells(chain(head[header.end :], lines), header):
        if isinstance(cells, str):
            yield Record(line, {}, cells)
        elif len(cells) > len(names) and _filled(cells[len(names) :]):
            cause = f"the row has {len(cells)} cells and the header {len(names)}"
            yield Record(line, {}, f"{cause}; put quotes around text that holds {shown(header.separator)}")
        elif any(map(str.strip, cells)) and not _repeats(header, cells):
            row: dict[str, Any] = dict(zip(names, chain(cells, [""] * (len(names) - len(cells))), strict=False))
            for name in unnamed:
                if not row[name]:
                    del row[name]
            for name in typed:
                row[name] = _typed(name, row[name])
            for name in optional:
                row[name] = row[name] or None
            yield Record(line, row)


def starts_as_table(head: Sequence[str], settings: InputSettings) -> bool:
    """Whether the first line names the prompt's columns, or a later one does and has a row of its width under it."""
    for header in _possible_headers(head, settings):
        below = _split(head, header.end, header.separator).cells if header.end < len(head) else []
        if header.start == 0 or len(below) == len(header.cells) > 1:
            return True
    return False


def read_parquet(file: IO[bytes], settings: InputSettings) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = _column_names(table.schema_arrow.names, settings)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                number += 1
                yield Record(number, dict(zip(names, values, strict=True)))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SetupError(f"The Parquet input is damaged after row {number}: {error}\nWrite it again.") from None


def missing_column(settings: InputSettings, found: Sequence[str]) -> SetupError:
    if not settings.prompt_columns:
        return SetupError(
            f"The input has no prompt, messages or prompt_token_ids. Found: {listed(found)}.\n"
            "Name the one that holds the prompts with input.column=NAME, or use input.template."
        )
    setting = "input.template" if settings.column is None else "input.column"
    present = {folded(name) for name in found}
    absent = [name for name in settings.prompt_columns if folded(name) not in present] or settings.prompt_columns
    return SetupError(f"{setting} names {listed(absent)}, which the input lacks. Found: {listed(found)}.")


def _find_header(head: Sequence[str], settings: InputSettings) -> Header:
    """The line that `input.header_line` gives, or else the first possible one, if nothing speaks against it."""
    found = list(islice(_possible_headers(head, settings), 2))
    if not found:
        searched = _searched(head, settings)
        rows = (_split(head, index, separator).cells for index in searched for separator in _SEPARATORS)
        widest = max(islice((row for row in rows if any(row)), 5 * len(_SEPARATORS)), key=_filled, default=[])
        raise missing_column(settings, [cell.strip() for cell in widest if cell.strip()])
    header = found[0]
    if settings.header_line is not None:
        return header
    unnamed_first = not header.cells[0].strip()  # as a data frame's index is
    if len(found) > 1 and _filled(header.cells) + unnamed_first < _filled(found[1].cells):
        raise SetupError(
            f"Both line {header.start + 1} and line {found[1].start + 1} of the input could be the header.\n"
            "Say which with input.header_line."
        )
    if rival := _table_above(head, header):
        raise SetupError(
            f"{missing_column(settings, rival)}\nLine {header.start + 1} has what is missing, but looks like a row of "
            f"the table. If it is the header, set input.header_line={header.start + 1}."
        )
    if any(line.strip(_SEPARATORS + " \n") for line in head[: header.start]):
        logger.warning("The header is on line {}, so the text above it is taken for a title.", header.start + 1)
    return header


def _searched(head: Sequence[str], settings: InputSettings) -> range:
    line = settings.header_line
    return range(len(head)) if line is None else range(line - 1, min(line, len(head)))


def _possible_headers(head: Sequence[str], settings: InputSettings) -> Iterator[Header]:
    """The lines that, split at some separator, name the columns from which prompts are made."""
    wanted = {folded(name) for name in settings.prompt_columns}
    end = 0
    for index in _searched(head, settings):
        if index < end:
            continue
        splits = [split for separator in _SEPARATORS if len((split := _split(head, index, separator)).cells) > 1]
        for split in [*splits, _split(head, index, _NO_SEPARATOR)]:
            names = {folded(cell) for cell in split.cells}
            if wanted <= names if wanted else not names.isdisjoint(map(folded, PROMPT_FIELDS)):
                end = split.end
                yield split
                break


def _table_above(head: Sequence[str], header: Header) -> list[str]:
    """The top row of a table that runs into the header, which is then a row whose cell reads like a column's name."""
    rows = [_split(head, index, header.separator).cells for index in range(header.start)]
    adjoining = takewhile(_filled, reversed(rows))
    as_wide = [row for row in adjoining if len(row) == len(header.cells) > 1 and all(map(str.strip, row[1:]))]
    return [cell.strip() for cell in as_wide[-1] if cell.strip()] if as_wide else []


def _repeats(header: Header, cells: list[str]) -> bool:
    """Files that were joined each bring their header, and their byte-order mark."""
    return len(cells) > 1 and cells[1:] == header.cells[1:] and cells[0].strip('\ufeff"') == header.cells[0]


def _cells(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, and its cells or an error. A stray quote fails its own line and swallows no other."""
    number, separator = header.end + 1, header.separator
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        while (line := again.popleft() if again else next(lines, None)) is not None:
            size = size + len(line) if taken else len(line)
            taken.append(line)
            if size > MAX_ROW_BYTES:
                raise csv.Error
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=header.padded, strict=True):
                yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            if len(taken[0]) > MAX_ROW_BYTES:
                yield number, TOO_LARGE
            elif separator == "\t":  # plain TSV has no quoting
                yield number, taken[0].rstrip("\n").split("\t")
            else:
                yield number, 'a quoted cell is not closed properly; inside one, write a quote as ""'
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            number += 1


def _column_names(cells: Sequence[str], settings: InputSettings) -> Sequence[str]:
    """Names without stray spaces. One that the job looks for is spelled its way, whatever its case."""
    names = job_spelling([cell.strip() or f"column {place}" for place, cell in enumerate(cells, 1)], settings)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(f"The input has more than one column called {listed(repeated)}. Rename one of them.")
    return names


def _typed(name: str, cell: str) -> Any:
    """A setting's cell as JSON. An empty one leaves the config's value, and a stop string may stand bare."""
    if name == "regex" or not cell.strip():
        return cell if cell.strip() else None
    if name == "stop" and not cell.startswith("["):
        return cell
    kind = _SETTING_TYPES.get(name)
    if kind is int and re.fullmatch(r"\s*-?\d+[.,]\d{3}\s*", cell):  # 1.000 is one or a thousand, so it fails its row
        return cell
    if kind in (int, float) and re.fullmatch(r"\s*-?\d*[.,]\d+\s*", cell):
        return float(cell.replace(",", "."))
    with suppress(ValueError, RecursionError):
        return json.loads(cell.lower() if cell.strip().isalpha() else cell)  # spreadsheets write TRUE
    return cell


def _split(head: Sequence[str], index: int, separator: str) -> Header:
    """The row that starts at a line, as a header. A quoted name may hold a line break."""
    for lines, strict in ((head[index:], True), (head[index : index + 1], False)):
        with suppress(csv.Error):
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
            cells = next(reader, [])
            padded = head[index].count(f"{separator} ") == len(cells) - 1 > 0
            return Header(index, index + reader.line_num, separator, cells, padded)
    return Header(index, index + 1, separator, [], padded=False)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
