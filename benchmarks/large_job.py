"""Memory and time for each row as a job grows, and how long it takes to resume nine tenths of the way through.

    python -m benchmarks.large_job --rows 1000000

The model is tiny and the pool is fixed, so what grows is the job's own bookkeeping.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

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


def resume(folder: Path, rows: int, done: int) -> tuple[float, dict[str, Any]]:
    """Take a finished job back to `done` rows. Returns the seconds from the command's start to its first new result."""
    out = folder / str(rows)
    results, journal = out / "results.jsonl", out / "results.partial.jsonl"
    with results.open("rb") as source, journal.open("wb") as target:
        target.writelines(islice(source, done))
    results.unlink()
    size, began = journal.stat().st_size, time.perf_counter()
    job = start(folder, rows)
    while job.poll() is None and not results.exists() and journal.stat().st_size <= size:
        time.sleep(0.01)
    return time.perf_counter() - began, finish(job, out)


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

        print(f"{'rows':>10}{'seconds':>10}{'µs a row':>10}{'peak MB':>10}")
        for rows in (options.baseline, options.rows):
            summary = finish(start(folder, rows), folder / str(rows))
            seconds, peak = summary["seconds"], summary["peak_memory_bytes"] / 1e6
            print(f"{rows:>10,}{seconds:>10.1f}{1e6 * seconds / rows:>10.0f}{peak:>10.0f}", flush=True)

        done = options.rows * 9 // 10
        seconds, resumed = resume(folder, options.rows, done)
        same = "the same" if resumed["results_sha256"] == summary["results_sha256"] else "OTHER"
        peak = resumed["peak_memory_bytes"] / 1e6
        print(
            f"Resumed at row {done:,}: first new result after {seconds:.1f} s, {peak:.0f} MB at the peak, {same} bytes"
        )


if __name__ == "__main__":
    main()
