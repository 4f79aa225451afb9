"""How busy a job with a regex or a schema on every row keeps an accelerator, and how many cores 90% needs.

    python -m benchmarks.masks

The device is the stand-in of `benchmarks.overlap`. Masks are made on 1, 2, 4 and so on threads, up to all cores.
"Full steps" leaves out the job's start and end, where too few sequences run for two batches to take turns.
The last line of each job is an estimate from its run on one thread: it divides each step's masks by the cores.
The host is at most one step ahead, so its quick steps do not make up for its slow ones.
"""

import argparse
import json
import tempfile
from itertools import pairwise
from time import perf_counter
from unittest.mock import patch

import numpy as np
from loguru import logger

from benchmarks import overlap
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.ops.host import usable_cores
from paddlewheel.runner.text.grammar_state import MaskThreads
from paddlewheel.runner.text.tokenizer import Tokenizer

_FIELDS = {"name": {"type": "string"}, "price": {"type": "integer"}, "in_stock": {"type": "boolean"}}
SCHEMA = {"type": "array", "items": {"type": "object", "properties": _FIELDS, "required": list(_FIELDS)}}
JOBS = {  # sampling, and the answer, in which each ~ is a random word
    "a regex": ({"regex": "[a-z ]*"}, "~" * 400),
    "a schema": ({"json_schema": json.dumps(SCHEMA)}, "[" + '{"name": "~~~~~~", "price": 25, "in_stock": true}, ' * 20),
}
_ANY_WORD, _AIM = -1, 0.9
_STEP_SECONDS = overlap.FIXED_SECONDS + overlap.SEQUENCES * overlap.SECONDS_PER_TOKEN


class Scripted(overlap.Clockwork):
    """It writes one answer to every row, and notes when each full step of decoding was queued."""

    def __init__(self, words, script):
        super().__init__(words)
        self._script, self.mask_seconds = np.array(script, np.int32), 0.0
        self.queued = []  # for each step: whether it is full, and the seconds that the host had spent, and on masks
        self._all_waited = 0.0

    def pick(self, batch):
        picks = batch.picks[: batch.count("picks")]
        self._all_waited += self._waited
        full = len(picks) == batch.count("tokens") == overlap.SEQUENCES
        self.queued.append((full, perf_counter() - self._all_waited, self.mask_seconds))
        tokens = self._script[batch.tokens["position"][picks["row"]] + 1 - picks["prompt_length"]]
        return np.where(tokens == _ANY_WORD, super().pick(batch), tokens)


def measure(source, device, sampling, threads):
    """The busy share of the whole job and of its full steps, and each such step's seconds of Python and of masks."""
    fill = MaskThreads.fill

    def timed(*arguments):
        start = perf_counter()
        fill(*arguments)
        device.mask_seconds += perf_counter() - start

    with (
        patch("paddlewheel.runner.text.grammar.usable_cores", lambda: threads),
        patch.object(MaskThreads, "fill", timed),
    ):
        busy = overlap.measure(source, device, sampling, "none", True)[0]
    pairs = zip(pairwise(device.queued), pairwise(device.steps), strict=True)
    full = [(b[1] - a[1], b[2] - a[2], second[0] - first[0]) for (a, b), (first, second) in pairs if a[0] and b[0]]
    host, masks, period = np.transpose(full)
    return busy, _STEP_SECONDS / period.mean(), host - masks, masks


def cores_needed(python, masks):
    """In words, from each full step's seconds on one thread."""
    shares = {n: _STEP_SECONDS / np.maximum(python + masks / n, _STEP_SECONDS).mean() for n in range(1, 65)}
    return next((str(n) for n, share in shares.items() if share >= _AIM), f"over 64, which give {shares[64]:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rows", type=int, default=8192)
    arguments, cores = parser.parse_args(), usable_cores()
    logger.remove()
    tokenizer = Tokenizer(Checkpoint.open(overlap.MODEL))
    words = overlap.plain_words(tokenizer)
    print(f"{'':<10}{'threads':>8}{'busy':>8}{'in full steps':>15}{'µs per sequence: Python':>25}{'masks':>8}")
    with tempfile.TemporaryDirectory() as folder:
        source = overlap.write_rows(folder, arguments.rows)
        for name in arguments.jobs:
            sampling, answer = JOBS[name]
            script = [token for part in answer.split("~") for token in [*tokenizer.encode(part), _ANY_WORD]]
            for threads in [*(1 << bits for bits in range((cores - 1).bit_length())), cores]:
                busy, in_full, python, masks = measure(source, Scripted(words, script), sampling, threads)
                own, shared = (1e6 * seconds.mean() / overlap.SEQUENCES for seconds in (python, masks))
                print(f"{name:<10}{threads:>8}{busy:>8.1%}{in_full:>15.1%}{own:>25.1f}{shared:>8.1f}", flush=True)
                if threads == 1:
                    needed = cores_needed(python, masks)
            print(f"{name}: cores for {_AIM:.0%} in full steps: {needed}")


if __name__ == "__main__":
    main()
