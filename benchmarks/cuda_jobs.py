"""Whole jobs through the runner, on random weights in published models' shapes.

Settings are the defaults, but for speculation: random weights soon repeat themselves, which would flatter it.
"""

import gc
import hashlib
import json
import random
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

from loguru import logger
from tokenizers import Tokenizer, models

from benchmarks.cuda_speed import RandomWeights, datasheet
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.layers.loader import Loader
from paddlewheel.ops.cuda.verdicts import with_proved
from paddlewheel.runner.settings.model import ModelSettings
from paddlewheel.runner.speculation import SpeculationSettings
from tests.runners import make_runner, request, run


class Job(NamedTuple):
    rows: int
    prompt: int  # tokens, beyond the shared ones
    answer: int
    shared: int = 0
    aim: int | None = None  # output tokens a second, on an H100


def _shape(kind, layers, width, hidden, heads, kv_heads, vocabulary, **more):
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    sizes = dict(zip(names.split(), (layers, width, hidden, heads, kv_heads, vocabulary), strict=True))
    usual = {"head_dim": 128, "max_position_embeddings": 8192, "tie_word_embeddings": False, "eos_token_id": 0}
    return {"model_type": kind, **sizes, **usual, **more}


def _experts(count, top, hidden):
    return {"num_experts": count, "num_experts_per_tok": top, "moe_intermediate_size": hidden, "norm_topk_prob": True}


