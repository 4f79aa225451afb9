"""A CUDA backend that is one rank of a tensor-parallel model. Its all-gathers replay inside its CUDA graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..batch import TOKEN, Batch
from ..collective import Collective, Member
from . import rows as rowwise
from .backend import CudaBackend, _field
from .launch import Extent, Launch, covering, tiles
from .memory import Memory, stored
from .packing import Packed
from .paddle_memory import PaddleMemory, _start_of
from .products import Matrices
from .tensors import FLOAT32, INT32, Pointer, Rows

_ROWS, _COLUMNS = 8, 256  # that one program copies
_TOKENS = 128  # that one program locates


class AllGather(Launch):
    """An NCCL call among the launches: it puts the first `size` bytes of every rank's `sent` into `received`."""

    def __init__(self, sent: Pointer, received: Pointer, size: int) -> None:
        super().__init__("all_gather", (1,), sent=sent, received=received)
        self.size = size


class RankMemory(PaddleMemory):
    """The memory of the GPU that has the rank's number. It can bind an `AllGather`."""

    def __init__(self, member: Member) -> None:
        super().__init__(member.rank)
        self._peers = Collective(member, "gpu")
        self._peers.all_gather(self.allocate(16 * member.size), self.allocate(16))  # NCCL cannot connect in a graph
        self.synchronize()

    def bind(self, launch: Launch) -> Callable[[int], None]:
        if not isinstance(launch, AllGather):
            return super().bind(launch)
        sent = _start_of(self._paddle, launch.buffers[0], launch.size)
        received = _start_of(self._paddle, launch.buffers[1], launch.size * self._peers.size)
        return lambda stream: self._peers.all_gather(received, sent)


class CudaRank(CudaBackend):
    def __init__(self, member: Member, memory: Memory | None = None, tune: bool = False) -> None:
        """A `memory` that is given must be able to bind an `AllGather`."""
        super().__init__(memory or RankMemory(member), tune)
        self._member = member

    def as_share(self, weight: Matrices, outputs: int) -> Matrices:
        return replace(weight, all_outputs=outputs) if isinstance(weight, Packed) else weight

    def all_gather(self, x: Rows, widths: Sequence[int]) -> Rows:
        program, widest, edges = self._program, max(widths), np.cumsum([0, *widths])
        if x.width < widest or x.start.offset:  # all send as many bytes, from the start of a buffer
            roomy = Rows(program.allocate(x.start.dtype, x.count.limit * widest), x.count, x.width)
            x = rowwise.gather(program, "all_gather", x.data, roomy)
        received, out = self._all_gathered(x, widest), program.rows(x.count, sum(widths), x.start.dtype)
        arguments: dict[str, Any] = {"parts": received, "edges": stored(self._memory, edges, INT32), "out": out.data}

        def launch(rows: int) -> Launch:
            return Launch(
                "ranks.interleave",
                (tiles(rows, _ROWS), tiles(widest, _COLUMNS), len(widths)),
                **arguments,
                **x.count.arguments,
                stride=rows * widest,
                out_width=Extent(out.width),
                ROWS=_ROWS,
                COLUMNS=_COLUMNS,
            )

        program.add("all_gather", x.count, launch)
        return out

    def embed_shared(self, table: Matrices, batch: Batch, scale: float, edges: Sequence[int]) -> Rows:
        """Every rank looks up every token, and each token's row is then taken from the rank that has it."""
        program, on_device = self._program, self._batches[batch]
        count, (ids, stride) = on_device.token_count, _field(on_device.tokens, TOKEN, "id")
        own, places = (program.allocate(INT32, count.limit) for _ in range(2))
        arguments: dict[str, Any] = {"edges": stored(self._memory, np.array(edges), INT32), **count.arguments}

        def launch(rows: int) -> Launch:
            return Launch(
                "ranks.locate",
                (tiles(rows, _TOKENS),),
                ids=ids,
                id_stride=stride,
                own=own,
                places=places,
                **arguments,
                rank=self._member.rank,
                ranks=self._member.size,
                rows_sent=rows,
                TOKENS=_TOKENS,
                RANKS=covering(self._member.size),
            )

        program.add("embed", count, launch)
        received = self._all_gathered(self._look_up(table, count, (own, 1), scale), table.inputs)
        return rowwise.gather(program, "embed", received, program.rows(count, table.inputs, FLOAT32), (places, 1))

    def _all_gathered(self, x: Rows, width: int) -> Pointer:
        """[ranks, rows × width], for as many rows as the step is padded to. That is the same number on every rank."""
        dtype = x.start.dtype
        received = self._program.allocate(dtype, self._member.size * x.count.limit * width)
        self._program.add(
            "all_gather", x.count, lambda rows: AllGather(x.start, received, rows * width * dtype.itemsize)
        )
        return received
