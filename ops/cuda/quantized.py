"""Launches the products and the embedding of `Packed` weights. They take part in no fusion but the experts' sum."""

from dataclasses import astuple, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import products
from .launch import Extent, Launch, Tiled, covering, tiles
from .memory import Gpu, stored
from .packing import PANEL, Packed, Scheme, lines_of
from .products import Product
from .program import Program
from .rows import converted
from .tensors import BFLOAT16, FLOAT8, FLOAT32, INT32, Pointer, Rows
from .tiles import Form, has_tma
from .trial import Trial
from .variants import PROVING_VALUES, choose

# These decide the segments, and so the bits: enough programs for a large card, each with enough steps to load ahead.
_PROGRAMS, _LEAST_STEPS = 384, 8
_APART_ROWS = 64  # up to so many rows, segments may get their own programs; more rows fill the GPU anyway
_PROVED_ROWS = 4096
_EMBEDDED_ROWS, _SUMMED_GROUPS = 16, 64
_MOST_STAGES = 8


class Tile(NamedTuple):
    """One program's share of a product. It decides speed only."""

    lines: int
    rows: int
    warps: int
    together: int  # programs that should fit one multiprocessor, where one unpacks or scales while another multiplies
    apart: bool = False  # a program for each segment
    tma: bool = False
    persistent: bool = False

    def __str__(self) -> str:
        ways = " apart" * self.apart + " by TMA" * self.tma + " persistent" * self.persistent
        return f"{self.together} of {self.lines}×{self.rows}{ways}"


_NARROW, _MEDIUM, _WIDE = Tile(64, 16, 4, 4), Tile(64, 64, 4, 2), Tile(128, 64, 8, 1)
_CANDIDATES = (
    Tile(64, 16, 4, 2),
    Tile(64, 32, 4, 3),
    *(Tile(64, rows, 4, together, apart=True) for rows, together in ((16, 4), (32, 3), (64, 2))),
    *(Tile(64, rows, 4, together, tma=True) for rows, together in ((64, 2), (128, 2))),
    Tile(128, 128, 8, 1, tma=True),
    Tile(128, 128, 8, 1, tma=True, persistent=True),
)


class Operands(NamedTuple):
    """A product whose input rows have the type and the column order that its weights need."""

    product: Product
    weight: Packed
    row_scales: Pointer | None  # of FP8 rows; or if the weights have minima, the sums of each row's groups
    gathers: bool

    @property
    def name(self) -> str:
        return f"{'expert ' * bool(self.product.groups)}{self.product.kernel}, packed {self.weight.scheme.encoding}"


def embed(program: Program, table: Packed, out: Rows, index: tuple[Pointer, int], scale: float) -> Rows:
    def launch(rows: int) -> Launch:
        return Launch(
            "quantized_rows.embed",
            (tiles(rows, _EMBEDDED_ROWS), tiles(table.inputs, table.scheme.step)),
            **_layout(table),
            orders=table.orders or index[0],
            index=index[0],
            index_stride=index[1],
            out=out.data,
            **out.count.arguments,
            scale=float(scale),
            ORDERED=table.orders is not None,
            ROWS=_EMBEDDED_ROWS,
        )

    program.add("embed", out.count, launch)
    return out


def arranged(program: Program, product: Product, weight: Packed) -> Operands:
    x, count, form, native = product.x, product.count, product.form, weight.scheme.native
    if not native and not weight.orders:
        x = converted(program, x, weight.dtype)
        return Operands(replace(product, x=x), weight, _group_sums(program, x, weight.scheme), form.gathers)
    out = program.rows(count, x.width, FLOAT8 if native else weight.dtype)
    row_scales = program.allocate(FLOAT32, count.limit)

    def launch(rows: int) -> Launch:
        return Launch(
            "quantized_rows.arrange",
            (rows,),
            warps=8 if x.width <= 8192 else 16,
            x=x.data,
            orders=weight.orders or count.word.plus(0),
            **product.grouping,
            row_tokens=product.gated_epilogue["row_tokens"],
            out=out.data,
            row_scales=row_scales,
            **count.arguments,
            inputs=Extent(x.width),
            EXPERTS=form.experts and covering(form.experts, least=128),
            GATHERS=form.gathers,
            ORDERED=weight.orders is not None,
            COLUMNS=covering(x.width, least=1024),
        )

    program.add("convert", count, launch)
    return Operands(replace(product, x=out), weight, _group_sums(program, out, weight.scheme) or row_scales, False)


