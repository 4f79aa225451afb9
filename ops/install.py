"""Installs a device's build of Paddle, and extras: `paddlewheel-install [DEVICE] [EXTRA,...]`.

Paddle's builds overwrite each other's files, so exactly one may be installed. With no device named, an accelerator's
build is kept, and restored if the CPU build was put over it. This file needs only the standard library.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Container, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
_PACKAGES = {"cuda": "paddlepaddle-gpu", "xpu": "paddlepaddle-xpu", "cpu": "paddlepaddle", "hpu": "paddlepaddle"}
# The tests run on Paddle 3.3. Gaudi's plug-in is known to build against 3.1, so the portable backend allows that too.
_CUDA_RELEASE, _CUDA_VERSIONS, _VERSIONS = "3.3.", ">=3.3,<3.4", ">=3.1,<3.4"
_PLACEHOLDER = "+placeholder"
_GAUDI_STEPS = """Gaudi needs Paddle's plug-in, which must be built on the machine against Intel's Gaudi software:

    git clone --recursive https://github.com/PaddlePaddle/PaddleCustomDevice
    cd PaddleCustomDevice/backends/intel_hpu && mkdir build && cd build && cmake .. && make -j8
    {python} -m pip install dist/paddle_*hpu*.whl

Build it with this environment active, then run `paddlewheel-check device=hpu`. Everything else is installed."""


class _Cuda(NamedTuple):
    cards: Container[int]  # the major compute capabilities that the build runs on
    driver: int  # the oldest driver that runs it. Those for CUDA 12.0 run any 12.x, but Blackwell's begin at 570


_CUDA = {  # by the name of Paddle's index. The first that fits is taken
    "cu126": _Cuda((6, 7, 8, 9), 525),
    "cu129": _Cuda((7, 8, 9, 10, 12), 570),
    "cu130": _Cuda((7, 8, 9, 10, 11, 12), 580),
}


class _Failure(Exception):
    """An error whose message is for the user."""


def how_to_install(what: str) -> str:
    """The command for a device or an extra, to follow "Run" in a message."""
    variable = "DEVICE" if what in _PACKAGES else "EXTRAS"
    return f"`make install {variable}={what}` (without the checkout, `paddlewheel-install {what}`)"


def installed_builds() -> list[str]:
    """The devices whose build of Paddle pip lists, accelerators first. If there are two, one hides the other."""
    versions = {device: _version(_PACKAGES[device]) for device in ("cuda", "xpu", "cpu")}
    return [device for device, version in versions.items() if version and not version.endswith(_PLACEHOLDER)]


def main() -> int:
    try:
        _install([word for argument in sys.argv[1:] for word in re.findall(r"[^\s,]+", argument)])
    except _Failure as failure:
        print(failure, file=sys.stderr)
        return 2
    return 0


def _install(words: list[str]) -> None:
    extras = _extras()
    devices = [word for word in dict.fromkeys(words) if word in _PACKAGES or word in _CUDA]
    if wrong := [word for word in words if word not in devices and word not in extras] or devices[1:]:
        raise _Failure(
            f"Cannot install {wrong[0]}. Name at most one DEVICE of {', '.join([*_PACKAGES, *_CUDA])}, "
            f"and any EXTRAS of {', '.join(sorted(extras.keys() - _PACKAGES.keys()))}."
        )
    present = installed_builds()
    named = devices[0] if devices else None
    device = "cuda" if named in _CUDA else named or next(iter(present), "cpu")
    alone = [_PACKAGES[each] for each in present] == [_PACKAGES[device]]

    if device == "cuda" and (named or not alone):
        indexes = [named] if named in _CUDA else _cuda_indexes()
        if not alone or not any(map(_has_cuda_build, indexes)):
            _swap(_PACKAGES[device] + _CUDA_VERSIONS, f"{_INDEX}/{indexes[0]}/")
    elif not alone:
        _swap(_PACKAGES[device] + _VERSIONS, f"{_INDEX}/xpu-p800/" if device == "xpu" else None)
    if device in ("cuda", "xpu"):
        _hold_the_place_of_the_cpu_build(_PACKAGES[device])

    wanted = _requirements([*words, device], extras)
    if wanted and not _pip("install", *wanted):
        raise _Failure(f"Could not install {', '.join(wanted)}. Mend what pip reports above, and run this again.")
    if device == "hpu" and not _version("paddle-intel-hpu"):
        raise _Failure(_GAUDI_STEPS.format(python=sys.executable))


def _extras() -> dict[str, list[str]]:
    """What each extra requires. Asking pip for paddlewheel[extra] would send it to PyPI, where the project is not."""
    extras: dict[str, list[str]] = {}
    for distribution in metadata.distributions(name="paddlewheel"):
        for line in distribution.requires or ():
            if parts := re.fullmatch(r"(.+?)\s*(?:;| and)\s*extra == .(.+).", line):
                extras.setdefault(parts[2], []).append(parts[1])
    return extras


def _requirements(names: Sequence[str], extras: dict[str, list[str]]) -> list[str]:
    wanted = []
    for requirement in (each for name in names for each in extras.get(name, ())):
        own = re.fullmatch(r"paddlewheel\[(.+)\]", requirement)
        wanted += _requirements(own[1].split(","), extras) if own else [requirement]
    return list(dict.fromkeys(wanted))


def _cuda_indexes() -> list[str]:
    """The package indexes whose build suits this machine's driver and all of its cards."""
    try:
        query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
        table = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    except OSError:
        table = ""
    cards = re.findall(r"^(.+), (\d+)\.\d+, (\d+)\.", table, re.MULTILINE)
    if not cards:
        print("nvidia-smi shows no GPU to choose a build by. For Blackwell, name the device cu129.", file=sys.stderr)
        return list(_CUDA)
    names, driver = " and ".join(dict.fromkeys(name for name, _, _ in cards)), int(cards[0][2])
    suited = {index: cuda for index, cuda in _CUDA.items() if all(int(card[1]) in cuda.cards for card in cards)}
    if not suited:
        raise _Failure(
            f"No build of Paddle is known to run on {names}, so nothing was changed. To try one, name "
            f"{' or '.join(_CUDA)} as the device."
        )
    if driver < (oldest := min(cuda.driver for cuda in suited.values())):
        raise _Failure(
            f"Paddle for {names} needs NVIDIA's driver {oldest} or later, and this machine has {driver}, "
            "so nothing was changed. Update the driver, and run this again."
        )
    return [index for index, cuda in suited.items() if driver >= cuda.driver]


