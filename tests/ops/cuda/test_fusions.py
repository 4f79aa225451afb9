"""Which launches a fusion saves, when it must stand back, and the probes by which a card would choose it."""

from functools import partial
from itertools import count

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.models.checkpoints.checkpoint import Checkpoint
from paddlewheel.models.load import load_model
from paddlewheel.ops import Attention, Batch, Capacity, Routing, Span
from paddlewheel.ops.check.case import BFLOAT16, FLOAT32, INT8, matrix, normal
from paddlewheel.ops.cuda import CudaBackend, Gpu, fusions, products, trial, variants
from paddlewheel.ops.cuda.program import padded_sizes
from paddlewheel.ops.cuda.tiles import Form, likely, offered
from tests.checkpoints import VOCABULARY, tiny_checkpoint
from tests.ops.cuda.interpreter import IdleMemory, InterpretedMemory

pytestmark = pytest.mark.slow

H100 = Gpu("H100", 90, 132, 227 << 10)
ROTATION = "rotation after linear, bfloat16"
FUSED = dict.fromkeys(("norm and linear, bfloat16", "norm and gated, bfloat16", "zip_add"), "fused")
FUSED[ROTATION] = "by the last program"


def layer_launches(folder, family, forced, tokens, **config):
    def launches(layers):
        memory = IdleMemory(H100)
        backend, batch = CudaBackend(memory), Batch(Capacity(tokens, 1, 1, 512, 16, VOCABULARY))
        shape = {"hidden_size": 128, "head_dim": 64, "num_hidden_layers": layers, "max_position_embeddings": 512}
        checkpoint = Checkpoint.open(tiny_checkpoint(folder / str(layers), family, **shape, **config))
        model = load_model(checkpoint, backend, BFLOAT16, 512, 1000)
        with backend.variants.forcing(forced):
            step = backend.capture(batch, partial(model.forward, batch, model.new_caches(2, 16)))
        batch.fill([Span([1] * tokens, 0, tokens, [1] * 32, picks=1)])
        step()
        return len(memory.ran)

    return launches(2) - launches(1)


@pytest.mark.parametrize(
    ("forced", "tokens", "launches"),
    [({}, 1, 8), (FUSED, 1, 5), (FUSED, 16, 7), (FUSED, 17, 8), ({ROTATION: "in registers"}, 300, 7)],
)
def test_a_dense_layer_saves_its_norms_and_its_rotation(tmp_path, forced, tokens, launches):
    assert layer_launches(tmp_path, "llama", forced, tokens) == launches


def test_an_expert_layer_adds_all_ranks_in_one_launch(tmp_path):
    counts = [
        layer_launches(tmp_path, "granitemoe", forced, 1, num_local_experts=8, num_experts_per_tok=8)
        for forced in ({}, FUSED)
    ]
    assert counts == [20, 11]


def captured(forward, forced, tokens):
    """The step's rows, and its kernels."""
    memory = InterpretedMemory()
    backend, batch = CudaBackend(memory), Batch(Capacity(tokens, 1, 1, 16, 16, 8))
    with backend.variants.forcing(forced):
        step = backend.capture(batch, partial(forward, backend, batch))
    batch.fill([Span(range(tokens), 0, tokens, [1])])
    return backend.get(step()), [launch.variant.kernel for launch in memory.ran]


def embedded(ops, batch, table=None):
    return ops.embed(ops.load_linear(normal(0, 8, 64) if table is None else table, FLOAT32), batch)


def test_a_product_that_is_read_after_its_rotation_is_still_written():
    def forward(ops, batch):
        qkv = ops.linear(embedded(ops, batch), ops.load_linear(matrix(1, 192, 64), BFLOAT16))
        ops.rotate_and_cache(qkv, ops.new_cache(2, 16, 1, 64, BFLOAT16), batch, ops.load_table(normal(2, 16, 64)))
        return qkv

    qkv, kernels = captured(forward, {ROTATION: "in registers"}, 2)
    np.testing.assert_allclose(qkv, normal(0, 8, 64)[:2] @ matrix(1, 192, 64).T, atol=0.03)
    assert kernels[-1] == "rotary.rotate_and_cache"


def test_a_product_that_adds_to_the_rows_of_its_norm_does_not_take_that_norm_in():
    def forward(ops, batch):
        x, norm = embedded(ops, batch), ops.load_norm(np.ones(64), 0, BFLOAT16)
        return ops.linear(ops.norm(x, norm), ops.load_linear(matrix(1, 64, 64), BFLOAT16), add_to=x)

    assert "rows.norm" in captured(forward, FUSED, 1)[1]


