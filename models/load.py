"""Puts a checkpoint's weights on a backend, if they fit."""

import math
from dataclasses import replace

from ..ops import Backend, Precision
from ..ops.weights_fit import require_room
from .adapters.adapter_set import Adapters
from .checkpoints.checkpoint import Checkpoint
from .layers.loader import MOE_SUBBATCH_ROWS, Loader
from .model import Model
from .tensors.weights import FLOATS, Weights

_STORED_BYTES = {"I64": 8, "I32": 4}  # of a quantized checkpoint's codes, which otherwise are bytes
_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1, "fp8": 1, "int4": 0.5}
_SUGGESTED_BYTES = {"int8": 1.04, "int4": 0.6}  # for the advice: with scales, and int4's 8-bit matrices


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    precision: Precision,
    max_length: int | None = None,
    moe_subbatch_rows: int = MOE_SUBBATCH_ROWS,
    adapters: Adapters | None = None,
) -> Model:
    """The model serves `max_length` positions, or as many as its position encoding allows if those are fewer."""
    architecture = checkpoint.architecture
    loader = loader_for(checkpoint.weights(), backend, precision)
    loader, lora = replace(loader, moe_subbatch_rows=moe_subbatch_rows), None
    for pattern in architecture.skipped:
        loader.weights.ignore(pattern)
    check_fit(checkpoint.name, loader.weights, backend, precision)
    if adapters:
        from .adapters.loader import LoraLoader  # it imports int4, which is slow

        adapters.warn_of_other_bases()
        loader = lora = LoraLoader(**vars(loader), adapters=adapters.by_number)
    model = architecture.load(loader, max_length or checkpoint.default_length)
    if lora:
        lora.check_all_used()
    loader.weights.check_all_read()
    return model


def loader_for(weights: Weights, backend: Backend, precision: Precision) -> Loader:
    loader = Loader(weights, backend, precision)
    if precision.quantization == "int4":  # done on the host, so the backend must not quantize what is left in floats
        from .tensors.int4 import Int4  # too slow to import for `--help`

        int4 = Int4(weights, backend.info.threads)
        loader = replace(loader, precision=replace(precision, quantization=None), int4=int4)
    elif precision.quantization == "int8" and backend.info.rounds_inputs:
        from ..ops.cpu.rounding import Rounder  # likewise
        from .tensors.outliers import Outliers

        loader = replace(loader, outliers=Outliers(weights, Rounder(backend.info.threads)))
    return loader


def check_fit(name: str, weights: Weights, backend: Backend, precision: Precision) -> None:
    """Refuse weights that cannot fit the device. The LM head is not counted, as it may be the embedding's copy."""
    floats = codes = 0
    for tensor in weights.unread - {"lm_head.weight"}:
        dtype, shape = weights.describe(tensor)
        if dtype in FLOATS:
            floats += math.prod(shape)
        else:
            codes += math.prod(shape) * _STORED_BYTES.get(dtype, 1)
    size = codes + int(floats * _WEIGHT_BYTES[precision.quantization or precision.dtype])
    smaller = {scheme: codes + int(floats * each) for scheme, each in _SUGGESTED_BYTES.items()}
    require_room(backend, name, size, smaller)
