"""The cores and memory that this process may really use, which in a container are fewer than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_HIERARCHY = Path("/sys/fs/cgroup")
_NODES = Path("/sys/devices/system/node")
_PROCESSORS = Path("/sys/devices/system/cpu")
_EFFICIENCY_CORES = Path("/sys/devices/cpu_atom/cpus")  # Intel's


def usable_cores() -> int:
    """The logical processors in the affinity mask, or fewer if a cgroup grants less time than that."""
    cores = len(_mask())
    for group in _groups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # no limit reads "max" or "-1"
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def physical_cores() -> list[list[int]]:
    """The cores in the affinity mask, each as its logical processors: node by node, and the fastest first.

    Those with under half of the best one's capacity are left out, since a step would wait for them.
    """
    mask, efficient = _mask(), _listed(_EFFICIENCY_CORES)
    node = {processor: number for number, own in enumerate(cores_by_node()) for processor in own}
    capacity = {each: int(next(iter(_words(_PROCESSORS / f"cpu{each}/cpu_capacity")), 1024)) for each in mask}
    cores = {
        tuple(sorted(_listed(_PROCESSORS / f"cpu{each}/topology/thread_siblings_list") & mask | {each}))
        for each in mask
        if 2 * capacity[each] >= max(capacity.values())
    }
    order = sorted(cores, key=lambda core: (node.get(core[0], 0), core[0] in efficient, -capacity[core[0]], core))
    return list(map(list, order))


def cores_by_node() -> list[list[int]]:
    """The processors in the affinity mask, for each NUMA node that has some. Only Linux lists nodes."""
    nodes = sorted(_NODES.glob("node[0-9]*"), key=lambda node: int(node.name[4:]))
    cores = ({int(core.name[3:]) for core in node.glob("cpu[0-9]*")} & os.sched_getaffinity(0) for node in nodes)
    return [sorted(own) for own in cores if own]


def available_memory() -> int:
    """Bytes that can still be allocated without swapping or reaching a cgroup's limit."""
    import psutil  # a bare GPU host, which only counts its cores, may lack it

    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        version_2 = _words(group / "memory.max") + _words(group / "memory.current")
        match version_2 or _words(group / "memory.limit_in_bytes") + _words(group / "memory.usage_in_bytes"):
            case [limit, usage] if limit.isdigit():
                available = min(available, int(limit) - int(usage) + _cached_files(group))
    return max(available, 0)


def _mask() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _listed(path: Path) -> set[int]:
    """The numbers in a file that holds a list such as 0-3,8."""
    runs = (run.split("-") for word in _words(path) for run in word.split(","))
    return {number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)}


def _cached_files(group: Path) -> int:
    """Bytes of a group's usage that the kernel gives back on demand, such as a checkpoint that was just read."""
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=True))
    return sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in cgroup v1 or v2: each one's limit applies."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path.startswith("/") and (not controllers or controller in controllers.split(",")):
            root, group = _HIERARCHY / controller if controllers else _HIERARCHY, Path(path[1:])
            yield from (root / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
