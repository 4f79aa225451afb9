"""The `output` section of the config."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class OutputSettings:
    """Where the results go, and in which forms."""

    dir: str | None = None
    overwrite: bool = False
    format: Literal["jsonl", "csv", "parquet"] = "jsonl"
    report: bool = False
    parse: bool = False
    columns: list[str] | None = None
