"""Finds a table's header, and those of the files that were joined to it."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from loguru import logger

from ...ops import SetupError
from ..settings.input import InputSettings
from .field_names import folded, missing_column, sought_names
from .field_paths import RESULT_PREFIX

HEADER_SEARCH_LINES = 50
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udfff"  # half a character, which decoded text never holds


class Header(NamedTuple):
    start: int  # the index of its first line, from 0
    end: int  # the index of the line after it
    separator: str
    cells: list[str]
    padded: bool  # a space follows each separator, as in a file typed by hand


def starts_as_table(head: Sequence[str], settings: InputSettings) -> bool:
    """Whether the first line names the prompt's columns, or a later one does and has a row of its width under it."""
    for header in _possible_headers(head, settings):
        below = _split(head, header.end, header.separator).cells if header.end < len(head) else []
        if header.start == 0 or len(below) == len(header.cells) > 1:
            return True
    return False


def has_header(head: Sequence[str], settings: InputSettings) -> bool:
    return any(_possible_headers(head, settings))


def find_header(head: Sequence[str], settings: InputSettings) -> Header:
    """The line that `input.header_line` gives, or else the first possible one, if nothing speaks against it."""
    found = list(islice(_possible_headers(head, settings), 2))
    if not found and settings.sql is not None:  # a query need not name any column
        first = next((index for index in _searched(head, settings) if head[index].strip(_SEPARATORS + " \n")), 0)
        splits = (_split(head, first, separator) for separator in (_NO_SEPARATOR, *_SEPARATORS))
        return max(splits, key=lambda split: len(split.cells))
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
        where = f"line {header.start + 1} of {settings.file_name}"
        logger.warning("The header is on {}, so the text above it is taken for a title.", where)
    return header


def later_header(line: str, header: Header, settings: InputSettings) -> Header | None:
    """The line as the header of a joined file, which may have another case, order or separator, or other columns."""
    for other in _headers_at([line.lstrip("\ufeff")], 0, settings):
        if line.startswith("\ufeff"):
            return other
        if other.separator != header.separator and header.separator in line:
            continue
        own, names = [folded(cell) for cell in header.cells], [folded(cell) for cell in other.cells]
        known = {*own, *map(folded, sought_names(settings))} - {""}
        prompts = set(map(folded, settings.prompt_columns or settings.prompt_fields))
        # A row may hold a name or two as labels, but hardly all of them, or one more beside a name for a prompt.
        is_named = any(name in known for column, name in zip(own, names, strict=False) if column in prompts)
        if sorted(names) == sorted(own) or (len(known & {*names}) > 1 and (is_named or {*own} <= {*names, ""})):
            return other
    return None


def ends_in_reordered_header(line: str, header: Header) -> bool:
    """Whether a row runs into the header in another order, as when `cat` joins a file without its last line break."""
    own = [folded(cell) for cell in header.cells]
    glued, *rest = [folded(cell.replace('"', "")) for cell in line.rsplit(header.separator, len(own) - 1)]
    return rest != own[1:] and any(glued.endswith(name) and sorted([name, *rest]) == sorted(own) for name in own)


def _searched(head: Sequence[str], settings: InputSettings) -> range:
    line = settings.header_line
    return range(len(head)) if line is None else range(line - 1, min(line, len(head)))


def _possible_headers(head: Sequence[str], settings: InputSettings) -> Iterator[Header]:
    end = 0
    for index in _searched(head, settings):
        if index >= end and (header := next(_headers_at(head, index, settings), None)):
            end = header.end
            yield header


def _headers_at(head: Sequence[str], index: int, settings: InputSettings) -> Iterator[Header]:
    """The line, split at each separator at which it names the columns from which prompts are made."""
    wanted = {folded(name) for name in settings.prompt_columns}
    splits = [split for separator in _SEPARATORS if len((split := _split(head, index, separator)).cells) > 1]
    for split in [*splits, _split(head, index, _NO_SEPARATOR)]:
        names = {prefix + folded(cell) for cell in split.cells for prefix in ("", RESULT_PREFIX)}
        if settings.sql is not None:  # the prompt's columns are then the query's, which the file need not have
            if not names.isdisjoint((*wanted, *map(folded, (*settings.query_words, *settings.prompt_fields)))):
                yield split
        elif wanted <= names if wanted else not names.isdisjoint(map(folded, settings.prompt_fields)):
            yield split


def _table_above(head: Sequence[str], header: Header) -> list[str]:
    """The top row of a table that runs into the header, which is then a row whose cell reads like a column's name."""
    rows = [_split(head, index, header.separator).cells for index in range(header.start)]
    adjoining = takewhile(_filled, reversed(rows))
    as_wide = [row for row in adjoining if len(row) == len(header.cells) > 1 and all(map(str.strip, row[1:]))]
    return [cell.strip() for cell in as_wide[-1] if cell.strip()] if as_wide else []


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
