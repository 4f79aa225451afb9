"""When an answer equals the right one."""

import json
import re
import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

from ..input.field_names import folded
from ..input.nested import ABSENT, field_at

_DECIMAL = re.compile(r"[+-]?\d+\.\d+")


class Verdict(NamedTuple):
    """Both as labels."""

    gold: str
    answer: str | None  # None if the row failed, or its JSON was cut off

    @property
    def correct(self) -> bool:
        return self.answer == self.gold


def judge(fields: dict[str, Any], path: str, line: dict[str, Any]) -> Verdict | None:
    """None for a row whose right answer is missing or empty."""
    if (gold := gold_of(fields, path)) is None:
        return None
    answer = None if "error" in line else _structured(line.get("parsed", line["text"]))
    if answer is None:
        return Verdict(label(gold), None)
    if isinstance(answer, dict) and not (isinstance(gold, dict) and gold.keys() & answer.keys()):
        answer = _part(answer, path)
    return Verdict(label(gold), label(answer))


def gold_of(fields: dict[str, Any], path: str) -> Any:
    """None if it is missing or empty."""
    gold = _field(fields, path)
    is_empty = gold is ABSENT or gold is None or gold != gold or not label(gold)  # NaN is a data frame's empty cell
    return None if is_empty else _structured(gold)


def label(value: Any) -> str:
    """The same for values that differ only in case, outer spaces, zeros at a number's end, or the order of keys."""
    if isinstance(value, dict | list):
        return json.dumps(_labels(value), ensure_ascii=False, sort_keys=True)
    text = unicodedata.normalize("NFC", str(value).strip().casefold())
    return text.rstrip("0").rstrip(".") if _DECIMAL.fullmatch(text) else text


def _field(fields: dict[str, Any], path: str) -> Any:
    """Like any column that a job looks for, it may come in another case."""
    if (value := field_at(fields, path)) is not ABSENT:
        return value
    return next((value for name, value in fields.items() if folded(str(name)) == folded(path)), ABSENT)


def _labels(value: Any) -> Any:
    if isinstance(value, dict):  # Parquet gives a null for each key that only other rows have
        return {str(key): _labels(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_labels, value))
    return None if value is None else label(value)


def _structured(value: Any) -> Any:
    """A table's cell holds an object or a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _part(answer: dict[str, Any], path: str) -> Any:
    """The field of an answer that is called like the gold one, or else its only field."""
    for name in (path, path.rpartition(".")[2]):
        if (value := _field(answer, name)) is not ABSENT:
            return value
    return next(iter(answer.values())) if len(answer) == 1 else answer
