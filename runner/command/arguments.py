"""Sorts the command's arguments into a task's file, overrides and Hydra's flags."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ...ops import SetupError
from ..settings.choices import CHOSEN_KEYS
from ..steps.config import OVERRIDES

# The word after such a flag is its value, even if it has an = like an override.
_TAKES_A_PATH = re.compile(r"-c[dnp]|--(config|experimental)[^=]*")
_NAMES_A_CONFIG = re.compile(r"-cn|--config-n.*")
_TASK_FILE = re.compile(r"(?!-|[+~]*[\w.@/]+=).*\.ya?ml", re.IGNORECASE)
# Hydra lets an override add an entry to a mapping only after a plus. For these mappings, we add it for the user.
_OPEN_MAPPING = re.compile(r"^(?=(?:sampling\.logit_bias|model\.adapters|questions|steps)[.=])")
_WITHIN_A_STEPS_GROUP = re.compile(rf"^(\+*steps\.\w+\.)(?=(?:{'|'.join(CHOSEN_KEYS)}|questions)\.)")
# Shells leave the ~ in model.path=~/a as it is, and Hydra takes none outside quotes.
_HOME = re.compile(r"(?<=[=,:\[])~(?=/)")


class Arguments(NamedTuple):
    """Users may mix the three, but Hydra takes overrides only if no flag stands between them."""

    files: list[str]
    overrides: list[str]
    flags: list[str]  # with their values

    @classmethod
    def of(cls, words: Sequence[str]) -> "Arguments":
        arguments = cls([], [], [])
        for before, word in pairwise(["", *words]):
            if _TASK_FILE.fullmatch(word) and not _TAKES_A_PATH.fullmatch(before):
                arguments.files.append(word)
            elif word.startswith("-") or _is_value(word, before):
                arguments.flags.append(word)
            else:
                arguments.overrides.append(word)
        return arguments

    @property
    def words(self) -> list[str]:
        return self.files + self.overrides + self.flags

    @property
    def for_hydra(self) -> list[str]:
        opened = (_OPEN_MAPPING.sub("++", _with_home(word)) for word in self.overrides)
        return [_WITHIN_A_STEPS_GROUP.sub(rf"\1{OVERRIDES}.", word) for word in opened] + self.flags

    @property
    def task_file(self) -> str | None:
        configs = self.files + list(filter(_NAMES_A_CONFIG.fullmatch, self.flags))
        if self.files and len(configs) > 1:
            raise SetupError(f"{configs[0]} and {configs[1]} each name the config. Keep one.")
        return next(iter(self.files), None)

    @property
    def ask_for_the_version(self) -> bool:
        return any(flag.startswith("--v") and "--version".startswith(flag) for flag in self.flags)


def as_typed(override: str) -> str:
    """An override of a step or a question without what `for_hydra` has added."""
    return re.sub(r"^\+\+(?=questions|steps)", "", re.sub(rf"^(\+*steps\.\w+\.){OVERRIDES}\.", r"\1", override))


def _with_home(override: str) -> str:
    """With ~ expanded at the start of each value. An override with quotes holds text, which stays as it is."""
    has_quotes = re.search("[\"']", override)
    return override if has_quotes else _HOME.sub(lambda home: os.path.expanduser(home[0]), override)  # noqa: PTH111


def _is_value(word: str, flag: str) -> bool:
    looks_like_an_override = "=" in word or word.startswith("~")
    return bool(_TAKES_A_PATH.fullmatch(flag)) or (flag.startswith("-") and not looks_like_an_override)
