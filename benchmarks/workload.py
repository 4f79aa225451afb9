"""Times a workload file end to end, by itself or in alternating rounds against other settings and other engines.

    python benchmarks/workload.py benchmarks/workloads/chat.jsonl model=smollm2-360m sampling.ignore_eos=true \\
        --variant "model.quantization=int8" --peer "python run_other_engine.py"

A peer is any command whose last line of output is JSON with `tokens_per_second`. A shared machine's speed drifts, so
the figure to quote is the median of each round's ratio.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

MAIN = Path(__file__).resolve().parent.parent / "main.py"
SHOWN = ("tokens_per_second", "seconds", "load_seconds", "peak_memory_bytes", "prompt_tokens", "cached_prompt_tokens")


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done.stdout


def ours(workload: Path, overrides: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        output_of([sys.executable, str(MAIN), f"input.path='{workload}'", f"output.dir='{folder}'", *overrides])
        return json.loads((Path(folder) / "summary.json").read_bytes())


def peer(command: str) -> dict[str, Any]:
    return json.loads(output_of(shlex.split(command)).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--variant", action="append", default=[], help="further overrides, timed beside the first")
    parser.add_argument("--peer", action="append", default=[], help="another engine's command")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    runs: dict[str, Callable[[], dict[str, Any]]] = {"paddlewheel": partial(ours, args.workload, args.overrides)}
    runs |= {command: partial(peer, command) for command in args.peer}
    runs |= {more: partial(ours, args.workload, args.overrides + shlex.split(more)) for more in args.variant}
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(args.rounds):
        for name, run in runs.items():
            summary = run()
            speeds[name].append(summary["tokens_per_second"])
            print(name, {key: round(summary[key], 2) for key in SHOWN if key in summary}, flush=True)

    print(f"\n{'tokens/s':>9} {'first ÷ this':>13}")
    for name, each in speeds.items():
        ratio = statistics.median(first / other for first, other in zip(speeds["paddlewheel"], each, strict=True))
        print(f"{statistics.median(each):9.1f} {ratio:13.2f}  {name}")


if __name__ == "__main__":
    main()
