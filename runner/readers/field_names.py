"""One rule for keys and column names: one that the job looks for may come in any case, with spaces for underscores."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ...ops import SetupError
from ..quoting import listed
from ..settings.input import PROMPT_FIELDS, InputSettings
from ..settings.row_keys import OUR_NAMES
from .records import Record

ROW_FIELDS = (*PROMPT_FIELDS, *sorted(OUR_NAMES))


def is_batch_line(fields: dict[str, Any], settings: InputSettings) -> bool:
    """Whether a row is a request in OpenAI's batch format, whose keys count only as they are spelled."""
    return "custom_id" in fields and "body" in fields and not settings.prompt_columns


def respelled(record: Record, settings: InputSettings) -> Record:
    """The record with the job's spelling of its keys. It fails if two of them stand for one field."""
    given = tuple(record.fields)
    names = job_spelling(given, settings)
    if names == given or is_batch_line(record.fields, settings):
        return record
    fields = dict(zip(names, record.fields.values(), strict=True))
    if len(fields) == len(given):
        return record._replace(fields=fields)
    rivals = [key for key, name in zip(given, names, strict=True) if names.count(name) > 1]
    return Record(record.line, {}, f"{listed(rivals)} name the same field: keep one")


def column_names(cells: Sequence[str], settings: InputSettings) -> Sequence[str]:
    """A header's names, without stray spaces. One that the job looks for is spelled its way, whatever its case."""
    names = job_spelling([cell.strip() or f"column {place}" for place, cell in enumerate(cells, 1)], settings)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SetupError(f"The input has more than one column called {listed(repeated)}. Rename one of them.")
    return names


def job_spelling(names: Sequence[str], settings: InputSettings) -> tuple[str, ...]:
    """The names as the job spells them. Beside an exact match, a name that is only alike is data, and stays."""
    return _spelling(tuple(names), sought_names(settings))


def missing_column(settings: InputSettings, found: Sequence[str]) -> SetupError:
    if not settings.prompt_columns and settings.image is not None:
        return SetupError(f"input.image is {listed([settings.image])}, which the input lacks. Found: {listed(found)}.")
    if not settings.prompt_columns:
        return SetupError(
            f"The input has no prompt, messages or prompt_token_ids. Found: {listed(found)}.\n"
            "Name the one that holds the prompts with input.column=NAME, or use input.template."
        )
    present = {folded(name) for name in found}
    absent = [name for name in settings.prompt_columns if folded(name) not in present] or settings.prompt_columns
    return SetupError(
        f"{settings.prompt_setting} names {listed(absent)}, which the input lacks. Found: {listed(found)}."
    )


def sought_names(settings: InputSettings) -> tuple[str, ...]:
    names = (*(settings.prompt_columns or ROW_FIELDS), settings.id_field)
    return names if settings.image is None else (*names, settings.image)


def folded(name: str) -> str:
    """The form in which names are compared."""
    return " ".join(name.replace("_", " ").split()).casefold()


@lru_cache(maxsize=64)  # most rows of a file have the same keys
def _spelling(names: tuple[Any, ...], sought: tuple[str, ...]) -> tuple[str, ...]:
    absent = {folded(name): name for name in sought if name not in names}
    return tuple(
        absent.get(folded(name), name) if isinstance(name, str) and name not in sought else name for name in names
    )
