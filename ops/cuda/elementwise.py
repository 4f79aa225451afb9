"""Launches the operations that treat each value alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..backend import Gate
from .launch import Extent, Launch, tiles
from .program import Program
from .rows import converted
from .tensors import FLOAT32, Pointer, Rows

_VALUES = 1024  # in one program
_COPIED_ROWS, _COPIED_COLUMNS = 8, 256


def add(program: Program, x: Rows, other: Rows | None, scale: float) -> Rows:
    out = program.rows(x.count, x.width, FLOAT32)
    _over(program, "add", x, other=(other or x).data, out=out.data, scale=float(scale), SUMS=other is not None)
    return out


def gate(program: Program, gates: Rows, x: Rows, activation: Gate) -> Rows:
    """The result has the type of `x`, which was chosen for the product that reads the result."""
    out = program.rows(x.count, x.width, x.start.dtype)
    curve = {"gelu": activation == "gelu_tanh", "SIGMOID": activation == "sigmoid", "RELU": activation == "relu"}
    _over(program, "gate", x, gates=gates.data, out=out.data, ERF=activation == "gelu", **curve)
    return out


def cap(program: Program, x: Rows, limit: float) -> Rows:
    x = converted(program, x, FLOAT32)
    _over(program, "cap", x, bound=float(limit))
    return x


def _over(program: Program, kernel: str, x: Rows, **arguments: Any) -> None:
    arguments |= {"x": x.data, **x.count.arguments, "width": Extent(x.width), "VALUES": _VALUES}
    program.add(
        kernel, x.count, lambda rows: Launch(f"elementwise.{kernel}", (tiles(rows * x.width, _VALUES),), **arguments)
    )


def columns(program: Program, parts: Sequence[tuple[Rows, int, int]]) -> Rows:
    out = program.rows(parts[0][0].count, sum(end - start for _, start, end in parts), FLOAT32)

    def launch(x: Rows, start: int, width: int, place: int, rows: int) -> Launch:
        return Launch(
            "elementwise.copy_columns",
            (tiles(rows, _COPIED_ROWS), tiles(width, _COPIED_COLUMNS)),
            x=_column(x, start),
            out=_column(out, place),
            **out.count.arguments,
            width=Extent(width),
            x_width=Extent(x.width),
            out_width=Extent(out.width),
            ROWS=_COPIED_ROWS,
            COLUMNS=_COPIED_COLUMNS,
        )

    place = 0
    for x, start, end in parts:
        if start < end:
            program.add("columns", out.count, partial(launch, x, start, end - start, place))
            place += end - start
    return out


def _column(x: Rows, number: int) -> Pointer:
    return x.start.plus(number, aligned=x.data.aligned and number * x.start.dtype.itemsize % 16 == 0)
