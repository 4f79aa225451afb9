"""The allocator of KV-cache blocks, with prefix caching. The target, draft models and draft heads each have a pool."""

import marshal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from ....ops import NULL_BLOCK, Span
from .pool import Pool
from .states import RecurrentState, StatePool
from .successors import Key, Successor, Successors
from .windows import WindowPool, WindowTable

_WORTH_A_STEP = 4  # tokens that a sequence must stand to gain from a block, to wait until it is written


def block_hash(keys: Iterable[Key], parent: bytes = b"") -> bytes:
    """Hashes `keys` together with the hash of all that precedes them. At 128 bits, collisions can be ignored."""
    return blake2b(parent + marshal.dumps(list(keys), 2), digest_size=16).digest()  # later versions note identities


@dataclass(slots=True)
class BlockTable:
    """The blocks that hold one sequence's keys and values. Only the pool changes it."""

    salt: bytes = b""  # whatever else the keys and values depend on, such as an adapter: the first hash's parent
    digests: dict[int, bytes] = field(default_factory=dict)  # of the image tiles that begin at these positions
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of the leading full blocks; they outlive a preemption
    published: int = 0  # how many leading blocks may be shared, and so are never written again
    window: WindowTable | None = None  # for sliding-window layers
    state: RecurrentState | None = None  # for recurrent layers
    expected: Sequence[bytes] = ()  # while the sequence waits, the hashes of the blocks that it could share
    matched: int = 0  # blocks that `match` last found, before windows and states cut that prefix short
    has_waited: bool = False  # for a block to copy from
    frozen_at: int = 0  # once its sequence has finished, the positions that it keeps for the branches

    def keys(self, tokens: Sequence[int], start: int, end: int) -> Sequence[Key]:
        """What the prefix cache knows these positions by. All images have the same placeholders for tokens."""
        if not self.digests:
            return tokens[start:end]
        return [self.digests.get(position, token) for position, token in enumerate(tokens[start:end], start)]

    def hash_before(self, index: int) -> bytes:
        return self.hashes[index - 1] if index else self.salt

    def resumes_at(self, computed: int) -> int:
        """The position where the next span starts. A recurrent state lags by the accepted tokens of a draft."""
        return min(computed, self.state.end) if self.state else computed