@pytest.mark.parametrize("way", ["by the last program", "in registers"])
def test_in_a_fused_rotation_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(way):
    table, weight = normal(0, 8, 64), matrix(1, 192, 64)
    table[:, 0], weight[:, 0] = 0, 0
    table[1, 0] = weight[-1, 0] = 1e30  # the last element of token 1's value overflows, and its key is finite

    def forward(ops, batch):
        cache, rotary = ops.new_cache(2, 16, 1, 64, BFLOAT16), ops.load_table(normal(2, 16, 64))
        x, qkv = embedded(ops, batch, table), ops.load_linear(weight, BFLOAT16)
        queries = ops.rotate_and_cache(ops.linear(x, qkv), cache, batch, rotary)
        return ops.attend(queries, cache, batch, Attention(0.1, window=2))

    rows, kernels = captured(forward, {ROTATION: way}, 4)
    assert "rotary.rotate_and_cache" not in kernels
    assert np.isnan(rows[[1, 2]]).all()
    assert np.isfinite(rows[[0, 3]]).all()


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 1], [0, 0, 1, 2]])
def test_ranks_that_are_added_in_another_order_or_number_stay_apart(order):
    def forward(ops, batch):
        x, routes = embedded(ops, batch), ops.route(embedded(ops, batch, normal(1, 8, 3)), Routing(3))
        rows = ops.experts(x, routes, ops.load_experts(*3 * [list(matrix(2, 3, 64, 64))], FLOAT32))
        for rank in order:
            x = ops.zip_add(x, rows, routes.ranks[rank])
        return x

    assert captured(forward, FUSED, 1)[1].count("rows.zip_add") == len(order)


class Probing(InterpretedMemory):
    """Runs each candidate, and none of the graphs that would time it."""

    def record(self, launch_all):
        return lambda: None


@pytest.mark.parametrize("precision", [BFLOAT16, INT8], ids=["bfloat16", "int8"])
def test_every_probe_runs_and_finds_its_candidates_equal(precision, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    clock = count(10**6, -1000)  # each candidate beats the one before, and so has its proof run too
    monkeypatch.setattr(trial.Trial, "seconds", lambda self: next(clock))
    monkeypatch.setattr(variants, "_MARGIN", 1)
    for module in (products, fusions):
        monkeypatch.setattr(module, "PROVING_VALUES", 3100)
    monkeypatch.setattr(fusions, "_MANY_ROWS", 1)
    monkeypatch.setattr(fusions, "_PROBED_TOKENS", (3, 3))
    ops, batch = CudaBackend(Probing(), tune=True), Batch(Capacity(1, 1, 1, 16, 16, 8))

    def forward():
        x, norm = embedded(ops, batch, normal(0, 8, 128)), ops.load_norm(np.ones(128), 1e-5, precision)
        qkv, cache = (
            ops.load_linear(matrix(1, 192, 128), precision, np.ones(192)),
            ops.new_cache(2, 16, 1, 64, precision),
        )
        head_norms = (norm, norm) if precision is INT8 else None
        ops.rotate_and_cache(
            ops.linear(ops.norm(x, norm), qkv), cache, batch, ops.load_table(normal(2, 16, 64)), head_norms
        )
        routes = ops.route(ops.linear(x, ops.load_linear(matrix(3, 2, 128), FLOAT32)), Routing(2))
        inward, outward = list(matrix(4, 2, 32, 256)), list(matrix(5, 2, 128, 32))
        weights = ops.load_experts(inward, inward, outward, precision)
        rows = ops.experts(embedded(ops, batch, normal(6, 8, 256)), routes, weights)
        for index in routes.ranks:
            x = ops.zip_add(x, rows, index)

    ops.capture(batch, forward)
    kind, findings = precision.quantization or "bfloat16", ops.variants.findings
    assert [each for each in findings if each.fault] == []
    assert {"fused", "by the last program"} <= {each.candidate for each in findings if each.chosen}
    named = {
        f"{name}, {kind}"
        for name in ("linear", "expert gated", "expert linear", "norm and linear", "rotation after linear")
    }
    assert {each.race.partition(" (")[0] for each in findings} == named | {"linear, float32", "zip_add"}


@pytest.mark.parametrize("form", [Form(128256, 4096, 1, 2, 0), Form(14336, 4096, 2, 2, 8), Form(768, 2048, 2, 2, 128)])
def test_a_probes_weights_take_less_than_a_gigabyte(form):
    probed, _ = products.probed_as(form, 8192)
    assert probed.lines * probed.inputs * probed.weight_bytes < 1 << 30


@pytest.mark.parametrize("rows", [128, 192, 256, 384, 512])
@pytest.mark.parametrize("form", [Form(6144, 4096, 1, 2, 0), Form(4096, 14336, 1, 2, 0), Form(14336, 4096, 2, 2, 0)])
def test_the_first_choice_of_tile_keeps_most_of_an_h100_busy_in_every_wave(form, rows):
    tile = offered(H100, form)[likely(H100, form, rows)[0]]
    tiles = -(-rows // tile.rows) * form.outputs // tile.outputs
    assert tiles / (-(-tiles // 132) * 132) > 0.7


def test_from_128_tokens_a_step_is_padded_by_at_most_half():
    assert padded_sizes(1) == [1]
    assert padded_sizes(192) == [1, 2, 4, 8, 16, 32, 64, 128, 192]
    assert padded_sizes(1100)[7:] == [128, 192, 256, 384, 512, 768, 1024, 1100]
