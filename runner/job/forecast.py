"""Predicts `computed_tokens`, by standing in for an engine that has no weights."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count, takewhile
from operator import eq

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import Entropy
from ..engine.cache.blocks import BlockTable, block_hash
from ..engine.cache.successors import Key
from ..engine.model_info import ModelInfo
from ..engine.request import Handle, Output, Request, Result
from ..engine.runner import start_request
from ..engine.statistics import Statistics
from ..settings.engine import CacheSettings

_CACHED_BLOCKS = 1 << 15  # in the order of the plan, rows need few
_FOLLOWERS = 4


class Forecast:
    """A `RequestQueue` that checks each request and counts its positions. Its results are empty, or failures."""

    wants_more = True

    def __init__(self, model_info: ModelInfo, checkpoint: Checkpoint, cache: CacheSettings) -> None:
        self.fewest = self.most = 0
        self._model_info, self._block_size = model_info, cache.block_size
        self._caches = cache.prefix and (checkpoint.embedder is None or checkpoint.embedder.splits)
        # By block hash, least recently used first: the latest blocks that have followed that prefix.
        self._cached: OrderedDict[bytes, tuple[Sequence[Key], ...]] = OrderedDict()
        self._capacity = cache.num_blocks or _CACHED_BLOCKS
        self._handles = count()
        self._outputs: list[Output] = []

    @property
    def busy(self) -> bool:
        return bool(self._outputs)

    def add(self, request: Request) -> Handle:
        handle = next(self._handles)
        try:
            state = start_request(request, self._model_info, Entropy.OFF, Statistics())
        except ValueError as error:
            self._outputs += request.failures(handle, str(error))
            return handle
        prompt, answers = self._prompt_positions(request), state.positions_after_prompt()
        self.fewest += prompt[0] + answers[0]
        self.most += prompt[1] + answers[1]
        self._outputs += [Output(handle, Result(sample), sample == request.samples[-1]) for sample in request.samples]
        return handle

    def step(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def describe(self, duplicates: int) -> str:
        tokens = f"{self.fewest:,}" if self.fewest == self.most else f"{self.fewest:,} to {self.most:,}"
        copies = f", and {duplicates:,} results to copy from equal requests" if duplicates else ""
        return f"{tokens} tokens to compute{copies}"

    def _prompt_positions(self, request: Request) -> tuple[int, int]:
        """The fewest and the most that the prefix cache does not spare.

        Whole blocks are found for certain. Whether the beginning of one more can be copied depends on the batch.
        """
        tokens, size, sampling, salt = request.prompt, self._block_size, request.sampling, request.adapter or ""
        generates_nothing = not (sampling.max_tokens or sampling.choices or self._model_info.pipeline)
        if generates_nothing if request.continuation is None else not request.continuation:
            scored = len(tokens) - 1 if sampling.prompt_logprobs else 0
            return scored, scored
        if self._model_info.start_token is not None:  # the encoder's input is cached only whole
            missing = 0 if self._look_up([tokens], salt.encode())[0] else len(tokens)
            if not self._caches and request.continuation is None and not request.sampling.choices:
                missing *= len(request.samples)  # which find each other's encoding only in the cache
            return missing, missing
        table = BlockTable(digests=self._model_info.prompt_of(request).images.digests)
        blocks = [table.keys(tokens, start, start + size) for start in range(0, len(tokens), size)]
        hits, beginning = self._look_up(blocks, salt.encode())
        if request.sampling.prompt_logprobs:
            return len(tokens), len(tokens)
        limit = len(tokens) - 1  # the last position is computed in any case, for its logits
        return len(tokens) - min(size * hits + beginning, limit), len(tokens) - size * min(hits, limit // size)

    def _look_up(self, blocks: list[Sequence[Key]], salt: bytes) -> tuple[int, int]:
        """How many leading blocks are cached, and how many tokens of the next. Afterwards all are cached."""
        cached, hashes = self._cached, [salt]
        for block in blocks:
            hashes.append(block_hash(block, hashes[-1]))
        hits = next((at for at, hashed in enumerate(hashes[1:]) if hashed not in cached), len(blocks))
        rivals = cached.get(hashes[hits], ()) if hits < len(blocks) else ()
        beginning = max((_common_length(blocks[hits], rival) for rival in rivals), default=0)
        for at in reversed(range(len(hashes))) if self._caches else ():  # a prompt's end is evicted first
            followers = cached.pop(hashes[at], ())
            is_new = hits <= at < len(blocks)
            cached[hashes[at]] = (blocks[at], *followers[: _FOLLOWERS - 1]) if is_new else followers
        while len(cached) > self._capacity:
            cached.popitem(last=False)
        return hits, beginning


def _common_length(tokens: Sequence[Key], others: Sequence[Key]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, tokens, others)))
