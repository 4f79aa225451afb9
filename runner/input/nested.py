"""A row's field by its path, such as `parsed.city` or `answers.0`."""

from typing import Any

from .records import listed, shown

ABSENT: Any = object()


def field_at(value: Any, path: str) -> Any:
    """`ABSENT` if it is not there. A name that has a dot itself comes first, and whatever is inside null is null."""
    if isinstance(value, list):
        value = {str(place): item for place, item in enumerate(value)}
    if not isinstance(value, dict):
        return None if value is None else ABSENT
    if path in value:
        return value[path]
    for outer in outer_names(path):
        if outer in value and (found := field_at(value[outer], path[len(outer) + 1 :])) is not ABSENT:
            return found
    return ABSENT


def outer_names(path: str) -> list[str]:
    """The fields that a path may lead into, the longest first: `a.b` and `a`, for `a.b.c`."""
    return [path[:place] for place in reversed(range(len(path))) if path[place] == "."]


def why_absent(fields: dict[str, Any], path: str) -> str:
    """What the row has, as far as the path leads."""
    for outer in outer_names(path):
        if (value := field_at(fields, outer)) is not ABSENT:
            return (
                f"{shown(outer)} has {listed(value)}"
                if isinstance(value, dict)
                else f"{shown(outer)} is {shown(value)}"
            )
    return f"it has {listed(fields)}"
