"""Quantized weights on CUDA: what the shared checks do not reach, and what the machine code must show."""

import re

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops import Precision, Routing
from paddlewheel.ops.check.case import BFLOAT16, matrix, normal
from paddlewheel.ops.check.quantized import Scheme
from paddlewheel.ops.cuda import CudaBackend, Gpu
from paddlewheel.ops.cuda.compiler import compiled
from tests.ops.cuda.interpreter import IdleMemory, InterpretedMemory
from tests.ops.cuda.test_product_binaries import SHARED_BYTES, dumped

pytestmark = pytest.mark.slow

INT4, FP8 = Scheme("int4", 64, 2176, zeros=True), Scheme("fp8", 128, 272, np.float32)


def backend_on(capability, memory=InterpretedMemory):
    return CudaBackend(memory(Gpu("a card", capability, 2, SHARED_BYTES[capability])))


def in_fp8(rows):
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(448)
    return (rows / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales


def in_bfloat16(rows):
    return rows.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize(
    ("scheme", "capability", "rounded", "way"),
    [(INT4, 90, in_bfloat16, "apart"), (FP8, 90, in_fp8, "persistent"), (FP8, 80, in_bfloat16, "64×32")],
    ids=["int4 in segments", "fp8", "fp8 widened"],
)
def test_every_tile_gives_the_same_bits_of_exact_weights_times_rounded_rows(scheme, capability, rounded, way):
    backend, weight = backend_on(capability), scheme.matrix(0, 70)
    linear, x = backend.load_linear(weight, BFLOAT16), normal(1, 3, scheme.inputs) * np.float32([[1], [1e3], [1e-3]])
    default, expected = backend.get(backend.linear(backend.put(x), linear)), rounded(x) @ weight.dequantized().T
    assert (np.abs(default - expected).max(axis=1) < 1e-5 * np.abs(expected).max(axis=1)).all()
    assert any(way in name for _, name in backend.variants.offered)
    for operation, name in list(backend.variants.offered):
        with backend.variants.forcing({operation: name}):
            assert backend.get(backend.linear(backend.put(x), linear)).tobytes() == default.tobytes(), name


@pytest.mark.parametrize("scheme", [Scheme("int4", 64, 128, zeros=True), Scheme("fp8", 128, 128)], ids=str)
@pytest.mark.parametrize("kind", ["gated", "experts"])
def test_every_tile_of_a_gated_or_an_expert_product_gives_the_bits_of_the_default(scheme, kind):
    backend, x = backend_on(90), normal(0, 3, scheme.inputs)
    gate, up = ([scheme.matrix(seed, 128) for seed in seeds] for seeds in ((1, 2), (3, 4)))
    gated = backend.load_gated(gate[0], up[0], BFLOAT16)
    experts = backend.load_experts(gate, up, [scheme.matrix(seed, 40) for seed in (5, 6)], BFLOAT16)

    def product():
        if kind == "gated":
            return backend.get(backend.gated(backend.put(x), gated))
        routes = backend.route(backend.put(np.float32([[1, 0], [0, 1], [1, 0]])), Routing(1))
        rows = backend.experts(backend.put(x), routes, experts)
        return backend.get(backend.zip_add(backend.put(np.zeros((3, 40), np.float32)), rows, *routes.ranks))

    default = product()
    assert default.all() and any("TMA" in name for _, name in backend.variants.offered)
    for operation, name in list(backend.variants.offered):
        with backend.variants.forcing({operation: name}):
            assert product().tobytes() == default.tobytes(), (operation, name)


def test_fp8_scales_each_output_and_each_row_by_itself():
    backend, x = backend_on(90), normal(1, 2, 48)
    weight = matrix(0, 20, 48) * np.logspace(-3, 3, 20, dtype=np.float32)[:, None]
    result = backend.linear(backend.put(x), backend.load_linear(weight, Precision(quantization="fp8")))
    np.testing.assert_allclose(backend.get(result), in_fp8(x) @ in_fp8(weight).T, rtol=1e-3)


def test_a_race_probes_packed_weights_and_finds_their_bits_equal(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("paddlewheel.ops.cuda.trial.Trial.seconds", lambda trial: 1.0)
    backend = backend_on(90)
    backend.variants.tune = True
    backend.linear(backend.put(normal(1, 1, INT4.inputs)), backend.load_linear(INT4.matrix(0, 8), BFLOAT16))
    assert any("apart" in finding.candidate for finding in backend.variants.findings)
    assert not any(finding.fault for finding in backend.variants.findings)


@pytest.mark.parametrize(
    ("capability", "scheme", "tile", "instruction"),
    [
        (80, INT4, "4 of 64×16 apart", r"mma\.sync\S+bf16"),
        (90, INT4, "4 of 64×16 apart", r"wgmma\S+m64n16k16\.f32\.bf16"),
        (100, INT4, "4 of 64×16 apart", r"tcgen05\.mma\S+f16"),
        (80, FP8, "default", r"mma\.sync\S+bf16"),
        (90, FP8, "1 of 128×128 by TMA", r"wgmma\S+m64n128k32\.f32\.e4m3"),
        (100, FP8, "default", r"tcgen05\.mma\S+f8f6f4"),
    ],
    ids=str,
)
def test_a_product_loads_ahead_and_feeds_tensor_cores_without_spills(capability, scheme, tile, instruction):
    backend = backend_on(capability, IdleMemory)
    with backend.variants.forcing({f"linear, packed {scheme.encoding}": tile}):
        backend.linear(backend.put(normal(1, 1, scheme.inputs)), backend.load_linear(scheme.matrix(0, 64), BFLOAT16))
    *_, binary = (compiled(launch.variant, capability) for launch in backend._memory.ran)
    assert re.search(instruction, binary.asm["ptx"])
    assert ("cp.async.bulk.tensor" if "TMA" in tile else "cp.async.cg") in binary.asm["ptx"]
    assert " STACK:0 " in dumped(binary, "-res-usage")
    assert binary.metadata.shared <= SHARED_BYTES[capability]
    if capability < 100:  # levels go from the threads that unpack them to the tensor cores
        assert not re.search(r"(local_alloc|convert_layout) %\S+ : \(?tensor<\S+xbf16", binary.asm["ttgir"])
