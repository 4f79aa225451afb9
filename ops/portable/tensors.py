"""Activations, and two operations that Paddle would build from operators that XPU or HPU lacks."""

from typing import NamedTuple

from .memory import Memory, Tensor, paddle


class Rows(NamedTuple):
    """[rows, width]. Rows from `live` on are padding: they may hold anything, and no live row ever reads them."""

    tensor: Tensor
    live: int


def where(memory: Memory, condition: Tensor, chosen: Tensor, otherwise: float) -> Tensor:
    """`chosen` where `condition`, which has its shape, holds, and a constant elsewhere."""
    dtype = "int32" if chosen.dtype == paddle.int32 else "float32"
    return paddle.where(condition, chosen, memory.full(chosen.shape, otherwise, dtype))


def argmax(x: Tensor) -> Tensor:
    """The first largest column of each row, as int32 [rows, 1]."""
    return paddle.argmax(x, axis=1, keepdim=True, dtype="int32")
