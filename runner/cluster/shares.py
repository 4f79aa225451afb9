"""How many workers a cluster gets, and what each of them asks Ray for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ...ops import SetupError

Resources = Mapping[str, float]  # of one node, by Ray's names

# What each choice of `device` may use, best first. Ray does not know XPUs, so their nodes declare them as GPUs.
_ACCELERATORS = {"auto": ("GPU", "HPU", None), "cuda": ("GPU",), "xpu": ("GPU",), "hpu": ("HPU",)}


@dataclass(frozen=True)
class Share:
    workers: int
    cores: int
    memory: int  # bytes of the host's
    accelerator: str | None  # the resource of which each worker gets some
    devices: int = 1  # how many

    def fits(self, node: Resources) -> bool:
        return _seats(node, self.cores, self.accelerator, self.devices) > 0


def divide(
    nodes: Sequence[Resources], workers: int | None, threads: int | None, device: str | None, parallel: int = 1
) -> Share:
    """Equal shares, as large as lets every worker fit. A worker has `parallel` accelerators, all on one node."""
    if threads is not None and threads < 1:
        raise SetupError(f"device.threads={threads}: it must be a positive count or null.")
    if type(parallel) is not int or parallel < 1:
        raise SetupError(f"device.parallel={parallel}: it must be a positive count.")
    accelerator = _accelerator(nodes, device)
    devices = parallel if accelerator else 1
    seats = partial(_seats, accelerator=accelerator, devices=devices)

    def room(cores: int) -> int:
        return sum(seats(node, cores) for node in nodes)

    most = room(threads or 1)
    if not most or (workers or 0) > most:
        wanted = f"{devices} of its {accelerator}s" if devices > 1 else f"one {accelerator}"
        needs = f"{threads or 1} of a node's cores" + (f" and {wanted}" if accelerator else "")
        cures = "cluster.workers or device.threads" + (", use device=cpu" if accelerator else "")
        raise SetupError(
            f"cluster.workers is {workers or 'null'}, but the cluster has room for {most}, as each needs {needs}. "
            f"Lower {'device.parallel, ' * (devices > 1)}{cures}, or add nodes."
        )
    count = workers or (most if threads or accelerator else sum(seats(node, 1) > 0 for node in nodes))
    largest = max(int(node.get("CPU", 0)) for node in nodes)
    cores = threads or next(cores for cores in range(largest, 0, -1) if room(cores) >= count)
    memory = min(int(node["memory"]) // min(seats(node, cores), count) for node in nodes if seats(node, cores))
    return Share(count, cores, memory, accelerator, devices)


def _seats(node: Resources, cores: int, accelerator: str | None, devices: int) -> int:
    by_cores = int(node.get("CPU", 0)) // cores
    return min(by_cores, int(node.get(accelerator, 0)) // devices) if accelerator else by_cores


def _accelerator(nodes: Sequence[Resources], device: str | None) -> str | None:
    wanted = _ACCELERATORS.get(device or "", (None,))
    for name in wanted:
        if name is None or any(node.get(name, 0) >= 1 for node in nodes):
            return name
    raise SetupError(
        f"device={device}, but no node of the Ray cluster has a {wanted[0]}. Start the nodes with `ray start`, "
        "declare their devices (--num-gpus or --resources), and set cluster.address. Or use device=cpu."
    )
