"""Kernels that make a probe's inputs and compare its outputs, so that neither crosses to the host."""

import triton
import triton.language as tl


@triton.jit
def noise(out: tl.tensor, elements: tl.tensor, seed: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Values between ±`size`, from a hash of their place. Cubing spreads their exponents, so that sums round."""
    each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    bits = (each + seed * 1000003).to(tl.uint32)
    for _ in tl.static_range(3):
        bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    even = (bits >> 8).to(tl.float32) / 8388608.0 - 1.0
    tl.store(out + each, (even * even * even * size).to(out.dtype.element_ty), each < elements)


@triton.jit
def poison(out: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    """All bits set: NaN as a float, and −1 as an integer."""
    each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + each, -1, each < words)


@triton.jit
def compare(first: tl.tensor, second: tl.tensor, differ: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    unequal = tl.load(first + each, each < words, 0) != tl.load(second + each, each < words, 0)
    tl.store(differ, 1, tl.max(unequal.to(tl.int32)) != 0)
