"""What the machine code of the attention candidates must show, if a card is to find them equal and fast."""

import os
import re
import subprocess
from functools import cache
from itertools import product

import numpy as np
import pytest

pytest.importorskip("triton")

import triton

from paddlewheel.ops import Attention, Batch, Capacity, Span
from paddlewheel.ops.check.case import BFLOAT16
from paddlewheel.ops.cuda import CudaBackend, Gpu
from paddlewheel.ops.cuda.compiler import compiled
from tests.ops.cuda.interpreter import IdleMemory

pytestmark = pytest.mark.slow

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
SPILLED_BYTES = {120: 8}  # ptxas stops at 168 registers there, two short
# The capability, the head's width, the heads in a group, the block size, and whether there is a bias.
MODELS = [(90, 128, 4, 16, False), (120, 128, 4, 16, False)]
if os.environ.get("PADDLEWHEEL_EVERY_BINARY"):  # takes minutes
    shapes = [(128, 4, 16, False), (128, 7, 128, False), (128, 2, 64, False), (64, 3, 16, False), (64, 1, 32, True)]
    MODELS = [(capability, *shape) for capability, shape in product((80, 90, 100), shapes)]
    MODELS += [(90, 96, 1, 16, False), (90, 24, 2, 16, False), (90, 8, 2, 128, False)]
each_model = pytest.mark.parametrize("model", MODELS, ids=str)


@cache
def binaries(capability, head_dim, group, block_size, biased):
    memory = IdleMemory(Gpu("idle", capability, 132, SHARED_BYTES[capability]))
    backend, batch = CudaBackend(memory), Batch(Capacity(64, 64, 1, 1024, block_size, 1))
    queries = backend.load_linear(np.zeros((1, 8 * group * head_dim), np.float32), BFLOAT16)
    keys = backend.new_cache(2, block_size, 8, head_dim, BFLOAT16)
    attention = Attention(1.0, bias=backend.load_table(np.zeros((8 * group, 9))) if biased else None)
    for name in ("general", "streaming", "streaming-tall"):
        with backend.variants.forcing({"attend": name}):
            step = backend.capture(batch, lambda: backend.attend(backend.embed(queries, batch), keys, batch, attention))
        for tokens in (1, 64):
            batch.fill([Span([0] * tokens, 0, tokens, [1] * 4)])
            step()
    return {launch.variant: compiled(launch.variant, capability) for launch in memory.ran}


def of(model, *prefixes):
    found = {variant: binary for variant, binary in binaries(*model).items() if variant.kernel.startswith(prefixes)}
    assert found
    return found.items()


def dumped(binary, option, folder):
    (path := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, path], text=True)


def arithmetic(binary):
    """The tensor-core instructions, and how a row of weights lies in registers, lanes and warps as it is summed."""
    code = binary.asm["ttgir"]
    layouts = set()
    for name in re.findall(r"tt\.reduce\.return.*\n.*\(tensor<\d+x64xf32, (#\w+)>\)", code):
        layout = re.search(rf"^{name} = (.*)", code, re.MULTILINE)[1]
        layouts.add(re.sub(r"warpsPerCTA = \[\d+", "warpsPerCTA = [any", layout))
    assert layouts
    return layouts, set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", binary.asm["ptx"]))


@each_model
def test_candidates_fit_in_registers_and_shared_memory(model, tmp_path):
    for variant, binary in of(model, "streaming", "planning"):
        spilled = int(re.search(r" STACK:(\d+) ", dumped(binary, "-res-usage", tmp_path))[1])
        assert spilled <= SPILLED_BYTES.get(model[0], 0), variant
        assert binary.metadata.shared <= SHARED_BYTES[model[0]], variant


@each_model
def test_candidates_multiply_and_add_as_the_general_kernel_does(model):
    [(_, general)] = of(model, "attention.attend")
    for variant, binary in of(model, "streaming"):
        assert arithmetic(binary) == arithmetic(general), variant


@pytest.mark.parametrize("model", [model for model in MODELS if model[0] == 90], ids=str)
def test_on_hopper_keys_are_in_flight_while_the_tensor_cores_run_unbroken(model, tmp_path):
    for variant, binary in of(model, "streaming"):
        assert re.search(r"cp\.async\.wait_group\s+[1-9]", binary.asm["ptx"]), variant
        code = dumped(binary, "-sass", tmp_path)
        assert code.count("WARPGROUP.DEPBAR") < code.count("HGMMA"), variant  # else ptxas waits after each
        if variant.warps == 4:  # two programs fit a multiprocessor's 228 KiB, of which each loses one
            assert binary.metadata.shared <= 113 << 10, variant