def _group_sums(program: Program, x: Rows, scheme: Scheme) -> Pointer | None:
    if not scheme.minima:
        return None
    groups = scheme.padded(x.width) // scheme.run
    out = program.allocate(FLOAT32, x.count.limit * groups)
    operands: dict[str, Any] = {"x": x.data, "out": out, **x.count.arguments, "inputs": Extent(x.width)}
    operands |= {"groups": groups, "GROUP": scheme.run, "GROUPS": _SUMMED_GROUPS}
    across = tiles(groups, _SUMMED_GROUPS)
    program.add("convert", x.count, lambda rows: Launch("quantized_rows.sum_groups", (rows, across), **operands))
    return out


def multiply(program: Program, operands: Operands) -> Rows:
    product = operands.product

    def launch(rows: int) -> Launch:
        return _launch(program, operands, _chosen_tile(program, operands, rows), rows)

    program.add("experts" if product.groups else product.kernel, product.count, launch, operands)
    return product.out


def offered(gpu: Gpu, operands: Operands, rows: int) -> dict[str, Tile]:
    form, scheme = operands.product.form, operands.weight.scheme
    if operands.weight.dtype != BFLOAT16:
        return {}
    segmented = _segment(form, operands.weight) < tiles(form.inputs, scheme.step)
    tma = has_tma(gpu) and not operands.gathers and form.inputs % 16 == 0

    def suits(tile: Tile) -> bool:
        if tile.apart:
            return segmented and rows <= _APART_ROWS
        if tile.rows > 64 and (segmented or scheme.run < 64):  # more accumulators would not fit the registers
            return False
        return (tma or not tile.tma) and (not tile.persistent or (scheme.native and not form.experts))

    return {str(tile): tile for tile in _CANDIDATES if suits(tile)}


def _chosen_tile(program: Program, operands: Operands, rows: int) -> Tile | None:
    if not operands.weight.scheme.plain:  # these have only the default kernel
        return None
    product, offers = operands.product, offered(program.memory.gpu, operands, rows)
    form, rows = products.probed_as(product.form, rows)
    each = tiles(rows, max(form.experts, 1))
    likely = [name for name, tile in offers.items() if min(each, 256) <= 4 * tile.rows < 8 * max(each, 16)]

    def probe(rows: int, trial: Trial, tile: Tile | None) -> list[Rows]:
        like = stand_in(trial, operands, form, rows)
        trial.add("probe", like.product.count, partial(_launch, trial, like, tile))
        return [like.product.out]

    proof = partial(probe, min(tiles(PROVING_VALUES, form.outputs), _PROVED_ROWS)) if form.matrices == 2 else None
    layout = *astuple(operands.weight.scheme), _segment(form, operands.weight)
    shape = (rows, *form, *layout, operands.gathers, product.accumulate)
    return choose(program, operands.name, shape, {"default": None, **offers}, partial(probe, rows), likely, proof)


