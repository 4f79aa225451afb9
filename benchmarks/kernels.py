"""Times each CPU kernel against this machine's measured memory bandwidth and arithmetic peak.

    python benchmarks/kernels.py [--isa avx2] [--threads 2] [--only linear attend]

A kernel's share of the roofline is the least time that its bytes or its arithmetic need, over the time that it took.
Shapes are SmolLM2-360M's. Weights and caches come in enough copies to be read from memory, as in a real step.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from paddlewheel.models.tensors.ggml import TYPES, from_blocks
from paddlewheel.ops import (
    Attention,
    Batch,
    Capacity,
    Entropy,
    Precision,
    Recurrence,
    Routing,
    Sampler,
    ScanShape,
    ScanWeights,
    Span,
)
from paddlewheel.ops.check.quantized import Scheme
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.ops.cpu.memory import HostMemory
from paddlewheel.ops.matrix import Weight

WIDTH, INNER, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 960, 2560, 15, 5, 64, 49152
LARGE_GATE = 8192, 2048  # SmolLM2-1.7B's
PRECISIONS = {"bfloat16": Precision(), "int8": Precision(quantization="int8")}
ARITHMETICS = ("float32", *PRECISIONS)
WEIGHT_BYTES = {"bfloat16": 2, "int8": 1 + 4 / 256}
UNCACHED_BYTES = 300e6
RANDOM = np.random.default_rng(0)
_MOST_TURNS = 50

Spins = dict[str, Callable[[], float]]


class Work(NamedTuple):
    name: str
    run: Callable[[], object]
    bytes: float
    operations: float = 0
    arithmetic: str = "bfloat16"


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def best_seconds(run: Callable[[], object], budget: float) -> float:
    """The best of many short runs, since a shared machine only ever adds time."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(timed(run)[1])
    return min(times)


def spinners(backend: CpuBackend) -> Spins:
    """Each returns how much it did: bytes for `memory`, and operations for each precision."""
    kernels, device = backend._kernels, backend._device  # threads of their own would still spin beside the backend's
    array = HostMemory().allocate_huge(512 << 20)
    array[:] = 1
    spins = {name: lambda name=name: device.spin_arithmetic(kernels.Format[name], 1024) for name in ARITHMETICS}
    return spins | {"memory": lambda: device.spin_reading(kernels.Memory(array))}


def ceilings(spins: Spins) -> dict[str, float]:
    """The most that each does in a second."""
    return {name: spin() / best_seconds(spin, 0.7) for name, spin in spins.items()}


def against_the_roofline(work: Work, spins: Spins, budget: float) -> tuple[float, float]:
    """The median time and share. A shared machine's ceilings move by the second, so they are measured at every turn."""
    times, shares = [], []
    while len(times) < 5 or (sum(times) < budget and len(times) < _MOST_TURNS):
        (read, reading), (done, doing) = timed(spins["memory"]), timed(spins[work.arithmetic])
        times.append(timed(work.run)[1])
        shares.append(max(work.bytes / read * reading, work.operations / done * doing) / times[-1])
    return median(times), median(shares)


