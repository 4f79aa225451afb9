"""Python cannot crash the native module: a wrong call raises, and the next right one works."""

import ctypes
import ctypes.util
import platform
import threading
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

from paddlewheel.ops import (
    NO_TOKEN,
    Attention,
    Batch,
    Capacity,
    Entropy,
    Gating,
    Recurrence,
    Routing,
    Sampler,
    ScanShape,
    ScanWeights,
    Span,
)
from paddlewheel.ops.batch import PICK
from paddlewheel.ops.check.case import BFLOAT16, FLOAT32, INT8, matrix, normal
from paddlewheel.ops.cpu import CpuBackend, instruction_sets

VOCABULARY, WIDTH, DIM, BLOCKS, POSITIONS = 70, 24, 12, 8, 48
EDGES = [-(2**31), -2, -1, 0, 1, 2, 15, 16, 17, 20, 21, 47, 48, 69, 70, 127, 128, 2**24, 2**24 + 1, 2**31 - 1]
WINDOW_BLOCKS, SLOTS, SHAPE = 3, 4, ScanShape(1, 5, 2, 5, 3)  # its scan takes rows of WIDTH
BEST, *OTHERS = instruction_sets()
STRANGE = [np.nan, np.inf, -np.inf, -1, -0.0, 1e-45, 1e-37, 1 - 2**-24, 2, 3e38]


class Scene:
    """A small model that uses every operation, and a batch that uses every field."""

    def __init__(self, isa):
        self.ops = ops = CpuBackend(isa=isa)
        self.kernels, self.device = ops._kernels, ops._device
        self.table = ops.load_linear(normal(0, VOCABULARY, WIDTH), BFLOAT16)
        self.qkv = ops.load_linear(matrix(1, 4 * DIM, WIDTH), INT8)
        self.router = ops.load_linear(matrix(2, 3, WIDTH), FLOAT32)
        self.experts = self.biased(10, 10, WIDTH)
        self.heads, self.sinks = ops.load_by_head(matrix(7, 2, 7, 5), INT8), ops.load_table(normal(8, 1, 2))
        self.delta, self.state = (
            ops.load_scan(SHAPE, ScanWeights(normal(9, 4, 20), np.ones((3, 2)))),
            ops.new_state(SLOTS, SHAPE),
        )
        self.latent = ops.new_cache(WINDOW_BLOCKS, 16, 1, 8, BFLOAT16, windowed=True, latent=True)
        self.rotary, self.bias = ops.load_table(normal(5, POSITIONS, DIM)), ops.load_table(normal(6, 2, 5))
        self.norm = ops.load_norm(np.ones(WIDTH), 1e-5, FLOAT32)
        self.cache = ops.new_cache(BLOCKS, 16, 1, DIM, BFLOAT16)
        self.store = ops.new_store(BLOCKS * 16, WIDTH, BFLOAT16)
        self.batch = Batch(Capacity(24, 3, 5, POSITIONS, 16, VOCABULARY))
        self.step, self.mirror = ops.capture(self.batch, self._forward), ops._batches[self.batch]
        self.fill()
        self.expected = self.run()

    def _forward(self):
        ops, batch = self.ops, self.batch
        x = ops.norm(ops.embed(self.table, batch), self.norm)
        ops.store(x, self.store, batch)
        x = ops.add(x, ops.gather(self.store, batch))
        x = ops.rotate_and_cache(ops.linear(x, self.qkv), self.cache, batch, self.rotary)
        x = ops.attend(x, self.cache, batch, Attention(0.3, window=9, bias=self.bias))
        crossed = ops.attend(x, self.cache, batch, Attention(0.3, causal=False, cross=True))
        scanned = ops.by_head(ops.scan(x, self.delta, self.state, batch), self.heads)
        queries = ops.rotate_and_cache(ops.columns([(scanned, 0, 14), (x, 3, 13)]), self.latent, batch)
        mixed = ops.attend(queries, self.latent, batch, Attention(0.3, window=5, cap=2, sinks=self.sinks))
        x = ops.add(x, ops.cap(ops.gate(ops.columns([(mixed, 0, 16), (x, 0, 8)]), x, "sigmoid"), 3))
        routes = ops.route(ops.linear(crossed, self.router), Routing(2))
        x = ops.zip_add(x, ops.experts(x, routes, self.experts), routes.ranks[1])
        return ops.linear(ops.select(x, batch), self.table)

    def fill(self):
        text, masks = list(range(20, 40)), np.full((2, 3), 0x77777777, np.int32)
        full = Sampler(0.9, 7, 0.9, 0.01, 1.2, 0.1, 0.1, 5, 3, (1, 2), 99, True, 4, Entropy.SAMPLING)
        first = Span(text, 0, 18, [3, 1], 2, full, masks, [3], 5)
        second = Span(text, 0, 3, [2], 2, Sampler(1.0, top_p=0.7, logprobs=True), None, [3, 1], 17)
        first.window_blocks, first.recurrence = [2, 1], Recurrence(0, 1, 17, 2, 16)
        second.window_blocks, second.recurrence = [0], Recurrence(0, 3, 3)
        first.gather_slots, second.gather_slots = [48] * 18, [32, 33, 34]
        self.batch.fill([])  # empties the heap, so that the lists are always in the same places
        self.batch.fill([first, second])

    def run(self):
        picks = self.ops.sample(self.step(), self.batch)
        assert ((picks.tokens >= NO_TOKEN) & (picks.tokens < VOCABULARY)).all()
        return picks.tokens.tolist(), picks.logprobs.tobytes()

    def assert_unharmed(self):
        self.fill()
        assert self.run() == self.expected and NO_TOKEN not in self.expected[0]

    def rows(self, count, width, dtype=np.float32):
        return self.ops.put(np.ones((count, width), dtype))

    def native(self, count, width):
        return self.rows(count, width).native

    def memory(self, size, offset=0):
        return self.kernels.Memory(np.zeros(size + offset, np.uint8)[offset:])

    def biased(self, *widths):
        weights = *matrix(3, 2, 3, 10, WIDTH), matrix(4, 3, WIDTH, 10)
        return self.ops.load_experts(*weights, BFLOAT16, [normal(0, 3, width) for width in widths], Gating(limit=1))

    def routes(self, count, experts):
        return self.ops.route(self.rows(count, experts), Routing(2))


