import pytest

from paddlewheel.ops.check import cases
from paddlewheel.ops.cpu import CpuBackend, instruction_sets
from paddlewheel.ops.portable import PortableBackend


@pytest.fixture(scope="module", params=instruction_sets())
def backend(request):
    return CpuBackend(isa=request.param)


@pytest.fixture(scope="module")
def twin():
    return PortableBackend(threads=1)


@pytest.mark.parametrize("case", cases(), ids=str)
def test_each_kernel_matches_its_portable_twin_and_keeps_the_promise(case, backend, twin):
    case.check(backend, twin)