def normal(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def captured(backend: CpuBackend, spans: list[Span], forward: Callable[[Batch], object]) -> tuple[Callable, Batch]:
    tokens = sum(span.end - span.start for span in spans)
    batch = Batch(Capacity(tokens, len(spans), len(spans), max(span.end for span in spans), 16, VOCABULARY))
    step = backend.capture(batch, lambda: forward(batch))
    batch.fill(spans)
    return step, batch


def repeated(backend: CpuBackend, operation: Callable, weights: list) -> Callable:
    def forward(batch: Batch) -> None:
        for weight in weights:
            operation(weight)

    return captured(backend, [Span([0], 0, 1, [1])], forward)[0]


def linear(backend: CpuBackend) -> Iterator[Work]:
    for name, precision in PRECISIONS.items():
        for kind, inputs, outputs in (("gated", WIDTH, 2 * INNER), ("linear", INNER, WIDTH)):
            matrix, size = normal(outputs, inputs), inputs * outputs * WEIGHT_BYTES[name]
            load, parts = (backend.load_gated, 2) if kind == "gated" else (backend.load_linear, 1)
            weights = [load(*np.split(matrix, parts), precision) for _ in range(int(UNCACHED_BYTES / size))]
            for rows in (1, 2, 4, 6, 8, 16, 32, 512):
                x, used, operation = backend.put(normal(rows, inputs)), weights[: 4096 // rows], getattr(backend, kind)
                step = repeated(backend, lambda weight, x=x, operation=operation: operation(x, weight), used)
                operations = 2 * rows * inputs * outputs * len(used)
                yield Work(f"{kind} {name}, {rows} × {inputs} → {outputs}", step, size * len(used), operations, name)


def quantized(backend: CpuBackend) -> Iterator[Work]:
    """SmolLM2-1.7B's gated product in each encoding, and in our int8 to compare with."""
    inner, width = LARGE_GATE
    schemes = {
        "int4/32": Scheme("int4", 32, width, zeros=True),
        "int4/64": Scheme("int4", 64, width, zeros=True),
        "int8/128": Scheme("int8", 128, width, zeros=True),
        "fp4/32": Scheme("fp4", 32, width, ml_dtypes.bfloat16),
        "fp8/128": Scheme("fp8", 128, width, np.float32),
    }
    yield from large_gated(backend, "int8", normal(inner, width))
    for name, scheme in schemes.items():
        yield from large_gated(backend, name, scheme.matrix(0, inner))


def ggml(backend: CpuBackend) -> Iterator[Work]:
    """The same product in GGML's types. Random bytes under 64 make scales that are finite."""
    inner, width = LARGE_GATE
    for name in ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"):
        blocks = RANDOM.integers(64, size=(inner, width // TYPES[name].weights * TYPES[name].size), dtype=np.uint8)
        yield from large_gated(backend, name, from_blocks(name, blocks))


def large_gated(backend: CpuBackend, name: str, half: Weight) -> Iterator[Work]:
    (inner, width), before, weights = half.shape, backend.weight_bytes, []
    while backend.weight_bytes - before < UNCACHED_BYTES:
        weights.append(backend.load_gated(half, half, PRECISIONS["int8"]))
    size = (backend.weight_bytes - before) / len(weights)
    for rows in (1, 4, 8, 32, 512):
        x, used = backend.put(normal(rows, width)), weights[: 512 // rows]
        step = repeated(backend, lambda weight, x=x: backend.gated(x, weight), used)
        operations, arithmetic = 4 * rows * width * inner * len(used), "bfloat16" if "fp8" in name else "int8"
        yield Work(f"gated {name}, {rows} × {width} → {2 * inner}", step, size * len(used), operations, arithmetic)


def attend(backend: CpuBackend) -> Iterator[Work]:
    for sequences, new, length, layers in ((32, 1, 256, 24), (32, 1, 1024, 6), (1, 512, 1024, 4), (1, 512, 8192, 1)):
        yield attention(backend, sequences, new, length, layers)
    yield attention(backend, 32, 1, 880, 32, shared=800)
    yield attention(backend, 32, 3, 624, 32, shared=592)
    for cache in ("int8", "fp8"):
        yield attention(backend, 32, 1, 1024, 12, precision=Precision(cache=cache))


def attention(backend, sequences, new, length, layers, shared=0, precision=PRECISIONS["bfloat16"]) -> Work:
    """Of `layers` layers. The sequences have their first `shared` positions in the same blocks."""
    blocks, own = length // 16, (length - shared) // 16
    prefix, tails = np.split(1 + RANDOM.permutation(blocks + (sequences - 1) * own), [blocks - own])
    tables = [[*prefix.tolist(), *tail] for tail in tails.reshape(sequences, own).tolist()]
    caches = [backend.new_cache(1 + len(prefix) + len(tails), 16, KV_HEADS, HEAD_DIM, precision) for _ in range(layers)]
    positions = shared + sequences * (length - shared)
    keys = backend.put(normal(positions, 2 * KV_HEADS * HEAD_DIM))
    whole = [Span([0] * length, shared if number else 0, length, table) for number, table in enumerate(tables)]
    captured(backend, whole, lambda batch: [backend.rotate_and_cache(keys, cache, batch) for cache in caches])[0]()
    queries = backend.put(normal(sequences * new, HEADS * HEAD_DIM))
    spans = [Span([0] * length, length - new, length, table) for table in tables]
    step, _ = captured(backend, spans, lambda b: [backend.attend(queries, c, b, Attention(0.125)) for c in caches])
    pairs = layers * sequences * new * (length - (new - 1) / 2)
    size = layers * positions * 2 * KV_HEADS * precision.head_bytes(HEAD_DIM)
    kind = f", {shared} shared" if shared else f", {precision.cache}" if precision.cache else ""
    name, arithmetic = (
        f"attend, {sequences} × {new} tokens of {length}{kind}",
        "float32" if precision.cache else "bfloat16",
    )
    return Work(name, step, size, 4 * pairs * HEADS * HEAD_DIM, arithmetic)


def scan(backend: CpuBackend) -> Iterator[Work]:
    """The layers of Qwen3.5-0.8B, Granite-4.0-H-1B and LFM2-1.2B. A number of state is read and written once.

    For each token it takes four instructions under the delta rule, and three under Mamba's.
    """
    yield from _scan(backend, ScanShape(16, 128, 16, 128, 4), 4)
    yield from _scan(backend, ScanShape(1, 128, 48, 64, 4, "mamba"), 3)
    yield from _scan(backend, ScanShape(16, 0, 16, 128, 3, "convolution"), 0)


def _scan(backend: CpuBackend, shape: ScanShape, instructions: int) -> Iterator[Work]:
    layer = backend.load_scan(shape, ScanWeights.of(shape, normal(shape.channels, shape.taps), rate=1))
    each = instructions * shape.state_widths[0] + shape.taps * shape.channels
    for sequences, new, layers in ((1, 1, 128), (32, 1, 4), (32, 4, 4), (1, 512, 1)):
        x = backend.put(normal(sequences * new, shape.inputs))
        states = [backend.new_state(1 + sequences, shape) for _ in range(layers)]
        slots = range(1, 1 + sequences)
        spans = [Span([0] * new, 0, new, [1] * new, recurrence=Recurrence(0, slot, new)) for slot in slots]
        step, batch = captured(backend, spans, lambda b, x=x, ss=states: [backend.scan(x, layer, s, b) for s in ss])
        step()
        batch.spans["state_from"] = slots
        size = layers * sequences * (2 * shape.state_bytes + 4 * new * (shape.inputs + shape.outputs))
        name = f"scan, {shape.rule}, {sequences} × {new} tokens"
        yield Work(name, step, size, 2 * layers * sequences * new * each, "float32")


def experts(backend: CpuBackend) -> Iterator[Work]:
    """Granite MoE's layer: 8 of 32 experts. The bytes are those of the chosen experts alone."""
    width, inner, count, top = 1024, 512, 32, 8
    inward, outward = [normal(inner, width)] * count, [normal(width, inner)] * count
    layers = [backend.load_experts(inward, inward, outward, Precision()) for _ in range(8)]
    for rows in (1, 32, 512):
        x, logits = backend.put(normal(rows, width)), normal(rows, count)
        routes, used = backend.route(backend.put(logits), Routing(top)), layers[: 1024 // rows]
        step = repeated(backend, lambda weights, x=x, routes=routes: backend.experts(x, routes, weights), used)
        chosen, each = len(np.unique(np.argsort(-logits)[:, :top])), 3 * width * inner * len(used)
        yield Work(f"experts, {rows} tokens", step, 2 * chosen * each, 2 * rows * top * each)


def zip_add(backend: CpuBackend) -> Iterator[Work]:
    """The bytes are the rows read, and the accumulator's rows read and written."""
    width, count, total = 7168, 4788, 5800
    index = RANDOM.permutation(total)[:count]
    for dtype in (ml_dtypes.bfloat16, np.float32):
        rows = backend.put(normal(count, width).astype(dtype))
        for form, pieces in (("whole", None), ("in pieces of 380", 380)):
            sums = backend.zip_add(None, rows, index, total, pieces)
            size = count * width * (np.dtype(dtype).itemsize + 8)
            yield Work(f"zip_add {np.dtype(dtype)}, {form}", lambda s=sums, r=rows: backend.zip_add(s, r, index), size)


def norm(backend: CpuBackend) -> Iterator[Work]:
    x, weight = backend.put(normal(32768, WIDTH)), backend.load_norm(normal(WIDTH), 1e-5, Precision())
    yield Work("norm, 32768 rows", repeated(backend, lambda w: backend.norm(x, w), [weight]), 8 * 32768 * WIDTH)


def sample(backend: CpuBackend) -> Iterator[Work]:
    logits = backend.put(3 * normal(32, VOCABULARY))
    nucleus = Sampler(temperature=0.8, top_p=0.95, entropy=Entropy.SAMPLING)
    for name, sampler in (("greedy", Sampler()), ("top-p and entropy", nucleus)):
        step, batch = captured(backend, [Span([0], 0, 1, [1], 1, sampler)] * 32, lambda batch: None)
        step()
        yield Work(f"sample, 32 rows, {name}", lambda b=batch: backend.sample(logits, b), 4 * 32 * VOCABULARY)


def main() -> None:
    groups = {
        group.__name__: group for group in (linear, quantized, ggml, attend, scan, experts, zip_add, norm, sample)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each kernel")
    args = parser.parse_args()

    backend = CpuBackend(args.threads, args.isa)
    spins = spinners(backend)
    roof = ceilings(spins)
    print(f"{backend.info.isa}, {backend.threads} threads: {roof['memory'] / 1e9:.1f} GB/s", end="")
    print("".join(f", {name} {roof[name] / 1e9:.0f} Gop/s" for name in ARITHMETICS))
    print(f"{'kernel':40} {'ms':>8} {'GB/s':>6} {'Gop/s':>6}  roofline")
    for group in args.only:
        for work in groups[group](backend):
            seconds, share = against_the_roofline(work, spins, args.seconds)
            rates = f"{work.bytes / seconds / 1e9:6.1f} {work.operations / seconds / 1e9:6.0f}"
            print(f"{work.name:40} {1e3 * seconds:8.2f} {rates}  {share:8.0%}", flush=True)


if __name__ == "__main__":
    main()