@pytest.fixture(scope="module", params=[BEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in OTHERS)])
def scene(request):
    return Scene(request.param)


# The batch holds 21 tokens and 4 picks.
WRONG_VALUES = """
ops.linear(rows(2, WIDTH + 1), table)
ops.linear(rows(2, WIDTH, bfloat16), table)
ops.linear(rows(2, WIDTH), table, add_to=rows(1, VOCABULARY))
ops.linear(rows(2, WIDTH), table, add_to=rows(2, WIDTH))
ops.linear(rows(2, WIDTH), table._replace(bias=native(1, 3)))
ops.linear(rows(2, WIDTH), table._replace(matrix=experts.inward))
ops.gated(rows(2, WIDTH), table.matrix)
ops.gated(rows(2, WIDTH), experts.inward)
ops.load_gated(np.ones((4, 5)), np.ones((4, 6)), INT8)
ops.load_linear(np.ones((0, 5)), FLOAT32)
ops.norm(rows(2, WIDTH - 1), norm)
ops.norm(rows(2, 2 * WIDTH + 1), norm)
ops.add(rows(2, 5), rows(1, 5))
ops.add(rows(2, 500), rows(2, 5))
ops.gate(rows(1, 5), rows(2, 5), "silu")
ops.cap(rows(2, 5, bfloat16), 1)
ops.columns([(rows(2, 5), -1, 3)])
ops.columns([(rows(2, 5), 2, 6)])
ops.columns([(rows(2, 5), 0, 5), (rows(2, 5), 3, 2)])
ops.columns([(rows(2, 5), 0, 5), (rows(1, 5), 0, 5)])
ops.store(rows(21, WIDTH + 1), store, batch)
ops.store(rows(20, WIDTH), store, batch)
ops.store(rows(21, WIDTH), store, batch, BLOCKS * 16)
ops.store(rows(21, WIDTH), store, batch, -(2**31))
kernels.RowStore(memory(256), 2, WIDTH, False)
kernels.RowStore(memory(256), -1, WIDTH, False)
ops.by_head(rows(2, 11), heads)
ops.by_head(rows(2, 3 * WIDTH), experts.inward)
ops.scan(rows(21, WIDTH - 1), delta, state, batch)
ops.scan(rows(20, WIDTH), delta, state, batch)
ops.scan(rows(21, WIDTH), delta, ops.new_state(SLOTS - 1, SHAPE), batch)
ops.scan(rows(21, WIDTH), delta, ops.new_state(SLOTS, ScanShape(1, 5, 2, 5, 2)), batch)
ops.scan(rows(21, WIDTH), ops.load_scan(SHAPE, (np.ones((3, 20)), np.ones((3, 2)))), state, batch)
ops.scan(rows(21, WIDTH), ops.load_scan(SHAPE, (np.ones((4, 20)), np.ones((3, 1)))), state, batch)
ops.scan(rows(21, WIDTH), ops.load_scan(SHAPE, (np.ones((4, 20)), np.ones((2, 2)))), state, batch)
ops.scan(rows(21, WIDTH), delta, ops.new_state(SLOTS, ScanShape(1, 5, 2, 5, 3, "convolution")), batch)
ops.new_state(2, ScanShape(2, 4, 3, 4, 2))
ops.new_state(2, ScanShape(1, 4, 1, 4, 0))
ops.new_state(0, SHAPE)
ops.select(rows(20, WIDTH), batch)
ops.rotate_and_cache(rows(21, 4 * DIM + 1), cache, batch)
ops.rotate_and_cache(rows(21, 4 * DIM), cache, batch, native(POSITIONS, DIM + 2))
ops.rotate_and_cache(rows(21, 4 * DIM), cache, batch, native(17, DIM))
ops.rotate_and_cache(rows(21, 4 * DIM), cache, batch, head_norms=(norm, norm))
ops.rotate_and_cache(rows(21, 4 * DIM), ops.new_cache(3, 16, 1, DIM, FLOAT32), batch)
ops.rotate_and_cache(rows(21, 4 * DIM), ops.new_cache(2, 16, 1, DIM, FLOAT32, windowed=True), batch)
ops.rotate_and_cache(rows(21, DIM + 1), cache, batch, queries_only=True)
ops.rotate_and_cache(rows(21, 9), latent, batch)
ops.attend(rows(21, 8), latent, batch, Attention(1, causal=False, cross=True))
ops.attend(rows(21, 24), latent, batch, Attention(1, sinks=sinks))
ops.attend(rows(21, DIM - 1), cache, batch, Attention(1))
ops.attend(rows(22, DIM), cache, batch, Attention(1))
ops.attend(rows(21, DIM), ops.new_cache(BLOCKS, 32, 1, DIM, FLOAT32), batch, Attention(1))
ops.attend(rows(21, 3 * DIM), cache, batch, Attention(1, bias=bias))
ops.attend(rows(21, DIM), cache, batch, Attention(1, bias=native(1, 64)))
ops.route(rows(2, 3), Routing(4))
ops.route(rows(2, 3), Routing(0))
ops.route(rows(2, 3), Routing(1, correction=native(1, 2)))
ops.route(rows(2, 6), Routing(1, groups=0))
ops.route(rows(2, 6), Routing(1, groups=4))
ops.route(rows(2, 6), Routing(1, groups=2, top_groups=3))
ops.route(rows(2, 6), Routing(3, groups=3))
ops.experts(rows(2, WIDTH), routes(2, 3), biased(10, 10))
ops.experts(rows(2, WIDTH), routes(2, 3), biased(10, 9, WIDTH))
ops.experts(rows(2, WIDTH), routes(2, 3), biased(10, 10, 10))
ops.experts(rows(2, WIDTH), routes(2, 4), experts)
ops.experts(rows(2, WIDTH), routes(3, 3), experts)
ops.sample(rows(3, VOCABULARY), batch)
ops.new_cache(2**24, 2**24 + 1, 1, DIM, FLOAT32)
device.embed(table.matrix, mirror, 1, native(20, WIDTH))
device.columns([], native(2, 5))
device.columns([kernels.Columns(native(2, 500), 0, 500)], native(2, 5))
device.by_head(native(2, 10), heads, native(3, 5), native(2, 14))
device.by_head(native(2, 10), heads, native(4, 5), native(2, 13))
device.scan(native(21, WIDTH), delta, state, mirror, native(21, 9))
device.pack(table.matrix, 1, [np.ones((VOCABULARY, WIDTH), np.float32)])
device.pack(table.matrix, 0, [np.ones((VOCABULARY, WIDTH), np.int8)])
device.sample(native(4, VOCABULARY), mirror, np.empty((3, 44), np.int32), np.empty((3, 0), np.float32))
device.copy_blocks([kernels.Blocks(cache, 16)], [(0, 10**6)])
device.copy_blocks([kernels.Blocks(cache, 16)], [(-1, 0)])
kernels.Blocks(cache, 24)
device.replay((device.start_recording(), device.stop_recording())[1], mirror, batch.used[:3])
device.replay((device.start_recording(), device.stop_recording())[1], mirror, batch.used[:-1])
device.zip_add([], native(1, 8), np.int32([0]))
device.zip_add([native(0, 8)], native(1, 8), np.int32([0]))
device.zip_add([native(2, 8)], native(1, 8), np.int32([2]))
device.zip_add([native(2, 8)], native(1, 8), np.int32([0, 1]))
device.zip_add([native(2, 8), native(1, 8), native(2, 8)], native(1, 8), np.int32([3]))
device.zip_add([native(2, 8), native(2, 7)], native(1, 8), np.int32([0]))
device.zip_add([native(2, 8)], native(4, 8), routes(2, 3).native, 2)
native(4, 8).piece(3, 2)
native(4, 8).piece(-1, 2)
kernels.Rows(memory(511), kernels.Count.fixed(2), 64, False)
kernels.Rows(memory(512, offset=1), kernels.Count.fixed(2), 64, False)
kernels.Rows(memory(512), kernels.Count.fixed(2), -64, False)
kernels.Matrix(memory(kernels.Matrix.bytes(kernels.Format.int8, 5, 5, False)), kernels.Format.int8, 5, 5, False, 2)
kernels.Matrix(memory(4096), kernels.Format.float32, 2**24, 2**24, True, 2**24)
kernels.Cache(memory(4095), kernels.CacheFormat.float32, 2, 16, 1, 16, False, False)
kernels.Cache(memory(2047), kernels.CacheFormat.float32, 2, 16, 1, 16, False, True)
kernels.Cache(memory(4096), kernels.CacheFormat.float32, 2**24, 2**24, 2**24, 2**24, False, False)
kernels.Cache(memory(1279), kernels.CacheFormat.int8, 2, 16, 1, 16, False, False)
kernels.State(memory(2 * ops._scan_shape(SHAPE).slot_bytes - 1), 2, ops._scan_shape(SHAPE))
kernels.ScanShape(2**24, 2**24, 2**24, 2**24, 2**24, kernels.ScanRule.delta)
kernels.ScanShape(1, 2**22, 2**22, 1, 2**24, kernels.ScanRule.mamba)
kernels.Count.fixed(-1)
kernels.Count.fixed(2**20).times(2**20)
kernels.Batch(4, 1, 1, 24, 10)
kernels.Device(0)
"""
WRONG_TYPES = """
device.norm(None, norm, native(2, WIDTH))
device.norm(np.ones((2, WIDTH), np.float32), norm, native(2, WIDTH))
device.linear(native(2, WIDTH), cache, None, 1, False, False, native(2, WIDTH))
device.embed(table.matrix, None, 1, native(21, WIDTH))
device.route(native(2, 3), 1, True, 0, 1, None, False, 1, 1, None)
device.scan(native(21, WIDTH), delta, cache, mirror, native(21, 10))
device.scan(native(21, WIDTH), delta, state, None, native(21, 10))
device.columns([None], native(2, 5))
device.pack(table.matrix, 0, [None])
device.replay(None, mirror, batch.used)
device.replay((device.start_recording(), device.stop_recording())[1], mirror, batch.used.astype(np.int64))
device.sample(native(4, VOCABULARY), mirror, np.empty((4, 43), np.int32), np.empty((4, 0), np.float32))
device.sample(native(4, VOCABULARY), mirror, np.empty((4, 88), np.int32)[:, ::2], np.empty((4, 0), np.float32))
device.zip_add([None], native(1, 8), np.int32([0]))
device.zip_add([native(2, 8)], native(1, 8), np.int64([2**32]))
kernels.Memory(np.zeros(8, np.float32))
kernels.Memory(np.zeros(8, np.uint8)[::2])
kernels.Memory(np.frombuffer(bytes(8), np.uint8))
kernels.Matrix.bytes(7, 5, 5, False)
kernels.Count.fixed(2**32)
"""