_MODELS = {
    "Llama-3-8B": (
        _shape("llama", 32, 4096, 14336, 32, 8, 128256),
        [
            Job(2048, 128, 128, aim=17_000),
            Job(256, 2048, 128, aim=1_900),
            Job(256, 128, 2048, aim=9_000),
            Job(2048, 64, 64, shared=2048, aim=14_000),
            Job(1, 128, 512, aim=175),
        ],
    ),
    "Qwen3-0.6B": (
        _shape("qwen3", 28, 1024, 3072, 16, 8, 151936, tie_word_embeddings=True),
        [Job(4096, 128, 128, aim=50_000), Job(1, 128, 512)],
    ),
    "Qwen3-30B-A3B": (
        _shape("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, **_experts(128, 8, 768)),
        [Job(1024, 128, 128), Job(1, 128, 256)],
    ),
}
_TINY = {"head_dim": 64, "max_position_embeddings": 64}
_TINY_MODELS = {
    "A tiny Llama": (_shape("llama", 1, 64, 64, 1, 1, 64, **_TINY), [Job(2, 1, 2, shared=2, aim=1), Job(1, 1, 1)]),
    "A tiny mixture": (_shape("qwen3_moe", 1, 64, 64, 1, 1, 64, **_TINY, **_experts(2, 2, 16)), [Job(1, 1, 1)]),
}


def _each_model(backend, precision, tiny):
    """Each model that fits: its name, config, jobs and runners."""
    logger.disable("paddlewheel.runner.engine.runner")  # its line for each row's entropy
    for name, (config, jobs) in (_TINY_MODELS if tiny else _MODELS).items():
        gc.collect()  # the last model's weights
        if (needed := _weight_bytes(config, precision, rows=1 << 30)) > 0.9 * backend.free_memory():
            print(f"{name}'s shape: not run, since its weights take {needed >> 30} GiB")
            continue
        with tempfile.TemporaryDirectory() as folder, closing(Runners(backend, precision, config, Path(folder))) as new:
            yield name, config, jobs, new


def one_hash(backend, precision, tiny) -> bool:
    """On the first model that fits."""
    for _, config, _, runners in _each_model(backend, precision, tiny):
        return _one_hash(runners, backend.variants, config["vocab_size"], tiny, with_variants=False)
    return False


def measure(backend, precision, tiny) -> bool:
    passed = True
    for name, config, jobs, runners in _each_model(backend, precision, tiny):
        passed &= _time(backend, runners.new(), name, config, jobs, precision)
    return passed


def tune(backend, precision, tiny, record) -> bool:
    """Time the jobs with races. After each model whose hash holds, the winners so far are written to `record`."""
    passed, variants = True, backend.variants
    for name, config, jobs, runners in _each_model(backend, precision, tiny):
        passed &= _time(backend, runners.new(), name, config, jobs, precision)
        if not _one_hash(runners, variants, config["vocab_size"], tiny, with_variants=True):
            return False
        winners = {each.race: each.candidate for each in variants.findings if each.chosen}
        record.write_text(with_proved(backend.gpu, winners), "utf-8")
        print(f"{len(winners)} winners are in {record}, which can replace ops/cuda/proved.json")
    return passed


class Runners:
    """Runners that share one model, which has no file of weights."""

    def __init__(self, backend, precision, config, folder):
        (folder / "config.json").write_text(json.dumps(config))
        words = {f"w{token}": token for token in range(config["vocab_size"])}
        Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
        self._backend, self._folder, self._precision = backend, folder, precision
        defaults, checkpoint = ModelSettings(str(folder)), Checkpoint.open(folder)
        loader = Loader(RandomWeights(config["hidden_size"]), backend, precision, defaults.moe_subbatch_rows)
        self._model = checkpoint.architecture.load(loader, defaults.context_length(checkpoint))

    def close(self):
        del self._model

    def new(self, speculation=None, **settings):
        gc.collect()  # the last runner's cache
        settings |= {"dtype": self._precision.dtype, "quantization": self._precision.quantization}
        with patch("paddlewheel.runner.engine.load.load_model", new=lambda *arguments: self._model):
            return make_runner(self._folder, self._backend, speculation, **settings)


def _time(backend, runner, name, config, jobs, precision) -> bool:
    """Whether the driver still has a GiB, once the jobs have run."""
    bandwidth = datasheet(backend.gpu)[0]
    for job in jobs:
        draw = random.Random(str(job))
        shared, *own = (draw.choices(range(config["vocab_size"]), k=k) for k in [job.shared, *job.rows * [job.prompt]])
        rows = [request(n, shared + text, max_tokens=job.answer, ignore_eos=True) for n, text in enumerate(own)]
        steps, start = runner.statistics.steps, perf_counter()
        tokens = sum(len(result.token_ids) for result in run(runner, rows))
        seconds, steps = perf_counter() - start, runner.statistics.steps - steps
        label = f"{job.rows} rows of {job.prompt}/{job.answer}" + (f" after a shared {job.shared}" * bool(job.shared))
        line = f"{name}'s shape, {label}: {tokens / seconds:,.0f} output tokens/s in {steps} steps"
        if job.aim:
            line += f", {tokens / seconds / job.aim:.0%} of the aim"
        if bandwidth:
            cached = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
            read = steps * _weight_bytes(config, precision, tokens / steps)
            read += tokens * cached * (job.prompt + job.answer / 2)
            line += f"; reading weights and cache at the datasheet's rate would allow {tokens * bandwidth / read:,.0f}"
        print(line, flush=True)
    enough = (free := backend.free_memory()) >= 1 << 30
    print(f"{name}'s shape leaves {free >> 20:,} MiB free{'' if enough else ': FAILED, that is under a GiB'}")
    return enough


def _weight_bytes(config, precision, rows):
    """That a step of so many rows reads, if they choose their experts evenly."""
    width, heads = config["hidden_size"], config["num_attention_heads"] + config["num_key_value_heads"]
    hidden = config["intermediate_size"]
    if experts := config.get("num_experts"):
        unused = (1 - config["num_experts_per_tok"] / experts) ** rows
        hidden = experts * (1 - unused) * config["moe_intermediate_size"]
    layer = width * (2 * heads * config["head_dim"] + 3 * hidden)
    weights = config["num_hidden_layers"] * layer + width * config["vocab_size"]
    return int(weights) * (1 if precision.quantization else 2)


def _one_hash(runners, variants, vocabulary, tiny, with_variants) -> bool:
    draw, (count, shared, most, answer) = random.Random(0), (2, 2, 3, 2) if tiny else (32, 700, 600, 24)
    prefix, rows = draw.choices(range(vocabulary), k=shared), []
    for n in range(count):
        prompt = prefix * (n % 3 == 0) + draw.choices(range(vocabulary), k=draw.randint(1, most))
        rows.append(request(n, prompt, max_tokens=answer, ignore_eos=True, temperature=n % 2 * 0.8, logprobs=True))
    ways = {
        "defaults": (None, {}),
        "default kernels, no overlap": ({}, {"overlap": False}),
        "small steps" + ", each operation's last candidate" * with_variants: (
            dict(variants.offered.keys()) if with_variants else None,
            {"max_batch_size": 5, "chunk_size": 200},
        ),
        "one row at a time, speculating": (None, {"max_batch_size": 1, "speculation": SpeculationSettings("suffix")}),
    }
    hashes = set()
    for label, (forced, settings) in ways.items():
        with nullcontext() if forced is None else variants.forcing(forced):
            results = run(runners.new(entropy=True, **settings), rows)
        answers = [(each.token_ids, each.logprobs, each.mean_entropy) for each in results]
        hashes.add(digest := hashlib.sha256(repr(answers).encode()).hexdigest()[:12])
        print(f"  {digest}: {label}")
        if "nan" in repr(answers) or any(len(each.token_ids) != answer for each in results):
            hashes.add("incomplete")
    print("All give one hash" if len(hashes) == 1 else "FAILED: the results differ, or are incomplete")
    return len(hashes) == 1
