"""The pool of KV-cache blocks, which shares full blocks by their content."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b


def digest(tokens: Sequence[int], parent: bytes = b"") -> bytes:
    """Names `tokens` together with all that `parent` names. At 128 bits, equal names mean equal content."""
    return blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


@dataclass(slots=True)
class BlockTable:
    """The blocks that hold one text's keys and values. Only the pool changes it."""

    salt: bytes = b""  # whatever else, besides the tokens, the keys and values depend on
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of the text's first full blocks; they outlive a release
    published: int = 0  # leading blocks that are complete, and never written again


class BlockPool:
    """Blocks 1 to `size`, each of which is held by tables, idle (free, but still cached), or blank.

    A block's memory is first touched when it is first handed out. So the pool takes a used block where it can, and
    takes a new one in place of an idle one only while it has no more than `retained` idle blocks.
    """

    def __init__(self, size: int, block_size: int, prefix: bool = True, retained: int | None = None) -> None:
        self.size = size
        self.block_size = block_size
        self.free = size  # idle blocks included
        self._prefix = prefix
        self._retained = size if retained is None else retained
        self._holders = [0]  # by block, as far as blocks have been touched; block 0 is the null block
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def touched(self) -> int:
        """How many blocks have ever been handed out."""
        return len(self._holders) - 1

    def emptied(self) -> "BlockPool":
        """A pool like this one, with nothing held or cached."""
        return BlockPool(self.size, self.block_size, self._prefix, self._retained)

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def match(self, table: BlockTable, tokens: Sequence[int], limit: int) -> list[int]:
        """The cached blocks that `tokens[:limit]` begins with."""
        hits: list[int] = []
        for index in range(limit // self.block_size if self._prefix else 0):
            block = self._block_of.get(self._hash(table, tokens, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def cost(self, hits: Sequence[int], positions: int) -> int:
        """How many free blocks it takes to claim `hits` and then resize to `positions`."""
        return self.blocks_for(positions) - sum(block not in self._idle for block in hits)

    def claim(self, table: BlockTable, hits: Sequence[int]) -> None:
        """Start an empty table with what `match` has just found."""
        for block in hits:
            if not self._holders[block]:
                del self._idle[block]
                self.free -= 1
            self._holders[block] += 1
        table.blocks += hits
        table.published = len(hits)

    def resize(self, table: BlockTable, positions: int) -> None:
        """Take or give back blocks, so that the table just covers `positions`. Enough of them must be free."""
        blocks, count = table.blocks, self.blocks_for(positions)
        while len(blocks) < count:
            blocks.append(self._take())
        while len(blocks) > count:  # last first, so that a prefix stays cached for longer than what follows it
            self._give_back(blocks.pop())
        table.published = min(table.published, count)

    def release(self, table: BlockTable) -> None:
        self.resize(table, 0)

    def publish(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Let others match the full blocks of `tokens[:computed]`, which must be final: no draft token among them."""
        while self._prefix and table.published < computed // self.block_size:
            name, block = self._hash(table, tokens, table.published), table.blocks[table.published]
            if self._block_of.setdefault(name, block) == block:
                self._hash_of[block] = name
            table.published += 1

    def check(self, tables: Iterable[BlockTable]) -> None:
        """Audit the pool against every table that holds blocks."""
        tables = list(tables)
        held = Counter(block for table in tables for block in table.blocks)
        assert held == {block: count for block, count in enumerate(self._holders) if count}, "a count is wrong"
        assert sorted([*held, *self._blank, *self._idle]) == list(range(1, self.touched + 1)), "a block is lost"
        assert self.touched <= self.size and self.free == self.size - len(held), "the free count is wrong"
        assert self._block_of == {name: block for block, name in self._hash_of.items()}, "the index is wrong"
        assert self._idle.keys() == self._hash_of.keys() - held.keys(), "a blank block is cached, or an idle one is not"
        writable = [block for table in tables for block in table.blocks[table.published :]]
        assert all(held[block] == 1 and block not in self._hash_of for block in writable), "a writable block is shared"

    def _hash(self, table: BlockTable, tokens: Sequence[int], index: int) -> bytes:
        if index == len(table.hashes):
            start = index * self.block_size
            table.hashes.append(
                digest(tokens[start : start + self.block_size], table.hashes[-1] if index else table.salt)
            )
        return table.hashes[index]

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self.touched < self.size and len(self._idle) <= self._retained:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        self.free -= 1
        return block

    def _give_back(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        self.free += 1
        if block in self._hash_of:
            self._idle[block] = None
        else:
            self._blank.append(block)
