"""GGML's types and NVFP4 on CUDA: what the shared checks do not reach, and what the machine code must show."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops.check.case import BFLOAT16, normal
from paddlewheel.ops.check.quantized import BLOCK_SCHEMES, NVFP4, Q4_K
from paddlewheel.ops.cuda.compiler import compiled
from paddlewheel.ops.matrix import scaled
from tests.ops.cuda.interpreter import IdleMemory
from tests.ops.cuda.test_product_binaries import SHARED_BYTES, dumped
from tests.ops.cuda.test_quantized import backend_on, in_bfloat16

pytestmark = pytest.mark.slow

IQ4_XS = next(scheme for scheme in BLOCK_SCHEMES if scheme.table)


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES, ids=str)
def test_a_product_is_of_exact_weights_and_rounded_rows_and_has_no_variants(scheme):
    backend, weight, x = backend_on(90), scaled(scheme.matrix(0, 20), 3.0), normal(1, 3, scheme.inputs)
    result = backend.get(backend.linear(backend.put(x), backend.load_linear(weight, BFLOAT16)))
    expected = in_bfloat16(x) @ weight.dequantized().T
    assert np.abs(result - expected).max() < 1e-5 * np.abs(expected).max()
    assert not backend.variants.offered


def test_every_finite_fp8_scale_is_read_exactly():
    codes = np.flatnonzero(np.arange(256) % 128 != 127).astype(np.uint8)
    scales = np.stack([codes, codes[::-1]], axis=1).view(ml_dtypes.float8_e4m3fn)
    backend, weight = backend_on(80), replace(NVFP4.matrix(0, len(codes), 32), scales=scales)
    result = backend.linear(backend.put(np.eye(32, dtype=np.float32)[[0, 31]]), backend.load_linear(weight, BFLOAT16))
    np.testing.assert_array_equal(backend.get(result), weight.dequantized().T[[0, 31]])


@pytest.mark.parametrize(
    ("capability", "scheme", "rows", "instruction"),
    [(80, IQ4_XS, 1, r"mma\.sync"), (90, Q4_K, 1, "wgmma"), (100, NVFP4, 640, r"tcgen05\.mma")],
    ids=str,
)
def test_a_product_loads_ahead_and_feeds_tensor_cores_without_spills(capability, scheme, rows, instruction):
    backend = backend_on(capability, IdleMemory)
    backend.linear(backend.put(normal(1, rows, scheme.inputs)), backend.load_linear(scheme.matrix(0, 64), BFLOAT16))
    *_, binary = (compiled(launch.variant, capability) for launch in backend._memory.ran)
    assert re.search(instruction, binary.asm["ptx"]) and re.search(r"cp\.async\.c[ag]", binary.asm["ptx"])
    assert " STACK:0 " in dumped(binary, "-res-usage")
    assert binary.metadata.shared <= SHARED_BYTES[capability]
    assert binary.metadata.tmem_size <= 512  # Blackwell's columns of tensor memory
