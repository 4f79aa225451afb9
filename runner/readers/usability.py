"""When no row has what the settings look for, the fault is the file's or the config's, and the job is refused."""

from typing import Any

from ...ops import SetupError
from ..quoting import listed, shown
from ..settings.input import PROMPT_FIELDS, InputSettings
from .field_names import missing_column
from .field_paths import ABSENT, field_at, names_along
from .urls import masked

_FIELDS_REMEMBERED = 100  # for the message that lists what the input has


class NoRows(SetupError):
    """The whole input is empty."""


class Usability:
    """It is shown rows until it `is_proven`, or the input ends."""

    def __init__(self, settings: InputSettings) -> None:
        self._settings = settings
        self._has_prompt, self._has_id = False, settings.id_column is None
        self._found: dict[str, None] = {}
        self._first: tuple[int, str | None] | None = None  # the first row's line and error

    @property
    def is_proven(self) -> bool:
        return self._has_prompt and self._has_id

    def see(self, line: int, content: dict[str, Any] | str) -> None:
        """`content` is a row's fields, or why they cannot be read."""
        fields, error = ({}, content) if isinstance(content, str) else (content, None)
        self._first = self._first or (line, error)
        if wanted := self._settings.prompt_columns or list(filter(None, [self._settings.image])):
            self._has_prompt |= all(field_at(fields, name) is not ABSENT for name in wanted)
        else:
            self._has_prompt |= any(name in fields for name in (*PROMPT_FIELDS, "custom_id"))
        self._has_id |= self._settings.id_column in fields
        if len(self._found) < _FIELDS_REMEMBERED:
            self._found.update(dict.fromkeys(names_along(fields, wanted)))

    def refusal(self) -> SetupError:
        settings = self._settings
        if self._first is None:
            if settings.sql is not None:
                return NoRows("input.sql gives no rows.")
            return NoRows(f"input.path is {masked(str(settings.path))}, which has no rows.")
        line, error = self._first
        if error and not self._found:
            return SetupError(
                f"No row of the input can be read. Line {line}: {error}.\n"
                "If the file's name does not tell its format, set input.format."
            )
        if not self._has_prompt:
            return missing_column(settings, list(self._found))
        return SetupError(
            f"input.id_column is {shown(settings.id_column)}, which the input lacks. Found: {listed(self._found)}."
        )
