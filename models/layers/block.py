"""A decoder's block: a token mixer (attention or a recurrence) and then an MLP, each added to the residual stream.

In Nemotron-H a block has only one of the two.
"""

from dataclasses import dataclass, replace
from typing import Protocol

from ...ops import Batch, Operations
from ...ops.backend import Cache, Rows
from .caches import CacheShape
from .layer_inputs import Blend, LayerInputs
from .linear import Layer, Projection, RowLayout
from .loader import Loader
from .mlp import FeedForward, Mlp
from .rotary import RotaryTables


class LoadedMixer(Protocol):
    """A `Mixer` with its weights on a backend."""

    @property
    def output(self) -> Projection: ...

    def heads(self, x: Rows, cache: Cache, batch: Batch) -> Rows:
        """Update the cache and read it. The caller applies `output`, to the rows that it still needs."""


class Mixer(Protocol):
    """Describes attention of any kind, or a recurrence."""

    @property
    def cache(self) -> CacheShape: ...

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> LoadedMixer: ...


@dataclass(frozen=True)
class Norms:
    """The names of the norms before and after a mixer or an MLP, where it has them."""

    before: str | None = None
    after: str | None = None


MIXER_NORMS, MLP_NORMS = Norms(before="input_layernorm"), Norms(before="post_attention_layernorm")  # Llama's


@dataclass(frozen=True)
class Residual:
    """How a mixer or an MLP reads the residual stream, and adds to it."""

    ops: Operations
    before: Layer | None
    after: Layer | None
    scale: float = 1.0  # multiplies the sum, and only where there is a norm `after`

    def read(self, x: Rows, layout: RowLayout) -> Rows:
        return x if self.before is None else self.before(x, layout)

    def add(self, layer: FeedForward, rows: Rows, x: Rows, layout: RowLayout) -> Rows:
        """The residual `x` plus the layer's output for `rows`."""
        if self.after is None:
            return layer(rows, x, layout)
        return self.ops.add(x, self.after(layer(rows, None, layout), layout), self.scale)


@dataclass(frozen=True)
class LoadedBlock:
    """A block in two halves, so that the last block can drop the rows that need no logits between them."""

    mixer: LoadedMixer | None
    output: FeedForward | None
    around_mixer: Residual
    mlp: FeedForward | None
    around_mlp: Residual
    blend: Blend | None = None

    def mix(self, x: Rows, cache: Cache, batch: Batch) -> Rows:
        return self.mixer and self.mixer.heads(self.around_mixer.read(x, RowLayout(batch)), cache, batch)

    def finish(self, x: Rows, heads: Rows, inputs: Rows | None, layout: RowLayout) -> Rows:
        """The output projection and the MLP, given what `mix` returned. Here no token sees another."""
        if self.output:
            x = self.around_mixer.add(self.output, heads, x, layout)
        if self.mlp:
            x = self.around_mlp.add(self.mlp, self.around_mlp.read(x, layout), x, layout)
        return self.blend(x, inputs, layout) if self.blend else x


@dataclass(frozen=True)
class Block:
    """Describes a block."""

    mixer: Mixer | None
    mlp: Mlp | None
    mixer_norms: Norms
    mlp_norms: Norms
    residual_scale: float = 1.0  # of what the mixer and the MLP add
    layer_inputs: LayerInputs | None = None
    scaled: bool = False  # a stored number multiplies the block's result

    @property
    def cache(self) -> CacheShape:
        return self.mixer.cache if self.mixer else None

    def load(
        self, loader: Loader, number: int, width: int, epsilon: float, tables: RotaryTables, name: str | None = None
    ) -> LoadedBlock:
        """`name` begins its tensors' names, if that is not `model.layers.<number>`."""
        ops, layer, scale = loader.backend, name or f"model.layers.{number}", self.residual_scale

        def around(part: str, names: Norms) -> tuple[Residual, Loader]:
            before, inner = None, loader
            if names.before:
                before, inner = loader.norm_before(f"{layer}.{part}", f"{layer}.{names.before}", width, epsilon)
            after = loader.in_float32().norm(f"{layer}.{names.after}", width, epsilon) if names.after else None
            return Residual(ops, before, after), inner

        around_mixer, for_mixer = around("self_attn", self.mixer_norms if self.mixer else Norms())
        around_mlp, for_mlp = around("mlp", self.mlp_norms if self.mlp else Norms())
        mixer = self.mixer.load(for_mixer, layer, width, tables) if self.mixer else None
        block = LoadedBlock(
            mixer,
            (lambda heads, x, layout: mixer.output(heads, layout, scale=scale, add_to=x)) if mixer else None,
            around_mixer,
            self.mlp.load(for_mlp, layer, width, scale) if self.mlp else None,
            around_mlp,
        )
        scalar = float(loader.weights.read(f"{layer}.layer_scalar", 1)[0]) if self.scaled else 1.0
        if self.layer_inputs:
            return replace(block, blend=self.layer_inputs.load_blend(loader, number, width, epsilon, scalar))
        return replace(block, around_mlp=replace(block.around_mlp, scale=scalar))
