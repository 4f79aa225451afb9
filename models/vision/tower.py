"""Runs a vision transformer on tiles, and keeps the rows of their tokens until the decoder has read them.

    host ──write──▶ pixels, positions ──patch step──▶ a store of patches ──token step──▶ a store of tokens ──▶ decoder
                                         a span for   for each exit       merges and     for each exit
                                         each tile                        projects

A patch has the same slot in the KV cache and in each store of patches. A block's keys are not needed once it has
attended, so all blocks take turns in one cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...ops import NULL_BLOCK, Batch, Capacity, SetupError, Span
from ...ops.backend import Rows, RowStore
from ..layers.linear import RowLayout
from ..layers.loader import Loader
from .blocks import Transformer
from .cutters import Size
from .tile import Tile

_BLOCK = 16  # patches in a block of the tower's KV cache
_PAST_NULL = _BLOCK - 1  # added to a token's slot, as padding may write to all of the null block
_STEP_TILES = 64
_STEP_PATCHES = 2048  # tiles share a step up to so many, or to as many as the device wants of a prompt's tokens
_STEP_TOKENS = 1024  # bounds the token step's workspace, however large a tile is

Placed = tuple[Tile, np.ndarray]  # with a slot for each of its tokens


class VisionTower:
    """A `Tower`."""

    def __init__(self, transformer: Transformer, loader: Loader, text_width: int, most_tokens: int) -> None:
        """`most_tokens` are those of the largest tile."""
        # A tower is bound by arithmetic, where 4 bits gain nothing on 8, and keeps no keys that 8 bits could shrink.
        quantization = "int8" if loader.int4 else loader.precision.quantization
        self._precision = replace(loader.precision, quantization=quantization, cache=None)
        loader = replace(loader, precision=self._precision, int4=None, outliers=None, norm_offset=0.0)
        self._backend, self._shape, self._patches = loader.backend, transformer.shape, transformer.patches
        self._network = transformer.load(loader, text_width, most_tokens)
        self._text_width, self._most_tokens = text_width, most_tokens
        self._positioned: set[tuple[int, Size]] = set()  # the first slot and grid of each tile in the last step
        self.bytes_per_slot = len(self._network.exits) * text_width * self._precision.itemsize

    def allocate(self, slots: int) -> None:
        self._check_room(slots)
        ops, shape, exits, per_token = self._backend, self._shape, self._network.exits, self._patches.per_token
        largest = self._most_tokens * per_token
        self._budget = min(max(_STEP_PATCHES, ops.info.batch_defaults.prompt_tokens), slots * per_token)
        patches = max(largest, self._budget)
        blocks = 1 + patches // _BLOCK + _STEP_TILES  # the null block, and a partial one for each tile

        def store(slots: int, width: int) -> RowStore:
            return ops.new_store(slots, width, self._precision)

        self._cache = ops.new_cache(blocks, _BLOCK, shape.kv_heads, shape.head_dim, self._precision)
        self._pixels = store(blocks * _BLOCK, self._patches.width)
        self._positions = store(blocks * _BLOCK, shape.width) if self._network.positions else None
        self._patch_stores = [store(blocks * _BLOCK, shape.width) for _ in exits]
        self._token_stores = [store(_PAST_NULL + slots, self._text_width) for _ in exits]
        self._patch_batch = Batch(Capacity(patches, _STEP_TILES, 1, largest, _BLOCK, 1, images=True))
        self._patch_step = ops.capture(self._patch_batch, self._transform)
        tokens = min(patches // per_token, _STEP_TOKENS)
        self._token_batch = Batch(Capacity(tokens, 1, 1, tokens, _BLOCK, 1))
        self._token_step = ops.capture(self._token_batch, self._project)

    def encode(self, tiles: Sequence[Placed]) -> None:
        for step in self._steps(tiles):
            spans, slot = [], _BLOCK
            for tile, _ in step:
                spans.append(self._write(tile, slot))
                slot += len(spans[-1].blocks) * _BLOCK
            self._positioned = {(span.gather_slots[0], tile.grid) for span, (tile, _) in zip(spans, step, strict=True)}
            self._patch_batch.fill(spans)
            self._patch_step()
            sources = [slot for span in spans for slot in span.gather_slots[:: self._patches.per_token]]
            targets = [slots[self._patches.arrangement(tile.grid).tokens] for tile, slots in step]
            self._merge(sources, np.concatenate(targets))

    def splice(self, x: Rows, batch: Batch) -> Rows:
        """The decoder's embeddings, with the images' rows in place of the placeholders'."""
        return self._backend.gather(self._token_stores[0], batch, _PAST_NULL, into=x)

    def deepstack(self, x: Rows, batch: Batch, number: int) -> Rows:
        """The input of the decoder's block with this number, plus the images' rows from the exit that feeds it."""
        ops, stores = self._backend, self._token_stores
        return ops.add(x, ops.gather(stores[number], batch, _PAST_NULL)) if 0 < number < len(stores) else x

    def _check_room(self, slots: int) -> None:
        """Refuse a limit for which the largest image would take over half of an accelerator's free memory.

        On the host, only the pages that an image reaches cost anything.
        """
        if self._backend.info.on_host or self._most_tokens <= _STEP_TOKENS:
            return
        shape, pixels = self._shape, self._patches.width
        workspace = 4 * (shape.inner + 7 * shape.width + pixels)  # of a patch, roughly
        stores = self._precision.itemsize * ((3 + len(self._network.exits)) * shape.width + pixels)
        needed = self._most_tokens * self._patches.per_token * (workspace + stores) + slots * self.bytes_per_slot
        if 2 * needed > (free := self._backend.free_memory()):
            raise SetupError(
                f"An image of {self._most_tokens:,} tokens needs about {needed / 2**30:.1f} GiB in the vision tower, "
                f"and the device has {free / 2**30:.1f} GiB free for that and the KV cache. Set model.image_tokens "
                f"to {max(self._most_tokens * free // (3 * needed), 1)} or fewer, which shrinks larger images."
            )

    def _steps(self, tiles: Sequence[Placed]) -> Iterator[list[Placed]]:
        """The tiles, in runs that fit the budget. A larger tile has a step to itself."""
        step: list[Placed] = []
        patches = 0
        for tile, slots in tiles:
            count = tile.tokens * self._patches.per_token
            if step and (patches + count > self._budget or len(step) == _STEP_TILES):
                yield step
                step, patches = [], 0
            step.append((tile, slots))
            patches += count
        if step:
            yield step

    def _write(self, tile: Tile, slot: int) -> Span:
        """Put a tile's inputs in the stores, from a block's first slot on. Equal grids keep the last positions."""
        order, positions = self._patches.arrangement(tile.grid), self._network.positions
        self._backend.write(self._pixels, slot, self._patches.pixels(tile))
        if positions and (slot, tile.grid) not in self._positioned:
            self._backend.write(self._positions, slot, positions(order))
        count = len(order.coordinates)
        blocks, slots = range(slot // _BLOCK, -(-(slot + count) // _BLOCK)), range(slot, slot + count)
        return Span(
            [0] * count, 0, count, blocks, gather_slots=slots, coordinates=order.coordinates, groups=order.windows
        )

    def _merge(self, sources: list[int], targets: np.ndarray) -> None:
        """Make the tokens whose first patches are in the slots `sources`."""
        batch, most = self._token_batch, self._token_batch.capacity.tokens
        for first in range(0, len(sources), most):
            reads = sources[first : first + most]
            batch.fill([Span([0] * len(reads), 0, len(reads), [NULL_BLOCK] * most, gather_slots=reads)])
            batch.tokens["slot"][: len(reads)] = _PAST_NULL + targets[first : first + most]  # they form no blocks
            self._token_step()

    def _transform(self) -> None:
        ops, network, batch = self._backend, self._network, self._patch_batch
        layout = RowLayout(batch)
        x = ops.gather(self._positions, batch) if network.positions else None
        x = network.embed(ops.gather(self._pixels, batch), layout, add_to=x)
        for done, block in enumerate(network.blocks, 1):
            x = block.finish(x, block.mix(x, self._cache, batch), None, layout)
            for exit, store in zip(network.exits, self._patch_stores, strict=True):
                if exit.after == done:
                    ops.store(exit.norm(x, layout) if exit.norm else x, store, batch)

    def _project(self) -> None:
        ops, batch = self._backend, self._token_batch
        for exit, source, target in zip(self._network.exits, self._patch_stores, self._token_stores, strict=True):
            patches = [ops.gather(source, batch, offset) for offset in range(self._patches.per_token)]
            ops.store(exit.project(exit.merge(ops, patches, self._shape.width), RowLayout(batch)), target, batch)