@pytest.mark.parametrize(
    ("call", "error"),
    [(call, ValueError) for call in WRONG_VALUES.strip().splitlines()]
    + [(call, TypeError) for call in WRONG_TYPES.strip().splitlines()],
)
def test_a_wrong_call_raises(scene, call, error):
    scene.assert_unharmed()
    with pytest.raises(error):
        eval(call, globals(), {"bfloat16": ml_dtypes.bfloat16} | {name: getattr(scene, name) for name in dir(scene)})
    scene.assert_unharmed()


@pytest.mark.parametrize(
    ("section", "field", "values"),
    [
        ("counts", "tokens", [-1, 20, 25]),
        ("counts", "spans", [-1, 1, 4]),
        ("counts", "picks", [-1, 6]),
        ("counts", "heap", [-1, 0, 2**31 - 1]),
        ("tokens", "id", [-1, VOCABULARY, 2**31 - 1]),
        ("tokens", "position", [-1, POSITIONS]),
        ("tokens", "slot", [-1, BLOCKS * 16]),
        ("tokens", "window_slot", [-1, WINDOW_BLOCKS * 16]),
        ("tokens", "gather_slot", [-1, BLOCKS * 16]),
        ("spans", "first", [-1, 1]),
        ("spans", "start", [-1, 1, 18]),
        ("spans", "end", [0, 19, 2**31 - 1]),
        ("spans", "table", [-1, 2**31 - 1]),
        ("spans", "source_length", [-1, 0, 2**24]),
        ("spans", "source_table", [-1, 2**31 - 1]),
        ("spans", "window_table", [-1, 0, 2**31 - 1]),  # at 0 is the table of a larger cache
        ("spans", "state_from", [-1, SLOTS, 2**31 - 1]),
        ("spans", "state_to", [-1, SLOTS, 2**31 - 1]),
        ("spans", "state_end", [-1, 0, 19]),
        ("spans", "snapshot", [-1, SLOTS, 2**31 - 1]),
        ("spans", "snapshot_end", [-1, 0, 19]),
        ("picks", "row", [-1, 21]),
        ("picks", "history", [-1, 2**31 - 1]),
        ("picks", "history_length", [-1, 2**31 - 1]),
        ("picks", "held", [-1, 2**31 - 1]),
        ("picks", "held_length", [-1, 2**31 - 1]),
        ("picks", "mask", [2**31 - 1]),
        ("picks", "top_logprobs", [-1, 21]),
        ("heap", ..., [-1, BLOCKS, 2**31 - 1]),  # the first block of the first table
    ],
)
def test_an_index_out_of_range_in_the_batch_is_refused(scene, section, field, values):
    for value in values:
        getattr(scene.batch, section)[field][0] = value
        with pytest.raises(ValueError):
            scene.step()
        scene.assert_unharmed()


