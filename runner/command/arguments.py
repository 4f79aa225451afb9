"""The words after the program's name: Hydra's flags, and overrides."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_TAKES_A_PATH = re.compile(r"-c[dnp]|--(config|experimental)[^=]*")  # so the next word is its own, even with an =
_OPEN_MAPPING = re.compile(
    r"^(?=(?:sampling\.logit_bias|model\.adapters)[.=])"
)  # Hydra takes a new key in a mapping only after a plus


class Arguments(NamedTuple):
    """Hydra takes overrides only if they stand together."""

    overrides: list[str]
    flags: list[str]  # with their values

    @classmethod
    def of(cls, words: Sequence[str]) -> "Arguments":
        arguments = cls([], [])
        for before, word in pairwise(["", *words]):
            is_flag = word.startswith("-") or _is_value(word, before)
            if is_flag:
                arguments.flags.append(word)
            else:
                arguments.overrides.append(_OPEN_MAPPING.sub("++", word))
        return arguments

    @property
    def ask_for_the_version(self) -> bool:
        return any(flag.startswith("--v") and "--version".startswith(flag) for flag in self.flags)


def _is_value(word: str, flag: str) -> bool:
    looks_like_an_override = "=" in word or word.startswith("~")
    return bool(_TAKES_A_PATH.fullmatch(flag)) or (flag.startswith("-") and not looks_like_an_override)
