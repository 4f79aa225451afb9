"""Measures the most memory that loading a model and answering a workload take, against what its weights need.

    python -m benchmarks.memory [HuggingFaceTB/SmolLM2-1.7B-Instruct] [--quantization int4] [--workload single]

Memory is the process's resident set, in which the mapped parts of a checkpoint count too.
"""

import argparse
import resource
import sys

from paddlewheel.models.layers.caches import Caches
from paddlewheel.ops import Precision
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.ops.paddle_import import import_paddle
from paddlewheel.runner.api import LLM

from .workloads import BATCHES, Workload


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a decoder-only one")
    parser.add_argument("--quantization", choices=["int4", "int8", "none"], default="int4")
    parser.add_argument("--workload", choices=BATCHES, default="single")
    parser.add_argument("--new-tokens", type=int, help="at most so many for each row, for a quicker look")
    args = parser.parse_args()

    import_paddle()
    imports, backend = peak_bytes(), CpuBackend()
    quantization = None if args.quantization == "none" else args.quantization
    llm = LLM(args.model, device=backend, speculation="none", quantization=quantization)
    loading = peak_bytes()
    workload = Workload.read(args.workload, llm.checkpoint).cut(None, args.new_tokens)
    rows = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
    results = list(llm.generate(rows, ordered=False, max_tokens=workload.new_tokens, ignore_eos=True))
    peak = peak_bytes()

    tokens = sum(map(len, workload.prompts)) + sum(len(result["token_ids"]) for result in results)
    shapes = [block.cache for block in llm.checkpoint.architecture.blocks]
    cache = tokens * Caches(backend, Precision(), shapes, llm.context_length).groups.paged
    sizes = {"Imports": imports, "Weights": backend.weight_bytes, f"Cache of {tokens:,} tokens": cache}
    for name, size in (sizes | {"Peak while loading": loading, "Peak": peak}).items():
        print(f"{name:24}{size / 1e6:8,.0f} MB")
    beyond = max(loading, peak - cache) - imports
    files = sum(file.stat().st_size for file in llm.checkpoint.weight_files())
    ratios = f"{beyond / backend.weight_bytes:.2f}× the weights, and {beyond / files:.2f}× their files"
    print(f"Beyond the imports and the cache: {ratios}")


if __name__ == "__main__":
    main()
