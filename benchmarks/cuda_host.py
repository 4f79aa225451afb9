"""Verify and time the CUDA backend on a GPU host that has torch and Triton, but no Paddle and no network.

    python benchmarks/cuda_host.py [checks] [models] [speed] [--int8] [--interpret]

checks  every operation against its float64 definition, and the promise
models  tiny Llama, mixture-of-experts and T5 models against the definitions, and the promise
speed   random weights of Llama-3-8B's shape: the promise in every tile, then decoding and prompts against the ceilings

It runs from a checkout, with nothing installed. The status is 0 if all pass, 1 if some fail, and 2 without a GPU.
"""

import argparse
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("checks", "models", "speed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help="the parts to run (default: all)")
    parser.add_argument("--int8", action="store_true", help="time int8 weights")
    parser.add_argument("--interpret", action="store_true", help="no GPU: a tiny shape, in Triton's interpreter")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")

    # The checkout's top-level folders are the package's parts.
    sys.modules["paddlewheel"] = types.ModuleType("paddlewheel")
    sys.modules["paddlewheel"].__path__ = [str(ROOT)]
    sys.path.insert(0, str(ROOT))
    from paddlewheel.ops import SetupError

    try:
        return 0 if run(options.parts or PARTS, options.int8, options.interpret) else 1
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2


def run(parts, int8, interpret) -> bool:
    from rich.console import Console

    from benchmarks import cuda_models, cuda_speed
    from benchmarks.cuda_torch import TorchMemory
    from paddlewheel.ops import Precision
    from paddlewheel.ops.check import report
    from paddlewheel.ops.cuda import CudaBackend
    from tests.ops.definitions import Definitions

    if interpret:
        from tests.ops.cuda.interpreter import with_copies_of

        memory = with_copies_of(TorchMemory, device="cpu")
    else:
        memory = TorchMemory()
    backend, passed = CudaBackend(memory), True
    print(backend.name)
    if "checks" in parts:
        passed &= report(backend, Definitions(), Console())
    if "models" in parts:
        passed &= cuda_models.check(backend, Definitions())
    if "speed" in parts:
        workload = cuda_speed.TINY if interpret else cuda_speed.LLAMA_3_8B
        passed &= cuda_speed.measure(backend, memory, workload, Precision("bfloat16", "int8" if int8 else None))
    print("All passed." if passed else "FAILED.")
    return passed


if __name__ == "__main__":
    sys.exit(main())
