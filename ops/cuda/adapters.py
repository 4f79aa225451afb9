"""Launches the operations of LoRA, where each row may have another adapter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backend import Gating, Precision
from .launch import Extent, Launch, covering, tiles
from .memory import Memory, stored
from .products import Groups, Matrices
from .program import DeviceBatch, Program
from .rows import converted, for_each_row
from .tensors import BFLOAT16, FLOAT32, INT32, Pointer, Rows, dtype_of
from .tiles import Form

_RANK_STEP = 16  # ranks are padded to this, so that the other adapters' ranks never choose another binary
_OUTPUTS, _FEW_ROWS, _MANY_ROWS = 64, 16, 64
_COLUMNS = 1024


@dataclass(frozen=True)
class LowRank:
    down: Matrices
    up: Matrices
    adapters: Pointer
    count: int

    @classmethod
    def load(
        cls, memory: Memory, down: np.ndarray, up: np.ndarray, adapters: Sequence[int], precision: Precision
    ) -> "LowRank":
        down, up = (each.reshape(-1, *each.shape[-2:]) for each in (down, up))
        none, more = (0, 0), (0, -down.shape[1] % _RANK_STEP)
        stacks = np.pad(down, [none, more, none]), np.pad(up, [none, none, more])
        first, second = (Matrices.load(memory, list(stack), precision) for stack in stacks)
        return cls(first, second, stored(memory, np.array(adapters), INT32), len(adapters))


class Routed(NamedTuple):
    """How the rows of `adapt_by_expert` are unzipped."""

    groups: Groups
    outward: bool
    first: int


def adapt(
    program: Program,
    x: Rows,
    weights: LowRank,
    batch: DeviceBatch,
    picked: bool,
    add_to: Rows,
    scale: float,
    routed: Routed | None = None,
) -> Rows:
    x, out = converted(program, x, weights.down.dtype), converted(program, add_to, FLOAT32)
    inner = program.rows(out.count, weights.down.outputs, weights.up.dtype)
    on_tensor_cores = weights.down.dtype == BFLOAT16
    experts, outward = (routed.groups.experts, routed.outward) if routed else (0, False)
    unread = out.count.word.plus(0)

    def multiply(x: Rows, weight: Matrices, out: Rows, inputs: int, **options: Any) -> None:
        def launch(rows: int) -> Launch:
            height = _MANY_ROWS if on_tensor_cores and rows > _MANY_ROWS * max(experts, 1) else _FEW_ROWS
            form = Form(weight.outputs, weight.inputs, 1, weight.dtype.itemsize, experts)
            return Launch(
                "adapters.multiply",
                (form.row_tiles(rows, height), tiles(weight.outputs, _OUTPUTS), weights.count),
                stages=3,
                x=x.data,
                weight=weight.values,
                adapters=weights.adapters,
                out=out.data,
                **_records(batch, picked),
                **out.count.arguments,
                starts=routed.groups.starts.plus(0) if routed else unread,
                row_tokens=routed.groups.tokens.plus(0) if routed else unread,
                row_weights=routed.groups.weights.plus(0) if routed else unread,
                first=routed.first if routed else 0,
                experts=experts,
                outputs=Extent(weight.outputs),
                inputs=Extent(weight.inputs),
                **options,
                EXPERTS=experts and covering(experts, least=128),
                OUTPUTS=_OUTPUTS,
                ROWS=height,
                INPUTS=inputs,
            )

        program.add("adapt", out.count, launch)

    step, unzips = 64 if on_tensor_cores else 16, bool(routed) and not outward
    multiply(x, weights.down, inner, step, scale=1.0, ADDS=False, UNZIPS=unzips, WEIGHS=False)
    multiply(inner, weights.up, out, _RANK_STEP, scale=float(scale), ADDS=True, UNZIPS=False, WEIGHS=outward)
    return out


def choose(program: Program, x: Rows, adapter: int, batch: DeviceBatch, picked: bool, into: Rows) -> Rows:
    operands = {"adapter": adapter, "x": x.data, "out": into.data, **_records(batch, picked)}
    for_each_row(program, "adapters.choose", x, _COLUMNS, **operands)
    return into


def activate(program: Program, x: Rows, precision: Precision, gate: Rows | None, gating: Gating) -> Rows:
    out = program.rows(x.count, x.width, dtype_of(precision) if gate else FLOAT32)
    curve: dict[str, Any] = {"gelu": gating.activation == "gelu_tanh", "GATED": gate is not None}
    curve |= {"clamp": float(gating.limit or 0), "CLAMPED": gating.limit is not None}
    for_each_row(program, "adapters.activate", x, _COLUMNS, gates=(gate or x).data, x=x.data, out=out.data, **curve)
    return out


def _records(batch: DeviceBatch, picked: bool) -> dict[str, Any]:
    return {"tokens": batch.tokens, "spans": batch.spans, "picks": batch.picks, "picked": int(picked)}
