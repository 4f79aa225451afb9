"""Launches what encoders and embedding models need besides: learned positions, layer norm, the exact GELU, pooling."""

from typing import Any

from ..backend import Pooling
from .launch import Extent, Launch, tiles
from .program import DeviceBatch, Program
from .rows import NORM_WARPS, converted, norm_columns
from .tensors import FLOAT32, Rows, Table

_COLUMNS = 1024  # that a program takes of its one row
_POOLED_COLUMNS = 128  # fewer, as there are few spans, and each is walked row by row


def add_positions(program: Program, x: Rows, table: Table, batch: DeviceBatch, second: int) -> Rows:
    x = converted(program, x, FLOAT32)
    operands: dict[str, Any] = {"table": table.data, "tokens": batch.tokens, "picks": batch.picks, "second": second}
    return _each_row(program, "add_positions", x, _COLUMNS, **operands)


def layer_norm(program: Program, x: Rows, weights: Table, epsilon: float) -> Rows:
    x, columns = converted(program, x, FLOAT32), norm_columns(x.width)
    return _each_row(program, "layer_norm", x, columns, NORM_WARPS, weights=weights.data, epsilon=float(epsilon))


def gelu(program: Program, x: Rows) -> Rows:
    return _each_row(program, "gelu", converted(program, x, FLOAT32), _COLUMNS)


def pool(program: Program, x: Rows, batch: DeviceBatch, kind: Pooling, skips: bool) -> Rows:
    out = program.rows(batch.pick_count, x.width, FLOAT32)
    operands: dict[str, Any] = {"x": x.data, "spans": batch.spans, "picks": batch.picks, "skips": int(skips)}
    kinds = {name.upper(): kind == name for name in ("first", "max", "root_mean", "weighted_mean")}
    flags = {f"IS_{name}": chosen for name, chosen in kinds.items()}
    return _each_row(program, "pool", out, _POOLED_COLUMNS, **operands, **flags)


def _each_row(program: Program, kernel: str, out: Rows, columns: int, warps: int = 4, **operands: Any) -> Rows:
    operands |= {"out": out.data, **out.count.arguments, "width": Extent(out.width), "COLUMNS": columns}
    across = tiles(out.width, columns)
    program.add(kernel, out.count, lambda rows: Launch(f"encoders.{kernel}", (rows, across), warps, 1, **operands))
    return out