def _has_cuda_build(index: str) -> bool:
    """Whether the installed build is the tested release, from this index.

    All indexes' packages have the same name and version.
    """
    package = metadata.distribution(_PACKAGES["cuda"])
    file = Path(str(package.locate_file("paddle/version/__init__.py")))
    text = file.read_text("utf-8") if file.exists() else ""
    built = re.search(r"^cuda_version\s*= .(\d+)\.(\d+)", text, re.MULTILINE)
    return built is not None and f"cu{built[1]}{built[2]}" == index and package.version.startswith(_CUDA_RELEASE)


def _swap(wanted: str, index: str | None) -> None:
    """Replace the installed build of Paddle. It downloads first, so that a failure leaves the old build working."""
    source = ["--extra-index-url", index] if index else []
    old = sorted(filter(_version, set(_PACKAGES.values())))
    with tempfile.TemporaryDirectory(prefix="wheels-", dir=sys.prefix) as wheels:  # gigabytes: too much for a tmpfs
        if old:
            if not _pip("download", "--dest", wheels, *source, wanted):
                raise _Failure(
                    f"Could not download {wanted} from {index or 'PyPI'}, so nothing was changed. Check that the "
                    "index is reachable and has a build for this system and Python."
                )
            source = ["--no-index", "--find-links", wheels]
        if (old and not _pip("uninstall", "--yes", *old)) or not _pip("install", *source, wanted):
            raise _Failure(f"Could not install {wanted}. Mend what pip reports above, and run this again.")


def _hold_the_place_of_the_cpu_build(package: str) -> None:
    """Record a `paddlepaddle` that has no files. pip then finds it whenever it installs paddlewheel or an extra."""
    if _version("paddlepaddle"):
        return
    build = metadata.distribution(package)
    version = build.version.partition("+")[0] + _PLACEHOLDER
    folder = Path(str(build.locate_file(f"paddlepaddle-{version}.dist-info")))
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: paddlepaddle\nVersion: {version}\n")
    (folder / "RECORD").write_text(f"{folder.name}/METADATA,,\n{folder.name}/RECORD,,\n")


def _version(package: str) -> str | None:
    metadata.MetadataPathFinder().invalidate_caches()  # pip may have run since the last look
    return next((each.version for each in metadata.distributions(name=package)), None)


def _pip(*arguments: str) -> bool:
    return subprocess.run([sys.executable, "-m", "pip", *arguments], check=False).returncode == 0


if __name__ == "__main__":
    sys.exit(main())
