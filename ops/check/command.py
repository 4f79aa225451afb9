"""`paddlewheel-check device=...`: run every check on a device and print a table."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..backend import Backend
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
from .case import Case
from .variants import with_variants

_USAGE = """usage: paddlewheel-check [device=auto|cpu|cuda|xpu|hpu|portable] [device.KEY=VALUE ...]

Runs every operation on the device against the portable backend on the CPU. Where the backend is exact, also checks
that batching changes no bit, and on a GPU that no kernel which the card may choose does. The status is 0 if all pass,
1 if some fail, and 2 if the device cannot be used."""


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


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(_USAGE)
        return 0
    from ..devices import from_arguments, open_device  # the checks themselves run where Paddle and Hydra are absent

    try:
        backend = from_arguments(arguments)
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2
    return 0 if report(backend, open_device("portable"), Console()) else 1


def report(backend: Backend, reference: Backend, console: Console, only: Sequence[Case] | None = None) -> bool:
    """Print a line for each operation, then each failure. Returns whether all passed."""
    errors: dict[tuple[bool, str], list[float | None]] = defaultdict(list)  # None marks a failure
    failures = []
    wanted = (case for case in (only or cases()) if backend.exact or not case.promise)
    for case in (variant for each in wanted for variant in with_variants(each, backend)):
        try:
            with console.status(Text(str(case))):
                error = case.check(backend, reference)
        except Exception as cause:  # an operator that the device lacks is a finding too
            error = None
            failures.append(f"FAILED {case}: {type(cause).__name__}: {str(cause).strip()}")
        errors[case.promise, case.operation].append(error)

    table = Table("Operation", "Held to", "Passed", "Largest error", "Result", title=backend.info.isa or backend.name)
    for (promise, operation), found in sorted(errors.items()):
        passed = [error for error in found if error is not None]
        largest = f"{max(passed):.1e}" if passed and not promise else ""
        result = "[green]ok" if len(passed) == len(found) else "[red]FAILED"
        table.add_row(
            operation, "the promise" if promise else reference.name, f"{len(passed)}/{len(found)}", largest, result
        )
    console.print(table)
    if not backend.exact:
        console.print("This backend is not exact, so the promise was not checked.")
    for failure in failures:
        console.print(Text(failure), soft_wrap=True)
    return not failures
