"""`model.adapter` and `model.adapters`: the adapters of one job, and the number by which a batch knows each."""

from collections.abc import Mapping
from typing import Any

from ...ops import SetupError
from ..checkpoint import Checkpoint
from .files import Adapter

EVERY_ROW = 0  # the number of `model.adapter`. Under `model.adapters`, it is that of the rows that name none.


class Adapters:
    """Opened, and checked as far as they can be without the model's weights. It is false if there is none."""

    def __init__(self, checkpoint: Checkpoint, only: str | None, named: Mapping[str, str]) -> None:
        if checkpoint.embedder and (only or named):
            raise SetupError(
                f"model.adapter{'s' * bool(named)} is set, but {checkpoint.name} is an embedding model, which takes no "
                "adapter. Merge it with peft's merge_and_unload, and give the result as model.path."
            )
        self.numbers = {name: number for number, name in enumerate(sorted(named), EVERY_ROW + 1)}
        paths = {EVERY_ROW: only} if only else {number: named[name] for name, number in self.numbers.items()}
        self.by_number = {number: Adapter.open(path) for number, path in paths.items()}
        for adapter in self.by_number.values():
            adapter.fit(checkpoint, shared=not only)

    def __bool__(self) -> bool:
        return bool(self.by_number)

    @property
    def named(self) -> dict[str, tuple[int, str]]:
        """The number and the fingerprint of each that a row may name."""
        return {name: (number, self.by_number[number].fingerprint) for name, number in self.numbers.items()}

    @property
    def pinned(self) -> dict[str, Any]:
        """Both settings, with contents in place of paths."""
        only = self.by_number.get(EVERY_ROW)
        named = {name: fingerprint for name, (_, fingerprint) in self.named.items()}
        return {"model.adapter": only.fingerprint if only else None, "model.adapters": named}
