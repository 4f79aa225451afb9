"""The script and the Makefile run in an empty virtual environment, with a fake `pip` and a fake `nvidia-smi`."""

import re
import shutil
import subprocess
import venv
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# It records what it is asked and keeps Paddle's records. Like pip, it installs paddlewheel's `paddlepaddle` if absent.
FAKE_PIP = """
import pathlib, re, shutil, sys
folder, packages = pathlib.Path(sys.prefix), pathlib.Path(__file__).parent
with open(folder / "calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
if (folder / f"fail-{sys.argv[1]}").exists():
    sys.exit(1)
for name in re.findall(r" (paddlepaddle[-a-z]*)", " ".join(sys.argv).replace("--editable", "paddlepaddle")):
    name = name.replace("-", "_")
    records = list(packages.glob(f"{name}-*.dist-info"))
    if sys.argv[1] == "uninstall":
        shutil.rmtree(*records)
    elif sys.argv[1] == "install" and not records:
        (record := packages / f"{name}-3.3.1.dist-info").mkdir()
        (record / "METADATA").write_text("Version: 3.3.1")
"""
REQUIREMENTS = """Version: 1
Requires-Dist: paddlepaddle>=3.1
Requires-Dist: triton>=3.6; extra == "cuda"
Requires-Dist: ray<3,>=2.61; extra == "ray"
Requires-Dist: lm-eval; extra == "eval"
Requires-Dist: paddlewheel[eval,ray]; extra == "dev"
Requires-Dist: triton>=3.6; sys_platform == "linux" and extra == "dev"
"""
H100, B200 = "NVIDIA H100, 9.0, 535.161.08", "NVIDIA B200, 10.0, 570.124.06"


