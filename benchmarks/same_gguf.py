"""Times paddlewheel and llama.cpp in turn on one GGUF file, and then our time to start and our peak memory.

    python -m benchmarks.peers.install
    python -m benchmarks.same_gguf                # SmolLM2-1.7B in Q4_K_M, which llama.cpp makes the first time
    python -m benchmarks.same_gguf FILE.gguf --workloads single --llama-cpp "../ik_llama.cpp -rtr"

The rules of the race are those of benchmarks/compare.py. The time to start is that of a whole command which writes one
token, with the file in the page cache.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import SetupError
from paddlewheel.ops.host import usable_cores

from .compare import ours, positive, processor
from .contest import LEAST_AGREEMENT, OURS, race, table
from .peers.optional import LlamaBuild
from .peers.peer import LLAMA_CPP, finished
from .workload import MAIN
from .workloads import BATCHES, Workload

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
AS_STORED = "bfloat16"  # what compare.py calls a job without model.quantization


def seconds_to_start(file: Path, threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (rows := Path(folder, "rows.jsonl")).write_text('{"prompt": "Hello"}\n')
        places = f"model.path='{file}'", f"input.path='{rows}'", f"output.dir='{folder}/output'"
        began = perf_counter()
        finished([sys.executable, MAIN, *places, "device=cpu", f"device.threads={threads}", "sampling.max_tokens=1"])
        return perf_counter() - began


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=lambda path: Path(path).absolute(), help="a GGUF file")
    parser.add_argument("--workloads", nargs="+", choices=BATCHES, default=["single", "chat", "documents"])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--rows", type=positive, help="at most so many of each workload, for a quicker look")
    parser.add_argument("--new-tokens", type=positive, help="at most so many for each row, likewise")
    parser.add_argument("--threads", type=positive, default=usable_cores())
    build = "a further build of llama.cpp or a fork, with any arguments for its llama-batched-bench"
    parser.add_argument("--llama-cpp", type=LlamaBuild.of, action="append", default=[], metavar="FOLDER", help=build)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    file, threads = options.file or LLAMA_CPP.converted(Checkpoint.open(MODEL), "q4_k_m"), options.threads
    checkpoint, results = Checkpoint.open(file), {}
    for name in options.workloads:
        workload = Workload.read(name, checkpoint).cut(options.rows, options.new_tokens)
        engines = {OURS: partial(ours, checkpoint, AS_STORED, workload, threads)}
        engines |= {peer.name: partial(peer.run, file, workload, threads) for peer in (LLAMA_CPP, *options.llama_cpp)}
        results[f"`{name}`"] = race(name, workload, engines, options.rounds, LEAST_AGREEMENT)
    print(f"\n{processor()}; threads: {threads}; rounds: {options.rounds}; {LLAMA_CPP.package} {LLAMA_CPP.version()}.")
    print(table(file.name, results), flush=True)
    print(f"\nTo start: {median(seconds_to_start(file, threads) for _ in range(options.rounds)):.1f} s\n", flush=True)
    memory = [sys.executable, "-m", "benchmarks.memory", file, "--quantization=none", "--new-tokens"]
    print(finished([*memory, options.new_tokens or 32]).stdout, end="")


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
