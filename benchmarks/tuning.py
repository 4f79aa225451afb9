"""How close the tune experiment comes to the best of a full grid, and whether memory stays flat over that grid.

    python -m benchmarks.tuning model=smollm2-135m input.sample=32 sampling.max_tokens=16

The arguments are overrides for every job, and several values for a searched setting replace the experiment's. The
poor config, the search and the grid have folders of their own, so none reuses another's time. Without
input.path, the rows are 100 short sentences to complete.
"""

import argparse
import csv
import json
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
    "scheduler": {"max_batch_size": 1},
    "prefill": {"chunk_size": 4},
    "logging": {"level": "WARNING", "progress": False},
}
TOPICS = ("rivers", "bread", "trains", "chess", "winter", "bees", "maps", "glass", "jazz", "volcanoes")
OPENINGS = (
    *("The history of {} begins", "What I like about {} is", "A poem about {}:", "Few people know that {}"),
    *("Three facts about {}:", "My teacher said of {}:", "A book on {} should", "To understand {}, you"),
    *("In the future, {} will", "Children often ask why {}"),
)


def write_start(folder: Path) -> None:
    rows = folder / "rows.txt"
    rows.write_text("".join(f"{opening.format(topic)}\n" for topic in TOPICS for opening in OPENINGS))
    OmegaConf.save(POOR | {"input": {"path": str(rows), "sample": TUNE.input.sample}}, folder / "poor.yaml")


def run(folder: Path, *arguments: str) -> None:
    subprocess.run([sys.executable, str(MAIN), f"--config-dir={folder}", "--config-name=poor", *arguments], check=True)


def whole_input(folder: Path, line: dict[str, str], *overrides: str) -> float:
    out = folder / "whole" / line["folder"]
    run(folder, *settings(line), *overrides, "input.sample=null", f"output.dir={out}")
    return float(json.loads((out / "summary.json").read_text())["seconds"])


def sweep(folder: Path, name: str, *overrides: str) -> dict[str, dict[str, str]]:
    """The lines of sweep.csv, by folder, whose name is the same for the same settings."""
    run(folder, "-m", *overrides, f"output.dir={folder / name}")
    with (folder / name / "sweep.csv").open(encoding="utf-8-sig", newline="") as file:
        return {line["folder"]: line for line in csv.DictReader(file)}


def seconds(line: dict[str, str]) -> float:
    return float(line["seconds"])


def settings(line: dict[str, str]) -> list[str]:
    return [f"{key}={line[key]}" for key in SPACE if key in line]


def describe(line: dict[str, str]) -> str:
    return f"{' '.join(settings(line))}, {seconds(line):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--trials", type=int, default=TUNE.hydra.sweeper.n_trials)
    parser.add_argument("--folder", type=Path, help="keep the jobs here, and go on from those that it holds")
    options = parser.parse_args()
    given = dict(word.split("=", 1) for word in options.overrides)
    space = [f"{key}={given.pop(key, values)}" for key, values in SPACE.items()]
    held = [word for word in space if "," not in word]
    job = [f"{key}={value}" for key, value in given.items()]
    with tempfile.TemporaryDirectory() as name:
        folder = options.folder or Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        write_start(folder)
        (poor,) = sweep(folder, "start", *job).values()
        trials = sweep(folder, "tune", "+experiment=tune", f"hydra.sweeper.n_trials={options.trials}", *space, *job)
        grid = sweep(folder, "grid", *space, *job)
        # Each winner's own time is the luckiest of several, so both are timed again, on every row.
        found, best = (min(lines, key=lambda job: seconds(lines[job])) for lines in (trials, grid))
        again = {name: whole_input(folder, grid[name], *job, *held) for name in dict.fromkeys((found, best))}

    print(f"\nPoor config: {seconds(poor):.2f} s")
    print(f"Found by {len(trials)} jobs: {describe(grid[found])} in the grid")
    print(f"Best of {len(grid)} jobs: {describe(grid[best])}")
    print(f"Found against best, in the grid: {seconds(grid[found]) / seconds(grid[best]) - 1:+.1%}")
    print(f"On every row: {again[found]:.2f} s against {again[best]:.2f} s, {again[found] / again[best] - 1:+.1%}")
    print(f"Result hashes: {len({line['results_sha256'] for line in (poor, *trials.values(), *grid.values())})}")
    print("Peak MB of the grid's jobs, in order:", *(f"{float(line['peak_memory_mb']):.0f}" for line in grid.values()))


if __name__ == "__main__":
    main()
