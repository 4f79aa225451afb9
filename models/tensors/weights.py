"""Named tensors in safetensors files, read one at a time, so that loading needs little memory beyond the model's."""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from safetensors import SafetensorError, safe_open

from ...ops import SetupError
from ...ops.matrix import Weight

FLOATS = ("F32", "F16", "BF16")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64", "I32": "int32", "I8": "int8"}
_DTYPES |= dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), "uint8")  # 8-bit floats are read as their codes
# Prefixes in multimodal checkpoints, and what layers call them. A text model's are those of a checkpoint of its own,
# and a tower's those of transformers 5. The first that fits counts.
_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "backbone.": "model.",  # Nemotron-H's
    "model.vision_tower.vision_model.": "model.vision_tower.",
    "vision_tower.vision_model.": "model.vision_tower.",
    "mlp_AR.": "model.projector.",
    **{f"{name}.": f"model.{name}." for name in ("visual", "vision_tower", "multi_modal_projector", "embed_vision")},
}


class _Stored(NamedTuple):
    file: Path
    offset: int
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class LazyMatrices(Sequence[Weight]):
    """Matrices that are made when they are indexed: one layer's experts can be over a gigabyte."""

    experts: range
    matrix: Callable[[int], Weight]

    def __len__(self) -> int:
        return len(self.experts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, experts=self.experts[index])
        return self.matrix(self.experts[index])

    def rows(self, rows: slice) -> "LazyMatrices":
        """The same slice of every expert's matrix."""
        return replace(self, matrix=lambda expert: self.matrix(expert)[rows])


class Weights:
    """Hands out tensors in their stored type, checks their shapes, and knows which were never asked for."""

    def __init__(self, name: str, files: Sequence[Path], advice: str) -> None:
        """`name` begins each error, and `advice` ends it."""
        import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16, and is too slow to import for `--help`)

        self._name = name
        self._advice = advice
        self._tensors: dict[str, _Stored] = {}
        for file in files:
            tensors = _contents(file)
            if twice := tensors.keys() & self._tensors.keys():
                self.refuse(f"has the tensor {min(twice)} in two files")
            self._tensors |= tensors
        self.unread = set(self._tensors)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def holds(self, weight: str) -> bool:
        """Whether the files have this tensor, or the quantized tensors that replace it."""
        return weight in self

    def find(self, *spellings: str) -> str:
        """The first of a tensor's names that the files use, or else the first."""
        return next(filter(self.holds, spellings), spellings[0])

    def has_matrix(self, module: str) -> bool:
        return self.holds(f"{module}.weight")

    def find_matrix(self, *modules: str) -> str:
        return next(filter(self.has_matrix, modules), modules[0])

    def form(self, module: str) -> tuple[Hashable, Hashable]:
        """Keys for comparing matrices without reading them: its quantization (None for floats), and its input order."""
        return None, None

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        return self.read(f"{module}.weight", outputs, inputs)

    def matrices(self, tensor: str, count: int, outputs: int, inputs: int, transposed: bool) -> Sequence[Weight]:
        if transposed:
            return list(self.read(tensor, count, inputs, outputs).swapaxes(1, 2))
        return list(self.read(tensor, count, outputs, inputs))

    def read(self, tensor: str, *shape: int) -> np.ndarray:
        self.ignore_tensor(tensor)
        return self.peek(tensor, FLOATS, shape)

    def describe(self, tensor: str) -> tuple[str, list[int]]:
        """Its type, as safetensors names it, and its shape."""
        if tensor not in self:
            self.refuse(f"lacks the tensor {tensor}")
        return self._tensors[tensor].dtype, self._tensors[tensor].shape

    def peek(self, tensor: str, dtypes: Sequence[str], shape: Sequence[int]) -> np.ndarray:
        """Memory-map one tensor, until the array is dropped. Unlike `read`, it does not mark the tensor as used.

        A map of the whole file would count as our memory until the end, and a copy takes longer than packing does.
        """
        dtype, found = self.describe(tensor)
        if dtype not in dtypes:
            self.refuse(f"stores {tensor} as {dtype}, where one of {', '.join(dtypes)} is needed")
        if found != list(shape):
            self.refuse(f"has {tensor} of shape {found}, where config.json implies {list(shape)}")
        stored = self._tensors[tensor]
        mapped = np.asarray(np.memmap(stored.file, _DTYPES[dtype], "c", stored.offset, tuple(shape)))
        # A backend may keep a vector as it is, and older files do not align their tensors.
        return mapped if mapped.flags.aligned and math.prod(shape[:-1]) > 1 else mapped.copy()

    def rename(self, pattern: str, replacement: str) -> None:
        """Rewrite the tensors' names with a regular expression, for a checkpoint that spells them otherwise."""
        self._tensors = {re.sub(pattern, replacement, name): stored for name, stored in self._tensors.items()}
        self.unread = {re.sub(pattern, replacement, name) for name in self.unread}

    def ignore_tensor(self, tensor: str) -> None:
        self.unread.discard(tensor)

    def ignore(self, pattern: str) -> None:
        """Allow the tensors whose names contain this regular expression to stay unread."""
        self.unread = {tensor for tensor in self.unread if not re.search(pattern, tensor)}

    def check_all_read(self) -> None:
        """A left-over tensor means that the checkpoint computes something that this model would not."""
        if unread := sorted(self.unread):
            more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
            self.refuse(f"has tensors that its config.json gives no use for: {', '.join(unread[:3])}{more}")

    def refuse(self, fault: str) -> NoReturn:
        raise SetupError(f"{self._name} {fault}. {self._advice}")


def tensor_names(file: Path) -> list[str]:
    return list(_contents(file))


def _contents(file: Path) -> dict[str, _Stored]:
    """A file's tensors. The library checks the header, which is parsed here too for the offsets that it hides."""
    try:
        with safe_open(file, "numpy") as checked, file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            entries = {name: header[name] for name in checked.keys()}  # noqa: SIM118  (it is not a dict)
            start = stream.tell()
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file} is cut off or unreadable ({error}). Download it again.") from error
    return {
        unwrapped(name): _Stored(file, start + entry["data_offsets"][0], entry["dtype"], entry["shape"])
        for name, entry in entries.items()
    }


def unwrapped(name: str) -> str:
    """A tensor's name as layers ask for it, whichever prefix a multimodal checkpoint gives it."""
    return next((own + name.removeprefix(outer) for outer, own in _PREFIXES.items() if name.startswith(outer)), name)


def spellings(name: str) -> list[str]:
    """A name, and what it may be in a multimodal checkpoint."""
    return [name, *(outer + name.removeprefix(own) for outer, own in _PREFIXES.items() if name.startswith(own))]
