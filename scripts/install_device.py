"""Swap in the build of Paddle that a device needs: `python scripts/install_device.py [cpu|cuda|xpu|hpu]`.

Paddle's builds overwrite each other's files, so exactly one may be installed. With no device named, an accelerator's
build is kept, even if installing paddlewheel has just put the CPU build over it.
"""

import subprocess
import sys
import tempfile
from importlib import metadata
from typing import NamedTuple

INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
VERSIONS = ">=3.1"
GAUDI_STEPS = """Gaudi needs Paddle's plug-in, which must be built on the machine against Intel's Gaudi software:

    git clone --recursive https://github.com/PaddlePaddle/PaddleCustomDevice
    cd PaddleCustomDevice/backends/intel_hpu && mkdir build && cd build && cmake .. && make -j8
    {python} -m pip install dist/paddle_*hpu*.whl

Build it with this environment active, then run `paddlewheel-check device=hpu`. Everything else is installed."""


class Build(NamedTuple):
    package: str
    index: str | None = None
    extras: tuple[str, ...] = ()


BUILDS = {
    "cuda": Build("paddlepaddle-gpu", f"{INDEX}/cu126/", ("triton>=3.6",)),
    "xpu": Build("paddlepaddle-xpu", f"{INDEX}/xpu-p800/"),
    "cpu": Build("paddlepaddle"),
    "hpu": Build("paddlepaddle"),
}


def main(arguments: list[str]) -> int:
    present = sorted({build.package for build in BUILDS.values() if installed(build.package)})
    device = " ".join(arguments) or next((name for name, build in BUILDS.items() if build.package in present), "cpu")
    if device not in BUILDS:
        return fail(f"DEVICE={device}: it must be one of {', '.join(BUILDS)}.")
    build = BUILDS[device]
    if present != [build.package]:
        if problem := swap(present, build):
            return fail(problem)
    elif build.extras and not pip("install", *build.extras):
        return fail(f"Could not install {', '.join(build.extras)}.")
    if device == "hpu" and not installed("paddle-intel-hpu"):
        return fail(GAUDI_STEPS.format(python=sys.executable))
    return 0


def swap(present: list[str], build: Build) -> str | None:
    """Download first, so that a failure leaves the old build working. Returns what went wrong."""
    wanted = [build.package + VERSIONS, *build.extras]
    index = ["--extra-index-url", build.index] if build.index else []
    with tempfile.TemporaryDirectory(prefix="wheels-", dir=sys.prefix) as wheels:  # gigabytes: too much for a tmpfs
        if not pip("download", "--dest", wheels, *index, *wanted):
            return (
                f"Could not download {wanted[0]} from {build.index or 'PyPI'}, so nothing was changed. Check that the "
                "index is reachable and has a build for this system and Python."
            )
        if (present and not pip("uninstall", "--yes", *present)) or not pip(
            "install", "--no-index", "--find-links", wheels, *wanted
        ):
            return f"Could not replace Paddle with {build.package}. Mend what pip reports above, and run this again."
    return None


def installed(package: str) -> bool:
    return any(True for _ in metadata.distributions(name=package))


def pip(*arguments: str) -> bool:
    return subprocess.run([sys.executable, "-m", "pip", *arguments], check=False).returncode == 0


def fail(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main([argument for argument in sys.argv[1:] if argument]))
