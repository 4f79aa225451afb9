import pytest

from paddlewheel.ops.check import cases
from paddlewheel.ops.portable import Buckets, PortableBackend
from tests.ops.definitions import Definitions

CASES = [case for case in cases() if not case.promise]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_operation_follows_its_float64_definition(case):
    case.check(PortableBackend(threads=1), Definitions())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_padding_to_buckets_never_reaches_a_result(case):
    case.check(PortableBackend(threads=1, buckets=Buckets(tokens=[32], sequences=[8], blocks=[2])), Definitions())
