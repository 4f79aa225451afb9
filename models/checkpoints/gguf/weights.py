"""Reads a GGUF model's tensors, each through a `View` that shows it as transformers has it."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....ops.matrix import Weight, as_floats, with_inputs
from ...tensors.weights import FLOATS, Weights
from .header import Tensor

_DTYPES = dict(zip(FLOATS, ("float32", "float16", "bfloat16"), strict=True))


@dataclass(frozen=True)
class View:
    """Some rows of a stored tensor. Rows are moved while they are still blocks, so no weight is rounded again."""

    stored: Tensor
    shape: tuple[int, ...]
    first_row: int = 0
    order: np.ndarray | None = None  # for each row, or each element of a vector, where it is stored
    input_order: np.ndarray | None = None  # likewise for a matrix's columns
    restore: Callable[[np.ndarray], np.ndarray] | None = None  # undoes what the converter did to floats

    @classmethod
    def of(cls, stored: Tensor) -> "View":
        return cls(stored, stored.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def outputs(self) -> int:
        """The rows of each matrix, or the elements of a vector."""
        return self.shape[-2:][0]

    def part(self, index: int) -> "View":
        """One of a stack, such as an expert's matrix or bias."""
        first_row = self.first_row + index * math.prod(self.stored.shape[1:-1])
        return View(self.stored, self.shape[1:], first_row)

    def cut(self, start: int, end: int) -> "View":
        """Only these outputs."""
        if len(self.shape) == 1:
            return self.picked(np.arange(start, end))
        return replace(self, shape=(*self.shape[:-2], end - start, self.shape[-1]), first_row=self.first_row + start)

    def picked(self, outputs: np.ndarray) -> "View":
        """These outputs of a single matrix or vector, in this order."""
        order = outputs if self.order is None else self.order[outputs]
        return replace(self, shape=(len(order), *self.shape[1:]), order=order)

    def weight(self) -> Weight:
        """As a matrix, in its stored type."""
        from ...tensors.ggml import from_blocks  # too slow to import for `--help`

        if self.stored.type in FLOATS:
            weight: Weight = self.floats().reshape(self.rows, -1)
        else:
            weight = from_blocks(self.stored.type, self._ordered(self._bytes()))
        return weight if self.input_order is None else with_inputs(weight, self.input_order)

    def floats(self) -> np.ndarray:
        values = self._bytes().view(_DTYPES[self.stored.type])
        values = self._ordered(values if len(self.shape) > 1 else values[0].copy()).reshape(self.shape)
        return self.restore(values) if self.restore else values

    def _ordered(self, values: np.ndarray) -> np.ndarray:
        return values if self.order is None else values[self.order]

    def _bytes(self) -> np.ndarray:
        """Mapped only until the array is dropped, so that the file never counts as our memory."""
        stored = self.stored
        offset = stored.offset + self.first_row * stored.row_bytes
        rows = self.rows if self.order is None or len(self.shape) == 1 else int(self.order.max()) + 1
        return np.asarray(np.memmap(stored.file, np.uint8, "c", offset, (rows, stored.row_bytes)))


class GgufWeights(Weights):
    def __init__(self, name: str, views: Mapping[str, View], advice: str) -> None:
        super().__init__(name, [], advice)
        self._views = views
        self.unread = set(views)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._views

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def describe(self, tensor: str) -> tuple[str, list[int]]:
        """A quantized tensor has the shape of its bytes."""
        view = self._view(tensor)
        type = view.stored.type
        return type, list(view.shape) if type in FLOATS else [view.rows, view.stored.row_bytes]

    def form(self, module: str) -> tuple[Hashable, Hashable]:
        type = self._view(f"{module}.weight").stored.type
        return None if type in FLOATS else type, None

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        self.ignore_tensor(tensor := f"{module}.weight")
        return self._shaped(tensor, (outputs, inputs)).weight()

    def peek(self, tensor: str, dtypes: Sequence[str], shape: Sequence[int]) -> np.ndarray:
        view = self._shaped(tensor, shape)
        if view.stored.type not in dtypes:
            self.refuse(f"stores {tensor} as {view.stored.type}, where one of {', '.join(dtypes)} is needed")
        return (view.floats() if view.input_order is None else as_floats(view.weight())).reshape(shape)

    def _shaped(self, tensor: str, shape: Sequence[int]) -> View:
        """GGUF's writers drop dimensions of size 1."""
        view = self._view(tensor)
        if [size for size in view.shape if size > 1] != [size for size in shape if size > 1]:
            self.refuse(f"has {tensor} of shape {list(view.shape)}, where its metadata implies {list(shape)}")
        return view

    def _view(self, tensor: str) -> View:
        if tensor not in self:
            self.refuse(f"lacks the tensor {tensor}")
        return self._views[tensor]
