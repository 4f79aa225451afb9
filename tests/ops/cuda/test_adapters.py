import pytest

pytest.importorskip("triton")

from paddlewheel.ops.check import adapters, expert_adapters
from paddlewheel.ops.check.case import BFLOAT16
from paddlewheel.ops.cuda import CudaBackend, Gpu
from paddlewheel.ops.cuda.compiler import compiled
from tests.ops.cuda.interpreter import IdleMemory

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernels_compile_and_fit_each_card(capability):
    memory = IdleMemory(Gpu("idle", capability, 2, 163 << 10))
    backend = CudaBackend(memory)
    adapters._step(backend, BFLOAT16, [5], [(5, 9)], picked=True)
    rows = backend.put(adapters.normal(0, 2, 64))
    backend.activate(rows, BFLOAT16, rows)
    variants = {launch.variant for launch in memory.ran if launch.variant.kernel.startswith("adapters.")}
    assert len({variant.kernel for variant in variants}) == 3
    assert all(compiled(variant, capability).metadata.shared <= 163 << 10 for variant in variants)


def test_the_kernels_for_experts_compile():
    memory = IdleMemory(Gpu("idle", 90, 2, 163 << 10))
    backend = CudaBackend(memory)
    expert_adapters._step(backend, BFLOAT16, [5], [(5, 9)], picked=False)
    rows = backend.put(adapters.normal(0, 2, 64))
    backend.activate(rows, BFLOAT16, rows, limit=7.0)
    variants = {launch.variant for launch in memory.ran if launch.variant.kernel.startswith("adapters.")}
    assert len(variants) == 5  # two products for each side, and the activation
    assert all(compiled(variant, 90).metadata.shared <= 163 << 10 for variant in variants)