class Machine:
    def __init__(self, checkout):
        self.checkout, self.home = checkout, checkout / ".venv"
        venv.create(self.home, symlinks=True)
        (self.packages,) = self.home.glob("lib/python*/site-packages")
        (self.packages / "pip.py").write_text(FAKE_PIP)
        self.command("pip", f'exec {self.home}/bin/python -m pip "$@"')
        self.record("paddlewheel", "1", REQUIREMENTS)

    def command(self, name, line):
        (self.home / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (self.home / "bin" / name).chmod(0o755)

    def record(self, package, version="3.3.1", text=None):
        (folder := self.packages / f"{package.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(text or f"Version: {version}")

    def gpu_build(self, cuda="12.6", version="3.3.1"):
        self.record("paddlepaddle-gpu", version)
        (self.packages / "paddle" / "version").mkdir(parents=True)
        (self.packages / "paddle" / "version" / "__init__.py").write_text(f"cuda_version     = '{cuda}'\n")

    def install(self, *words, has=(), cards=None, failing=None):
        for package in has:
            self.record(package)
        if cards:
            self.command("nvidia-smi", f"echo '{cards}'")
        (self.home / f"fail-{failing}").touch()
        return self.run(self.home / "bin" / "python", "-I", ROOT / "scripts" / "install_device.py", *words)

    def make(self, *words):
        for part in ROOT.glob("[!.]*"):
            (self.checkout / part.name).symlink_to(part)
        (self.home / "bin" / "touch").symlink_to(shutil.which("touch"))
        return self.run(shutil.which("make"), *words)

    def run(self, *command):
        (calls := self.home / "calls").write_text("")
        path = {"PATH": str(self.home / "bin")}
        done = subprocess.run(command, cwd=self.checkout, env=path, capture_output=True, text=True, check=False)
        return done.returncode, calls.read_text().splitlines(), done.stderr

    @property
    def builds(self):
        return sorted(folder.stem for folder in self.packages.glob("paddlepaddle*.dist-info"))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(("device", "index"), [("cuda", "/stable/cu126/"), ("xpu", "/stable/xpu-p800/")])
def test_the_declared_build_is_downloaded_before_the_cpu_build_is_removed(machine, device, index):
    groups = (ROOT / "pyproject.toml").read_text().partition("[dependency-groups]")[2]
    declared = re.search(rf'^{device} = \["(.+?)"\]', groups, re.MULTILINE)[1]
    status, (download, uninstall, add, *rest), _ = machine.install(device, has=["paddlepaddle"])
    assert status == 0
    assert download.startswith("download") and index in download and declared in download
    assert uninstall == "uninstall --yes paddlepaddle"
    assert add.startswith("install --no-index") and declared in add
    assert rest == (["install triton>=3.6"] if device == "cuda" else [])


@pytest.mark.parametrize(
    ("device", "cards", "wanted"),
    [
        ("cuda", H100, "cu126/ paddlepaddle-gpu>=3.3,<3.4"),
        ("cuda", "NVIDIA L4, 8.9, 580.65.06", "cu126/ paddlepaddle-gpu>=3.3,<3.4"),
        ("cuda", B200, "cu129/ paddlepaddle-gpu>=3.3,<3.4"),
        ("cuda", "RTX 4090, 8.9, 575.57.08\nRTX 5090, 12.0, 575.57.08", "cu129/ paddlepaddle-gpu>=3.3,<3.4"),
        ("cuda", "NVIDIA Thor, 11.0, 580.00", "cu130/ paddlepaddle-gpu>=3.3,<3.4"),
        ("cu129", None, "cu129/ paddlepaddle-gpu>=3.3,<3.4"),
    ],
)
def test_the_cuda_build_suits_the_driver_and_every_card(machine, device, cards, wanted):
    status, calls, _ = machine.install(device, has=["paddlepaddle"], cards=cards)
    assert status == 0 and calls[0].endswith(wanted)


@pytest.mark.parametrize(
    ("cuda", "version", "cards", "kept"),
    [
        ("12.6", "3.3.1", H100, True),
        ("12.9", "3.3.1", None, True),
        ("12.9", "3.3.1", B200, True),
        ("12.6", "3.3.1", B200, False),
        ("12.9", "3.1.1", B200, False),
        ("13.0", "3.3.1", B200, False),
        ("12.6", "3.4.0", H100, False),
    ],
)
def test_a_gpu_build_is_replaced_only_if_it_does_not_suit(machine, cuda, version, cards, kept):
    machine.gpu_build(cuda, version)
    status, calls, _ = machine.install("cuda", cards=cards)
    assert status == 0 and (calls == ["install triton>=3.6"]) == kept


@pytest.mark.parametrize(
    ("cards", "advice"),
    [
        ("NVIDIA A100, 8.0, 510.47.03", "NVIDIA A100 needs NVIDIA's driver 525 or later, and this machine has 510"),
        ("NVIDIA Next, 14.0, 700.1", "No build of Paddle is known to run on NVIDIA Next"),
    ],
)
def test_where_no_build_fits_nothing_changes(machine, cards, advice):
    status, calls, message = machine.install("cuda", has=["paddlepaddle"], cards=cards)
    assert (status, calls) == (2, []) and advice in message


def test_a_failed_download_changes_nothing_and_names_the_index(machine):
    status, calls, message = machine.install("cuda", has=["paddlepaddle"], failing="download")
    assert (status, len(calls)) == (2, 1)
    assert "cu126" in message and "nothing was changed" in message


@pytest.mark.parametrize(("word", "package"), [("xpu", "paddlepaddle-xpu"), ("ray", "ray<3")])
def test_a_failed_install_is_not_called_a_success(machine, word, package):
    status, _, message = machine.install(word, has=["paddlepaddle"], failing="install")
    assert status == 2 and package in message


def test_a_plain_install_restores_a_gpu_build_that_was_overwritten(machine):
    status, calls, _ = machine.install("", has=["paddlepaddle", "paddlepaddle-gpu"])
    assert status == 0
    assert calls[1] == "uninstall --yes paddlepaddle paddlepaddle-gpu" and "paddlepaddle-gpu>=" in calls[2]


def test_beside_an_accelerators_build_pip_finds_a_paddlepaddle_that_owns_none_of_its_files(machine):
    machine.install("xpu", has=["paddlepaddle"])
    (found,) = metadata.distributions(name="paddlepaddle", path=[str(machine.packages)])
    assert (found.name, found.version) == ("paddlepaddle", "3.3.1+placeholder")
    assert {file.locate() for file in found.files} == set(machine.packages.glob("paddlepaddle-3*/*"))
    assert machine.install("xpu") == machine.install() == (0, [], "")


def test_naming_the_cpu_goes_back_to_its_build(machine):
    machine.install("xpu", has=["paddlepaddle"])
    assert machine.install("cpu")[0] == 0
    assert machine.builds == ["paddlepaddle-3.3.1"]


@pytest.mark.parametrize(("device", "plug_in"), [("", []), ("cpu", []), ("hpu", ["paddle-intel-hpu"])])
def test_the_right_build_is_left_alone(machine, device, plug_in):
    assert machine.install(device, has=["paddlepaddle", *plug_in]) == (0, [], "")


def test_an_extra_never_asks_pip_for_paddlewheel_or_for_paddle(machine):
    _, calls, _ = machine.install("dev", has=["paddlepaddle-xpu"])
    assert calls == ['install lm-eval ray<3,>=2.61 triton>=3.6; sys_platform == "linux"']


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("hpu", "PaddleCustomDevice"),
        ("gpu", "Cannot install gpu"),
        ("rey", "dev, eval, ray"),
        ("cpu,xpu", "one DEVICE"),
    ],
)
def test_what_the_script_cannot_do_is_named(machine, words, advice):
    status, calls, message = machine.install(words, has=["paddlepaddle"])
    assert (status, calls) == (2, []) and advice in message


def test_make_installs_the_cpu_build_on_a_bare_machine(machine):
    assert machine.make("install")[0] == 0
    assert machine.builds == ["paddlepaddle-3.3.1"]


def test_make_installs_extras_together_with_a_device(machine):
    status, calls, _ = machine.make("install", "DEVICE=cuda", "EXTRAS=ray,eval")
    assert status == 0 and calls[-1] == "install triton>=3.6 ray<3,>=2.61 lm-eval"
    assert machine.builds == ["paddlepaddle-3.3.1+placeholder", "paddlepaddle_gpu-3.3.1"]


@pytest.mark.parametrize("words", [("install", "EXTRAS=ray"), (".venv/built-dev",)])
def test_make_never_puts_the_cpu_build_over_an_accelerators(machine, words):
    machine.gpu_build()
    status, calls, _ = machine.make(*words)
    assert status == 0 and any("--editable" in call for call in calls)
    assert not any("paddlepaddle" in call for call in calls)
    assert machine.builds == ["paddlepaddle-3.3.1+placeholder", "paddlepaddle_gpu-3.3.1"]
