"""What a report of a fault should say of the machine."""

import platform
import subprocess
from importlib import metadata

from ..host import usable_cores

_PACKAGES = ("paddlewheel", "paddlepaddle", "paddlepaddle-gpu", "paddlepaddle-xpu", "triton", "torch", "numpy")
_GPUS = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,memory.used,driver_version", "--format=csv,noheader"]


def versions() -> list[str]:
    found = {name: each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    try:
        gpus = subprocess.run(_GPUS, capture_output=True, text=True, timeout=30, check=False).stdout.splitlines()
    except (OSError, subprocess.TimeoutExpired):
        gpus = []
    return [
        f"Host: {platform.platform()}, {usable_cores()} cores, Python {platform.python_version()}",
        f"Packages: {', '.join(f'{name} {version}' for name, version in found.items())}",
        *(f"GPU (name, capability, memory, in use, driver): {line}" for line in gpus),
    ]
