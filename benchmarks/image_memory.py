"""Measures whether a job's memory grows with its images: the peak for a few, against that for many.

    python -m benchmarks.image_memory [--few 100] [--many 10000] [--model smolvlm-256m] [KEY=VALUE ...]

Every image differs. The default model is tiny and random, but takes tiles of 512 × 512 pixels, as real ones do. Each
job is a process of its own, whose summary gives its peak resident set.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import ImageDraw

from tests.towers import picture, tiny_vision_checkpoint

ALLOWED_BYTES = 200e6
_MAIN = Path(__file__).parents[1] / "main.py"
_TILE = {"longest_edge": 512}


def write_images(folder: Path, count: int) -> None:
    folder.mkdir()
    background = picture(32, 24).resize((640, 480))
    for number in range(count):
        ImageDraw.Draw(image := background.copy()).text((20, 20), str(number), font_size=60)
        image.save(folder / f"{number}.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--few", type=int, default=100)
    parser.add_argument("--many", type=int, default=10_000)
    parser.add_argument("--model", help="a preset, in place of the tiny one")
    parser.add_argument("overrides", nargs="*", help="for both jobs, such as model.image_tokens=64")
    args = parser.parse_args()

    peaks = []
    with TemporaryDirectory() as scratch:
        tower, processor = {"image_size": 512, "patch_size": 32}, {"size": _TILE, "max_image_size": _TILE}
        tiny = tiny_vision_checkpoint(Path(scratch, "model"), tower=tower, processor=processor)
        model = f"model={args.model}" if args.model else f"model.path={tiny}"
        write_images(images := Path(scratch, "images"), args.many)
        for count in (args.few, args.many):
            out = Path(scratch, str(count))
            job = [model, f"input.path={images}", f"input.limit={count}", f"output.dir={out}", "sampling.max_tokens=8"]
            subprocess.run([sys.executable, _MAIN, *job, "logging=quiet", *args.overrides], check=True)
            summary = json.loads((out / "summary.json").read_text())
            peaks.append(summary["peak_memory_bytes"])
            print(
                f"{summary['rows']:7,} images: {peaks[-1] / 1e6:6,.0f} MB, {summary['rows_per_second']:,.1f} a second"
            )
    growth = peaks[1] - peaks[0]
    print(f"Growth: {growth / 1e6:,.0f} MB, where {ALLOWED_BYTES / 1e6:,.0f} are allowed")
    sys.exit(growth > ALLOWED_BYTES)


if __name__ == "__main__":
    main()
