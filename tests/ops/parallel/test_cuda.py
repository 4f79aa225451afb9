"""CUDA ranks, as real processes, in Triton's interpreter."""

import numpy as np
import pytest

pytest.importorskip("triton")

from paddlewheel.ops import Precision
from paddlewheel.ops.check.case import expect_same, normal
from paddlewheel.ops.cuda import CudaBackend
from paddlewheel.ops.matrix import Matrix
from paddlewheel.ops.parallel import ParallelBackend, Processes
from tests.adapters import tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.embedders import embedder
from tests.ops.cuda.interpreter import InterpretedMemory
from tests.ops.parallel.interpreted import launches_outside_graphs, open_rank, with_programs
from tests.runners import make_runner, request, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def team():
    team = Processes(2, open_rank)
    yield team
    team.close()


def test_a_hybrid_with_experts_has_one_gpus_bits_from_graphs_that_overlap(team, tmp_path):
    """Its one attention head of keys is repeated, and its vocabulary and shared expert are split unevenly."""
    shape = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    folder = tiny_checkpoint(tmp_path, "qwen3_5_moe_text", num_experts=3, num_experts_per_tok=2, **shape)
    rows = [request("a", [40, 200, 90], max_tokens=2, ignore_eos=True, logprobs=True, temperature=1.0)]
    backends = ParallelBackend(team), CudaBackend(InterpretedMemory())
    shared, alone = (run(make_runner(folder, each, max_length=16, max_batch_size=1), rows) for each in backends)
    assert shared == alone and len(alone[0].logprobs) == 2
    assert backends[0].info.queues and backends[0].name == backends[1].name
    assert team.ask(launches_outside_graphs, ranks=2) == [0, 0]


def test_an_adapter_and_an_8_bit_cache_have_one_gpus_bits(team, tmp_path):
    """The adapter is on attention, the shared expert and the routed ones."""
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}
    model = tiny_checkpoint(tmp_path / "model", "glm4_moe", num_hidden_layers=1, first_k_dense_replace=0, **experts)
    settings = {"adapter": tiny_adapter(tmp_path / "a", model), "cache_dtype": "int8", "max_length": 16}
    rows = [request("a", [40, 200, 90], max_tokens=1, ignore_eos=True, logprobs=True)]
    backends = ParallelBackend(team), CudaBackend(InterpretedMemory())
    shared, alone = (run(make_runner(model, each, max_batch_size=1, **settings), rows) for each in backends)
    assert shared == alone
    assert alone[0].logprobs == pytest.approx(run(make_runner(model, **settings), rows)[0].logprobs, abs=0.03)


def test_a_vector_has_one_gpus_bits(team, tmp_path):
    folder, rows = embedder(tmp_path, dense=True), [request("a", [40, 200, 90])]
    backends = ParallelBackend(team), CudaBackend(InterpretedMemory())
    shared, alone = (run(make_runner(folder, each, max_length=16, max_batch_size=1), rows) for each in backends)
    assert shared == alone and alone[0].embedding


def test_a_share_of_a_quantized_matrix_is_summed_in_the_segments_of_the_whole(team, monkeypatch):
    """Alone, a matrix of half the outputs is cut into more segments, to fill the card."""
    monkeypatch.setattr("paddlewheel.ops.cuda.quantized._PROGRAMS", 2)
    team.load(with_programs, 2)
    random = np.random.default_rng(0)
    codes, scales = random.integers(256, size=(128, 256), dtype=np.uint8), random.random((128, 16), np.float32)
    matrix, x = Matrix(codes, "int4", scales, None, 32), normal(1, 1, 512)

    def product(backend, weight):
        return backend.get(backend.linear(backend.put(x), backend.load_linear(weight, Precision("float32"))))

    whole, half = (product(CudaBackend(InterpretedMemory()), weight) for weight in (matrix, matrix[:64]))
    assert (half != whole[:, :64]).any()
    expect_same(product(ParallelBackend(team), matrix), whole)
