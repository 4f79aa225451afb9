"""`paddlewheel-check device=...`: run every check on a device and print a table."""

import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..backend import Backend
from ..cuda import CudaBackend
from ..errors import SetupError
from . import (
    adapters,
    attention,
    block_copy,
    dense,
    encoders,
    expert_adapters,
    experts,
    fusions,
    quantized,
    rowwise,
    sampling,
    scan,
)
from .binaries import binaries_of, compile_ahead
from .case import Case
from .variants import with_variants
from .versions import versions

_USAGE = """usage: paddlewheel-check [device=auto|cpu|cuda|xpu|hpu|portable] [device.KEY=VALUE ...] [--all]

Runs every operation on the device against the portable backend on the CPU, and then a whole tiny job. Where the backend
is exact, also checks that batching changes no bit. It ends with a block to paste into a report.

A GPU must compile each case's kernels, so it takes one case of each operation, with the kernels that a job runs.
--all takes every case, and device.tune=true also repeats each one with every kernel that a race may choose.

The status is 0 if all pass, 1 if some fail, and 2 if the device cannot be used."""
_PASTED_FAILURES, _PASTED_CHARACTERS = 10, 300


class Outcome(NamedTuple):
    case: Case
    error: float = 0.0
    failure: str = ""


def cases() -> list[Case]:
    """Every check. One marked `promise` is for exact backends only."""
    modules = (
        dense,
        rowwise,
        attention,
        block_copy,
        scan,
        experts,
        fusions,
        quantized,
        sampling,
        encoders,
        adapters,
        expert_adapters,
    )
    return [case for module in modules for case in module.cases()]


def one_of_each(among: Sequence[Case]) -> list[Case]:
    """Each operation's first case, and its first of the promise. Those in bfloat16, a job's default, are preferred."""
    chosen: dict[tuple[str, bool], Case] = {}
    for case in sorted(among, key=lambda case: not case.detail.endswith("bfloat16")):
        chosen.setdefault((case.operation, case.promise), case)
    return [case for case in among if case is chosen[case.operation, case.promise]]


def main(arguments: Sequence[str] | None = None, last: Sequence[Case] = ()) -> int:
    """`last` are cases from above this package, such as a whole job."""
    arguments, start, console = sys.argv[1:] if arguments is None else arguments, perf_counter(), Console()
    if {"-h", "--help"} & set(arguments):
        print(_USAGE)
        return 0
    from ..devices import from_arguments, open_device  # the checks themselves run where Paddle and Hydra are absent

    try:
        backend = from_arguments([argument for argument in arguments if argument != "--all"])
    except SetupError as error:
        print(error, file=sys.stderr)
        _print_block(arguments, [f"The device cannot be used: {error}"])
        return 2
    tunes = isinstance(backend, CudaBackend) and backend.variants.tune
    wanted = cases() if backend.info.kind != "cuda" or tunes or "--all" in arguments else one_of_each(cases())
    if isinstance(backend, CudaBackend):
        backend.variants.progress = print
        compile_ahead(binaries_of(wanted, backend.gpu, tunes) + binaries_of(last, backend.gpu), backend.gpu, console)
    reference = open_device("portable")
    outcomes = run_cases(backend, reference, console, wanted, tunes) + run_cases(backend, reference, console, last)
    print_table(backend, reference, console, outcomes)
    failures = [each.failure[:_PASTED_CHARACTERS] for each in outcomes if each.failure]
    result = f"Passed: {len(outcomes) - len(failures)} of {len(outcomes)}, in {perf_counter() - start:.0f} s"
    isa = f" ({backend.info.isa})" if backend.info.isa else ""
    _print_block(arguments, [f"Backend: {backend.name}{isa}", result, *failures[:_PASTED_FAILURES]])
    return 1 if failures else 0


def report(backend: Backend, reference: Backend, console: Console, only: Sequence[Case] | None = None) -> bool:
    """Print a line for each operation, then each failure. Returns whether all passed, with all of a GPU's variants."""
    outcomes = run_cases(backend, reference, console, only or cases(), variants=True)
    print_table(backend, reference, console, outcomes)
    return not any(each.failure for each in outcomes)


def run_cases(
    backend: Backend, reference: Backend, console: Console, among: Sequence[Case], variants: bool = False
) -> list[Outcome]:
    """A GPU's cases are named before they run, so that a crash or a hang shows which one it was."""
    outcomes, wanted = [], [case for case in among if backend.exact or not case.promise]
    for number, listed in enumerate(wanted, 1):
        for case in with_variants(listed, backend) if variants else [listed]:
            label = Text(f"[{number}/{len(wanted)}] {case}")
            if backend.info.kind == "cuda":
                console.print(label, soft_wrap=True)
            try:
                with console.status(label):
                    outcomes.append(Outcome(case, case.check(backend, reference)))
            except Exception as cause:  # an operator that the device lacks is a finding too
                outcomes.append(Outcome(case, failure=f"FAILED {case}: {type(cause).__name__}: {str(cause).strip()}"))
    return outcomes


def print_table(backend: Backend, reference: Backend, console: Console, outcomes: Sequence[Outcome]) -> None:
    lines: dict[tuple[bool, str], list[Outcome]] = defaultdict(list)
    for each in outcomes:
        lines[each.case.promise, each.case.operation].append(each)
    table = Table("Operation", "Held to", "Passed", "Largest error", "Result", title=backend.info.isa or backend.name)
    for (promise, operation), found in sorted(lines.items()):
        passed = [each.error for each in found if not each.failure]
        largest = f"{max(passed):.1e}" if passed and not promise else ""
        result = "[green]ok" if len(passed) == len(found) else "[red]FAILED"
        table.add_row(
            operation, "the promise" if promise else reference.name, f"{len(passed)}/{len(found)}", largest, result
        )
    console.print(table)
    if not backend.exact:
        console.print("This backend is not exact, so the promise was not checked.")
    for each in outcomes:
        if each.failure:
            console.print(Text(each.failure), soft_wrap=True)


def _print_block(arguments: Sequence[str], results: Sequence[str]) -> None:
    lines = [shlex.join(["paddlewheel-check", *arguments]), *versions(), *results]
    print("\nTo report this run, paste:\n\n```", *(" ".join(line.split()) for line in lines), "```", sep="\n")
