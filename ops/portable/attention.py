"""The paged KV cache, and attention over it in tiles of a fixed size."""

from dataclasses import dataclass

from ..backend import Attention, CacheRounding
from .activations import capped
from .layout import Layout
from .memory import Memory, Tensor, paddle
from .quantized_cache import decoded, encoded, words_for
from .weights import Norm, as_type


@dataclass(frozen=True)
class Cache:
    """Keys and values, each [kv_heads × slots, head_dim]: heads lead, so that what is read needs no transposing."""

    keys: Tensor
    values: Tensor  # in a latent cache, the very same tensor
    head_starts: Tensor  # [kv_heads, 1]: the row of each head's slot 0
    dtype: str
    windowed: bool = False

    @classmethod
    def allocate(
        cls,
        memory: Memory,
        slots: int,
        kv_heads: int,
        head_dim: int,
        dtype: str,
        windowed: bool = False,
        latent: bool = False,
    ) -> "Cache":
        keys = memory.empty([kv_heads * slots, head_dim], dtype)
        values = keys if latent else memory.empty(keys.shape, dtype)
        head_starts = (memory.count(kv_heads) * memory.full([1], slots, "int32")).reshape([-1, 1])
        return cls(keys, values, head_starts, dtype, windowed)

    @property
    def latent(self) -> bool:
        return self.values is self.keys

    @property
    def kv_heads(self) -> int:
        return self.head_starts.shape[0]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[1]

    def write(self, slots: Tensor, keys: Tensor, values: Tensor | None) -> None:
        """Store [tokens, kv_heads, head_dim]. A latent cache is given no values."""
        rows = (slots.reshape([-1, 1]) + self.head_starts.reshape([-1])).reshape([-1])
        for stored, new in ((self.keys, keys), (self.values, values)):
            if new is not None:
                self._store(stored, rows, new.reshape([-1, self.head_dim]))

    def read(self, slots: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
        """Keys and values as float32 [kv_heads × tiles, keys, head_dim]."""
        rows, shape = (self.head_starts + slots).reshape([-1]), [self.kv_heads * tiles, -1, self.head_dim]
        keys = self._load(self.keys, rows).reshape(shape)
        return keys, keys if self.latent else self._load(self.values, rows).reshape(shape)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Copy these slots, for every head."""
        sources, targets = ((self.head_starts + slots).reshape([-1]) for slots in (sources, targets))
        for stored in (self.keys,) if self.latent else (self.keys, self.values):
            for part in stored if isinstance(stored, tuple) else (stored,):
                copy_rows(part, sources, targets)

    def _store(self, stored: Tensor, rows: Tensor, heads: Tensor) -> None:
        paddle.index_put_(stored, (rows,), as_type(heads, self.dtype))

    def _load(self, stored: Tensor, rows: Tensor) -> Tensor:
        return as_type(paddle.index_select(stored, rows), "float32")


@dataclass(frozen=True, kw_only=True)
class RoundedCache(Cache):
    """An 8-bit cache. Its keys and its values are each a pair: the words that hold their bytes, and their scales."""

    memory: Memory
    rounding: CacheRounding
    width: int

    @classmethod
    def of(
        cls,
        memory: Memory,
        slots: int,
        kv_heads: int,
        head_dim: int,
        rounding: CacheRounding,
        windowed: bool,
        latent: bool,
    ) -> "RoundedCache":
        words = Cache.allocate(memory, slots, kv_heads, words_for(head_dim), "int32", windowed, latent)
        scales = Cache.allocate(memory, slots, kv_heads, 1, "float32", windowed, latent)
        keys = (words.keys, scales.keys)
        values = keys if latent else (words.values, scales.values)
        return cls(keys, values, words.head_starts, "int32", windowed, memory=memory, rounding=rounding, width=head_dim)

    @property
    def head_dim(self) -> int:
        return self.width

    def _store(self, stored: Tensor, rows: Tensor, heads: Tensor) -> None:
        for part, new in zip(stored, encoded(self.memory, heads, self.rounding), strict=True):
            paddle.index_put_(part, (rows,), new)

    def _load(self, stored: Tensor, rows: Tensor) -> Tensor:
        words, scales = (paddle.index_select(part, rows) for part in stored)
        return decoded(self.memory, words, scales, self.width, self.rounding)


def copy_rows(stored: Tensor, sources: Tensor, targets: Tensor) -> None:
    paddle.index_put_(stored, (targets,), paddle.index_select(stored, sources))


def angles_of(layout: Layout, rotary: Tensor, axes: Tensor | None) -> Tensor:
    """Each token's cosines and sines, as [tokens, 1, width]."""
    if axes is None:
        return paddle.index_select(rotary, layout.positions).reshape([-1, 1, rotary.shape[1]])
    angles, *others = (paddle.index_select(rotary, coordinates) for coordinates in layout.coordinates)
    axes = paddle.concat([axes, axes], axis=1).expand(angles.shape)
    for axis, other in enumerate(others, 1):
        angles = paddle.where(axes >= layout.memory.full([1], axis), other, angles)
    return angles.reshape([-1, 1, rotary.shape[1]])


def rotate_and_cache(
    qkv: Tensor,
    cache: Cache,
    layout: Layout,
    angles: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
    queries_only: bool,
) -> Tensor | None:
    """`Backend.rotate_and_cache`. Returns the queries, if there are any."""
    heads = qkv.reshape([qkv.shape[0], -1, cache.head_dim])
    query_norm, key_norm = head_norms or (None, None)
    if queries_only:
        return _rotated(heads, query_norm, angles).reshape(qkv.shape)
    first_value = heads.shape[1] - (0 if cache.latent else cache.kv_heads)
    first_key = first_value - cache.kv_heads
    keys = _rotated(heads[:, first_key:first_value], key_norm, angles)
    values = None if cache.latent else heads[:, first_value:]
    cache.write(layout.window_slots if cache.windowed else layout.slots, keys, values)
    return _rotated(heads[:, :first_key], query_norm, angles).reshape([qkv.shape[0], -1]) if first_key else None


def _rotated(heads: Tensor, norm: Norm | None, angles: Tensor | None) -> Tensor:
    heads = heads if norm is None else norm.of(heads)
    if angles is None:
        return heads
    width, half = angles.shape[2], angles.shape[2] // 2
    x, y, cosines, sines = heads[:, :, :half], heads[:, :, half:width], angles[:, :, :half], angles[:, :, half:]
    unturned = [heads[:, :, width:]] if width < heads.shape[2] else []
    return paddle.concat([x * cosines - y * sines, y * cosines + x * sines, *unturned], axis=2)


def attend(queries: Tensor, cache: Cache, layout: Layout, attention: Attention) -> Tensor:
    """All tiles of queries go through their keys together, a pass at a time, with a running softmax."""
    view, tiles = layout.view(attention, cache.windowed), layout.shape.tiles
    kv_heads, head_dim, rows = cache.kv_heads, cache.head_dim, tiles * layout.shape.tile_queries
    group = queries.shape[1] // (kv_heads * head_dim)
    tiled = paddle.index_select(queries * attention.scale, view.tokens).reshape([rows, kv_heads, -1])
    tiled = tiled.transpose([1, 0, 2]).reshape([kv_heads * tiles, -1, head_dim])  # a row for each query and its group

    largest = layout.memory.full([*tiled.shape[:2], 1], -1e38)
    total, mixed = layout.memory.full(largest.shape, 0), layout.memory.full(tiled.shape, 0)
    if attention.sinks is not None:  # as if an earlier pass had met one key, whose value is zero
        sinks = attention.sinks.reshape([kv_heads, 1, group]).expand([kv_heads, rows, group])
        largest, total = sinks.reshape(largest.shape), total + 1
    for positions, slots, offsets in view.passes():
        keys, values = cache.read(slots, tiles)
        if attention.bias is not None:
            offsets = offsets + _bias(attention.bias, (positions - view.positions).cast("float32"), kv_heads)
        scores = paddle.matmul(tiled, keys, transpose_y=True)
        scores = scores if attention.cap is None else capped(scores, attention.cap)
        scores = (scores.reshape([kv_heads, rows, group, -1]) + offsets).reshape(scores.shape)

        previous, largest = largest, paddle.maximum(largest, scores.max(axis=2, keepdim=True))
        weights, decay = paddle.exp(scores - largest), paddle.exp(previous - largest)
        total = total * decay + weights.sum(axis=2, keepdim=True)
        mixed = mixed * decay + paddle.matmul(weights, values)

    mixed = (mixed / total).reshape([kv_heads, rows, -1]).transpose([1, 0, 2]).reshape([rows, -1])
    return paddle.index_select(mixed, layout.tiled_rows)


def _bias(table: Tensor, distances: Tensor, kv_heads: int) -> Tensor:
    """[kv_heads, rows, group, keys], from key − query positions, [rows, keys]."""
    reach = table.shape[1] // 2
    relu = paddle.nn.functional.relu
    columns = (relu(distances + reach) - relu(distances - reach)).cast("int32")  # clip(…) + reach; HPU has no clip
    bias = paddle.index_select(table, columns.reshape([-1]), axis=1)
    return bias.reshape([kv_heads, -1, *distances.shape]).transpose([0, 2, 1, 3])
