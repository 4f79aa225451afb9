"""Turns the `device` section of the config into a backend. Only the chosen backend is imported."""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

from loguru import logger
from omegaconf import OmegaConf

from .backend import Backend
from .collective import Member
from .errors import SetupError
from .host import usable_cores
from .install import how_to_install
from .paddle_import import gaudi_module, require_own_build


class _Accelerator(NamedTuple):
    name: str  # in Paddle's places
    package: str  # without which Paddle cannot find it


_ACCELERATORS = {  # best first
    "cuda": _Accelerator("gpu", "paddlepaddle-gpu"),
    "hpu": _Accelerator("intel_hpu", "paddle-intel-hpu"),
    "xpu": _Accelerator("xpu", "paddlepaddle-xpu"),
}
_KINDS = ("auto", "cpu", *_ACCELERATORS, "portable")
# The sizes to which a step is padded, on devices that compile a graph for each shape.
BUCKETS: dict[str, Sequence[int]] = {
    "tokens": [8, 32, 128, 256, 512, 1024, 2048],
    "sequences": [8, 32, 64, 128],
    "blocks": [8, 32],
}
_MOST_RANKS = 64
_GAUDI_2_GIB = 90  # what is usable of the smaller Gaudi; Paddle cannot ask a plug-in device


def open_device(
    kind: str = "auto",
    threads: int | None = None,
    isa: str = "auto",
    place: str | None = None,
    memory_gib: float | None = None,
    pad: bool | None = None,
    buckets: Mapping[str, Sequence[int]] | None = None,
    parallel: int = 1,
    tune: bool = False,
) -> Backend:
    """The arguments are the keys of `conf/device/auto.yaml`. Each kind ignores those that are not for it."""
    _require(kind in _KINDS, "", kind, f"one of {', '.join(_KINDS)}")
    _require(threads is None or (type(threads) is int and threads > 0), ".threads", threads, "a positive count or null")
    fits = memory_gib is None or (type(memory_gib) in (int, float) and 0 < memory_gib < 2**20)
    _require(fits, ".memory_gib", memory_gib, "a positive number or null")
    _require(pad is None or type(pad) is bool, ".pad", pad, "true, false or null")
    named = buckets is None or (isinstance(buckets, Mapping) and set(buckets) <= BUCKETS.keys())
    _require(named, ".buckets", buckets, "lists under tokens, sequences and blocks")
    _require(type(parallel) is int and 0 < parallel <= _MOST_RANKS, ".parallel", parallel, f"from 1 to {_MOST_RANKS}")
    _require(type(tune) is bool, ".tune", tune, "true or false")
    if kind == "auto":
        kind = next(filter(_usable, _ACCELERATORS), "cpu")
        logger.info("device=auto chose {}", kind)
    elif kind in _ACCELERATORS and (place is None or kind == "cuda"):
        require_own_build(kind)
        if kind != "cuda" and not _present(kind):  # the CUDA backend looks for its own
            cure = "Check its driver" if _installed(kind) else f"Run {how_to_install(kind)} on a machine that has one"
            raise SetupError(
                f"device={kind}: Paddle finds no {_place(kind)}, which needs the device and "
                f"{_ACCELERATORS[kind].package}. {cure}, or use device=cpu."
            )

    if parallel > 1:
        from .parallel import ParallelBackend, Processes, Threads

        if kind == "cpu":
            return ParallelBackend(Threads(parallel, threads, isa))
        each = max((threads or usable_cores()) // parallel, 1)
        rank = partial(_open_rank, kind, place, each, memory_gib, pad, buckets, tune)
        return ParallelBackend(Processes(parallel, rank))
    if kind == "cpu":
        from .cpu import CpuBackend

        return CpuBackend(threads, isa)
    if kind == "cuda":
        from .cuda import CudaBackend

        return CudaBackend(tune=tune)
    from .portable import PortableBackend

    return PortableBackend(place or _first_place(kind), threads, *_padding_and_memory(kind, memory_gib, pad, buckets))


def count_accelerators() -> int:
    """How many devices there are of the kind that `auto` chooses, or 0 if it chooses the CPU."""
    if (kind := next(filter(_usable, _ACCELERATORS), None)) is None:
        return 0
    from .portable import places

    return sum(place.startswith(_ACCELERATORS[kind].name) for place in places())


def _open_rank(
    kind: str,
    place: str | None,
    threads: int,
    memory_gib: float | None,
    pad: bool | None,
    buckets: Any,
    tune: bool,
    member: Member,
) -> Backend:
    """Open one rank of tensor parallelism, in its own process, on the device `member.rank` places after the first."""
    name, _, first = ("gpu:0" if kind == "cuda" else place or _first_place(kind)).partition(":")
    place = name if name == "cpu" else f"{name}:{_select_device(name, int(first or 0), member.rank)}"
    from .portable import places

    if place not in places():
        raise SetupError(
            f"device.parallel={member.size} needs {place}, but Paddle finds only {', '.join(places())}. Lower it."
        )
    if kind == "cuda":
        from .cuda.rank import CudaRank

        return CudaRank(member, tune=tune)
    from .portable.rank import PortableRank

    return PortableRank(member, place, threads, *_padding_and_memory(kind, memory_gib, pad, buckets))


def _select_device(name: str, first: int, rank: int) -> str:
    """Make a rank's device Paddle's default, and give its number. Importing Paddle before would touch device 0."""
    modules = os.environ.get("HABANA_VISIBLE_MODULES", "").split(",") if name == "intel_hpu" else []
    number = modules[rank].strip() if rank < len(modules) and modules[rank] else str(first + rank)
    os.environ[f"FLAGS_selected_{name}s"] = number
    if name == "intel_hpu" and gaudi_module():
        if rank >= len(modules):
            raise SetupError(f"device.parallel is more than the {len(modules)} of HABANA_VISIBLE_MODULES. Lower it.")
        os.environ["HABANA_VISIBLE_MODULES"] = ",".join(modules[rank:] + modules[:rank])
    return number


def _first_place(kind: str) -> str:
    return _place(kind) if kind in _ACCELERATORS else "cpu"


def _padding_and_memory(kind: str, memory_gib: float | None, pad: bool | None, buckets: Any) -> tuple[Any, Any]:
    from .portable import Buckets

    sizes = Buckets(**{**BUCKETS, **(buckets or {})}) if (kind == "hpu" if pad is None else pad) else None
    return sizes, memory_gib or (_GAUDI_2_GIB if kind == "hpu" else None)


def from_arguments(arguments: Sequence[str]) -> Backend:
    """Open what `device=KIND` and `device.KEY=VALUE` arguments describe, without Hydra."""
    values: Any = _defaults()
    settings = OmegaConf.create({"device": values})
    OmegaConf.set_struct(settings, True)
    for argument in arguments:
        try:
            settings.merge_with_dotlist(["device.kind" + argument[6:] if argument.startswith("device=") else argument])
            values = OmegaConf.to_container(settings.device)
        except Exception as error:  # OmegaConf's errors and its YAML parser's have no common base
            keys = ", ".join(f"device.{key}" for key in _defaults() if key != "kind")
            raise SetupError(f"Cannot use {argument}. Give device=KIND, and KEY=VALUE for any of {keys}.") from error
    return open_device(**values)


def _defaults() -> dict[str, Any]:
    parameters = inspect.signature(open_device).parameters
    return {name: parameter.default for name, parameter in parameters.items()} | {"buckets": BUCKETS}


def _require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise SetupError(f"device{key}={value}: it must be {expected}.")


def _installed(kind: str) -> bool:
    """Whether Paddle might find the device. This is quick, where importing Paddle to ask takes seconds."""
    plugged_in = kind == "hpu" and os.environ.get("CUSTOM_DEVICE_ROOT")
    return bool(plugged_in or any(True for _ in metadata.distributions(name=_ACCELERATORS[kind].package)))


def _present(kind: str) -> bool:
    from .portable import places

    return _place(kind) in places()


def _usable(kind: str) -> bool:
    """Whether `auto` may choose this kind: Paddle's build for it is intact, and finds a device."""
    if not _installed(kind):
        return False
    try:
        require_own_build(kind)
    except SetupError as error:
        logger.warning("device=auto passes over {}. {}", kind, error)
        return False
    return _present(kind)


def _place(kind: str) -> str:
    """The process's first device. GPUs and XPUs count from 0 in each process, but a Gaudi keeps its module's number."""
    return f"{_ACCELERATORS[kind].name}:{(kind == 'hpu' and gaudi_module()) or 0}"
