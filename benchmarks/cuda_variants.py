"""Times every tile of the products beside cuBLAS."""

from functools import partial

import numpy as np
import torch

from paddlewheel.ops.cuda.products import Product, multiply, stand_in
from paddlewheel.ops.cuda.tensors import BFLOAT16, FLOAT32
from paddlewheel.ops.cuda.tiles import Form, likely, offered
from paddlewheel.ops.cuda.trial import Trial

_ROWS = (1, 16, 64, 128, 256, 512, 2048, 8192)
# Outputs, inputs, matrices and experts: Llama-3-8B's layer, then Qwen3-30B-A3B's experts, of which a token takes 8.
PRODUCTS = {
    "qkv": (6144, 4096, 1, 0),
    "o": (4096, 4096, 1, 0),
    "gate and up": (14336, 4096, 2, 0),
    "down": (4096, 14336, 1, 0),
    "experts' gate and up": (768, 2048, 2, 128),
    "experts' down": (2048, 768, 1, 128),
}
TINY_PRODUCTS = {"down": (16, 64, 1, 0), "experts' gate and up": (16, 64, 2, 2)}


def time_products(backend, memory, precision, tiny) -> bool:
    """cuBLAS writes bfloat16 with no epilogue, and its experts have even shares. Stars mark the card's shortlist."""
    template, passed = backend.load_linear(np.ones((1, 16), np.float32), precision), True
    for label, (outputs, inputs, matrices, experts) in (TINY_PRODUCTS if tiny else PRODUCTS).items():
        form = Form(outputs, inputs, matrices, template.values.dtype.itemsize, experts)
        for tokens in (1,) if tiny else _ROWS:
            rows, times = tokens * min(experts or 1, 8), {}
            run = partial(_run, backend, memory, template, form, rows, label in ("o", "down"))
            expected = run("default")[1]  # of a run that is not timed, since each repeat adds to a residual
            for name in ("default", *offered(memory.gpu, form)):
                trial, out = run(name)
                if not trial.same_bits([expected], [out]):
                    passed = False
                    print(f"{label}, {tokens} tokens: FAILED, {name} gives other bits")
                times[name + "*" * (name in likely(memory.gpu, form, rows))] = 0.0 if tiny else trial.seconds()
            peer = _library(form, rows, memory.device)
            peer()  # its first call may not be captured
            ranked = ", ".join(f"{name} {times[name] * 1e6:.1f}" for name in sorted(times, key=times.get))
            print(f"{label}, {tokens} tokens, µs: cuBLAS {0.0 if tiny else trial.seconds(peer) * 1e6:.1f}; {ranked}")
    if passed:
        print("Every tile of every product: same bits")
    return passed


def _run(backend, memory, template, form, rows, accumulate, name):
    trial, gated = Trial(memory), form.matrices == 2
    x, out = (trial.rows(trial.fixed_count(1), 1, dtype) for dtype in (BFLOAT16, BFLOAT16 if gated else FLOAT32))
    like = Product("gated" if gated else "linear", x, template, out, accumulate=accumulate)
    product = stand_in(trial, like, form, rows)
    with backend.variants.forcing({product.name: name}):
        multiply(trial, product)
    trial.start()
    return trial, product.out


def _library(form, rows, device):
    groups, random = min(form.experts, rows) or 1, partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, weight = random(groups, rows // groups, form.inputs), random(groups, form.matrices * form.outputs, form.inputs)
    return partial(torch.bmm, x, weight.mT) if form.experts else partial(torch.mm, x[0], weight[0].T)
