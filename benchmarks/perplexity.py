"""Measures what int8 costs in quality: the perplexity of a workload's text, against bfloat16.

    python benchmarks/perplexity.py documents.jsonl HuggingFaceTB/SmolLM2-360M-Instruct [more models]

Rounding moves a token's log-probability either way, so the rise comes with its standard error, and beside the mean size
of a move.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from paddlewheel.ops.devices import from_arguments
from paddlewheel.runner.api import LLM


def log_probabilities(model, quantization, device, texts):
    llm = LLM(model, device=from_arguments(device.split()), speculation="none", quantization=quantization)
    results = sorted(llm.generate(texts, chat=False, max_tokens=0, prompt_logprobs=True), key=lambda r: r["id"])
    return np.concatenate([result["prompt_logprobs"][1:] for result in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path, help="JSON Lines, with `prompt` or `messages`")
    parser.add_argument("models", nargs="+", help="hub names or folders")
    parser.add_argument("--device", default="", help='keys of the device group: "device=cpu device.isa=avx2"')
    args = parser.parse_args()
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
