"""How a job was started, and how it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any


class Status(IntEnum):
    """The exit statuses."""

    DONE = 0
    CRASHED = 1
    UNUSABLE = 2  # the config, model, input or output folder
    ROWS_FAILED = 3
    INTERRUPTED = 130


@dataclass(frozen=True)
class Invocation:
    folder: Path
    resume_command: str = "the same command"
    files: Mapping[str, str] = field(default_factory=dict)  # to keep in the folder, once the job is known to own it


@dataclass(frozen=True)
class Outcome:
    status: Status
    summary: Mapping[str, Any] = field(default_factory=dict)  # empty unless the job ran to its end
    error: str | None = None

    @property
    def tokens_per_second(self) -> float:
        return float(self.summary.get("tokens_per_second", 0.0))
