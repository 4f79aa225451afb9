"""Verify and time the CUDA backend on a GPU host that has torch and Triton, but no Paddle and no network.

    python benchmarks/cuda_host.py [PART ...] [--out FOLDER] [--int8] [--interpret]

The parts, most important first. Up to `models` they run only the kernels that a default job does.

first       one case of each operation against its float64 definition, and of the promise
promise     a job in Llama-3-8B's shape: one hash across speed settings
jobs        whole jobs with default settings in three models' shapes, and the memory that they leave the driver
checks      every case of every operation
models      a tiny model of every family against the definitions, and the promise
variants    every case again with every variant, which must give the default kernels' bits
tune        the jobs with device.tune: every race's times, one hash, and the winners as FOLDER/proved.json
operations  the time of scans, GGUF's and NVFP4's products, LoRA on experts, a vision tower, copies and candidates
speed       Llama-3-8B's shape, tuned: decoding and prompts against the ceilings
products    every tile of the products beside cuBLAS, from 1 to 8,192 rows
quantized   FP8 products beside cuBLAS's, and one sequence in int4 beside bfloat16

Each part has a process of its own, so one that stops the GPU stops no other. Each line goes to FOLDER/PART.txt as it is
printed, and each part's result to FOLDER/results.json. With no part named, those that have passed there are left out,
so a run that was cut short goes on.

It runs from a checkout, with nothing installed or compiled. A part that needs a package that the host lacks is passed
over, and the last lines say which. `promise`, `jobs` and `tune` need loguru and llguidance.
The status is 0 if no part fails, 1 if one does, and 2 without a GPU. A speed below its aim is no failure.
"""

import argparse
import json
import subprocess
import sys
import types
from importlib import import_module
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).resolve().parent.parent
PARTS = (
    "first",
    "promise",
    "jobs",
    "checks",
    "models",
    "variants",
    "tune",
    "operations",
    "speed",
    "products",
    "quantized",
)
_NO_GPU, _PASSED_OVER = 2, 3  # a part's status, after a line that says why

# The checkout's top-level folders are the package's parts. The processes that compile kernels run this too.
sys.modules["paddlewheel"] = types.ModuleType("paddlewheel")
sys.modules["paddlewheel"].__path__ = [str(ROOT)]
sys.path.insert(0, str(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="the parts to run (default: all that have not passed)")
    parser.add_argument("--out", type=Path, default=Path("outputs/cuda_host"), metavar="FOLDER")
    parser.add_argument("--int8", action="store_true", help="time int8 weights")
    parser.add_argument("--interpret", action="store_true", help="no GPU: tiny shapes, in Triton's interpreter")
    parser.add_argument("--here", action="store_true", help="run one part in this process, as for a debugger")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    if options.here and len(options.parts) != 1:
        parser.error("--here takes one part")
    options.out.mkdir(parents=True, exist_ok=True)
    return run_here(options) if options.here else run_each(options)


def run_each(options) -> int:
    file, flags = options.out / "results.json", [f"--{flag}" for flag in ("int8", "interpret") if vars(options)[flag]]
    results = json.loads(file.read_text()) if file.exists() else {}
    passed = {part for part, result in results.items() if result["status"] == 0 and result["flags"] == flags}
    wanted = [part for part in PARTS if part in (options.parts or set(PARTS) - passed)]

    def save(part, status, seconds):
        results[part] = {"status": status, "seconds": round(seconds), "flags": flags}
        (new := file.with_suffix(".new")).write_text(json.dumps(results, indent=1) + "\n")
        new.replace(file)

    for part in wanted:
        print(f"== {part}", flush=True)
        command = [sys.executable, *["-S"] * sys.flags.no_site, "-u", __file__, part, "--here", "--out", options.out]
        start, pipes = perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        save(part, None, 0)
        with (options.out / f"{part}.txt").open("wb", 0) as log, subprocess.Popen(command + flags, **pipes) as child:
            for line in child.stdout:
                log.write(line)
                print(line.decode(errors="replace"), end="", flush=True)
        save(part, child.returncode, perf_counter() - start)
        if child.returncode == _NO_GPU:
            return _NO_GPU
    for part in filter(results.get, PARTS):
        status, seconds = results[part]["status"], results[part]["seconds"]
        word = {0: "passed", None: "cut short", _PASSED_OVER: "passed over"}.get(status, "FAILED")
        why = (options.out / f"{part}.txt").read_text().splitlines()[-1] if status == _PASSED_OVER else ""
        print(f"{part:<12}{word:<12}{seconds:>5} s  {why}".rstrip())
    return int(any(results[part]["status"] not in (0, _PASSED_OVER) for part in wanted))


def run_here(options) -> int:
    from benchmarks.cuda_torch import TorchMemory
    from paddlewheel.ops import SetupError
    from paddlewheel.ops.cuda import CudaBackend

    (part,) = options.parts
    try:
        if options.interpret:
            from tests.ops.cuda.interpreter import with_copies_of

            memory = with_copies_of(TorchMemory, device="cpu")
        else:
            memory = TorchMemory()
    except SetupError as error:
        print(error, file=sys.stderr)
        return _NO_GPU
    backend = CudaBackend(memory, tune=part in ("tune", "speed", "quantized") and not options.interpret)
    backend.variants.progress = print
    if part == "tune":  # so that every race is run and timed
        backend.variants.remembers, backend.variants.proved = False, {}
    print(backend.name)
    try:
        return 0 if _passes(part, backend, memory, options) else 1
    except ModuleNotFoundError as error:
        if (package := error.name.partition(".")[0]) in ("paddlewheel", "benchmarks", "tests"):
            raise
        print(f"It needs {package}, which this host lacks.")
        return _PASSED_OVER


def _passes(part, backend, memory, options) -> bool:
    from paddlewheel.ops import Precision
    from tests.ops.definitions import Definitions

    def module(name):  # each part imports only what it needs
        return import_module(f"benchmarks.cuda_{name}")

    def workload():
        return module("speed").TINY if tiny else module("speed").LLAMA_3_8B

    tiny, precision = options.interpret, Precision("bfloat16", "int8" if options.int8 else None)
    actions = {
        "promise": lambda: module("jobs").one_hash(backend, precision, tiny),
        "jobs": lambda: module("jobs").measure(backend, precision, tiny),
        "tune": lambda: module("jobs").tune(backend, precision, tiny, options.out / "proved.json"),
        "models": lambda: module("models").check(backend, Definitions(), tiny),
        "operations": lambda: module("operations").measure(backend, memory, tiny),
        "speed": lambda: module("speed").measure(backend, memory, workload(), precision),
        "products": lambda: module("variants").time_products(backend, memory, precision, tiny),
        "quantized": lambda: module("quantized").measure(backend, memory, workload(), tiny),
    }
    return actions.get(part, lambda: _check_cases(part, backend, Definitions(), tiny))()


def _check_cases(part, backend, reference, tiny) -> bool:
    from rich.console import Console

    from paddlewheel.ops.check.binaries import binaries_of, compile_ahead
    from paddlewheel.ops.check.command import cases, one_of_each, print_table, run_cases

    console, variants = Console(), part == "variants"
    wanted = one_of_each(cases()) if part == "first" else cases()
    if tiny:
        wanted = [case for case in wanted if "every GPU tile" not in case.detail]  # too large for the interpreter
    else:
        compile_ahead(binaries_of(wanted, backend.gpu, variants), backend.gpu, console)
    outcomes = run_cases(backend, reference, console, wanted, variants)
    print_table(backend, reference, console, outcomes)
    return not any(each.failure for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
