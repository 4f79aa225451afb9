"""LFM2's short convolution: a mixer that sees only the last few tokens, between two gates."""

from dataclasses import dataclass
from math import gcd

import numpy as np

from ...ops import Batch, Heads, Operations, ScanShape, ScanWeights
from ...ops.backend import Rows, Scan, State
from ..config import Config
from .linear import Projection, RowLayout
from .loader import Loader
from .rotary import RotaryTables

_SHARE = 128  # channels that a thread or a rank takes together. No channel reads another, so it changes no bit


@dataclass(frozen=True)
class ConvolutionLayer:
    ops: Operations
    inputs: Projection
    scan: Scan
    output: Projection

    def heads(self, x: Rows, cache: State, batch: Batch) -> Rows:
        return self.ops.scan(self.inputs(x, RowLayout(batch)), self.scan, cache, batch)


@dataclass(frozen=True)
class ConvolutionMixer:
    cache: ScanShape

    @classmethod
    def of(cls, config: Config) -> "ConvolutionMixer":
        config.require("conv_bias", False)
        width = config.integer("hidden_size")
        heads = width // gcd(width, _SHARE)
        return cls(
            ScanShape(heads, 0, heads, width // heads, config.integer("conv_L_cache", 3, least=2), "convolution")
        )

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> ConvolutionLayer:
        """The stored rows are the two gates and then the channels, which the scan takes first."""
        ops, name, shape = loader.backend, f"{layer}.conv", self.cache
        inward = loader.matrix(f"{name}.in_proj", 3 * width, width)[np.r_[2 * width : 3 * width, : 2 * width]]
        taps = loader.weights.read(f"{name}.conv.weight", width, 1, shape.taps)[:, 0]
        return ConvolutionLayer(
            ops,
            loader.fused([inward], heads=Heads.of_scan(shape)),
            ops.load_scan(shape, ScanWeights.of(shape, taps)),
            loader.linear(f"{name}.out_proj", width, width),
        )
