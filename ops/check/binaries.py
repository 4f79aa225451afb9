"""Compiles the binaries that some checks will need on a GPU, on every core, before the card runs them one by one."""

import multiprocessing
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
from rich.console import Console

from ..cuda import CudaBackend, Gpu
from ..cuda.dry import DryMemory
from ..cuda.launch import Variant
from ..host import usable_cores
from .case import Case

_MOST_PROCESSES = 16
_REPORTED = 20  # binaries, for each line of progress


def binaries_of(cases: Sequence[Case], gpu: Gpu, variants: bool = False) -> list[Variant]:
    """Those that the cases load in a run that computes nothing. A case that stops at a wrong result may need more."""
    backend = CudaBackend(memory := DryMemory(gpu))

    def rehearse(case: Case) -> None:
        with suppress(Exception), np.errstate(all="ignore"):
            case.check(backend, backend)

    for case in cases:
        backend.variants.offered.clear()
        rehearse(case)
        for operation, name in list(backend.variants.offered) if variants else ():
            if re.match(case.variants, operation):
                with backend.variants.forcing({operation: name}):
                    rehearse(case)
    return list(memory.variants)


def compile_ahead(binaries: Sequence[Variant], gpu: Gpu, console: Console) -> None:
    """Fill Triton's cache on disk. What fails here fails again in its check, which reports it."""
    processes = min(usable_cores(), _MOST_PROCESSES)
    console.print(f"Compiling {len(binaries)} kernels on {processes} cores, unless Triton's cache has them")
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool, suppress(RuntimeError):
        for done, _ in enumerate(pool.map(partial(_compile, gpu.capability), binaries), 1):
            if done % _REPORTED == 0:
                console.print(f"  {done} of {len(binaries)}", highlight=False)


def _compile(capability: int, binary: Variant) -> None:
    from ..cuda.compiler import compiled

    with suppress(Exception):
        compiled(binary, capability)
