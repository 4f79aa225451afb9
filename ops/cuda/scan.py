"""A recurrent layer's weights and state, and the launches of its scan."""

from dataclasses import dataclass
from typing import Any

from ..scan import ScanShape
from .launch import Launch, covering, tiles
from .program import DeviceBatch, Program
from .rows import converted
from .tensors import FLOAT32, Pointer, Rows

_TOKENS = 8  # that one program prepares
_COLUMNS, _KEYS_A_WARP = 16, 128  # a lone warp needs no barrier for its sums. Changing these changes results.


@dataclass(frozen=True)
class Scan:
    shape: ScanShape
    by_channel: Pointer  # as in `ScanWeights`
    by_head: Pointer


@dataclass(frozen=True)
class State:
    """A recurrent layer's state. The null slot is neither read nor written."""

    matrices: Pointer  # [slots, value_heads, key_dim, value_dim]
    inputs: Pointer  # [slots, taps − 1, channels]


def scan(program: Program, x: Rows, layer: Scan, state: State, batch: DeviceBatch) -> Rows:
    x, shape = converted(program, x, FLOAT32), layer.shape
    alone = shape.rule == "convolution"  # then `prepare` makes the result, and no gates are left to store
    out = program.rows(x.count, shape.outputs, FLOAT32)
    widths = (shape.channels, 2 * shape.value_heads)
    mixed, gates = (out if alone else program.rows(x.count, width, FLOAT32) for width in widths)
    strips, key_heads = tiles(shape.value_dim, _COLUMNS), 0 if alone else shape.key_heads
    convolution: dict[str, Any] = {
        "x": x.data,
        "inputs": state.inputs,
        "spans": batch.spans,
        "TAPS": shape.taps,
        "CHANNELS": shape.channels,
        "WIDTH": shape.inputs,
    }
    heads: dict[str, Any] = {
        "by_head": layer.by_head,
        "mixed": mixed.data,
        "gates": gates.data,
        "KEY_HEADS": key_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_HEADS": shape.value_heads,
        "VALUE_DIM": shape.value_dim,
        "DELTA": shape.rule == "delta",
    }
    history: dict[str, Any] = {
        "span_count": batch.span_count.word,
        "PAST": covering(shape.taps - 1, least=1),
        "SHARE": covering(tiles(shape.channels, strips * shape.value_heads)),
    }

    def prepare(tokens: int) -> Launch:
        return Launch(
            "scan.prepare",
            (tiles(tokens, _TOKENS), 2 * key_heads + shape.value_heads),
            **convolution,
            **heads,
            by_channel=layer.by_channel,
            tokens=batch.tokens,
            token_count=batch.token_count.word,
            GATED=alone,
            TOKENS=_TOKENS,
            DIM=covering(max(shape.key_dim, shape.value_dim)),
        )

    def remember(spans: int) -> Launch:
        return Launch("scan.remember", (strips, shape.value_heads, spans), warps=1, **convolution, **history)

    def advance(spans: int) -> Launch:
        return Launch(
            "scan.advance",
            (strips, shape.value_heads, spans),
            warps=tiles(covering(shape.key_dim), _KEYS_A_WARP),
            **convolution,
            **heads,
            **history,
            matrices=state.matrices,
            out=out.data,
            scale=shape.key_dim**-0.5,
            KEYS=covering(shape.key_dim),
            COLUMNS=_COLUMNS,
        )

    program.add("scan", batch.token_count, prepare)
    program.add("scan", batch.span_count, remember if alone else advance)
    return out
