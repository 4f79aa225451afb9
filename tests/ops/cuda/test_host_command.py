"""The one command for a GPU host, run from a checkout with no native module, no Paddle, no Hydra and no install."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops.check import Mismatch, cases
from paddlewheel.ops.cuda import CudaBackend
from paddlewheel.ops.cuda.dry import DryMemory
from tests.ops.cuda.interpreter import SMALL_GPU
from tests.ops.definitions import Definitions

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
ABSENT = ("paddle", "hydra", "omegaconf", "paddlewheel", "gguf", "pypdfium2", "duckdb")


@pytest.fixture
def host(tmp_path):
    for part in ("benchmarks", "models", "ops", "runner", "tests"):
        shutil.copytree(ROOT / part, tmp_path / "checkout" / part, ignore=shutil.ignore_patterns("*.so"))

    def run(*arguments, absent=()):
        for package in (*ABSENT, *absent):
            (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(__name__, name=__name__)")
        packages = [folder for folder in sys.path if Path(folder) != ROOT]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *packages])}
        command = [sys.executable, "-S", "checkout/benchmarks/cuda_host.py"]  # -S skips the editable install
        command += [*arguments, "--interpret", "--out", "out"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("part", "counts"),
    [
        ("models", {"same bits": 3}),
        ("products", {"same bits": 1, "cuBLAS": 2}),
        ("speed", {"same bits": 1, "of the measured ceiling": 3}),
        ("quantized", {"of cuBLAS's FP8": 1, "int4, whole and in chunks: same bits": 1}),
        ("operations", {"µs": 16, "same bits": 1}),
    ],
)
def test_these_parts_need_none_of_the_runners_packages(host, part, counts):
    done = host(part, absent=["loguru", "llguidance"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert {words: done.stdout.count(words) for words in counts} == counts


def test_a_part_whose_package_is_missing_is_passed_over_by_name(host):
    done = host("promise", "products", absent=["loguru", "llguidance", "PIL", "jinja2", "tokenizers", "safetensors"])
    assert done.returncode == 0, done.stdout + done.stderr
    promise, products = done.stdout.splitlines()[-2:]
    assert re.fullmatch(r"promise +passed over +\d+ s  It needs loguru, which this host lacks\.", promise)
    assert re.fullmatch(r"products +passed +\d+ s", products)


def test_the_checks_need_only_numpy_ml_dtypes_and_rich():
    absent = [*ABSENT, "loguru", "llguidance", "PIL", "jinja2", "tokenizers", "safetensors", "psutil", "xxhash"]
    code = f"import sys; sys.modules.update(dict.fromkeys(set({absent}) - {{'paddlewheel'}}))"
    code += "; import paddlewheel.ops.check.command, tests.ops.definitions"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_whole_jobs_give_one_hash_and_a_record_of_winners(host, tmp_path):
    done = host("tune")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("tokens/s"), done.stdout.count("one hash")) == (3, 2)
    assert list(json.loads((tmp_path / "out/proved.json").read_text()).values()) == [{}]  # nothing races here


def test_a_part_that_dies_keeps_its_lines_and_stops_no_other_and_only_it_runs_again(host, tmp_path):
    script = tmp_path / "checkout/benchmarks/cuda_host.py"
    dying = """def run_here(options):
    print("began", *options.parts)
    return __import__("os").abort() if options.parts == ["jobs"] else 0

def unused(options)"""
    script.write_text(script.read_text().replace("def run_here(options)", dying))
    first, second = host(), host()
    assert (first.returncode, first.stdout.count("began"), second.stdout.count("began")) == (1, 11, 1)
    assert (tmp_path / "out/jobs.txt").read_text() == "began jobs\n"
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [part for part, result in results.items() if result["status"]] == ["jobs"]


def test_the_definitions_can_stand_in_for_paddle_in_every_case():
    for case in cases():
        with suppress(Mismatch), np.errstate(all="ignore"):  # nothing is computed, so all that ends well is a mismatch
            case.check(CudaBackend(DryMemory(SMALL_GPU)), Definitions())