class BlockPool(Pool):
    """One model's cache: the blocks of its full-attention layers, kept in step with its `windows` and `states`.

    A sequence starts with `match` and `allocate`, or as a `branch`. It gets spans from `prefill` or `extend`, and ends
    with `release`, or with `freeze` if others branch from it.

    `size` and `free` count only full-attention blocks, and decide whether a sequence fits when it runs alone. So
    `windows` must hold what one query sees, or else as many blocks as this pool.
    """

    def __init__(
        self,
        size: int,
        block_size: int,
        prefix: bool = True,
        retained: int | None = None,
        windows: WindowPool | None = None,
        states: StatePool | None = None,
        partial_hits: bool = False,
    ) -> None:
        """With `partial_hits`, a prefix hit may end within a block. A recurrent state cannot be had there."""
        super().__init__(size, block_size, retained)
        self._caches_prefixes = prefix
        self.windows, self.states = windows, states
        self._successors = Successors() if partial_hits and prefix and not states else None

    @property
    def spare(self) -> int:
        """By how many blocks the tables can be extended, those of sliding windows included."""
        return min(self.free, self.windows.free) if self.windows else self.free

    @property
    def group_sizes(self) -> tuple[int, int]:
        """How many blocks there are for sliding windows, and how many slots for recurrent state."""
        return self.windows.size if self.windows else 0, self.states.size if self.states else 0

    def emptied(self) -> "BlockPool":
        """A pool like this one, with nothing held or cached."""
        windows, states = self.windows and self.windows.emptied(), self.states and self.states.emptied()
        prefix, partial_hits = self._caches_prefixes, self._successors is not None
        return BlockPool(self.size, self.block_size, prefix, self._retained, windows, states, partial_hits)

    # Starting a sequence

    def expect(self, table: BlockTable, tokens: Sequence[int], limit: int) -> None:
        """Announce a waiting sequence, so that those before it snapshot their recurrent state where it can resume."""
        if self.states and not table.expected:
            table.expected = self._hashes(table, tokens, limit)
            self.states.expect(table.expected)

    def should_wait(self, table: BlockTable, tokens: Sequence[int], limit: int) -> bool:
        """Whether the step being planned writes a snapshot, or a block to copy, that this sequence could use next."""
        if self.states:
            return self.states.is_writing(table.expected)
        if not (self._successors and self._successors.unwritten) or table.has_waited:
            return False
        count = len(self.match(table, tokens, limit))
        later, now = (
            self._successor(blocks, table, tokens, count, limit)[1]
            for blocks in (self._successors.unwritten, self._successors.written)
        )
        table.has_waited = later >= now + _WORTH_A_STEP
        return table.has_waited

    def match(self, table: BlockTable, tokens: Sequence[int], limit: int) -> list[int]:
        """The cached blocks that `tokens[:limit]` begins with, as far as every kind of layer can resume from them."""
        hits: list[int] = []
        for index in range(limit // self.block_size if self._caches_prefixes else 0):
            block = self._block_of.get(self._hash(table, tokens, index))
            if block is None:
                break
            hits.append(block)
        table.matched = len(hits)
        resumable = [pool.resumable(table.hashes[: len(hits)]) for pool in (self.windows, self.states) if pool]
        return hits[: max(set.intersection(*resumable), default=0)] if resumable else hits

    def cost(self, hits: Sequence[int], positions: int) -> int:
        """How many free blocks `allocate` would use up. A hit that another sequence holds costs none."""
        return self.blocks_for(positions) - sum(block not in self._idle for block in hits)

    def allocate(
        self, table: BlockTable, hits: Sequence[int], positions: int, keep_free: int = 0, whole: bool = False
    ) -> bool:
        """Fill an empty table with the `hits` that `match` has just found, and with new blocks up to `positions`.

        It takes nothing and returns False unless that leaves `keep_free` blocks, and as large a share of the windows'.
        `whole` says that the prefill will not be chunked, so that its windows cannot slide.
        """
        hashes, windows, states = table.hashes[: len(hits)], self.windows, self.states
        if self.cost(hits, positions) > self.free - keep_free:
            return False
        if windows and windows.cost(hashes, positions, whole) > windows.free - keep_free * windows.size // self.size:
            return False
        if states and states.cost(hashes) > states.free:
            return False
        for block in hits:
            self._hold(block)
        table.blocks += hits
        table.published = len(hits)
        table.window = windows.open(hashes) if windows else None
        table.state = states.open(hashes, parting=table.matched) if states else None
        self._stop_expecting(table)
        self.resize(table, positions)
        return True

    def copy_partial_hit(self, table: BlockTable, tokens: Sequence[int], limit: int) -> int:
        """Fill a newly allocated table's first own block from a cached one. Returns how many positions that gains."""
        index = table.published
        source, count = self._successor(
            self._successors.written if self._successors else {}, table, tokens, index, limit
        )
        if count and self.windows and table.window and not self.windows.copy_hit(table.window, self._hash_of[source]):
            return 0
        if count:
            self._copy(source, table.blocks[index])
        return count

    def can_branch(self, parent: BlockTable, positions: int, last: bool, whole: bool) -> bool:
        """Whether enough is free for `branch`, and then to cover `positions`. `whole` is as for `allocate`."""
        copied, more = bool(not last and parent.frozen_at % self.block_size), self.blocks_for(positions)
        more -= len(parent.blocks)
        if self.windows and copied + (more if whole else min(more, 1)) > self.windows.free:
            return False
        if self.states and parent.state and self.states.branch_cost(parent.state, last) > self.states.free:
            return False
        return copied + more <= self.free

    def branch(self, table: BlockTable, parent: BlockTable, last: bool) -> None:
        """Fill an empty table with all that a frozen one holds. It shares the full blocks, and copies a partial one.

        The `last` branch takes them all instead, and leaves the parent empty.
        """
        table.hashes, table.published = parent.hashes[: parent.published], parent.published
        if self.states and parent.state:
            table.state = self.states.branch(parent.state, last)
        if last:
            table.blocks, table.window = parent.blocks, parent.window
            parent.blocks, parent.window, parent.state = [], None, None
        else:
            table.blocks = self._shared(parent.blocks, parent.published)
            table.window = self.windows.branch(parent.window) if self.windows and parent.window else None

    # Planning a step

    def resize(self, table: BlockTable, positions: int) -> None:
        """Take or give back blocks, so that the table just covers `positions`. Enough of them must be free.

        A sliding window only shrinks here. It grows with each span, in `extend` and `prefill`.
        """
        blocks, count = table.blocks, self.blocks_for(positions)
        while len(blocks) < count:
            blocks.append(self._take())
        while len(blocks) > count:  # last first, so that a prefix stays cached for longer than what follows it
            self._give_back(blocks.pop())
        table.published = min(table.published, count)
        if self.windows and table.window:
            self.windows.shrink(table.window, count)

    def extend(self, table: BlockTable, positions: int) -> None:
        """Cover a decoding span that ends at `positions`, in the sliding window too. Enough blocks must be spare."""
        self.resize(table, positions)
        if self.windows and table.window:
            self.windows.cover(table.window, positions)

    def reach(self, table: BlockTable, end: int) -> int:
        """How far towards `end` the table's sliding window can be made to cover."""
        return min(end, self.windows.reach(table.window)) if self.windows and table.window else end

    def prefill(self, table: BlockTable, tokens: Sequence[int], end: int, final: int, whole: bool = False) -> int:
        """Prepare a span that the table covers. Returns its end: `end`, unless a window or a state must stop sooner.

        Tokens before `final` are no drafts. Each layer writes all of a step's keys before it attends, so their blocks
        are published at once, for other spans of the same step to share.
        """
        end = self.reach(table, end)
        if self.states and table.state and self._caches_prefixes:
            end = self.states.plan_span(table.state, self._hashes(table, tokens, final), len(tokens), end, whole)
        if self.windows and table.window:
            self.windows.cover(table.window, end)
        self._publish(table, tokens, min(end, final), is_written=False)
        return end

    def seal(self, step: Iterable[tuple[BlockTable, Span, int]]) -> None:
        """Write window tables and state slots into a planned step's spans. Each comes with where its draft begins."""
        windows, states = self.windows, self.states
        if self._successors:
            self._successors.end_step()
        for table, span, draft_start in step if windows or states else ():
            final = draft_start if draft_start < span.end and span.fed < 0 else span.end
            if windows and (window := table.window):
                span.window_blocks = window.blocks
                windows.slide(window, final)  # whoever takes these blocks writes them in a later step
            if states and (state := table.state):
                span.start = state.end
                span.recurrence = states.advance(state, final)

    # After a step

    def publish(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Put the full blocks of `tokens[:computed]` in the prefix cache. No unverified draft may be among them."""
        self._publish(table, tokens, table.resumes_at(computed), is_written=True)  # what follows is written once more

    def freeze(self, table: BlockTable, positions: int) -> None:
        """Keep a finished sequence's `positions` for its branches. Nothing writes to its full blocks again."""
        self.resize(table, positions)
        table.frozen_at, table.published = positions, positions // self.block_size
        if table.window:
            table.window.published = table.published
        if table.state:
            table.state.frozen = True

    def release(self, table: BlockTable) -> None:
        self.resize(table, 0)
        if self.states and table.state:
            self.states.close(table.state)
        table.window = table.state = None
        self._stop_expecting(table)

    def check(self, tables: Iterable[BlockTable]) -> None:
        """Audit the pool against every table that holds blocks."""
        tables = list(tables)
        self._audit(
            (block for table in tables for block in table.blocks),
            (block for table in tables for block in table.blocks[table.published :]),
        )
        if self.windows:
            self.windows.check([table.window for table in tables if table.window])
        if self.states:
            self.states.check([table.state for table in tables if table.state])

    def _publish(self, table: BlockTable, tokens: Sequence[int], computed: int, is_written: bool) -> None:
        size = self.block_size
        while self._caches_prefixes and (index := table.published) < computed // size:
            if self._index(block := table.blocks[index], self._hash(table, tokens, index)) and self._successors:
                successor = Successor(block, table.keys(tokens, index * size, (index + 1) * size))
                self._successors.add(table.hash_before(index), successor, is_written)
            table.published += 1
        if self.windows and table.window:
            self.windows.publish(table.window, table.hashes, table.published)

    def _successor(
        self, blocks: dict[bytes, Successor], table: BlockTable, tokens: Sequence[int], index: int, limit: int
    ) -> tuple[int, int]:
        """The block that follows the table's first `index`, and how many of `tokens[:limit]` it has in their places."""
        if not (successor := blocks.get(table.hash_before(index))):
            return NULL_BLOCK, 0
        start = index * self.block_size
        return successor.block, successor.common(table.keys(tokens, start, min(start + self.block_size - 1, limit)))

    def _evict(self, idle: int) -> None:
        super()._evict(idle)
        if self._successors:
            self._successors.forget(idle)

    def _hash(self, table: BlockTable, tokens: Sequence[int], index: int) -> bytes:
        hashes = table.hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            hashes.append(
                block_hash(table.keys(tokens, start, start + self.block_size), table.hash_before(len(hashes)))
            )
        return hashes[index]

    def _hashes(self, table: BlockTable, tokens: Sequence[int], limit: int) -> list[bytes]:
        """The hashes of the full blocks of `tokens[:limit]`, or none without prefix caching."""
        count = limit // self.block_size if self._caches_prefixes else 0
        if count > 0:
            self._hash(table, tokens, count - 1)
        return table.hashes[:count]

    def _stop_expecting(self, table: BlockTable) -> None:
        if self.states:
            self.states.stop_expecting(table.expected)
            table.expected = ()
