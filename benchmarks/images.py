"""Times captions and pages beside llama.cpp, OpenVINO and transformers, and prints the table of docs/performance.md.

    python -m benchmarks.peers.install && python -m benchmarks.peers.install images
    python -m benchmarks.images
    python -m benchmarks.images --workloads pages --precisions int8 --images 16

Each engine reads the same files, resizes them to the model's own resolution, and decodes a fixed number of tokens for
each, greedily, in one batch and without speculation. The time leaves out loading, and the peers get a warm-up.
transformers has no int8 on a CPU, and sits that out.
"""

import argparse
import json
import random
import sys
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops.host import usable_cores

from .compare import QUANTIZATIONS, positive, processor
from .contest import OURS, Speeds, race, table
from .peers.image_timing import ImageJob
from .peers.install import HOME, IMAGES_PYTHON, LLAMA_SOURCE, PYTHON
from .peers.peer import finished
from .peers.timing import Run
from .workload import MAIN, output_of
from .workloads import Workload

DOCUMENTS = Path(__file__).with_name("workloads") / "documents.jsonl"


def photograph(number: int) -> Image.Image:
    """A part of one of scikit-learn's two photographs."""
    left, top = (random.Random(number).randrange(most) for most in (128, 43))
    return Image.fromarray(load_sample_images().images[number % 2]).crop((left, top, left + 512, top + 384))


def page(number: int) -> Image.Image:
    """A page that text fills, so that no two of its tiles are equal."""
    rows = [json.loads(line) for line in DOCUMENTS.read_text("utf-8").splitlines()]
    lines = textwrap.wrap(" ".join(row.get("prompt") or row["messages"][-1]["content"] for row in rows), 90)
    image = Image.new("RGB", (1275, 1650), "white")
    text = "\n".join(lines[(45 * number + line) % len(lines)] for line in range(45))
    ImageDraw.Draw(image).multiline_text((100, 100), text, "black", font_size=24, spacing=8)
    return image


class Task(NamedTuple):
    model: str
    draw: Callable[[int], Image.Image]
    suffix: str
    instruction: str
    new_tokens: int


TASKS = {
    "captions": Task("HuggingFaceTB/SmolVLM-256M-Instruct", photograph, "jpg", "Describe this image.", 48),
    "pages": Task("ibm-granite/granite-docling-258M", page, "png", "Convert this page to docling.", 512),
}


def job_of(task: Task, checkpoint: Checkpoint, count: int, folder: Path) -> ImageJob:
    from transformers import AutoTokenizer

    files, warm_up, vision = (
        [folder / f"{n}.{task.suffix}" for n in range(count)],
        folder / "thin.png",
        checkpoint.vision,
    )
    for number, file in enumerate(files):
        task.draw(number).save(file)
    Image.effect_noise((512, 32), 50).convert("RGB").save(warm_up)
    tokens = sum(tile.tokens for file in files for tile in vision.cut(Image.open(file))[0])
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": task.instruction}]}
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    prompt = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    texts = (str(warm_up), task.instruction, prompt, vision.marker)
    return ImageJob(str(checkpoint.folder), [], list(map(str, files)), *texts, tokens, task.new_tokens, usable_cores())


def ours(name: str, job: ImageJob, precision: str) -> Run:
    """A whole job from the command line, which also writes the results and their report."""
    rows = Path(job.warm_up).with_name("rows.jsonl")
    rows.write_text("".join(json.dumps({"prompt": job.instruction, "image": file}) + "\n" for file in job.files))
    with tempfile.TemporaryDirectory() as output:
        overrides = [
            *(f"input.path='{rows}'", "input.image=image", f"output.dir='{output}'", "device=cpu"),
            *(f"model.path='{name}'", f"model.quantization={QUANTIZATIONS[precision]}", "speculation=none"),
            *(f"sampling.max_tokens={job.new_tokens}", "sampling.ignore_eos=true"),
        ]
        output_of([sys.executable, str(MAIN), *overrides])
        results = map(json.loads, Path(output, "results.jsonl").read_bytes().splitlines())
        seconds = json.loads(Path(output, "summary.json").read_bytes())["seconds"]
        return Run(seconds, [result["token_ids"] for result in results])


def peer(python: Path, module: str, job: ImageJob) -> Run:
    printed = finished([python, "-m", f"{__package__}.peers.{module}"], json.dumps(asdict(job))).stdout
    return Run(**json.loads(printed.splitlines()[-1]))


def converted(checkpoint: Checkpoint, name: str, command: list[object]) -> str:
    """What the command makes of the checkpoint, at the path that is added to its end."""
    target = HOME / "models" / checkpoint.fingerprint / name
    if not target.exists():
        print(f"Converting {checkpoint.name} to {name}", flush=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that half a model is never found
            finished([*command, Path(folder, name)])
            Path(folder, name).rename(target)
    return str(target)


def peers(checkpoint: Checkpoint, job: ImageJob, precision: str) -> dict[str, Callable[[], Run]]:
    gguf, weights = {"bfloat16": ("bf16", "fp16"), "int8": ("q8_0", "int8")}[precision]
    to_gguf = [PYTHON, LLAMA_SOURCE / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype", gguf]
    export = [IMAGES_PYTHON, "-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", checkpoint.folder]
    export += ["--task", "image-text-to-text", "--weight-format", weights]
    exported = [converted(checkpoint, f"openvino-{weights}", export)]
    files = [converted(checkpoint, f"{gguf}.gguf", [*to_gguf, "--outfile"])]
    files += [converted(checkpoint, f"mmproj-{gguf}.gguf", [*to_gguf, "--mmproj", "--outfile"])]
    engines = {
        "OpenVINO": partial(peer, IMAGES_PYTHON, "transformers_images", replace(job, model=exported)),
        "llama.cpp": partial(peer, PYTHON, "llamacpp_images", replace(job, model=files)),
    }
    if precision == "bfloat16":
        engines["transformers"] = partial(peer, IMAGES_PYTHON, "transformers_images", job)
    return engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--precisions", nargs="+", choices=["bfloat16", "int8"], default=["bfloat16", "int8"])
    parser.add_argument("--images", type=positive, default=4)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()
    results: dict[str, Speeds] = {}
    for name in options.workloads:
        task = TASKS[name]
        checkpoint = Checkpoint.open(task.model).with_vision(None)
        checkpoint.weight_files()  # downloads them
        with tempfile.TemporaryDirectory() as folder:
            job = job_of(task, checkpoint, options.images, Path(folder))
            workload = Workload(name, [[]] * options.images, task.new_tokens, options.images)
            for precision in options.precisions:
                title = f"`{name}`, {precision}"
                engines = {OURS: partial(ours, task.model, job, precision)} | peers(checkpoint, job, precision)
                speeds = race(title, workload, engines, options.rounds)
                results[title] = {it: [60 * speed / task.new_tokens for speed in each] for it, each in speeds.items()}
    print(f"\n{processor()}; threads: {usable_cores()}; images: {options.images}; rounds: {options.rounds}.\n")
    print(table("", results).replace(", tokens/s", "Images a minute"))


if __name__ == "__main__":
    main()
