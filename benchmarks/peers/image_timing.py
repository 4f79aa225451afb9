"""Times one job on images inside the peers' environment, as timing.py does one on text."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from time import perf_counter

from .timing import Run, Tokens

# So many new tokens for each of these files, in one batch: greedy, past end tokens. Also gives the images' positions.
Describe = Callable[[list[str], int], tuple[Tokens, int]]


@dataclass(frozen=True)
class ImageJob:
    checkpoint: str  # its folder, with the processor's files
    model: list[str]  # the engine's own files, if it converts them
    files: list[str]
    warm_up: str  # a small image that the job does not have
    instruction: str
    prompt: str  # the chat template's text for it, with `marker` for the image
    marker: str
    image_tokens: int  # of all the files, at the resolution that every engine must use
    new_tokens: int
    threads: int


def time_images(load: Callable[[ImageJob], Describe]) -> None:
    job = ImageJob(**json.load(sys.stdin))
    describe = load(job)
    describe([job.warm_up], 2)
    began = perf_counter()
    answers, image_tokens = describe(job.files, job.new_tokens)
    seconds = perf_counter() - began
    if image_tokens != job.image_tokens:
        sys.exit(f"The images took {image_tokens} tokens, and not {job.image_tokens}: the resolution differs.")
    print(json.dumps(asdict(Run(seconds, answers))))
