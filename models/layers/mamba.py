"""Mamba-2: a mixer whose state of fixed size fades at a rate that each token chooses (arXiv 2405.21060)."""

import math
from dataclasses import dataclass

import numpy as np

from ...ops import Batch, Heads, Operations, ScanShape, ScanWeights
from ...ops.backend import Norm, Rows, Scan, State
from ..config import Config
from .attention_variants import weighing_norm
from .delta import decay_rates
from .linear import Projection, RowLayout
from .loader import Loader
from .rotary import RotaryTables


@dataclass(frozen=True)
class MambaLayer:
    ops: Operations
    inputs: Projection  # of the scan
    scan: Scan
    gate: Projection
    norms: tuple[Norm, ...]  # applied in turn
    output: Projection

    def heads(self, x: Rows, cache: State, batch: Batch) -> Rows:
        ops, layout = self.ops, RowLayout(batch)
        scanned = ops.scan(self.inputs(x, layout), self.scan, cache, batch)
        y = ops.gate(self.gate(x, layout), scanned, "silu")
        for norm in self.norms:
            y = ops.norm(y, norm)
        return y


@dataclass(frozen=True)
class MambaMixer:
    cache: ScanShape
    name: str
    epsilon: float
    convolution_bias: bool

    @classmethod
    def of(
        cls,
        config: Config,
        name: str,
        epsilon: float,
        *,
        groups: str,
        state: str,
        heads: str,
        head_dim: str,
        taps: str,
        bias: str,
    ) -> "MambaMixer":
        """The keywords are the family's keys for those sizes, and for whether the convolution has a bias."""
        config.require("mamba_proj_bias", False)
        for key in ("time_step_limit", "mamba_dt_limit"):
            config.require(key, [0, math.inf], [0, {"__float__": "Infinity"}])  # as transformers 4 and 5 save it
        size = config.integer
        shape = ScanShape(size(groups), size(state), size(heads), size(head_dim), size(taps, least=2), "mamba")
        if shape.value_heads % shape.key_heads:
            config.refuse(groups, f"It must divide {heads}, which is {shape.value_heads}.")
        return cls(shape, name, epsilon, config.flag(bias, True))

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> MambaLayer:
        """The stored rows are the gate, x, B, C and the time steps. The scan takes C, B, x and the time steps."""
        ops, read, name, shape = loader.backend, loader.weights.read, f"{layer}.{self.name}", self.cache
        heads, inner, channels = shape.value_heads, shape.outputs, shape.channels
        x, b, c = np.split(np.arange(channels), [inner, (inner + channels) // 2])
        order = np.r_[c, b, x]
        weights = ScanWeights.of(
            shape,
            read(f"{name}.conv1d.weight", channels, 1, shape.taps)[order, 0],
            read(f"{name}.conv1d.bias", channels)[order] if self.convolution_bias else 0,
            decay_rates(read(f"{name}.A_log", heads)),
            read(f"{name}.dt_bias", heads),
            read(f"{name}.D", heads),
        )
        inward = loader.matrix(f"{name}.in_proj", inner + shape.inputs, width)
        return MambaLayer(
            ops,
            loader.fused([inward[inner + np.r_[order, channels : shape.inputs]]], heads=Heads.of_scan(shape)),
            ops.load_scan(shape, weights),
            loader.fused([inward[:inner]]),
            self._norms(loader, loader.norm_weight(f"{name}.norm", inner)),
            loader.linear(f"{name}.out_proj", width, inner),
        )

    def _norms(self, loader: Loader, weight: np.ndarray) -> tuple[Norm, ...]:
        """Each group is normed by itself, and has weights of its own, which takes two steps if there are several."""
        if self.cache.key_heads == 1:
            return (loader.packed_norm(weight, self.epsilon),)
        ones = np.ones(len(weight) // self.cache.key_heads, np.float32)
        return loader.in_float32().packed_norm(ones, self.epsilon), weighing_norm(loader, weight)
