"""How close the tune experiment comes to the best of a full grid, and whether memory stays flat over that grid.

    python -m benchmarks.tuning model=smollm2-135m input.path=prompts.jsonl input.sample=32 sampling.max_tokens=16

The arguments are overrides for every job, and several values for a searched setting replace the experiment's. The
poor config, the search and the grid have folders of their own, so none reuses another's time.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from omegaconf import OmegaConf

MAIN = Path(__file__).parent.parent / "main.py"
TUNE = OmegaConf.load(MAIN.parent / "conf/experiment/tune.yaml")
SPACE = dict(TUNE.hydra.sweeper.params)
POOR = {
    "defaults": ["config", {"override speculation": "none"}, "_self_"],
    "input": {"sample": TUNE.input.sample},
    "scheduler": {"max_batch_size": 1},
    "prefill": {"chunk_size": 4},
    "logging": {"level": "WARNING", "progress": False},
}


def sweep(folder: Path, name: str, *overrides: str) -> dict[tuple[str, ...], dict[str, str]]:
    """The lines of sweep.csv, by their values of the searched settings."""
    flags = ["-m", f"--config-dir={folder}", "--config-name=poor", f"output.dir={folder / name}"]
    subprocess.run([sys.executable, str(MAIN), *flags, *overrides], check=True)
    with (folder / name / "sweep.csv").open(encoding="utf-8-sig", newline="") as file:
        return {tuple(line.get(key, "") for key in SPACE): line for line in csv.DictReader(file)}


def seconds(line: dict[str, str]) -> float:
    return float(line["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--trials", type=int, default=TUNE.hydra.sweeper.n_trials)
    parser.add_argument("--folder", type=Path, help="keep the jobs here, and go on from those that it holds")
    options = parser.parse_args()
    given = dict(word.split("=", 1) for word in options.overrides)
    space = [f"{key}={given.pop(key, values)}" for key, values in SPACE.items()]
    job = [f"{key}={value}" for key, value in given.items()]
    with tempfile.TemporaryDirectory() as name:
        folder = options.folder or Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(POOR, folder / "poor.yaml")
        (poor,) = sweep(folder, "start", *job).values()
        trials = sweep(folder, "tune", "+experiment=tune", f"hydra.sweeper.n_trials={options.trials}", *space, *job)
        grid = sweep(folder, "grid", *space, *job)

    # The search's own time for its winner is the luckiest of several, so the grid's time for it counts.
    found, best = (min(lines, key=lambda settings: seconds(lines[settings])) for lines in (trials, grid))
    print(f"\nPoor config: {seconds(poor):.2f} s")
    print(f"Found by {len(trials)} jobs: {' '.join(found)}, {seconds(grid[found]):.2f} s in the grid")
    print(f"Best of {len(grid)} jobs: {' '.join(best)}, {seconds(grid[best]):.2f} s")
    print(f"The search's winner takes {seconds(grid[found]) / seconds(grid[best]) - 1:.1%} longer than the best")
    print(f"Result hashes: {len({line['results_sha256'] for line in (poor, *trials.values(), *grid.values())})}")
    print("Peak MB of the grid's jobs, in order:", *(f"{float(line['peak_memory_mb']):.0f}" for line in grid.values()))


if __name__ == "__main__":
    main()
