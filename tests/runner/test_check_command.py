"""`paddlewheel-check` on a GPU that is Triton's interpreter, and its whole job on the CPU."""

import pytest

pytest.importorskip("triton")

from paddlewheel.ops.check import Mismatch, binaries, cases, command
from paddlewheel.ops.cpu import CpuBackend
from paddlewheel.ops.cuda import Gpu
from paddlewheel.ops.portable import PortableBackend
from paddlewheel.runner.command import check
from tests.ops.cuda.interpreter import InterpretedMemory


def test_a_gpus_first_check_has_every_operation_and_a_small_share_of_the_binaries_and_no_variant():
    few, h100 = command.one_of_each(every := cases()), Gpu("H100", 90, 132, 227 << 10)
    assert {(case.operation, case.promise) for case in few} == {(case.operation, case.promise) for case in every}
    listed = binaries.binaries_of(few, h100)
    assert len(few) < len(listed) < 150
    assert not any(binary.kernel.startswith(("tiled", "streaming", "fused")) for binary in listed)
    linear = [case for case in every if "a tile and a part" in case.detail]
    assert any(binary.kernel == "tiled.multiply" for binary in binaries.binaries_of(linear, h100, variants=True))


@pytest.mark.slow
def test_a_gpus_check_names_each_case_and_ends_with_a_job_and_a_block_to_paste(monkeypatch, capsys):
    memory, ahead = InterpretedMemory(), []
    monkeypatch.setattr("paddlewheel.ops.cuda.backend.PaddleMemory", lambda: memory)
    monkeypatch.setattr(command, "cases", lambda: [case for case in cases() if case.operation == "gelu"])
    monkeypatch.setattr(command, "compile_ahead", lambda listed, *_: ahead.extend(listed))
    assert check.main(["device=cuda"]) == 0
    screen, _, block = capsys.readouterr().out.partition("```")
    assert screen.index("[1/1] gelu") < screen.index("[1/1] a whole job")
    assert all(words in block for words in ("check device=cuda", "triton 3.", "cuda/interpreter", "Passed: 2 of 2"))
    assert {launch.variant for launch in memory.ran} <= set(ahead)


@pytest.mark.slow
def test_the_job_catches_a_backend_that_is_wrong():
    class Wrong(CpuBackend):
        def load_norm(self, weight, epsilon, precision):
            return super().load_norm(2 * weight, epsilon, precision)

    with pytest.raises(Mismatch, match="log-probabilities are off"):
        check._check_job(Wrong(1), PortableBackend(threads=1))


def test_a_device_that_cannot_be_used_gets_its_block_too(capsys):
    assert check.main(["device=tpu", "--all"]) == 2
    assert "cannot be used: device=tpu" in capsys.readouterr().out.partition("```")[2]
