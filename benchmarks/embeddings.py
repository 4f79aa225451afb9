"""Embeddings against sentence-transformers and its ONNX back end, all in float32, from texts to results.

    python -m benchmarks.peers.install embeddings
    python -m benchmarks.embeddings                 # the engines take turns on one model
    python -m benchmarks.embeddings --model all-mpnet
    python -m benchmarks.embeddings --agreement     # the largest difference on six models, or on --model

The peers sort the texts by length, so the more texts there are, the less they pad.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from paddlewheel import LLM
from paddlewheel.models.checkpoints.presets import preset
from paddlewheel.ops.host import usable_cores

from .contest import OURS, lead
from .peers.install import EMBEDDINGS_PYTHON

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "ibm-granite/granite-embedding-small-english-r2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
PEERS = {"sentence-transformers": "torch", "its ONNX back end": "onnx"}
TOLERANCE = 1e-4
_ROOT = Path(__file__).parents[1]
_ODD_TEXTS = ["", " Ça va  très bien. ", "水は冷たい。", "Река 😀\nΟΔΟΣ", "river " * 700]

Engine = Callable[[list[Any]], tuple[float, np.ndarray]]  # seconds, and a result for each text or pair


def mixed_texts(count: int, field: str) -> list[Any]:
    """Stretches of the workloads' prose, from a title to a page: half have under 30 words, and one in ten over 100."""
    rng, lines = random.Random(0), (_ROOT / "benchmarks/workloads/documents.jsonl").read_text("utf-8").splitlines()
    words = " ".join(json.loads(line)["messages"][0]["content"] for line in lines).split()

    def stretch(length: int) -> str:
        start = rng.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    texts = [stretch(min(2 + int(rng.lognormvariate(3.3, 1)), 400)) for _ in range(count)]
    return [(stretch(rng.randint(3, 12)), text) for text in texts] if field == "score" else texts


def ours(model: str, threads: int) -> tuple[Engine, str]:
    llm = LLM(model, device="cpu", threads=threads, dtype="float32")
    field = llm.checkpoint.pipeline.field

    def run(texts: list[Any]) -> tuple[float, np.ndarray]:
        began = perf_counter()
        rows = ({"query": text[0], "document": text[1]} if field == "score" else text for text in texts)
        lines = llm.generate(rows, overlong="truncate", prompt_name="")  # as the peers do
        results = np.array([line[field] for line in lines])
        return perf_counter() - began, results

    return run, field


@contextmanager
def peer(python: Path, *arguments: object) -> Iterator[Engine]:
    if not python.exists():
        raise SystemExit("The peers are missing. Run: python -m benchmarks.peers.install embeddings")
    command = [python, "-m", "benchmarks.peers.embedder", *map(str, arguments)]
    with subprocess.Popen(command, cwd=_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(texts: list[Any]) -> tuple[float, np.ndarray]:
            print(json.dumps(texts), file=process.stdin, flush=True)
            seconds, results = json.loads(process.stdout.readline() or sys.exit("A peer has failed, as it says above."))
            return seconds, np.array(results)

        yield run


def difference(name: str, found: np.ndarray, expected: np.ndarray) -> float:
    if not (largest := float(np.abs(found - expected).max())) <= TOLERANCE:
        raise SystemExit(f"{name} differs by {largest:.1e}, and the limit is {TOLERANCE:.0e}.")
    return largest


def agreement(models: Sequence[str], threads: int) -> None:
    """This needs no peers: the tests' own sentence-transformers serves."""
    for model in models:
        engine, field = ours(model, threads)
        texts = mixed_texts(24, field) + [
            (f"Is it {text}?", text + ".") if field == "score" else text for text in _ODD_TEXTS
        ]
        with peer(Path(sys.executable), model, "torch", threads, 1, field) as theirs:
            print(f"{model}: within {difference(model, engine(texts)[1], theirs(texts)[1]):.1e}", flush=True)


def race(model: str, count: int, rounds: int, threads: int, batch: int) -> None:
    with ExitStack() as processes:
        engine, field = ours(model, threads)
        engines = {OURS: engine}
        for name, backend in PEERS.items():
            engines[name] = processes.enter_context(peer(EMBEDDINGS_PYTHON, model, backend, threads, batch, field))
        texts, speeds, results = mixed_texts(count, field), {name: [] for name in engines}, {}
        for engine in engines.values():
            engine(texts[:16])
        for number in range(1, rounds + 1):
            for name, engine in engines.items():
                seconds, results[name] = engine(texts)
                speeds[name].append(count / seconds)
                apart = difference(name, results[name], results[OURS])
                print(f"round {number}: {name} {count / seconds:.1f} texts/s, within {apart:.1e} of ours", flush=True)
    print(f"\n| texts/s | {' | '.join(speeds)} | Over the faster peer |\n|---|" + "---:|" * (len(speeds) + 1))
    print(f"| {model} | {' | '.join(f'{median(each):.1f}' for each in speeds.values())} | {lead(speeds):.2f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agreement", action="store_true")
    parser.add_argument("--model", type=lambda name: (preset(name) or {"path": name})["path"])
    parser.add_argument("--texts", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--batch", type=int, default=32, help="the peers'; the default is theirs")
    options = parser.parse_args()
    if options.agreement:
        agreement([options.model] if options.model else MODELS, options.threads)
    else:
        race(options.model or MODELS[0], options.texts, options.rounds, options.threads, options.batch)


if __name__ == "__main__":
    main()
