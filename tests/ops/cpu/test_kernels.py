"""Every build that this processor can run, and those for AMX and AVX-512 BF16 in emulation where it cannot."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import gguf
import numpy as np
import pytest

from paddlewheel.models.tensors.ggml import TYPES, from_blocks
from paddlewheel.ops import Attention, Batch, Capacity, Precision, Routing, Sampler, Span
from paddlewheel.ops.check import cases
from paddlewheel.ops.check.case import BFLOAT16, FLOAT32, INT8, expect_same, matrix, normal
from paddlewheel.ops.check.quantized import BLOCK_SCHEMES, GPTQ, INT4, NVFP4, Q4_K, Q6_K, SCHEMES, Scheme
from paddlewheel.ops.cpu import instruction_sets
from paddlewheel.ops.matrix import Matrix, levels, scaled
from paddlewheel.ops.portable import PortableBackend
from tests.models.formats.test_ggml import random_blocks
from tests.ops.cpu.emulation import backend_on

EMULATED = [isa for isa in ("amx", "avx512_bf16") if isa not in instruction_sets()]
each_format = pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16, INT8], ids=["float32", "bfloat16", "int8"])
BEST, *OTHERS = instruction_sets() + EMULATED
BUILDS = [BEST, *(pytest.param(isa, marks=pytest.mark.slow) for isa in OTHERS)]
CASES = [pytest.param(case, marks=pytest.mark.slow) if "every GPU tile" in case.detail else case for case in cases()]


@pytest.fixture(scope="module", params=BUILDS, ids=lambda isa: "emulated " * (isa in EMULATED) + isa)
def open_backend(request):
    """Takes a number of threads."""
    return partial(backend_on, request.param)


@pytest.fixture(scope="module")
def backend(open_backend):
    return open_backend(2)


@pytest.fixture(scope="module")
def twin():
    return PortableBackend(threads=1)


def product(backend, x, weight, precision):
    return backend.get(backend.linear(backend.put(x), backend.load_linear(weight, precision)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_kernel_matches_its_portable_twin_and_keeps_the_promise(case, backend, twin):
    if backend.name == "cpu/amx" and "amx" in EMULATED and "every GPU tile" in case.detail:
        pytest.skip("too large for the model of AMX")
    case.check(backend, twin)


def layer_and_picks(backend, precision):
    """Attention, experts and sampling, on a prompt and then a decode. Every kernel has enough work to share out."""
    width, vocabulary = 192, 301
    table = backend.load_linear(normal(0, vocabulary, width), precision)
    norm = backend.load_norm(1 + normal(1, width) / 4, 1e-5, precision)
    qkv = backend.load_linear(matrix(2, width + 4 * 48, width), precision)
    router = backend.load_linear(matrix(3, 4, width), FLOAT32)
    experts = backend.load_experts(*matrix(4, 2, 4, 40, width), matrix(5, 4, width, 40), precision)
    cache = backend.new_cache(11, 16, 2, 48, precision)
    batch = Batch(Capacity(140, 2, 12, 144, 16, vocabulary))

    def forward():
        x = backend.norm(backend.embed(table, batch), norm)
        queries = backend.rotate_and_cache(backend.linear(x, qkv), cache, batch)
        x = backend.attend(queries, cache, batch, Attention(0.15))
        routes = backend.route(backend.linear(x, router), Routing(2))
        rows = backend.experts(x, routes, experts)
        for index in routes.ranks:
            x = backend.zip_add(x, rows, index)
        return backend.linear(backend.select(x, batch), table)

    step, results = backend.capture(batch, forward), []
    sampler, text = Sampler(temperature=3, top_p=0.9, key=5, logprobs=True), list(range(132))
    for start, end in ((0, 131), (131, 132)):
        long = Span(text, start, end, range(1, 10), min(end - start, 9), sampler)
        batch.fill([long, Span(text[::-1], 0, 3, [10], 3, sampler)])
        logits = step()
        results += [backend.get(logits), *backend.sample(logits, batch)[:2]]
    assert all(np.isfinite(result).all() for result in results)
    return [result.tobytes() for result in results]


@pytest.mark.slow
@each_format
def test_the_number_of_threads_changes_no_bit(open_backend, precision):
    alone = layer_and_picks(open_backend(1), precision)
    for threads in (2, 3, 64):
        backend = open_backend(threads)
        assert backend.threads == threads
        assert layer_and_picks(backend, precision) == alone


@pytest.mark.parametrize(
    ("precision", "scheme"),
    [(FLOAT32, None), (BFLOAT16, None), (INT8, None), (BFLOAT16, Scheme("int4", 64, 150, zeros=True))],
    ids=["float32", "bfloat16", "int8", "int4"],
)
def test_a_few_rows_that_read_the_panels_in_streams_get_the_bits_of_many(open_backend, precision, scheme):
    """With every width of panel, there are several to a stream and some left over."""
    backend, x = open_backend(1), normal(0, 30, 150)
    linear = backend.load_linear(scheme.matrix(1, 345) if scheme else matrix(1, 345, 150), precision)
    many, *few = (backend.get(backend.linear(backend.put(x[:rows]), linear)) for rows in (30, *range(1, 14)))
    for result in few:
        expect_same(result, many[: len(result)])


def test_an_outlier_costs_int8_nothing_outside_its_own_row_and_run(backend):
    x, weight = normal(0, 5, 600), matrix(1, 40, 600)
    weight[:, :256] = 0  # silences the outliers' run, whose other inputs they do drown
    loud = x.copy()
    loud[:3, 7], loud[1, 8] = (3e4, -1e7, 2e30), -1e7
    expect_same(product(backend, loud, weight, INT8), product(backend, x, weight, INT8))


def test_int8_stays_within_its_rounding_next_to_large_outliers(backend):
    x, weight = normal(0, 9, 192), matrix(1, 40, 192)
    x[:, [5, 70, 71]] *= 3000
    error = np.abs(product(backend, x, weight, INT8) - x.astype(float) @ weight.T)
    assert (error.max(axis=1) < 0.03 * np.abs(x).max(axis=1) * np.abs(weight).max()).all()


@each_format
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000], ids=hex)
def test_a_nan_or_an_infinity_reaches_its_own_outputs_and_no_others(backend, precision, bits):
    x, weight = normal(0, 8, 131), matrix(1, 19, 131)
    clean, touched = product(backend, x, weight, precision), np.zeros((8, 19), bool)
    x.view(np.uint32)[[2, 7], [0, 130]] = weight.view(np.uint32)[11, 77] = bits
    touched[[2, 7]] = touched[:, 11] = True
    result = product(backend, x, weight, precision)
    np.testing.assert_array_equal(~np.isfinite(result), touched)
    expect_same(result[~touched], clean[~touched])
    gated = backend.get(backend.gated(backend.put(x), backend.load_gated(weight, weight, precision)))
    np.testing.assert_array_equal(~np.isfinite(gated), touched)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "limit"), [(FLOAT32, 1e-4), (BFLOAT16, 3e-2)], ids=["float32", "bfloat16"])
def test_attention_over_8000_positions_is_right_and_the_same_in_any_chunk(backend, precision, limit):
    length, dim = 8000, 16
    qkv = normal(0, length, 4, dim)  # two query heads, a key and a value
    table, cache = backend.load_linear(qkv.reshape(length, -1), FLOAT32), backend.new_cache(501, 16, 1, dim, precision)
    batch = Batch(Capacity(length, 1, 1, length, 16, length))
    blocks = (1 + np.random.default_rng(0).permutation(500)).tolist()

    def write():
        return backend.rotate_and_cache(backend.embed(table, batch), cache, batch)

    def run(step, start):
        batch.fill([Span(range(length), start, length, blocks)])
        return backend.get(step())

    run(backend.capture(batch, write), 0)
    step = backend.capture(batch, lambda: backend.attend(write(), cache, batch, Attention(0.5)))
    chunk = run(step, length - 37)
    expect_same(run(step, length - 1), chunk[-1:])
    for position, row in enumerate(chunk, length - 37):
        weights = np.exp(0.5 * qkv[position, :2].astype(float) @ qkv[: position + 1, 2].T)
        expected = weights @ qkv[: position + 1, 3] / weights.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(row, expected.ravel(), atol=limit * np.abs(expected).max())


each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)
each_dtype = pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16], ids=["float32", "bfloat16"])


@pytest.mark.slow
@each_scheme
@each_dtype
def test_a_long_row_times_codes_has_the_same_bits_in_any_tile_and_thread(open_backend, scheme, precision):
    weight, x = scheme.matrix(0, 150, 1640), normal(1, 100, 1640)
    whole = product(open_backend(1), x, weight, precision)
    np.testing.assert_allclose(whole, x @ weight.dequantized().T, atol=1e-4 if precision is FLOAT32 else 0.12)
    backend = open_backend(3)
    linear = backend.load_linear(weight, precision)
    for rows in range(1, 14):
        expect_same(backend.get(backend.linear(backend.put(x[-rows:]), linear)), whole[-rows:])


@pytest.mark.parametrize("encoding", ["int4", "int8", "fp4", "fp8"])
def test_every_code_keeps_its_exact_value_under_tiny_and_huge_scales(backend, encoding):
    scales = np.float16([[6e-8], [3e-5], [-0.3], [65504]])
    values = np.where(np.arange(256) & 0x7F == (0x7F if encoding == "fp8" else -1), 0, np.arange(256))
    weight = Matrix(np.tile(values.astype(np.uint8), (4, 1)), encoding, scales, None, 512)
    identity = np.eye(weight.shape[1], dtype=np.float32)
    np.testing.assert_array_equal(product(backend, identity, weight, FLOAT32).T, weight.dequantized())


@pytest.mark.parametrize("encoding", ["int4", "int8", "fp4"])
@pytest.mark.parametrize("group", [32, 64])
def test_the_largest_codes_overflow_no_sum_whatever_the_inputs(backend, encoding, group):
    table = levels(encoding)
    values = np.uint8([[table.argmax()], [table.argmin()]]) * np.uint8(17 if len(table) == 16 else 1)
    weight = Matrix(
        values.repeat(64 if len(table) == 16 else 128, 1), encoding, np.ones((2, 128 // group), "f"), None, group
    )
    x = np.float32([sign * (np.arange(128) < count) for count in range(1, 129) for sign in (1, -1)])
    np.testing.assert_allclose(product(backend, x, weight, BFLOAT16), x @ weight.dequantized().T, rtol=0.02)


def test_an_outlier_leaves_the_other_groups_of_int4_their_precision(backend):
    weight, x = INT4.matrix(0, 40), normal(1, 9, 96)
    weight.scales[:, 0], x[:, 7] = 0, 3e4
    np.testing.assert_allclose(product(backend, x, weight, BFLOAT16), x @ weight.dequantized().T, atol=0.06)


@pytest.mark.slow
@each_scheme
@each_dtype
def test_a_nan_or_an_infinity_beside_codes_reaches_its_own_outputs_and_no_others(backend, scheme, precision):
    weight, x = scheme.matrix(0, 19), normal(1, 8, scheme.inputs)
    clean, touched = product(backend, x, weight, precision), np.zeros((8, 19), bool)
    x[2, 0], x[7, -1], weight.scales[11, -1] = np.nan, -np.inf, np.nan
    touched[[2, 7]] = touched[:, 11] = True
    if scheme.encoding == "fp8":
        weight.values[3, 40], touched[:, 3] = 0xFF, True
    result = product(backend, x, weight, precision)
    np.testing.assert_array_equal(~np.isfinite(result), touched)
    expect_same(result[~touched], clean[~touched])


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        (Scheme("int4", 32, 256), 4 + 16 / 32),
        (Scheme("int4", 64, 256, zeros=True), 4 + 20 / 64),
        (Scheme("fp8", None, 256, np.float32), 8 + 32 / 256),
    ],
    ids=str,
)
def test_codes_scales_and_zeros_stay_at_their_width(open_backend, scheme, bits):
    backend = open_backend(1)
    with patch.object(backend._memory, "allocate_weights", wraps=backend._memory.allocate_weights) as allocate:
        backend.load_linear(scheme.matrix(0, 64), FLOAT32)
    allocate.assert_called_once_with(64 * 256 * bits / 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": np.ones((8, 2), np.float16)}, "scales have the wrong shape"),
        ({"zeros": np.ones((7, 3), np.uint8)}, "zeros have the wrong shape"),
        ({"zeros": np.full((8, 3), 16, np.uint8)}, "zero does not fit"),
        ({"group": 48}, "multiple of 32"),
        ({"encoding": "fp4"}, "only integers have zeros"),
        ({"input_order": np.arange(159)}, "wrong length"),
        ({"input_order": np.arange(1, 161)}, "out of range"),
    ],
)
def test_a_matrix_whose_parts_do_not_fit_is_refused(backend, change, message):
    with pytest.raises(ValueError, match=message):
        backend.load_linear(replace(GPTQ.matrix(0, 8), **change), BFLOAT16)


each_block_scheme = pytest.mark.parametrize("scheme", BLOCK_SCHEMES, ids=str)


@each_block_scheme
@each_dtype
def test_a_long_row_times_superblocks_has_the_same_bits_in_any_tile_and_thread(open_backend, scheme, precision):
    inputs = 1632 if scheme.inputs % 256 else 1792  # several stretches, which need not end with a superblock
    weight, x = scheme.matrix(0, 300, inputs), normal(1, 100, inputs)
    whole = product(open_backend(1), x, weight, precision)
    np.testing.assert_allclose(whole, x @ weight.dequantized().T, atol=1e-4 if precision is FLOAT32 else 0.12)
    backend = open_backend(3)
    linear = backend.load_linear(weight, precision)
    for rows in range(1, 17):
        expect_same(backend.get(backend.linear(backend.put(x[-rows:]), linear)), whole[-rows:])


@pytest.mark.parametrize("name", TYPES)
def test_ggml_blocks_keep_their_exact_weights(backend, name):
    blocks, identity = random_blocks(name, 37, 512), np.eye(512, dtype=np.float32)
    weight, expected = from_blocks(name, blocks), gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    tiny = 2.0**-120  # denormals are flushed
    np.testing.assert_allclose(product(backend, identity, weight, FLOAT32).T, expected, rtol=0, atol=tiny)
    np.testing.assert_allclose(
        product(backend, identity, scaled(weight, 4), FLOAT32).T, 4 * expected, rtol=0, atol=tiny
    )
    largest = np.abs(expected).reshape(37, -1, 32).max(axis=2).repeat(32, axis=1)  # a minimum cancels to within this
    assert (np.abs(product(backend, identity, weight, BFLOAT16).T - expected) <= 1e-4 * largest + tiny).all()


@each_block_scheme
def test_the_largest_levels_of_superblocks_overflow_no_sum_whatever_the_inputs(backend, scheme):
    weight = scheme.matrix(0, 2, 256)
    ends = np.uint8([[weight.levels().argmax()], [weight.levels().argmin()]])
    weight.values[:], weight.scales[:] = ends * np.uint8(17 if weight.bits == 4 else 1), 1
    if weight.minima is not None:
        weight.minima[:] = 1
    weight = replace(weight, input_order=None)
    x = np.float32([sign * (np.arange(256) < count) for count in range(1, 65) for sign in (1, -1)])
    np.testing.assert_allclose(product(backend, x, weight, BFLOAT16), x @ weight.dequantized().T, rtol=0.02)


def test_an_outlier_leaves_the_other_groups_of_its_superblock_their_precision(backend):
    weight, x = Q4_K.matrix(0, 40), normal(1, 9, 512)
    weight.scales[:, 0], weight.minima[:, 0], x[:, 7] = 0, 0, 3e4
    np.testing.assert_allclose(product(backend, x, weight, BFLOAT16), x @ weight.dequantized().T, atol=0.06)


@each_block_scheme
@each_dtype
def test_a_nan_or_an_infinity_beside_superblocks_reaches_its_own_outputs_and_no_others(backend, scheme, precision):
    weight, x = scheme.matrix(0, 19), normal(1, 8, scheme.inputs)
    clean, touched = product(backend, x, weight, precision), np.zeros((8, 19), bool)
    x[2, 0], x[7, -1] = np.nan, -np.inf
    (weight.scales if weight.block_scales is None else weight.block_scales)[11, -1] = np.nan
    touched[[2, 7]] = touched[:, 11] = True
    result = product(backend, x, weight, precision)
    np.testing.assert_array_equal(~np.isfinite(result), touched)
    expect_same(result[~touched], clean[~touched])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "NVFP4"])
def test_ggml_blocks_take_the_bytes_that_they_take_in_a_file(open_backend, name):
    backend, blocks = open_backend(1), random_blocks(name, 64, 512)
    backend.load_linear(from_blocks(name, blocks), BFLOAT16)
    assert backend.weight_bytes == blocks.nbytes


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        (Q4_K, {"scales": np.ones((8, 15), np.int8)}, "scales have the wrong shape"),
        (Q4_K, {"block_minima": None}, "minima have the wrong shape"),
        (Q4_K, {"minima": np.full((8, 16), 64, np.int8)}, "does not fit six bits"),
        (Q4_K, {"block_scales": np.ones((8, 4), np.float16)}, "a block must be 256"),
        (Q4_K, {"zeros": np.ones((8, 16), np.uint8)}, "only a plain matrix"),
        (Q6_K, {"group": 32}, "no such encoding"),
        (Q6_K, {"values": np.ones((8, 240), np.uint8)}, "multiple of 32"),
        (NVFP4, {"encoding": "table"}, "levels do not fit"),
        (NVFP4, {"scales": np.full((8, 18), np.nan, NVFP4.scales)}, "a scale is NaN"),
    ],
)
def test_superblocks_whose_parts_do_not_fit_are_refused(backend, scheme, change, message):
    with pytest.raises(ValueError, match=message):
        backend.load_linear(replace(scheme.matrix(0, 8), **change), BFLOAT16)


def branching_spans(random, size):
    """Sequences that each begin with some of an earlier one's blocks: decodes, drafts and chunks of prompts."""
    spans, blocks = [], iter(1 + random.permutation(4000 // size))
    for end in (531, 600, 577, 544, 545, 90, 640):
        start = end - int(random.choice([1, 1, 1, 2, 5, 11]))
        parent = spans[random.integers(len(spans))] if spans else Span([], 0, 0, [])
        kept = int(min(start, parent.start) * random.choice([1, 1, 0.7, 0.1])) // size
        tokens = [*parent.tokens[: kept * size], *random.integers(1, 50, end - kept * size).tolist()]
        table = [*parent.blocks[:kept], *(int(next(blocks)) for _ in range(-(-end // size) - kept))]
        spans.append(Span(tokens, start, end, table, source_blocks=table, source_length=end))
    return spans


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(12), 15, 16])
def test_attention_keeps_its_bits_when_sequences_share_tiles_and_when_64_threads_share_one(open_backend, seed):
    random, size, group, dim = np.random.default_rng(seed), (16, 64)[seed % 2], (1, 3, 4)[seed % 3], 40
    precision = (FLOAT32, BFLOAT16, Precision(cache="int8"), Precision(cache="fp8"))[seed // 3 % 4]
    seen = ({}, {"window": 520}, {}, {"cross": True, "causal": False}, {"cap": 2.0})[seed % 5]
    latent = seed >= 12
    spans, qkv = branching_spans(random, size), normal(seed, 50, 2 * (group + 2 - latent) * dim)
    qkv[0] = np.nan

    def results(threads, steps):
        backend, batch = open_backend(threads), Batch(Capacity(4096, len(spans), 1, 4096, size, 50))
        table = backend.load_linear(qkv, FLOAT32)
        cache = backend.new_cache(4096 // size, size, 2, dim, precision, latent=latent)

        def write():
            return backend.rotate_and_cache(backend.embed(table, batch), cache, batch)

        fill = backend.capture(batch, write)
        step = backend.capture(batch, lambda: backend.attend(write(), cache, batch, Attention(0.2, **seen)))
        for whole in (Span([0] * 4096, 0, 4096, range(4096 // size)), *(replace(span, start=0) for span in spans)):
            batch.fill([whole])
            fill()
        return np.concatenate([batch.fill(part) or backend.get(step()) for part in steps])

    apart = [[span] for span in spans]
    expected = results(1, apart)
    assert np.isfinite(expected).all()
    for threads, steps in ((2, [spans]), (64, apart), (64, [spans])):
        expect_same(results(threads, steps), expected)
