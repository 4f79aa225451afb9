"""The script runs in an empty virtual environment whose `pip` only records what it is asked."""

import re
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAKE_PIP = """
import pathlib, sys
folder = pathlib.Path(sys.prefix)
with open(folder / "calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
sys.exit((folder / f"fail-{sys.argv[1]}").exists())
"""


@pytest.fixture
def install(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "pip.py").write_text(FAKE_PIP)
    (tmp_path / "calls").touch()

    def run(device, has, failing=None):
        for package in has:
            (packages / f"{package.replace('-', '_')}-3.3.1.dist-info").mkdir()
        (tmp_path / f"fail-{failing}").touch()
        command = [tmp_path / "bin" / "python", "-I", ROOT / "scripts" / "install_device.py", device]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, (tmp_path / "calls").read_text().splitlines(), done.stderr

    return run


@pytest.mark.parametrize(("device", "index"), [("cuda", "/stable/cu126/"), ("xpu", "/stable/xpu-p800/")])
def test_the_declared_build_is_downloaded_before_the_cpu_build_is_removed(install, device, index):
    groups = (ROOT / "pyproject.toml").read_text().partition("[dependency-groups]")[2]
    declared = re.search(rf'^{device} = \["(.+?)"\]', groups, re.MULTILINE)[1]
    status, (download, uninstall, add), _ = install(device, has=["paddlepaddle"])
    assert status == 0
    assert download.startswith("download") and index in download and declared in download
    assert uninstall == "uninstall --yes paddlepaddle"
    assert add.startswith("install --no-index") and declared in add
    assert ("triton" in add) == (device == "cuda")


def test_a_failed_download_changes_nothing_and_names_the_index(install):
    status, calls, message = install("cuda", has=["paddlepaddle"], failing="download")
    assert (status, len(calls)) == (2, 1)
    assert "cu126" in message and "nothing was changed" in message


def test_a_failed_install_is_not_called_a_success(install):
    status, _, message = install("xpu", has=["paddlepaddle"], failing="install")
    assert status == 2 and "paddlepaddle-xpu" in message


def test_a_plain_install_restores_the_gpu_build_that_it_overwrote(install):
    status, calls, _ = install("", has=["paddlepaddle", "paddlepaddle-gpu"])
    assert status == 0
    assert calls[1] == "uninstall --yes paddlepaddle paddlepaddle-gpu" and "paddlepaddle-gpu>=" in calls[2]


def test_naming_the_cpu_goes_back_to_its_build(install):
    _, calls, _ = install("cpu", has=["paddlepaddle-xpu"])
    assert calls[1] == "uninstall --yes paddlepaddle-xpu" and "paddlepaddle>=" in calls[2]


@pytest.mark.parametrize(("device", "plug_in"), [("", []), ("cpu", []), ("hpu", ["paddle-intel-hpu"])])
def test_the_right_build_is_left_alone(install, device, plug_in):
    assert install(device, has=["paddlepaddle", *plug_in]) == (0, [], "")


@pytest.mark.parametrize(
    ("device", "advice"), [("hpu", "PaddleCustomDevice"), ("gpu", "DEVICE=gpu: it must be one of")]
)
def test_what_the_script_cannot_do_is_named(install, device, advice):
    status, calls, message = install(device, has=["paddlepaddle"])
    assert (status, calls) == (2, []) and advice in message
