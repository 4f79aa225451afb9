"""Every instruction set gives the same bits, and they are the ones that `ARITHMETIC` stands for.

Stored jobs trust that number to say when bits have changed. If a change of yours makes every build differ from the
recorded hashes, raise it and run `python -m tests.ops.cpu.pins --record`.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddlewheel.models import families
from paddlewheel.ops.check.case import FLOAT32
from paddlewheel.ops.cpu import instruction_sets
from paddlewheel.ops.cpu.isa import import_kernels
from tests.ops.cpu.case_hashes import CASES, hash_of
from tests.ops.cpu.emulation import backend_on, emulated_kernels
from tests.ops.cpu.pins import PINS, PRECISIONS, TOWER_PRECISIONS, hashes, recorded

BEST, *OTHERS = (isa for isa in instruction_sets() if isa != "amx")
LACKED = [isa for isa in ("avx512_bf16",) if isa not in instruction_sets()]


def differing(names, isa, kernels):
    expected = recorded()
    return [name for name, found in hashes(names, isa, kernels) if found != expected[name]]


@pytest.mark.parametrize("isa", [BEST, *OTHERS])
@pytest.mark.parametrize(
    ("a", "b", "c"),
    [(1 + 2**-23, 1 - 2**-23, 1 + 2**-23), (1 + 2**-11, 1 - 2**-11 + 2**-22, 1)],  # a × b is 1 − 2⁻⁴⁶, or 1 + 2⁻³³
    ids=["under a tie", "over a tie"],
)
def test_a_multiply_add_is_rounded_once_where_float64_would_round_it_twice(isa, a, b, c):
    """c + a × b / 2²⁴ is nearest to 1 + 2⁻²³, but in float64 it is a tie, which goes the other way."""
    backend, b = backend_on(isa, 1), b * 2**-24
    assert np.float32(c + a * b) != 1 + 2**-23
    linear = backend.load_linear(np.array([[1, b]], np.float32), FLOAT32)
    sums = backend.get(backend.linear(backend.put(np.array([[c, a], [-c, -a]], np.float32)), linear))
    assert sums.ravel().tolist() == [1 + 2**-23, -1 - 2**-23]


def test_each_family_is_pinned_in_each_precision():
    names = [file.stem for file in Path(families.__file__).parent.glob("[a-z]*.py")]
    wanted = {name: TOWER_PRECISIONS if families.sees_images(name) else PRECISIONS for name in names}
    assert {f"{name} {precision}" for name in names for precision in wanted[name]} <= PINS.keys() == recorded().keys()


@pytest.mark.parametrize("isa", [BEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in OTHERS)])
def test_each_build_gives_the_recorded_hashes(isa):
    assert differing(PINS, *import_kernels(isa)) == []


@pytest.mark.slow
@pytest.mark.parametrize("isa", LACKED)
def test_a_build_that_this_processor_lacks_gives_them_in_emulation(isa):
    assert differing([name for name in PINS if not name.startswith("long")], isa, emulated_kernels(isa)) == []


@pytest.mark.slow
def test_amx_gives_them_where_no_bfloat16_is_multiplied():
    names = [name for name in PINS if name.endswith("float32") or name.startswith(("stored int", "stored fp4"))]
    kernels = import_kernels("amx")[1] if "amx" in instruction_sets() else emulated_kernels("amx")
    assert differing([name for name in names if not name.startswith("long")], "amx", kernels) == []


@pytest.mark.slow
def test_they_do_not_depend_on_the_vector_code_that_numpy_and_the_c_library_choose():
    optional = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    plain = {"NPY_DISABLE_CPU_FEATURES": optional, "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F"}
    command = [sys.executable, "-m", "tests.ops.cpu.pins"]
    subprocess.run(command, env=os.environ | plain, cwd=Path(__file__).parents[3], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("isa", OTHERS)
def test_each_checked_case_has_the_bits_of_the_best_build(isa):
    differ = [str(it) for it in CASES if hash_of(it, backend_on(isa, 2)) != hash_of(it, backend_on(BEST, 1))]
    assert differ == []
