"""The gated DeltaNet: a mixer that keeps a state of fixed size in place of keys and values (arXiv 2412.06464)."""

from dataclasses import dataclass

import numpy as np

from ...ops import Batch, Heads, Operations, ScanShape, ScanWeights
from ...ops.backend import Norm, Rows, Scan, State
from ...ops.elementary import exp
from ...ops.matrix import Weight
from ..config import Config
from .linear import Projection, RowLayout
from .loader import Loader
from .rotary import RotaryTables


@dataclass(frozen=True)
class DeltaLayer:
    ops: Operations
    inputs: Projection  # of the scan
    scan: Scan
    norm: Norm
    gate: Projection
    output: Projection

    def heads(self, x: Rows, cache: State, batch: Batch) -> Rows:
        ops, layout = self.ops, RowLayout(batch)
        scanned = ops.scan(self.inputs(x, layout), self.scan, cache, batch)
        return ops.gate(self.gate(x, layout), ops.norm(scanned, self.norm), "silu")


@dataclass(frozen=True)
class DeltaMixer:
    cache: ScanShape
    epsilon: float
    by_key_head: bool = False  # two matrices hold the projections, with the rows of each key head together

    @classmethod
    def of(cls, config: Config) -> "DeltaMixer":
        for key in ("hidden_act", "output_gate_type"):
            config.choice(key, ["silu", "swish"], "silu")
        keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim")
        key_heads, key_dim, value_heads, value_dim, taps = (config.integer(f"linear_{key}") for key in keys)
        shape = ScanShape(key_heads, key_dim, value_heads, value_dim, taps)
        if shape.value_heads % shape.key_heads:
            config.refuse("linear_num_key_heads", f"It must divide linear_num_value_heads, {shape.value_heads}.")
        return cls(shape, config.number("rms_norm_eps", 1e-6))

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> DeltaLayer:
        ops, read, name, shape = loader.backend, loader.weights.read, f"{layer}.linear_attn", self.cache
        heads = shape.value_heads
        convolution = read(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0]
        rate = decay_rates(read(f"{name}.A_log", heads))
        *inward, gate = self._projections(loader, name, width)
        return DeltaLayer(
            ops,
            loader.fused(inward, heads=Heads.of_scan(shape)),
            ops.load_scan(
                shape, ScanWeights.of(shape, convolution, rate=rate, step_bias=read(f"{name}.dt_bias", heads))
            ),
            loader.in_float32().packed_norm(loader.norm_weight(f"{name}.norm", shape.value_dim), self.epsilon),
            loader.fused([gate]),
            loader.linear(f"{name}.out_proj", width, shape.outputs),
        )

    def _projections(self, loader: Loader, name: str, width: int) -> list[Weight]:
        """The matrices of the channels, of the gates b and a, and of the output's gate."""
        shape, heads = self.cache, self.cache.value_heads
        if not self.by_key_head:
            parts = {"qkv": shape.channels, "b": heads, "a": heads, "z": shape.outputs}
            return [loader.matrix(f"{name}.in_proj_{part}", rows, width) for part, rows in parts.items()]
        keys = shape.key_heads * shape.key_dim
        q, k, v, z = self._rows_of(keys, keys, shape.outputs, shape.outputs)
        qkvz = loader.matrix(f"{name}.in_proj_qkvz", shape.channels + shape.outputs, width)
        ba = loader.matrix(f"{name}.in_proj_ba", 2 * heads, width)
        return [qkvz[np.r_[q, k, v]], *(ba[rows] for rows in self._rows_of(heads, heads)), qkvz[z]]

    def _rows_of(self, *sizes: int) -> list[np.ndarray]:
        """Where the parts of these sizes lie, in a matrix that has each key head's share of all of them in turn."""
        heads = self.cache.key_heads
        rows = np.arange(sum(sizes)).reshape(heads, -1)
        return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]) // heads, axis=1)]


def decay_rates(logarithms: np.ndarray) -> np.ndarray:
    """The `rate` of `ScanWeights`, from a checkpoint's A_log."""
    return np.array([exp(float(logarithm)) for logarithm in logarithms], np.float32)
