"""Rows from CSV and TSV."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, get_type_hints

from loguru import logger

from ...ops import SetupError
from ..quoting import listed, shown
from ..settings.input import InputSettings
from ..settings.sampling import SamplingParams
from .cells import CellReader, Cells, Dialect
from .field_names import ROW_FIELDS, column_names, folded
from .field_paths import RESULT_PREFIX
from .header import HEADER_SEARCH_LINES, Header, ends_in_reordered_header, find_header, later_header
from .records import MAX_ROW_BYTES, Record

_TEXT_FIELDS = ("prompt", "continuation")
_SETTING_TYPES = get_type_hints(SamplingParams)
_LONGEST_HEADER = 1 << 16
_FENCE = "```"  # around a table copied from Markdown


def read_delimited(lines: Iterator[str], settings: InputSettings) -> Iterator[Record]:
    """The rows under the header. Cells stay text, except under a name such as `max_tokens` or `messages`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    head = list(islice(lines, HEADER_SEARCH_LINES + (settings.header_line or 0)))
    if not any(line.strip() for line in head):
        return
    head[0] = head[0].lstrip("\ufeff")  # a file that was saved twice may have a second byte-order mark
    header = find_header(head, settings)
    table = _Table(header, head[header.start], settings)
    reader = CellReader(chain(head[header.end :], lines), header.end + 1, table.dialect, settings.file_name)
    fenced = any(line.startswith(_FENCE) for line in head[: header.start])
    for cells in reader:
        if fenced and cells.text.strip() == _FENCE:
            continue
        if (joined := table.next_header(cells)) is None:
            if cells.error or any(map(str.strip, cells.values)):
                yield table.record(cells)
        elif len(joined.cells) == 1 and not cells.text.startswith("\ufeff"):
            cure = "delete it, or if it is a prompt, put it in quotes and the header in none"
            yield Record(cells.line, {}, f"the line repeats the header; {cure}")
        else:
            names, table = table.names, _Table(joined, cells.text, settings)
            reader.dialect = table.dialect
            if {*map(folded, names)} != {*map(folded, table.names)}:
                where = f"{cells.line} of {settings.file_name}"
                logger.warning("Line {} is taken for a joined file's header: {}.", where, listed(table.names))


class _Table:
    """What one header makes of the rows under it."""

    def __init__(self, header: Header, text: str, settings: InputSettings) -> None:
        self.names = column_names(header.cells, settings)
        self.dialect = Dialect(header.separator, header.padded, len(self.names))
        self._header, self._settings = header, settings
        self._quotes_mark_prompts = len(self.names) == 1 and '"' not in text
        named = self.names[-1:] if settings.sql else settings.prompt_columns[:1] or settings.prompt_fields
        sought = (name.removeprefix(RESULT_PREFIX) for name in named)
        self._clues = [folded(name).partition(" ")[0] for name in sought]  # a line with none of these is no header
        self._unnamed = [name for name, cell in zip(self.names, header.cells, strict=True) if not cell.strip()]
        self._typed = [] if settings.prompt_columns else [name for name in self.names if name in ROW_FIELDS]

    def next_header(self, cells: Cells) -> Header | None:
        """The header of a joined file, if these cells are one."""
        if len(cells.text) > _LONGEST_HEADER or not any(map(cells.text.casefold().__contains__, self._clues)):
            return None
        if self._quotes_mark_prompts and cells.text.startswith('"') and not cells.error:
            return None
        return later_header(cells.text, self._header, self._settings)

    def record(self, cells: Cells) -> Record:
        line, text, values, error = cells
        names = self.names
        too_wide = any(map(str.strip, values[len(names) :]))
        if (error or too_wide) and ends_in_reordered_header(text[-_LONGEST_HEADER:], self._header):
            raise SetupError(f"Line {line} of the input runs into a joined file's header. Add a line break before it.")
        if error is not None:
            return Record(line, {}, error)
        if too_wide:
            cause = f"the row has {len(values)} cells and the header {len(names)}"
            return Record(line, {}, f"{cause}; put quotes around text that holds {shown(self._header.separator)}")
        row: dict[str, Any] = dict(zip(names, chain(values, [""] * (len(names) - len(values))), strict=False))
        for name in self._unnamed:
            if not row[name]:
                del row[name]
        for name in self._typed:
            row[name] = typed_cell(name, row[name])
        return Record(line, row)


def typed_cell(name: str, cell: str) -> Any:
    """A setting's cell as JSON. An empty one leaves the config's value, and a stop string may stand bare."""
    if name in _TEXT_FIELDS:
        return cell or None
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