@pytest.mark.slow
def test_a_corrupted_batch_is_refused_or_runs_within_bounds(scene):
    random, batch, completed = np.random.default_rng(0), scene.batch, 0
    for _ in range(2000):
        scene.fill()
        sections = [getattr(batch, name)[: batch.count(name)] for name in ("tokens", "spans", "picks", "heap")]
        for _ in range(random.integers(1, 4)):
            words = [batch.counts, *sections][random.integers(5)].view(np.int32)
            at = random.integers(len(words))
            nearby = np.clip(int(words[at]) + random.integers(-3, 4), EDGES[0], EDGES[-1])
            words[at] = [random.choice(EDGES), nearby, random.integers(EDGES[0], EDGES[-1])][random.integers(3)]
        with suppress(ValueError):
            scene.run()
            completed += 1
    assert 200 < completed < 1800  # both outcomes were tried
    scene.assert_unharmed()


@pytest.mark.slow
def test_strange_sampling_settings_give_a_token_or_none_and_spare_the_other_rows(scene):
    random = np.random.default_rng(0)
    floats = [name for name in PICK.names if PICK[name] == np.float32]
    for _ in range(1000):
        scene.fill()
        row = random.integers(4)
        for name in random.choice(floats, 2):
            scene.batch.picks[name][row] = random.choice(STRANGE)
        scene.batch.picks[random.choice(["top_k", "given", "prompt_length", "entropy"])][row] = random.choice(EDGES)
        assert np.delete(scene.run()[0], row).tolist() == np.delete(scene.expected[0], row).tolist()
    scene.assert_unharmed()


