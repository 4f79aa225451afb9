"""Every kernel, in the interpreter, against its portable twin."""

import pytest

pytest.importorskip("triton")

from paddlewheel.ops.check import cases
from paddlewheel.ops.cuda import CudaBackend
from paddlewheel.ops.portable import PortableBackend
from tests.ops.cuda.interpreter import InterpretedMemory


@pytest.mark.parametrize("case", cases(), ids=str)
def test_each_operation_matches_its_twin(case):
    case.check(CudaBackend(InterpretedMemory()), PortableBackend(threads=1))
