"""The scan's kernels compile under every rule, at the sizes of real layers."""

import re

import pytest

pytest.importorskip("triton")

from paddlewheel.ops import Batch, Capacity, Recurrence, ScanShape, ScanWeights, Span
from paddlewheel.ops.check.case import FLOAT32, normal
from paddlewheel.ops.cuda import CudaBackend, Gpu
from paddlewheel.ops.cuda.compiler import compiled
from tests.ops.cuda.interpreter import IdleMemory

pytestmark = pytest.mark.slow

SHAPES = [
    ScanShape(16, 128, 32, 128, 4),
    ScanShape(8, 128, 64, 64, 4, "mamba"),
    ScanShape(16, 0, 16, 128, 3, "convolution"),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.rule)
def test_each_kernel_compiles_and_adds_no_floats_atomically(shape):
    memory = IdleMemory(Gpu("idle", 90, 2, 227 << 10))
    ops, batch = CudaBackend(memory), Batch(Capacity(16, 1, 1, 16, 16, 2))
    words, state = ops.load_linear(normal(0, 2, shape.inputs), FLOAT32), ops.new_state(2, shape)
    layer = ops.load_scan(shape, ScanWeights.of(shape, normal(1, shape.channels, shape.taps)))
    step = ops.capture(batch, lambda: ops.scan(ops.embed(words, batch), layer, state, batch))
    batch.fill([Span([0, 1], 0, 2, [1], recurrence=Recurrence(0, 1, 2))])
    step()
    variants = {launch.variant for launch in memory.ran if launch.variant.kernel.startswith("scan.")}
    assert len(variants) == 2
    for variant in variants:
        assert not re.search(r"\b(atom|red)\.\S*f32", compiled(variant, 90).asm["ptx"]), variant
