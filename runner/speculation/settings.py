"""The `speculation` section of the config."""

from dataclasses import dataclass
from typing import Any


@dataclass
class SpeculationSettings:
    method: str = "none"
    adaptive: bool = True
    tokens: int | None = None
    models: list[str] | None = None
    dtype: str = "auto"
    quantization: str | None = "int8"
    k_matrix: list[list[int]] | None = None
    leniency: float = 1.0

    def check(self, target: Any) -> None:
        """Without drafts, any target will do."""

    def load(self, backend: Any, target: Any, model: Any, precision: Any) -> None:
        """Without drafts, there is no drafter."""
