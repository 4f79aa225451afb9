"""The one command for a GPU host, run where Paddle, Hydra, loguru and an installed paddlewheel cannot be imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

COMMAND = Path(__file__).parents[3] / "benchmarks" / "cuda_host.py"


def test_the_models_and_the_benchmark_run_from_a_bare_checkout(tmp_path):
    for package in ("paddle", "hydra", "omegaconf", "loguru", "paddlewheel"):
        (tmp_path / f"{package}.py").write_text(f"raise ImportError('this host has no {package}')")
    packages = [folder for folder in sys.path if Path(folder) != COMMAND.parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *packages])}
    command = [sys.executable, "-S", COMMAND, "models", "speed", "--interpret"]  # -S skips the editable install
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("same bits") == 4
    assert done.stdout.count("of the measured ceiling") == 3
