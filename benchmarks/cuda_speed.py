"""Times whole steps (fill, upload, graph, sample, download) of a random-weight Llama, against the GPU's ceilings."""

import math
import time
from collections import Counter
from statistics import median
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from benchmarks.cuda_models import Session, same_bits
from paddlewheel.models import families
from paddlewheel.models.config import Config
from paddlewheel.models.layers.loader import Loader
from paddlewheel.models.tensors.weights import Weights


class Workload(NamedTuple):
    name: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompt: int  # tokens; also the context when decoding
    chunks: tuple[int, ...]  # edges that reach every tile of the products, and both ways to attend
    batch: int
    repeats: int
    ceiling_side: int  # of the matrices that measure the ceilings

    @property
    def layer_weights(self) -> int:
        return self.layers * self.width * (2 * self.width + 2 * self.kv_width + 3 * self.hidden)

    @property
    def kv_width(self) -> int:
        return self.width // self.heads * self.kv_heads


_CHUNKS = (0, 1, 17, 64, 192, 511, 512, 513, 1024, 2044, 2047, 2048)
LLAMA_3_8B = Workload("Llama-3-8B's shape", 32, 4096, 14336, 32, 8, 128256, 2048, _CHUNKS, 32, 20, 8192)
TINY = Workload("A tiny shape (its times mean nothing)", 1, 32, 48, 2, 1, 64, 5, (0, 1, 5), 2, 1, 16)
_DATASHEET = {"H100 80GB HBM3": (3.35e12, 989e12), "H200": (4.8e12, 989e12)}  # bytes, and dense bfloat16 FLOP, a second


class RandomWeights(Weights):
    """Stands in for a checkpoint's tensors. Drawing eight billion values would take minutes, so a pool repeats."""

    def __init__(self, width):
        super().__init__("random weights", [], "")  # it holds no tensor, so experts are read one by one
        self._random, self._period = np.random.default_rng(0), 1_000_003
        self._pool = (self._random.standard_normal(self._period, np.float32) / width**0.5).astype(ml_dtypes.bfloat16)

    def read(self, name, *shape):
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        start, size = self._random.integers(self._period), math.prod(shape)
        if len(self._pool) < start + size:
            self._pool = np.tile(self._pool[: self._period], size // self._period + 2)
        return self._pool[start : start + size].reshape(shape)


def measure(backend, memory, work: Workload, precision) -> bool:
    bandwidth, peak = _ceilings(memory, work)
    print(
        f"Measured ceilings: copying {bandwidth / 1e9:,.0f} GB/s, torch's bfloat16 product {peak / 1e12:,.0f} TFLOP/s"
    )
    rated = datasheet(memory.gpu)
    label = f"{work.name}, {precision.quantization or precision.dtype}"
    model = load(backend, work, precision)
    session = Session(backend, model, sequences=1, length=work.prompt, tokens=work.prompt, picks=work.prompt)
    passed = same_bits(f"{label}, whole and in chunks", session.outputs([0, work.prompt]), session.outputs(work.chunks))

    session = Session(backend, model, work.batch, length=work.prompt + 1, tokens=work.prompt, picks=work.batch)
    for sequence in range(work.batch):
        session.step([session.span(sequence, 0, work.prompt)])
    weight_bytes = (work.layer_weights + work.vocabulary * work.width) * (1 if precision.quantization else 2)
    for batch in (1, work.batch):
        spans = [session.span(sequence, work.prompt, work.prompt + 1) for sequence in range(batch)]
        seconds = time_step(session, spans, memory, work, f"Decoding {batch} at position {work.prompt}")
        rate = (weight_bytes + batch * work.prompt * model.cache_groups.bytes_per_token) / seconds
        print(f"  {batch / seconds:,.0f} tokens/s, {rate / 1e9:,.0f} GB/s: {_shares(rate, bandwidth, rated[0])}")

    seconds = time_step(session, [session.span(0, 0, work.prompt)], memory, work, f"A prompt of {work.prompt}")
    skipped = work.width * (work.width + 3 * work.hidden)  # the last layer's tail runs for one token only
    operations = 2 * work.prompt * (work.layer_weights - skipped) + 2 * work.layers * work.prompt**2 * work.width
    rate = operations / seconds
    print(f"  {work.prompt / seconds:,.0f} tokens/s, {rate / 1e12:,.0f} TFLOP/s: {_shares(rate, peak, rated[1])}")
    return passed


def datasheet(gpu):
    return next((rates for name, rates in _DATASHEET.items() if gpu.name.endswith(name)), (None, None))


def load(backend, work, precision):
    config = {
        "model_type": "llama",
        "num_hidden_layers": work.layers,
        "hidden_size": work.width,
        "intermediate_size": work.hidden,
        "num_attention_heads": work.heads,
        "num_key_value_heads": work.kv_heads,
        "vocab_size": work.vocabulary,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }
    loader = Loader(RandomWeights(work.width), backend, precision, moe_subbatch_rows=1)
    return families.describe(Config(config, work.name)).load(loader, work.prompt + 1)


def time_step(session, spans, memory, work, label) -> float:
    """The median time. The split by operation comes from one more step, with a wait after each kernel."""
    seconds = median_seconds(lambda: session.step(spans), memory, work.repeats)
    session.backend.time_kernels(True)
    session.step(spans)
    split = Counter(session.backend.kernel_seconds())
    session.backend.time_kernels(False)
    shares = ", ".join(f"{name} {part / split.total():.0%}" for name, part in split.most_common(5))
    print(f"{label}: {seconds * 1e3:.2f} ms ({shares})")
    return seconds


def _ceilings(memory, work):
    side = work.ceiling_side
    square = torch.randn(side, side, device=memory.device).bfloat16()
    source = square.repeat(8, 1)  # far larger than L2
    target = torch.empty_like(source)

    def ten(operation):  # so that the wait at the end counts for little
        return median_seconds(lambda: [operation() for _ in range(10)], memory, work.repeats) / 10

    return 2 * source.nbytes / ten(lambda: target.copy_(source)), 2 * side**3 / ten(lambda: square @ square.T)


def median_seconds(run, memory, repeats) -> float:
    times = []
    for _ in range(1 + repeats):
        memory.synchronize()
        start = time.perf_counter()
        run()
        memory.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[1:])  # the first warms up


def _shares(rate, measured, rated) -> str:
    return f"{rate / measured:.0%} of the measured ceiling" + (
        f", {rate / rated:.0%} of the datasheet's" if rated else ""
    )
