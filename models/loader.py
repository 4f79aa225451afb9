"""The step from a checked configuration to weights on a backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ..ops import Backend, Precision
from ..ops.backend import Linear, Norm
from .model import Model
from .weights import Weights

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Loader:
    """Everything that a layer needs to load itself."""

    weights: Weights
    backend: Backend
    precision: Precision
    moe_subbatch_rows: int
    norm_offset: float = 0.0  # added to the norms' stored weights

    def in_float32(self) -> "Loader":
        """For a norm whose result no product reads: a backend may round it to the precision that it was loaded with."""
        return replace(self, precision=Precision("float32"))

    def norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight = self.weights.read(f"{name}.weight", width)
        return self.constant_norm(weight.astype(np.float32) + self.norm_offset if self.norm_offset else weight, epsilon)

    def constant_norm(self, weight: np.ndarray, epsilon: float) -> Norm:
        return self.backend.load_norm(weight, epsilon, self.precision)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        weight = self.weights.read(f"{name}.weight", outputs, inputs)
        offsets = self.weights.read(f"{name}.bias", outputs) if bias else None
        return self.backend.load_linear(weight, self.precision, offsets)

    def fused(self, weights: Sequence[np.ndarray], biases: Sequence[np.ndarray] = ()) -> Linear:
        """One product in place of several that read the same input."""
        return self.backend.load_linear(_stacked(weights), self.precision, _stacked(biases) if biases else None)

    def embedding_and_head(self, names: Sequence[str], rows: int, width: int, tied: bool) -> tuple[Linear, Linear]:
        """Load these first: they are the largest tensors, and their host copies then fit where the layers will go.

        Tied ones may be stored under either name or both, and are kept once. As in transformers, a stored head that
        differs from the embedding is used, whatever the configuration says.
        """
        name = self.weights.find(*names, _HEAD) if tied else self.weights.find(*names)
        values = self.weights.read(name, rows, width)
        embedding = self.backend.load_linear(values, self.precision)
        if tied and (name == _HEAD or _HEAD not in self.weights):
            return embedding, embedding
        head = self.weights.read(_HEAD, rows, width)
        if tied and np.array_equal(head.view(np.uint16), values.view(np.uint16)):
            return embedding, embedding
        del values
        return embedding, self.backend.load_linear(head, self.precision)


class Architecture(Protocol):
    """What a family makes of a config.json: a model's shapes and options, all checked, and no weights yet.

    It may also have `skipped` and `marks`, as a `Decoder` does.
    """

    @property
    def max_length(self) -> int: ...

    @property
    def token_rows(self) -> int: ...

    @property
    def is_encoder_decoder(self) -> bool: ...

    @property
    def advice(self) -> str:
        """What to tell the user when the tensors do not fit."""

    def load(self, loader: Loader, max_length: int) -> Model: ...


def _stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    alike = all(part.dtype == parts[0].dtype for part in parts)  # float16 and bfloat16 have no common type in NumPy
    return np.concatenate(parts if alike else [part.astype(np.float32) for part in parts])
