"""Launches the operations that treat each head of a row alone."""

from .launch import Extent, Launch, covering, tiles
from .products import Matrices
from .program import Program
from .rows import converted
from .tensors import BFLOAT16, FLOAT32, Norm, Rows

_NORMED_VALUES = 2048  # in one program, unless a single head has more
_OUTPUTS, _FEW_ROWS, _MANY_ROWS = 64, 16, 64


def norm(program: Program, x: Rows, weights: Norm) -> Rows:
    out, width = program.rows(x.count, x.width, weights.dtype), weights.width
    heads, together = x.width // width, tiles(_NORMED_VALUES, covering(width))

    def launch(rows: int) -> Launch:
        return Launch(
            "heads.norm",
            (tiles(rows * heads, together),),
            x=x.data,
            weight=weights.weight,
            out=out.data,
            **x.count.arguments,
            heads=heads,
            width=Extent(width),
            epsilon=weights.epsilon,
            HEADS=together,
            COLUMNS=covering(width),
        )

    program.add("norm", x.count, launch)
    return out


def multiply(program: Program, x: Rows, weight: Matrices) -> Rows:
    x, heads = converted(program, x, weight.dtype), x.width // weight.inputs
    out = program.rows(x.count, heads * weight.outputs, FLOAT32)
    on_tensor_cores = weight.dtype == BFLOAT16

    def launch(rows: int) -> Launch:
        height = _MANY_ROWS if on_tensor_cores and rows > _FEW_ROWS else _FEW_ROWS
        return Launch(
            "heads.multiply",
            (tiles(rows, height), tiles(weight.outputs, _OUTPUTS), heads),
            stages=3,
            x=x.data,
            weight=weight.values,
            scales=weight.scales or weight.values,
            out=out.data,
            **x.count.arguments,
            outputs=Extent(weight.outputs),
            inputs=Extent(weight.inputs),
            OUTPUTS=_OUTPUTS,
            ROWS=height,
            INPUTS=64 if on_tensor_cores else 16,
        )

    program.add("by_head", x.count, launch)
    return out