@pytest.mark.parametrize("value", STRANGE)
def test_strange_router_logits_and_settings_still_give_each_token_its_rows(scene, value):
    logits = normal(0, 4, 3)
    logits[1], logits[2, 0] = value, value
    routing = Routing(3, floor=value, scale=value, correction=scene.ops.load_table(np.float32([[0, value, 0]])))
    routes, total = scene.ops.route(scene.ops.put(logits), routing), None
    for index in routes.ranks:
        total = scene.ops.zip_add(total, scene.rows(12, 5), index, 4)
    assert (scene.ops.get(total) == 3).all()


def test_a_latent_cache_takes_half_the_memory(scene):
    shape = (scene.kernels.CacheFormat.bfloat16, 3, 32, 1, 576)
    assert scene.kernels.Cache.bytes(*shape, True) == 3 * 32 * 576 * 2 == scene.kernels.Cache.bytes(*shape, False) / 2


def test_python_runs_while_a_step_does():
    ops, batch = CpuBackend(threads=1), Batch(Capacity(1, 1, 1, 16, 16, 1))
    x, weight = ops.put(np.ones((1, 4), np.float32)), ops.load_linear(np.ones((1, 4)), FLOAT32)
    total = ops.put(np.zeros((1, 1), np.float32))
    step = ops.capture(batch, lambda: [ops.linear(x, weight, add_to=total) for _ in range(4096)][-1])
    seen_midway = threading.Event()

    def keep_stepping():
        for _ in range(10_000):
            if not seen_midway.is_set():
                total.array[:] = 0
                step()

    (stepper := threading.Thread(target=keep_stepping)).start()
    while stepper.is_alive():
        if 0 < total.array[0, 0] < 4 * 4096:
            seen_midway.set()
    assert seen_midway.is_set()


def test_the_callers_rounding_and_denormals_neither_reach_the_kernels_nor_are_lost(scene):
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000
    tiny, three = np.float32(1e-38), np.float32(3)
    scene.fill()
    assert library.fesetround(toward_zero) == 0
    try:
        result = scene.run()
        with pytest.raises(ValueError):
            scene.ops.norm(scene.rows(1, 1), scene.norm)
        third, denormal = 1 / three, tiny / three
    finally:
        library.fesetround(0)
    assert result == scene.expected
    assert third < 1 / three and denormal.view(np.uint32) > 0
