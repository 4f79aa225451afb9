"""The layers that vision transformers share, and what a `Tower` needs of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import sqrt
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from ...ops import Attention, Heads, Operations
from ...ops.backend import Rows, Table
from ..config import Config
from ..layers.attention import SelfAttention
from ..layers.block import LoadedBlock, Residual
from ..layers.linear import Layer, Projection
from ..layers.loader import Loader
from ..layers.mlp import FeedForward
from ..layers.rotary import Rotary
from .patches import COLUMN, ROW, Patches, Positions

Merge: TypeAlias = Callable[[Operations, Sequence[Rows], int], Rows]  # (ops, a token's patches, their width) → its row

_GELUS = {"gelu": False, "gelu_pytorch_tanh": True, "gelu_new": True}  # whether it is the form with tanh


class Exit(NamedTuple):
    """A way from the tower's residual stream to the decoder's."""

    after: int  # so many blocks
    norm: Layer | None  # of each patch
    merge: Merge
    project: Layer  # of each token, to the decoder's width


class Network(NamedTuple):
    """A vision transformer's weights on a backend."""

    embed: Projection  # of a patch's pixels
    positions: Positions | None
    blocks: Sequence[LoadedBlock]
    # The first one's rows replace the placeholders' embeddings. Exit n is added after n of the decoder's blocks.
    exits: Sequence[Exit]


@dataclass(frozen=True)
class Shape:
    """The sizes of a vision transformer."""

    width: int
    heads: int
    inner: int
    layers: int
    epsilon: float
    kv_heads: int
    head_dim: int

    @classmethod
    def of(
        cls, config: Config, heads_key: str = "num_attention_heads", depth_key: str = "num_hidden_layers"
    ) -> "Shape":
        for key in ("num_channels", "in_channels", "in_chans"):
            config.require(key, 3)
        width, heads = config.integer("hidden_size"), config.integer(heads_key)
        if width % heads:
            config.refuse(heads_key, f"It must divide hidden_size, which is {width}.")
        inner, epsilon = config.integer("intermediate_size"), config.number("layer_norm_eps", 1e-6)
        return cls(width, heads, inner, config.integer(depth_key), epsilon, heads, width // heads)


class Transformer(Protocol):
    """Describes a vision transformer, with the projector that follows it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def patches(self) -> Patches: ...

    def load(self, loader: Loader, text_width: int, most_tokens: int) -> Network:
        """Only the blocks are quantized: the rest takes little time, and its errors would reach the decoder whole."""


class Rotation(NamedTuple):
    """2-D RoPE on a backend."""

    table: Table
    axes: Table


@dataclass(frozen=True)
class AxialRotary:
    """Describes 2-D RoPE: half of a head's pairs turn with a patch's row, and half with its column."""

    frequencies: np.ndarray  # of one axis
    order: tuple[int, int] = (ROW, COLUMN)

    @classmethod
    def of(cls, config: Config, head_dim: int, theta: float = 10_000) -> "AxialRotary":
        settings = config.section("rope_parameters")
        settings.require("rope_type", "axial", "default")
        theta = settings.number("rope_theta", config.number("rope_theta", theta))
        if head_dim % 4:
            config.with_values(head_dim=head_dim).refuse("head_dim", "Rotation on two axes needs a multiple of 4.")
        return cls(Rotary.of(Config({"rope_theta": theta}, config.origin), head_dim // 2).frequencies)

    def load(self, loader: Loader, longest_side: int) -> Rotation:
        table = Rotary(np.tile(self.frequencies, 2), longest_side).table(longest_side)
        axes = np.repeat(self.order, len(self.frequencies))[None].astype(np.float32)
        return Rotation(loader.backend.load_table(table), loader.backend.load_table(axes))


def is_tanh_gelu(config: Config) -> bool:
    return _GELUS[config.choice("hidden_act", list(_GELUS), "gelu_pytorch_tanh")]


def convolution(loader: Loader, name: str, width: int, side: int, frames: int = 0, bias: bool = True) -> Projection:
    """A patch embedding, as a product. One over the `frames` of a video sees the same image in each, so they add up."""
    kernel = loader.weights.read(f"{name}.weight", width, 3, *[frames] * bool(frames), side, side).astype(np.float32)
    kernel = reduce(np.add, kernel.transpose(2, 0, 1, 3, 4)) if frames else kernel
    biases = [loader.weights.read(f"{name}.bias", width)] if bias else []
    return loader.without_int8().fused([kernel.transpose(0, 2, 3, 1).reshape(width, -1)], biases)


def layer_norm(loader: Loader, name: str, width: int, epsilon: float) -> Layer:
    rows = [loader.weights.read(f"{name}.{row}", width).astype(np.float32) for row in ("weight", "bias")]
    ops, table = loader.backend, loader.backend.load_table(np.stack(rows))
    return lambda x, layout: ops.layer_norm(x, table, epsilon)


def attention(
    loader: Loader, inward: Sequence[str], outward: str, shape: Shape, rotation: Rotation | None, windowed: bool = False
) -> SelfAttention:
    """Attention with biases. `inward` names the queries', keys' and values' modules, or one that stacks them."""
    width, rows = shape.width, 3 * shape.width // len(inward)
    weights = [loader.matrix(name, rows, width) for name in inward]
    biases = [loader.weights.read(f"{name}.bias", rows) for name in inward]
    return SelfAttention(
        loader.backend,
        loader.fused(weights, biases, Heads.of_attention(shape.heads, shape.heads, shape.head_dim)),
        loader.linear(outward, width, width, bias=True),
        Attention(1 / sqrt(shape.head_dim), causal=False, groups=windowed),
        rotation and rotation.table,
        axes=rotation and rotation.axes,
    )


def gelu_mlp(loader: Loader, names: Sequence[str], sizes: Sequence[int], tanh: bool = False) -> FeedForward:
    """Two modules with biases. `sizes` are those of the input, the inner rows and the output."""
    ops, (inputs, inner, outputs) = loader.backend, sizes
    up, down = loader.linear(names[0], inner, inputs, bias=True), loader.linear(names[1], outputs, inner, bias=True)
    return lambda x, residual, layout: down(ops.gelu(up(x, layout), tanh), layout, add_to=residual)


def block(
    mixer: SelfAttention, mlp: FeedForward, before: Sequence[Layer], after: Sequence[Layer | None] = (None, None)
) -> LoadedBlock:
    """`before` and `after` are the norms of the attention and of the MLP."""
    around_mixer, around_mlp = (Residual(mixer.ops, *norms) for norms in zip(before, after, strict=True))
    output: FeedForward = lambda heads, x, layout: mixer.output(heads, layout, add_to=x)  # noqa: E731
    return LoadedBlock(mixer, output, around_mixer, mlp, around_mlp)


def side_by_side(ops: Operations, patches: Sequence[Rows], width: int) -> Rows:
    return ops.columns([(rows, 0, width) for rows in patches])


def mean(ops: Operations, patches: Sequence[Rows], width: int) -> Rows:
    return ops.add(reduce(ops.add, patches), scale=1 / len(patches))
