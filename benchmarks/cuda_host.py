"""Verify and time the CUDA backend on a GPU host that has torch and Triton, but no Paddle and no network.

    python benchmarks/cuda_host.py [checks] [models] [products] [speed] [quantized] [jobs] [--int8] [--interpret]

checks    every operation against its float64 definition, the promise, and the bits of every variant
models    tiny Llama, mixture-of-experts and T5 models against the definitions, and the promise
products  every tile of the products beside cuBLAS, from 1 to 8,192 rows
speed     random weights of Llama-3-8B's shape: the promise, then decoding and prompts against the ceilings
quantized FP8 products beside cuBLAS's, and one sequence of that shape in int4 beside bfloat16
jobs      whole jobs with default settings, in three models' shapes, and one hash across settings and variants

Last come the races by which the card chose its kernels for `speed` and `jobs`, attention and fusions included.
It runs from a checkout, with nothing installed; only `jobs` needs the runner's packages, such as loguru and tokenizers.
The status is 0 if all pass, 1 if some fail, and 2 without a GPU. A speed below its aim is no failure.
"""

import argparse
import math
import multiprocessing
import os
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("checks", "models", "products", "speed", "quantized", "jobs")


def use_checkout() -> None:
    """The checkout's top-level folders are the package's parts."""
    sys.modules["paddlewheel"] = types.ModuleType("paddlewheel")
    sys.modules["paddlewheel"].__path__ = [str(ROOT)]
    sys.path.insert(0, str(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="the parts to run (default: all)")
    parser.add_argument("--int8", action="store_true", help="time int8 weights")
    parser.add_argument("--interpret", action="store_true", help="no GPU: a tiny shape, in Triton's interpreter")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")

    use_checkout()
    from paddlewheel.ops import SetupError

    try:
        return 0 if run(options.parts or PARTS, options.int8, options.interpret) else 1
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2


def run(parts, int8, interpret) -> bool:
    from rich.console import Console

    from benchmarks import cuda_models, cuda_quantized, cuda_speed, cuda_variants
    from paddlewheel.ops import Precision
    from paddlewheel.ops.check import cases, report
    from paddlewheel.ops.cuda import CudaBackend
    from tests.ops.definitions import Definitions

    memory, precision = open_memory(interpret), Precision("bfloat16", "int8" if int8 else None)
    backend, passed, start = CudaBackend(memory), True, perf_counter()
    backend.variants.patience, backend.variants.remembers = math.inf, False
    print(backend.name)

    def jobs():
        try:
            from benchmarks import cuda_jobs
        except ImportError as error:
            print(f"No jobs were run: {error}.")
            return parts is PARTS  # a failure only if they were asked for by name
        return cuda_jobs.measure(backend, memory.gpu, precision, tiny=interpret)

    workload = cuda_speed.TINY if interpret else cuda_speed.LLAMA_3_8B
    checks = [case for case in cases() if not (interpret and "every GPU tile" in case.detail)]  # too large there
    actions = {
        "checks": partial(report, backend, Definitions(), Console(), checks),
        "models": partial(cuda_models.check, backend, Definitions()),
        "products": partial(cuda_variants.time_products, backend, memory, precision, tiny=interpret),
        "speed": partial(cuda_speed.measure, backend, memory, workload, precision),
        "quantized": partial(cuda_quantized.measure, backend, memory, workload, tiny=interpret),
        "jobs": jobs,
    }
    if "checks" in parts:
        compile_checks(interpret)
    for part in (part for part in PARTS if part in parts):
        passed &= actions[part]()
        if part not in ("speed", "quantized", "jobs"):  # races at the checks' tiny shapes tell nothing
            backend.variants.findings.clear()
        print(f"{part}: done, {perf_counter() - start:.0f} s from the start", flush=True)
    cuda_variants.print_races(backend.variants.findings)
    print("All passed." if passed else "FAILED.")
    return passed


@cache
def open_memory(interpret):
    from benchmarks.cuda_torch import TorchMemory

    if not interpret:
        return TorchMemory()
    from tests.ops.cuda.interpreter import with_copies_of

    return with_copies_of(TorchMemory, device="cpu")


def compile_checks(interpret) -> None:
    """Compiling every variant on one core would take minutes. So all cores first run the checks, for Triton's cache."""
    from paddlewheel.ops.check import cases

    with ProcessPoolExecutor(min(os.cpu_count(), 16), multiprocessing.get_context("spawn"), use_checkout) as pool:
        list(pool.map(partial(_rehearse, interpret), range(1 if interpret else len(cases()))))


def _rehearse(interpret, number) -> None:
    from paddlewheel.ops.check import cases
    from paddlewheel.ops.check.variants import with_variants
    from paddlewheel.ops.cuda import CudaBackend
    from tests.ops.definitions import Definitions

    backend = CudaBackend(open_memory(interpret))
    backend.variants.timed = False  # the card is shared
    for case in with_variants(cases()[number], backend):
        with suppress(Exception):  # the real run reports it
            case.check(backend, Definitions())


if __name__ == "__main__":
    sys.exit(main())
