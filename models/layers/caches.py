"""What each layer keeps of a sequence, and the caches that hold it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ...ops import Backend, Precision, ScanShape
from ...ops.backend import Cache
from ..model import CacheGroups


@dataclass(frozen=True)
class Paged:
    """The shape of a layer's paged KV cache."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    latent: bool = False  # each key is its own value


@dataclass(frozen=True)
class SharedKv:
    """The layer has no cache of its own, and reads that of an earlier `layer`."""

    layer: int


CacheShape: TypeAlias = Paged | ScanShape | SharedKv | None  # None: the layer keeps nothing


class Caches:
    """Sizes and makes a model's caches, given a shape for each layer."""

    def __init__(self, backend: Backend, precision: Precision, shapes: Sequence[CacheShape], max_length: int) -> None:
        """A window that no sequence can outgrow frees no blocks, so its layer is cached like a full one."""
        self._backend, self._precision = backend, precision
        self._shapes = [
            replace(shape, window=None) if isinstance(shape, Paged) and (shape.window or 0) >= max_length else shape
            for shape in shapes
        ]

    @property
    def groups(self) -> CacheGroups:
        paged = [shape for shape in self._shapes if isinstance(shape, Paged)]
        return CacheGroups(
            paged=sum(self._bytes_per_token(shape) for shape in paged if not shape.window),
            windowed=sum(self._bytes_per_token(shape) for shape in paged if shape.window),
            window=max((shape.window or 0 for shape in paged), default=0),
            recurrent=sum(self._state_bytes(shape) for shape in self._shapes if isinstance(shape, ScanShape)),
        )

    def allocate(self, blocks: int, block_size: int, window_blocks: int | None = None, slots: int = 1) -> list[Cache]:
        """A cache for each layer, as `Model.new_caches` returns them. A shared one is listed again."""
        ops = self._backend
        caches: list[Cache] = []
        for shape in self._shapes:
            if shape is None:
                caches.append(None)
            elif isinstance(shape, SharedKv):
                caches.append(caches[shape.layer])
            elif isinstance(shape, ScanShape):
                caches.append(ops.new_state(slots, shape))
            else:
                count = window_blocks if shape.window and window_blocks else blocks
                sizes = count, block_size, shape.kv_heads, shape.head_dim
                caches.append(ops.new_cache(*sizes, self._precision, windowed=bool(shape.window), latent=shape.latent))
        return caches

    def paged(self, caches: Sequence[Cache], windowed: bool) -> list[Cache]:
        """Of the caches that `allocate` has made, those with a sliding window or those without. Each comes once."""
        pairs = zip(caches, self._shapes, strict=True)
        return [cache for cache, shape in pairs if isinstance(shape, Paged) and bool(shape.window) == windowed]

    def _bytes_per_token(self, shape: Paged) -> int:
        heads = self._backend.info.kv_heads_held(shape.kv_heads)
        return (1 if shape.latent else 2) * heads * self._precision.head_bytes(shape.head_dim)

    def _state_bytes(self, shape: ScanShape) -> int:
        """Of one slot, in the fullest memory. Ranks that outnumber the key heads share out each one's value heads."""
        info, group = self._backend.info, shape.value_heads // shape.key_heads
        sharing = max(info.ranks // shape.key_heads, 1)
        part = replace(shape, key_heads=1, value_heads=-(-group // sharing))
        return part.state_bytes * info.kv_heads_held(shape.key_heads)
