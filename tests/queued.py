"""An accelerator's queue over the CPU's kernels. A step runs as late as it can, so what depends on timing shows."""

from collections import deque
from functools import cache, partial

from paddlewheel.ops import DeviceInfo, Picks
from paddlewheel.ops.cpu import CpuBackend


class QueuedBackend(CpuBackend):
    """It takes, and ignores, the keys of the `device` section."""

    def __init__(
        self,
        kind=None,
        threads=1,
        isa="auto",
        place=None,
        memory_gib=None,
        pad=None,
        buckets=None,
        parallel=1,
        tune=False,
    ):
        super().__init__(threads, isa)
        self.info = DeviceInfo("cpu", on_host=False, queues=True, threads=self.threads)
        self.ahead = 0  # steps that were queued behind another
        self.fed = 0  # tokens that never came by the host
        self._queue = deque()

    def capture(self, batch, forward):
        step = super().capture(batch, forward)
        return lambda: self._enqueue(batch, step)

    def capture_queued(self, batch, forward):
        step, last = super().capture(batch, forward), []

        def run():
            if unknown := int((batch.tokens["id"][: batch.count("tokens")] < 0).sum()):
                self.fed += unknown
                batch.feed(last[0].tokens)
            last[:] = [Picks(*(column.copy() for column in self.sample(step(), batch)))]
            return last[0], 0.01

        def queue():
            self.ahead += any(not isinstance(work, partial) for work in self._queue)  # copies are no steps
            return self._enqueue(batch, run)

        return queue

    def capture_copy(self, caches, block_size, most):
        copy = super().capture_copy(caches, block_size, most)
        return lambda pairs: self._queue.append(partial(copy, pairs))

    def write(self, store, slot, rows):
        self._queue.append(partial(super().write, store, slot, rows.copy()))

    def _enqueue(self, batch, work):
        uploaded = batch.used.copy()

        @cache
        def run():
            hosts = batch.buffer[: len(uploaded)].copy()
            batch.buffer[: len(uploaded)] = uploaded
            try:
                return work()
            finally:
                batch.buffer[: len(uploaded)] = hosts

        def wait():
            while run in self._queue:
                self._queue.popleft()()
            return run()

        self._queue.append(run)
        return wait
