"""Checks of the operations that take a quantized `Matrix`, against its definition in float64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np

from ..backend import Backend, Gating, Precision, Routing
from ..batch import Batch, Capacity, Span
from ..matrix import Encoding, Matrix, Weight, as_floats, levels
from .case import BFLOAT16, FLOAT32, INT8, Case, expect_close, matrix, normal, promise, run_steps


@dataclass(frozen=True)
class Scheme:
    encoding: Encoding
    group: int | None  # None: one scale for each output
    inputs: int
    scales: type = np.float16
    zeros: bool = False
    ordered: bool = False

    def __str__(self) -> str:
        groups = f"{self.inputs} inputs in groups of {self.group}" if self.group else "by channel"
        return f"{self.encoding} {groups}{', zeros' * self.zeros}{', reordered' * self.ordered}"

    def matrix(self, seed: int, outputs: int, inputs: int | None = None) -> Matrix:
        """Random codes, with scales that differ widely and keep the size of the input."""
        draw, inputs = np.random.default_rng(seed), inputs or self.inputs
        table, group = levels(self.encoding), self.group or inputs
        codes = draw.choice(np.flatnonzero(np.isfinite(table)).astype(np.uint8), (outputs, inputs))
        values = codes if len(table) > 16 else codes[:, ::2] | codes[:, 1::2] << 4
        shape = (outputs, -(-inputs // group))
        scales = 2 ** draw.uniform(-2, 1, shape) / (np.nanstd(table) * inputs**0.5)
        zeros = draw.integers(len(table), size=shape, dtype=np.uint8) if self.zeros else None
        order = draw.permutation(inputs).astype(np.int32) if self.ordered else None
        return Matrix(values, self.encoding, scales.astype(self.scales), zeros, group, order)


@dataclass(frozen=True)
class BlockScheme(Scheme):
    """A form that is not `plain`. Scales of one byte have block scales, for every 256 inputs or else for all."""

    minima: bool = False
    table: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{super().__str__()}, {np.dtype(self.scales).name} scales{' and minima' * self.minima}"

    def matrix(self, seed: int, outputs: int, inputs: int | None = None) -> Matrix:
        plain = Scheme(self.encoding, self.group, self.inputs, ordered=self.ordered).matrix(seed, outputs, inputs)
        draw = np.random.default_rng([seed, 1])
        inputs, shape = plain.shape[1], plain.scales.shape
        middle = (1 << plain.bits - 1) * self.minima  # minima centre the weights, roughly
        scales = draw.uniform(1, 63, shape)
        minima = scales * draw.uniform(0.7, 1, shape)
        if not self.minima and self.scales is not ml_dtypes.float8_e4m3fn:
            scales *= draw.choice([-2, 2], shape)
        spread = np.std(self.table or levels(self.encoding))
        unit = 2 ** draw.uniform(-1, 1, (outputs, 1 if inputs % 256 else inputs // 256)) / (64 * spread * inputs**0.5)
        if self.scales is np.float16:
            parts = {"scales": scales * unit[:, :1], "minima": minima * unit[:, :1] * middle}
            types: dict[str, type] = {"scales": np.float16, "minima": np.float16}
        else:
            parts = {"scales": scales, "minima": minima, "block_scales": unit, "block_minima": unit * middle}
            wide = np.float32 if inputs % 256 else np.float16
            types = {"scales": self.scales, "minima": self.scales, "block_scales": wide, "block_minima": wide}
        kept: dict = {name: part.astype(types[name]) for name, part in parts.items() if middle or "scales" in name}
        return replace(plain, table=self.table, **kept)


INT4 = Scheme("int4", 32, 96)
GPTQ = Scheme("int4", 64, 160, zeros=True, ordered=True)
MXFP4 = Scheme("fp4", 32, 96, ml_dtypes.bfloat16)
BLOCK_FP8 = Scheme("fp8", 128, 200, np.float32)
SCHEMES = (
    INT4,
    GPTQ,
    MXFP4,
    BLOCK_FP8,
    Scheme("int4", 128, 384, ml_dtypes.bfloat16, zeros=True),
    Scheme("int4", None, 74, np.float32),
    Scheme("int8", None, 75, ml_dtypes.bfloat16),
    Scheme("int8", 32, 104, zeros=True, ordered=True),
    Scheme("fp8", None, 72, ml_dtypes.bfloat16),
)
Q4_K = BlockScheme("int4", 32, 512, np.int8, minima=True)
Q6_K = BlockScheme("int6", 16, 256, np.int8)
NVFP4 = BlockScheme("fp4", 16, 288, ml_dtypes.float8_e4m3fn)
_WIDE_LEVELS = (-127, -100, -80, -61, -47, -33, -20, -9, 2, 11, 23, 37, 55, 71, 90, 127)
BLOCK_SCHEMES = (
    Q4_K,
    Q6_K,
    NVFP4,
    BlockScheme("int4", 16, 256, np.int8, minima=True),  # Q2_K
    BlockScheme("int5", 32, 256, np.int8, ordered=True, minima=True),  # Q5_K
    BlockScheme("int4", 32, 96, minima=True),  # Q4_1
    BlockScheme("int5", 32, 320),  # Q5_0
    BlockScheme("table", 32, 256, np.int8, table=_WIDE_LEVELS),  # IQ4_XS
    BlockScheme("table", 16, 96, np.int8, table=tuple(level // 2 + (level < 0) for level in _WIDE_LEVELS)),  # Q3_K
)

Run = Callable[..., tuple[np.ndarray, np.ndarray]]  # (backend, precision, scheme) → the result, and what it should be


def cases() -> Iterator[Case]:
    for precision in (FLOAT32, BFLOAT16):
        for scheme in SCHEMES:
            yield _defined("embed", "scaled", _embed, precision, scheme)
            yield _defined("linear", "1 row and 19, bias, scale and sum", _linear, precision, scheme)
            yield promise("linear", f"alone and in company, {scheme}", partial(_in_company, scheme=scheme), precision)
        for scheme in (INT4, GPTQ, MXFP4, BLOCK_FP8):
            yield _defined("gated", "interleaved rows", _gated, precision, scheme)
            yield _defined("experts", "19 tokens, top 2", _experts, precision, scheme)
        yield promise("experts", f"alone and in company, {GPTQ}", _experts_in_company, precision)
    for scheme in BLOCK_SCHEMES:
        yield _defined("linear", "1 row and 19, bias, scale and sum", _linear, BFLOAT16, scheme)
    for scheme in (Q4_K, Q6_K, NVFP4):
        yield _defined("embed", "scaled", _embed, BFLOAT16, scheme)
        yield _defined("linear", "1 row and 19, bias, scale and sum", _linear, FLOAT32, scheme)
    yield promise("linear", f"alone and in company, {Q4_K}", partial(_in_company, scheme=Q4_K), BFLOAT16)
    yield _defined("gated", "interleaved rows", _gated, BFLOAT16, Q4_K)
    for precision, scheme in ((BFLOAT16, Q4_K), (FLOAT32, NVFP4)):
        yield _defined("experts", "19 tokens, top 2", _experts, precision, scheme)
    yield _defined("linear", "summed in segments", _linear, BFLOAT16, Scheme("int4", 64, 2176, zeros=True))
    yield _defined("linear", "beside int8", _linear, INT8, INT4)
    yield _defined("linear", "one scale, broadcast", partial(_linear, broadcast=True), FLOAT32, SCHEMES[-1])
    yield _defined("experts", "biases and a limit", partial(_experts, limit=1.5), FLOAT32, MXFP4)
    yield _defined("experts", "down in floats", partial(_experts, float_down=True), FLOAT32, INT4)


def _defined(operation: str, detail: str, run: Run, precision: Precision, scheme: Scheme) -> Case:
    limit = 1e-5 if operation == "embed" else 1e-4 if precision.dtype == "float32" else 4e-2
    if limit == 4e-2 and scheme.encoding == "fp8" and operation == "experts":
        limit = 8e-2  # FP8 tensor cores round the rows to three bits, before each of the two products

    def check(backend: Backend, reference: Backend) -> float:
        return expect_close(*run(backend, precision, scheme), limit)

    return Case(operation, f"{scheme}, {detail}, {precision.dtype}", check)


def _exact(weight: Weight) -> np.ndarray:
    return as_floats(weight).astype(np.float64)


def _activated(gate: np.ndarray, up: np.ndarray, limit: float | None = None) -> np.ndarray:
    if limit is None:
        return gate / (1 + np.exp(-gate)) * up
    gate = np.minimum(gate, limit)
    return gate / (1 + np.exp(-1.702 * gate)) * (up.clip(-limit, limit) + 1)


def _embed(backend: Backend, precision: Precision, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    weight, tokens = scheme.matrix(0, 131), [5, 0, 130, 64, 17]
    table = backend.load_linear(weight, precision)
    batch = Batch(Capacity(tokens=8, spans=1, picks=1, length=16, block_size=16, vocabulary=131))
    [rows] = run_steps(backend, batch, lambda: backend.embed(table, batch, 1.5), [Span(tokens, 0, len(tokens), [1])])
    return rows, 1.5 * _exact(weight)[tokens]


def _linear(
    backend: Backend, precision: Precision, scheme: Scheme, broadcast: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    weight, bias, x, residual = scheme.matrix(0, 67), normal(1, 67), normal(2, 20, scheme.inputs), normal(3, 20, 67)
    if broadcast:
        weight = replace(weight, scales=np.broadcast_to(weight.scales[0, 0], weight.scales.shape))
    linear = backend.load_linear(weight, precision, bias)
    results = [
        backend.get(backend.linear(backend.put(x[rows]), linear, scale=0.7, add_to=backend.put(residual[rows])))
        for rows in (np.s_[:1], np.s_[1:])
    ]
    return np.concatenate(results), residual + 0.7 * (x @ _exact(weight).T + bias)


def _gated(backend: Backend, precision: Precision, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    both, x = scheme.matrix(0, 2 * 75), normal(1, 7, scheme.inputs)
    gate, up = both[::2], both[1::2]
    result = backend.gated(backend.put(x), backend.load_gated(gate, up, precision))
    return backend.get(result), _activated(x @ _exact(gate).T, x @ _exact(up).T)


def _in_company(backend: Backend, precision: Precision, scheme: Scheme) -> list[np.ndarray]:
    both = scheme.matrix(0, 2 * 96)
    gated = backend.load_gated(both[:96], both[96:], precision)
    down = backend.load_linear(scheme.matrix(1, 40, 96), precision)
    rows = normal(2, 140, scheme.inputs) * np.logspace(2, 0, 140, dtype=np.float32)[:, None]
    return [backend.get(backend.linear(backend.gated(backend.put(rows[-n:]), gated), down))[-1] for n in (1, 7, 140)]


def _experts(
    backend: Backend,
    precision: Precision,
    scheme: Scheme,
    limit: float | None = None,
    float_down: bool = False,
    tokens: int = 19,
) -> tuple[np.ndarray, np.ndarray]:
    """Each expert has input orders of its own. Router logits are given, so that rounding cannot change a route."""
    count, inner, width = 4, 96, scheme.inputs
    both = [scheme.matrix(expert, 2 * inner) for expert in range(count)]
    gate, up = [weight[::2] for weight in both], [weight[1::2] for weight in both]
    down: Sequence[Weight] = [
        matrix(seed, width, inner) if float_down else scheme.matrix(seed, width, inner) for seed in range(9, 9 + count)
    ]
    biases = [normal(seed, count, size) * bool(limit) for seed, size in enumerate((inner, inner, width))]
    x, logits = normal(5, 19, width)[:tokens], normal(6, 19, count)[:tokens]

    weights = backend.load_experts(gate, up, down, precision, biases if limit else None, Gating(limit=limit))
    routes = backend.route(backend.put(logits), Routing(2))
    rows, total = backend.experts(backend.put(x), routes, weights), backend.put(np.zeros_like(x))
    for index in routes.ranks:
        total = backend.zip_add(total, rows, index)

    shares = np.exp(logits.astype(np.float64)) * (logits >= np.sort(logits)[:, -2:-1])
    expected = np.zeros(x.shape)
    for n, share in enumerate((shares / shares.sum(axis=1, keepdims=True)).T):
        hidden = _activated(x @ _exact(gate[n]).T + biases[0][n], x @ _exact(up[n]).T + biases[1][n], limit)
        expected += share[:, None] * (hidden @ _exact(down[n]).T + biases[2][n])
    return backend.get(total), expected


def _experts_in_company(backend: Backend, precision: Precision) -> list[np.ndarray]:
    return [_experts(backend, precision, GPTQ, tokens=tokens)[0][0] for tokens in (1, 19)]
