"""One call of `attend`, as every kernel for it sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...backend import Attention
from ..launch import Extent, Launch, covering, tiles
from ..program import DeviceBatch, Program
from ..tensors import BFLOAT16, FLOAT32, Pointer, Rows
from .cache import Cache

SEGMENT = 512  # positions that get a softmax state of their own; changing it changes results
SPREAD_TOKENS = 32  # steps up to this size spread each query's segments over programs
NO_WINDOW = 2**30
_MERGED_HEADS, _MERGED_VALUES = 8, 2048  # in one program, at most
STRIP = 128  # values of a head: the most of which a full tile of queries can hold two states in registers


class States(NamedTuple):
    """Softmax states in float32."""

    values: Pointer  # [states, head_dim]
    sums: Pointer  # [states, 2]: the largest score, and the sum of the weights


@dataclass(frozen=True)
class Layer:
    program: Program
    queries: Rows
    cache: Cache
    batch: DeviceBatch
    attention: Attention
    out: Rows

    @property
    def heads(self) -> int:
        return self.queries.width // self.cache.head_dim

    @property
    def group(self) -> int:
        return self.heads // self.cache.kv_heads

    @property
    def keys(self) -> int:
        """How many keys a tile has. Changing it changes results."""
        return 64 if self.cache.dtype == BFLOAT16 else 32  # float32 operands live in registers

    @property
    def strips(self) -> int:
        return tiles(self.cache.head_dim, self.strip)

    @property
    def strip(self) -> int:
        """How many of a head's values one program takes.

        Up to a width of 256, strips must not change the order in which a row of weights is added up. They keep it only
        where tensor cores take 64 rows at once. Elsewhere such a head stays whole.
        """
        whole, half = covering(self.cache.head_dim), self.cache.dtype == BFLOAT16
        if whole > 2 * STRIP:
            return STRIP if half else STRIP // 2
        return min(whole, STRIP) if half and self.program.memory.gpu.capability // 10 in (9, 10) else whole

    @property
    def plain(self) -> bool:
        """Whether it needs nothing that only the general kernel has."""
        cache, attention = self.cache, self.attention
        odd_sight = attention.groups or (attention.window and not attention.causal)
        return not (cache.windowed or cache.latent or cache.rounded or attention.cap or attention.sinks or odd_sight)

    @property
    def segments(self) -> int:
        return tiles(self.batch.capacity.length, SEGMENT)

    @property
    def sight(self) -> dict[str, int]:
        """Which keys a query sees. A window that can hide nothing counts as none."""
        causal, window = self.attention.causal and not self.attention.cross, self.attention.window
        narrow = window if window and not self.attention.cross and window < self.batch.capacity.length else NO_WINDOW
        return {"causal": causal, "window": narrow, "cross": self.attention.cross}

    def operands(self, unused: Pointer) -> dict[str, Any]:
        """What every attention kernel takes. `unused` is any float32 buffer, to stand in for a missing bias."""
        bias = self.attention.bias
        return {
            "queries": self.queries.data,
            "cache": self.cache.data,
            "bias": bias.data if bias else unused,
            "heap": self.batch.heap,
            "slots": self.cache.slots,
            "reach": bias.width // 2 if bias else 0,
            "scale": float(self.attention.scale),
            "BIASED": bias is not None,
            "KEYS": self.keys,
            "SEGMENT": SEGMENT,
            "DIM": self.strip,
        }

    def sinks(self, unused: Pointer) -> dict[str, Any]:
        sinks = self.attention.sinks
        return {"sinks": sinks.data if sinks else unused, "SINKS": sinks is not None}

    def states(self, each_head: int) -> States:
        count = each_head * self.heads
        return States(*(self.program.allocate(FLOAT32, count * width) for width in (self.cache.head_dim, 2)))

    def tiling(self, tokens: int, queries: int, spread: bool) -> tuple[tuple[int, int], dict[str, Any]]:
        """The grid and the arguments of a kernel that finds its tile of `queries` rows by `attention._tile`."""
        batch, anchors = self.batch, (tokens - 1) // (queries // self.group)
        programs = (anchors + batch.span_count.most(tokens)) * self.cache.kv_heads * self.strips
        lanes = min(self.segments, tiles(4 * self.program.memory.gpu.processors, programs)) if spread else 1
        return (programs, lanes), self._records | {"span_count": batch.span_count.word, "anchors": anchors}

    def add(self, sizes: range, launch: Callable[[int], Launch]) -> None:
        """Add a launch to the steps whose padded count of tokens is among `sizes`."""
        self.program.add("attend", self.batch.token_count, lambda tokens: launch(tokens) if tokens in sizes else None)

    def merge(self, sizes: range, parts: States) -> None:
        """Fold the segments that were spread."""
        together = min(_MERGED_HEADS, tiles(_MERGED_VALUES, covering(self.cache.head_dim)))
        self.add(
            sizes,
            lambda tokens: Launch(
                "attention.merge",
                (tokens, tiles(self.heads, together)),
                partial_values=parts.values,
                partial_sums=parts.sums,
                out=self.out.data,
                heads=self.heads,
                head_dim=Extent(self.cache.head_dim),
                **self._records,
                **self.sinks(parts.sums),
                GROUPS=self.attention.groups,
                HEADS=together,
                SEGMENT=SEGMENT,
                DIM=covering(self.cache.head_dim),
            ),
        )

    @property
    def _records(self) -> dict[str, Any]:
        batch = self.batch
        counts = {"token_count": batch.token_count.word, "segments": self.segments}
        return {"tokens": batch.tokens, "spans": batch.spans} | counts | self.sight


# Adds the launches for steps of the given sizes. One that spreads segments returns their states.
Way = Callable[[Layer, range], States | None]
