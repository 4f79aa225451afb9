"""The one way in which an option of vLLM's is turned down."""

import reprlib
from collections.abc import Mapping
from typing import Any

from ..ops import SetupError


class Refusal(SetupError, ValueError):
    """vLLM raises ValueError, so scripts catch that."""

    @classmethod
    def of(cls, name: str, value: object, cure: str = "Remove it.") -> "Refusal":
        return cls(f"{name} is {reprlib.repr(value)}, which paddlewheel cannot honour. {cure}")


def refuse_unless_off(given: Mapping[str, Any], off: Mapping[str, tuple[Any, ...]]) -> None:
    """Each option must be None, empty, or one of the values that `off` lists for it."""
    for name, value in given.items():
        if value not in (None, [], {}, *off.get(name, ())):
            raise Refusal.of(name, value)
