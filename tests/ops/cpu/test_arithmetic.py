"""Stored jobs trust `ARITHMETIC` to say when bits have changed. If this fails, raise it and record the new hashes."""

import hashlib

import pytest

from paddlewheel.ops import ARITHMETIC
from paddlewheel.ops.cpu import CpuBackend, instruction_sets
from tests.checkpoints import tiny_checkpoint
from tests.runners import make_runner, random_prompt, request, run

RECORDED = {1: {"generic": "d60942c948769ce6", "avx2": "13743ccda54cb265"}}


def bits(folder, isa):
    figures = []
    for family in ("llama", "granitemoe", "t5"):
        path = tiny_checkpoint(folder / family, family)
        for precision in ({"dtype": "float32"}, {}, {"quantization": "int8"}):
            runner = make_runner(path, CpuBackend(1, isa), entropy=True, **precision)
            asked = request(0, random_prompt(40), max_tokens=8, temperature=0.8, top_p=0.9, logprobs=True)
            figures += [(result.token_ids, result.logprobs, result.entropy) for result in run(runner, [asked])]
    return hashlib.sha256(repr(figures).encode()).hexdigest()[:16]


@pytest.mark.parametrize("isa", RECORDED[ARITHMETIC])
def test_the_kernels_give_the_bits_that_their_version_stands_for(tmp_path, isa):
    if isa not in instruction_sets():
        pytest.skip(f"this processor lacks {isa}")
    assert bits(tmp_path, isa) == RECORDED[ARITHMETIC][isa]
