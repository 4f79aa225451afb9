"""Memory and time for each row as a job grows, and how long it takes to resume nine tenths of the way through.

    python -m benchmarks.large_job --rows 1000000

The model is tiny and the pool is fixed, so what grows is the job's own bookkeeping. Processor time stands beside
the clock's, since other work on the machine disturbs it less. It includes the start and the loading.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from tests.checkpoints import tiny_checkpoint

MAIN = Path(__file__).parent.parent / "main.py"
SETTINGS = [
    *("device=cpu", "device.threads=1", "speculation=none", "logging=quiet", "input.chat=false"),
    *("sampling.max_tokens=2", "scheduler.max_batch_size=256", "cache.num_blocks=1024"),
]


def start(folder: Path, rows: int) -> "subprocess.Popen[bytes]":
    paths = [
        f"model.path={folder / 'model'}",
        f"input.path={folder / 'rows.jsonl'}",
        f"output.dir={folder / str(rows)}",
    ]
    return subprocess.Popen([sys.executable, str(MAIN), *paths, f"input.limit={rows}", *SETTINGS])


def finish(job: "subprocess.Popen[bytes]", out: Path) -> dict[str, Any]:
    if job.wait():
        sys.exit(f"The job ended with status {job.returncode}.")
    return json.loads((out / "summary.json").read_text())


def whole_run(folder: Path, rows: int) -> tuple[float, dict[str, Any]]:
    """The job's seconds of processor time, and its summary."""
    before = os.times()
    summary = finish(start(folder, rows), folder / str(rows))
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system, summary


def resume(folder: Path, rows: int, done: int) -> tuple[float, float, dict[str, Any]]:
    """Take a finished job back to `done` rows, and time the command up to its first new result: clock, processor."""
    out = folder / str(rows)
    results, journal = out / "results.jsonl", out / "results.partial.jsonl"
    with results.open("rb") as source, journal.open("wb") as target:
        target.writelines(islice(source, done))
    results.unlink()
    size, began = journal.stat().st_size, time.perf_counter()
    job = start(folder, rows)
    process = psutil.Process(job.pid)
    while process.status() != psutil.STATUS_ZOMBIE and not results.exists() and journal.stat().st_size <= size:
        time.sleep(0.01)
    seconds, used = time.perf_counter() - began, process.cpu_times()
    return seconds, used.user + used.system, finish(job, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the large job's rows")
    parser.add_argument("--baseline", type=int, default=10_000, help="the small job's rows")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny_checkpoint(folder / "model", num_hidden_layers=1)
        with (folder / "rows.jsonl").open("w") as file:
            file.writelines(f'{{"id": "row-{n}", "prompt": "{n}", "tag": {n % 7}}}\n' for n in range(options.rows))

        print(f"{'rows':>10}{'seconds':>10}{'µs a row':>10}{'processor s':>13}{'peak MB':>10}")
        for rows in sorted({options.baseline, options.rows // 10, options.rows}):
            used, summary = whole_run(folder, rows)
            seconds, peak = summary["seconds"], summary["peak_memory_bytes"] / 1e6
            print(f"{rows:>10,}{seconds:>10.1f}{1e6 * seconds / rows:>10.0f}{used:>13.1f}{peak:>10.0f}", flush=True)

        done = options.rows * 9 // 10
        seconds, used, resumed = resume(folder, options.rows, done)
        same = "the same" if resumed["results_sha256"] == summary["results_sha256"] else "OTHER"
        print(
            f"Resumed at row {done:,}: first new result after {seconds:.1f} s ({used:.1f} s of processor time), "
            f"{resumed['peak_memory_bytes'] / 1e6:.0f} MB at the peak, {same} bytes"
        )


if __name__ == "__main__":
    main()
