"""Times the operations that have one plain kernel, at real models' sizes. With `tiny`, the times mean nothing."""

import json
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.cuda_models import same_bits
from benchmarks.cuda_speed import RandomWeights, median_seconds
from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.layers.loader import Loader
from paddlewheel.models.vision.tile import Tile
from paddlewheel.ops import Batch, Capacity, Precision, Recurrence, Routing, Span
from paddlewheel.ops.check import quantized
from paddlewheel.ops.check.case import FLOAT32, matrix, normal, run_steps
from paddlewheel.ops.scan import ScanShape, ScanWeights
from tests.towers import tiny_vision_checkpoint

_WORDS, _BLOCK, _HALF = 16, 16, Precision()
_SCANS = {
    "Gated delta scan, Qwen3.5-27B's": ScanShape(16, 128, 48, 128, taps=4),
    "Mamba-2 scan, Nemotron 3 Nano's": ScanShape(8, 128, 64, 64, taps=4, rule="mamba"),
    "LFM2's convolution": ScanShape(32, 0, 32, 64, taps=3, rule="convolution"),
}
_FORMS = {"int4": quantized.INT4, "Q4_K": quantized.Q4_K, "Q6_K": quantized.Q6_K, "NVFP4": quantized.NVFP4}
_TOWER = {"hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096, "depth": 24}  # Qwen3-VL-2B's


class _Bench:
    def __init__(self, backend, memory, tiny):
        self.ops, self.tiny = backend, tiny
        self._median = partial(median_seconds, memory=memory, repeats=1 if tiny else 10)
        self.steps = [(1, 2)] if tiny else [(1, 1), (256, 1), (1, 2048)]  # sequences, and the tokens of each

    def report(self, label, run):
        print(f"{label}: {self._median(run) * 1e6:,.0f} µs", flush=True)

    def layer(self, label, width, operation, **span):
        """Time `operation(rows, batch)` in each kind of step, less the step that only makes its rows."""
        ops, table = self.ops, self.ops.load_linear(normal(0, _WORDS, width), FLOAT32)
        sequences, length = map(max, zip(*self.steps, strict=True))
        batch, times = Batch(Capacity(length, sequences, 1, length, _BLOCK, _WORDS)), []
        whole = ops.capture(batch, lambda: operation(ops.embed(table, batch), batch))
        empty = ops.capture(batch, lambda: ops.embed(table, batch))
        for count, tokens in self.steps:
            own = partial(Span, start=0, end=tokens, blocks=range(1, 2 + tokens // _BLOCK), **span)
            texts = np.random.default_rng(0).integers(_WORDS, size=(count, tokens)).tolist()
            batch.fill([own(text, recurrence=Recurrence(0, 1 + n, tokens)) for n, text in enumerate(texts)])
            times.append(f"{count} × {tokens} tokens {(self._median(whole) - self._median(empty)) * 1e6:,.0f}")
        print(f"{label}, µs: {'; '.join(times)}", flush=True)


def measure(backend, memory, tiny) -> bool:
    bench = _Bench(backend, memory, tiny)
    for timing in (_scans, _products, _adapted_experts, _copies, _candidates):
        timing(bench)
    return _tower(bench)


def _scans(bench):
    for label, shape in _SCANS.items():
        shape = replace(shape, key_heads=1, value_heads=1) if bench.tiny else shape
        ones, convolution = np.ones(shape.value_heads, np.float32), normal(0, shape.channels, shape.taps) / 2
        weights = ScanWeights.of(shape, convolution, normal(1, shape.channels), ones / 8, ones, ones)
        layer, state = bench.ops.load_scan(shape, weights), bench.ops.new_state(2 if bench.tiny else 257, shape)
        bench.layer(label, shape.inputs, lambda x, batch, own=(layer, state): bench.ops.scan(x, *own, batch))


def _products(bench):
    outputs, inputs = (16, 256) if bench.tiny else (4096, 14336)
    for label, scheme in {"bfloat16": None, **_FORMS}.items():
        weight = bench.ops.load_linear((scheme.matrix if scheme else matrix)(0, outputs, inputs), _HALF)
        bench.layer(f"{inputs} → {outputs}, {label}", inputs, lambda x, _, weight=weight: bench.ops.linear(x, weight))


def _adapted_experts(bench):
    ops, (experts, top, width, inner, rank) = bench.ops, (2, 2, 32, 16, 16) if bench.tiny else (128, 8, 2048, 768, 16)
    router = ops.load_linear(matrix(1, experts, width), FLOAT32)
    base = ops.load_by_expert([matrix(2, inner, width)] * experts, _HALF)
    lora = ops.load_low_rank(matrix(3, 1, experts, rank, width), matrix(4, 1, experts, inner, rank), [1], _HALF)

    def product(adapted, x, batch):
        routes = ops.route(ops.linear(x, router), Routing(top))
        rows = ops.by_expert(x, routes, base, False)
        return ops.adapt_by_expert(x, routes, lora, False, batch, False, 0, add_to=rows) if adapted else rows

    for adapted in (False, True):
        label = f"{top} of {experts} experts, {width} → {inner}{f', with LoRA of rank {rank}' * adapted}"
        bench.layer(label, width, partial(product, adapted), adapter=1)


def _copies(bench):
    ops, (layers, kv_heads, pairs, width) = bench.ops, (1, 1, 1, 16) if bench.tiny else (32, 8, 256, 4096)
    caches = [ops.new_cache(1 + 2 * pairs, _BLOCK, kv_heads, 128, _HALF) for _ in range(layers)]
    copy = ops.capture_copy(caches, _BLOCK, pairs)
    bench.report(
        f"Copying {pairs} blocks in {layers} layers", partial(copy, [(n, pairs + n) for n in range(1, pairs + 1)])
    )
    rows = normal(0, 2 if bench.tiny else 2048, width)
    store = ops.new_store(2 * _BLOCK + len(rows), width, _HALF)
    bench.report(f"Writing {len(rows)} rows of {width} from the host", partial(ops.write, store, _BLOCK, rows))
    bench.layer(f"Storing rows of {width}", width, lambda x, batch: ops.store(x, store, batch))


def _candidates(bench):
    ops, (sequences, vocabulary) = bench.ops, (1, 64) if bench.tiny else (256, 128256)
    table = ops.load_linear(normal(0, _WORDS, vocabulary), FLOAT32)
    batch = Batch(Capacity(sequences, sequences, sequences, _BLOCK, _BLOCK, vocabulary))
    step = ops.capture_queued(batch, lambda: ops.embed(table, batch))
    for count in (0, 16):
        batch.fill([Span([n % _WORDS], 0, 1, [1], picks=1, candidates=range(count)) for n in range(sequences)])
        bench.report(f"Picking for {sequences} rows of {vocabulary}, with {count} candidates", lambda: step()())


def _tower(bench) -> bool:
    ops, side = bench.ops, 1 if bench.tiny else 32  # an image's tokens
    with tempfile.TemporaryDirectory() as folder:
        file = tiny_vision_checkpoint(folder, "qwen3_vl") / "config.json"
        config = json.loads(file.read_text())
        config["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": []} if bench.tiny else _TOWER
        file.write_text(json.dumps(config))
        checkpoint = Checkpoint.open(folder).with_vision(max(side * side, 4))
        tower = checkpoint.architecture.load(Loader(RandomWeights(1024), ops, _HALF), 4096).tower
    tokens, pixels = side * side, 2 * config["vision_config"]["patch_size"] * side
    tower.allocate(1 + 2 * tokens)
    images = np.random.default_rng(0).integers(256, size=(2, pixels, pixels, 3), dtype=np.uint8)
    first, second = (Tile(bytes([number]), image, (side, side)) for number, image in enumerate(images))
    low, high = np.arange(1, 1 + 2 * tokens).reshape(2, -1)
    table = ops.load_linear(np.zeros((1, config["text_config"]["hidden_size"]), np.float32), FLOAT32)
    batch, results = Batch(Capacity(tokens, 1, 1, tokens, _BLOCK, 1, images=True)), []
    for tiles in ([(first, low)], [(second, low), (first, high)]):
        tower.encode(tiles)
        span = Span([0] * tokens, 0, tokens, [0] * tokens, gather_slots=tiles[-1][1].tolist())
        results += run_steps(ops, batch, lambda: tower.splice(ops.embed(table, batch), batch), [span])
    bench.report(f"A vision tower on {4 * tokens} patches", partial(tower.encode, [(first, low)]))
    return same_bits("An image alone and after another", *results) and bool(results[0].any())
