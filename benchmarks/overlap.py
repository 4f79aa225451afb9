"""How busy whole jobs keep an accelerator, and what Python costs for each sequence and step.

    python -m benchmarks.overlap

The device is a stand-in that only keeps time: a step of 512 sequences takes 10 ms, of which 4 are the same for any
step. All else is real, from reading and tokenizing the rows to the journal. The share counts from its first step to
its last. `benchmarks.masks` does the same for jobs with a regex or a schema.
"""

import argparse
import json
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from loguru import logger

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops import MAX_TOP_LOGPROBS, NO_TOKEN, Appetite, Batch, DeviceInfo, Pending, Picks
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.runner.cluster.launch import Launch
from paddlewheel.runner.engine.load import load_runner
from paddlewheel.runner.job.job import run_job
from paddlewheel.runner.job.outcome import Invocation
from paddlewheel.runner.settings.config import JobConfig, build
from paddlewheel.runner.settings.device import DeviceSettings
from paddlewheel.runner.speculation import SpeculationSettings
from paddlewheel.runner.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, FIXED_SECONDS, SECONDS_PER_TOKEN = 512, 0.004, 0.006 / 512
WORDS = "river mill wheel water stone grain flour village winter bridge market horse road lantern harvest".split()  # noqa: SIM905
PENALTIES = {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
JOBS = {  # sampling, speculation, overlap
    "greedy, no overlap": ({}, "none", False),
    "greedy": ({}, "none", True),
    "sampled with penalties": (PENALTIES, "none", True),
    "greedy, speculation=suffix": ({}, "suffix", True),
    "stop strings": ({"stop": ["\n\n\n\n", "The end."]}, "none", True),
}


class Clockwork(CpuBackend):
    """It picks words at random, so no draft is of use."""

    def __init__(self, words: list[int]) -> None:
        super().__init__(1)
        self.info = DeviceInfo("cpu", on_host=False, queues=True, batch_defaults=Appetite(SEQUENCES, 8 * SEQUENCES))
        self.steps: list[tuple[float, float]] = []  # start and end
        self.python: list[float] = []  # seconds from one full step of decoding to the next, less the wait
        self._waited = 0.0
        self._words, self._random, self._since = np.array(words, np.int32), np.random.default_rng(0), None

    def free_memory(self) -> int:
        return 12 << 30  # no page of the cache is ever touched

    def capture_copy(self, *arguments: object) -> Callable[[object], None]:
        return lambda pairs: None

    def pick(self, batch: Batch) -> np.ndarray:
        return self._random.choice(self._words, batch.count("picks"))

    def capture_queued(self, batch: Batch, forward: object) -> Callable[[], Pending]:
        def queue() -> Pending:
            batch.used.copy()  # as into page-locked memory
            count, seconds = batch.count("picks"), FIXED_SECONDS + SECONDS_PER_TOKEN * batch.count("tokens")
            start = max(perf_counter(), self.steps[-1][1] if self.steps else 0)
            self.steps.append((start, start + seconds))
            tokens = self.pick(batch)
            full = count == batch.count("tokens") == SEQUENCES
            if full and self._since:
                self.python.append(perf_counter() - self._since - self._waited)
            self._since, self._waited = perf_counter() if full else None, 0.0

            def pending() -> tuple[Picks, float]:
                arrived = perf_counter()
                while (now := perf_counter()) < start + seconds:  # as the CUDA driver waits
                    pass
                self._waited += now - arrived
                zeros, top = np.zeros(count, np.float32), np.full((count, MAX_TOP_LOGPROBS), NO_TOKEN)
                return Picks(tokens, zeros, zeros, zeros, top, top, top), seconds

            return pending

        return queue


def measure(source: Path, device: Clockwork, sampling: dict, method: str, overlap: bool) -> tuple[float, float, float]:
    sections = {"model": {"path": MODEL}, "input": {"path": str(source)}, "sampling": sampling}
    sections |= {"scheduler": {"overlap": overlap}, "logging": {"level": "ERROR", "progress": False}}
    config = build(JobConfig, sections | {"output": {}, "cache": {}, "prefill": {}})
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch.of(config, DeviceSettings(backend=device), SpeculationSettings(method), load_runner)
        summary = run_job(config, launch, Invocation(Path(folder))).summary
    steps = device.steps[1:]  # without the warm-up
    elapsed = steps[-1][1] - steps[0][0]
    busy = sum(end - start for start, end in steps) / elapsed
    return busy, 1e6 * median(device.python) / SEQUENCES, summary["generated_tokens"] / elapsed


def plain_words(tokenizer: Tokenizer) -> list[int]:
    """Tokens that are a space and small letters."""
    return [token for token in range(1000, 20_000) if re.fullmatch(" [a-z]+", tokenizer.decode([token]))]


def write_rows(folder: str, count: int) -> Path:
    source, chance = Path(folder, "rows.jsonl"), random.Random(0)
    rows = (
        {"prompt": " ".join(chance.choices(WORDS, k=96)), "max_tokens": chance.randint(128, 384)} for _ in range(count)
    )
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logger.remove()
    words = plain_words(Tokenizer(Checkpoint.open(MODEL)))
    with tempfile.TemporaryDirectory() as folder:
        source = write_rows(folder, arguments.rows)
        rounds = [
            [measure(source, Clockwork(words), *JOBS[name]) for name in arguments.jobs] for _ in range(arguments.rounds)
        ]
    print(f"{'medians':<28}{'busy':>8}{'µs per sequence':>18}{'tokens/s':>10}")
    for name, *figures in zip(arguments.jobs, *rounds, strict=True):
        busy, python, speed = map(median, zip(*figures, strict=True))
        print(f"{name:<28}{busy:>8.1%}{python:>18.2f}{speed:>10,.0f}")


if __name__ == "__main__":
    main()
