"""Measures what int8 costs in quality: the perplexity of a workload's text, against bfloat16.

    python benchmarks/perplexity.py [texts.jsonl] [HuggingFaceTB/SmolLM2-360M-Instruct ...]

Rounding moves a token's log-probability either way, so the rise comes with its standard error, and beside the mean size
of a move.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from paddlewheel.ops.devices import from_arguments
from paddlewheel.runner.api import LLM

DOCUMENTS = Path(__file__).parent / "workloads/documents.jsonl"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def log_probabilities(model, quantization, device, texts):
    llm = LLM(model, device=from_arguments(device.split()), speculation="none", quantization=quantization)
    results = sorted(llm.generate(texts, chat=False, max_tokens=0, prompt_logprobs=True), key=lambda r: r["id"])
    return np.concatenate([result["prompt_logprobs"][1:] for result in results])


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default=str(DOCUMENTS), help="JSON Lines, with `prompt` or `messages`")
    parser.add_argument("models", nargs="*", help="hub names or folders")
    parser.add_argument("--device", default="", help='keys of the device group: "device=cpu device.isa=avx2"')
    args = parser.parse_intermixed_args(arguments)
    if not (args.workload.endswith(".jsonl") or Path(args.workload).is_file()):  # a model is never a file
        args.workload, args.models = DOCUMENTS, [args.workload, *args.models]
    args.workload, args.models = Path(args.workload), args.models or [MODEL]
    return args


def main():
    args = parse_options()
    with args.workload.open(encoding="utf-8") as lines:
        texts = [row.get("prompt") or row["messages"][-1]["content"] for row in map(json.loads, lines)]

    print("| Model | Tokens | bfloat16 | int8 | Rise | Mean move |\n|---|---:|---:|---:|---:|---:|")
    for model in args.models:
        plain, rounded = (log_probabilities(model, each, args.device, texts) for each in (None, "int8"))
        moves = plain - rounded
        perplexities = " | ".join(f"{np.exp(-each.mean()):.3f}" for each in (plain, rounded))
        rise = f"{np.expm1(moves.mean()):+.2%} ± {moves.std() / len(moves) ** 0.5:.2%}"
        print(f"| {model} | {len(moves):,} | {perplexities} | {rise} | {np.abs(moves).mean():.3f} |", flush=True)


if __name__ == "__main__":
    main()