def stand_in(trial: Trial, operands: Operands, form: Form, rows: int) -> Operands:
    """The same product on noise."""
    model, scheme, count = operands.weight, operands.weight.scheme, trial.fixed_count(rows)
    lines = trial.fixed_count(max(form.experts, 1) * lines_of(form.outputs, form.matrices))

    def words(width: int, seed: int) -> Pointer:  # small bfloat16, which are finite as any type of scale
        return replace(trial.noise(lines, 2 * width, BFLOAT16, seed, size=0.01).start, dtype=INT32)

    padded = scheme.padded(form.inputs)
    weight = replace(
        model,
        values=trial.noise(lines, padded, FLOAT8, 1).start if scheme.native else words(padded * scheme.bits // 32, 1),
        scales=words(scheme.words(form.inputs, scheme.scale_bits), 2),
        zeros=words(scheme.words(form.inputs, scheme.zero_bits), 7) if scheme.zero_bits else None,
        bias=trial.noise(lines, 1, FLOAT32, seed=3).start if model.bias else None,
        outputs=form.outputs,
        inputs=form.inputs,
    )
    product = products.rows_like(trial, replace(operands.product, weight=weight), form, count)
    return Operands(product, weight, trial.noise(count, 1, FLOAT32, seed=8).start, operands.gathers)


def _segment(form: Form, weight: Packed) -> int:
    """The steps in a segment (split-K). Experts fill the GPU without splitting, and native FP8 needs few programs."""
    scheme, outputs = weight.scheme, weight.all_outputs or form.outputs
    steps, panels = tiles(form.inputs, scheme.step), lines_of(outputs, form.matrices) // PANEL
    if form.experts or scheme.native:
        return steps
    return tiles(steps, max(min(tiles(_PROGRAMS, panels), steps // _LEAST_STEPS), 1))


def _default_tile(gpu: Gpu, operands: Operands, rows: int) -> Tile:
    form = operands.product.form
    if operands.weight.dtype == FLOAT32 or tiles(rows, max(form.experts, 1)) <= _NARROW.rows:
        return _NARROW
    programs = tiles(rows, _WIDE.rows) * tiles(form.matrices * form.outputs, _WIDE.lines)
    return _WIDE if programs >= 2 * gpu.processors else _MEDIUM


def _launch(program: Program, operands: Operands, tile: Tile | None, rows: int) -> Launch:
    gpu, (product, weight, row_scales, gathers) = program.memory.gpu, operands
    tile, form, scheme = tile or _default_tile(gpu, operands, rows), product.form, weight.scheme
    lines, steps = lines_of(form.outputs, form.matrices), tiles(form.inputs, scheme.step)
    segment = _segment(form, weight)
    programs, segments = form.row_tiles(rows, tile.rows) * tiles(lines, tile.lines), tiles(steps, segment)
    arguments = (
        product.arguments | _layout(weight) | product.grouping | product.linear_epilogue | product.gated_epilogue
    )
    partials, arrivals = arguments["bias"], arguments["starts"]  # unread
    if tile.apart:
        partials = program.allocate(FLOAT32, segments * programs * tile.rows * tile.lines)
        arrivals = stored(program.memory, np.zeros(programs), INT32)
    if tile.tma:
        arguments["x"] = Tiled(product.x.data, (rows, form.inputs), (tile.rows, scheme.run))
    if tile.tma and scheme.native:
        shape = (max(form.experts, 1) * lines, steps * scheme.step)
        arguments["weight"] = Tiled(weight.values, shape, (tile.lines, scheme.run))
    stage = scheme.step * (tile.lines * (scheme.bits + 1) // 8 + tile.rows * product.x.start.dtype.itemsize)
    room = (gpu.shared_bytes + 1024) // tile.together - 2048 - 16384 * tile.persistent
    stages = min(max(room // stage, 2), _MOST_STAGES)
    return Launch(
        "quantized.multiply",
        (min(programs, gpu.processors * tile.together) if tile.persistent else programs, segments if tile.apart else 1),
        warps=tile.warps,
        stages=stages,
        **arguments,
        row_scales=row_scales or arguments["bias"],
        partials=partials,
        arrivals=arrivals,
        segment=segment,
        clamp=float(product.clamp or 0),
        MATRICES=form.matrices,
        EXPERTS=form.experts and covering(form.experts, least=128),
        GATHERS=gathers,
        RAGGED=form.inputs % scheme.step != 0,
        FOLDS=segments > 1 and not tile.apart,
        APART=tile.apart,
        PERSISTENT=tile.persistent,
        LINES=tile.lines,
        ROWS=tile.rows,
        STAGES=stages,
    )


def _layout(weight: Packed) -> dict[str, Any]:
    scheme = weight.scheme
    return {
        "weight": weight.values,
        "scales": weight.scales,
        "zeros": weight.zeros or weight.scales,
        "block_scales": weight.block_scales or weight.scales,
        "block_minima": weight.block_minima or weight.scales,
        "inputs": Extent(weight.inputs),
        "scale_words": scheme.words(weight.inputs, scheme.scale_bits),
        "zero_words": scheme.words(weight.inputs, scheme.scale_bits if scheme.minima else scheme.zero_bits),
        "block_words": scheme.blocks(weight.inputs),
        "SCHEME": scheme,
    }
