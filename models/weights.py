"""Named tensors in safetensors files, read one at a time, so that loading needs little memory beyond the model's."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from ..ops import SetupError

_DTYPES = ("F32", "F16", "BF16")


class Weights:
    """Hands out tensors in their stored type, checks their shapes, and knows which were never asked for."""

    def __init__(self, name: str, files: Sequence[Path], stack: ExitStack, advice: str) -> None:
        """The files stay open until `stack` closes. `advice` ends each refusal."""
        self._name = name
        self._advice = advice
        self._files: dict[str, Any] = {}
        for path in files:
            try:  # with a memory map, every page that was read would count as ours until the end
                file = stack.enter_context(safe_open(path, "numpy", backend="pread"))
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{path} is cut off or unreadable ({error}). Download it again.") from error
            tensors = dict.fromkeys(file.keys(), file)
            if twice := tensors.keys() & self._files.keys():
                self._refuse(f"has the tensor {min(twice)} in two files")
            self._files |= tensors
        self._unread = set(self._files)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._files

    def find(self, *spellings: str) -> str:
        """The first of a tensor's names that the files use, or else the first."""
        return next((tensor for tensor in spellings if tensor in self), spellings[0])

    def read(self, tensor: str, *shape: int) -> np.ndarray:
        if tensor not in self:
            self._refuse(f"lacks the tensor {tensor}")
        header = self._files[tensor].get_slice(tensor)
        if header.get_dtype() not in _DTYPES:
            self._refuse(f"stores {tensor} as {header.get_dtype()}, where one of {', '.join(_DTYPES)} is needed")
        if header.get_shape() != list(shape):
            self._refuse(f"has {tensor} of shape {header.get_shape()}, where config.json implies {list(shape)}")
        self._unread.discard(tensor)
        return self._files[tensor].get_tensor(tensor)

    def ignore(self, pattern: str) -> None:
        """Allow the tensors whose names contain this regular expression to stay unread."""
        self._unread = {tensor for tensor in self._unread if not re.search(pattern, tensor)}

    def check_all_read(self) -> None:
        """A left-over tensor means that the checkpoint computes something that this model would not."""
        if unread := sorted(self._unread):
            more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
            self._refuse(f"has tensors that its config.json gives no use for: {', '.join(unread[:3])}{more}")

    def _refuse(self, fault: str) -> NoReturn:
        raise SetupError(f"{self._name} {fault}. {self._advice}")
