"""One name for each module that an adapter may change, however a checkpoint or a version of transformers spells it."""

import re

from ..tensors.weights import unwrapped

INWARD, OUTWARD = "gate_up_proj", "down_proj"  # the parameters that stack an MoE layer's experts

_SPELLINGS = [
    (re.compile(pattern), own)
    for pattern, own in (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.router\.layer$", ".router"),
        (r"\.mlp\.input_linear$", f".mlp.experts.{INWARD}"),
        (r"\.mlp\.output_linear$", f".mlp.experts.{OUTWARD}"),
        (r"\.experts\.up_proj$", f".experts.{INWARD}"),  # experts without a gate
        (r"(\.experts\.\d+)\.w1$", r"\1.gate_proj"),
        (r"(\.experts\.\d+)\.w3$", r"\1.up_proj"),
        (r"(\.experts\.\d+)\.w2$", r"\1.down_proj"),
    )
]


def own_name(module: str) -> str:
    """It has no multimodal checkpoint's prefix, and the parts of an MoE layer are called as most families call them."""
    module = unwrapped(f"{module}.").removesuffix(".")
    for pattern, own in _SPELLINGS:
        module = pattern.sub(own, module)
    return module
