"""A rank without a device, which starts quickly."""

import threading

from paddlewheel.ops import SetupError


class Idle:
    name, exact = "idle", True

    def __init__(self, member):
        self._rank = member.rank

    def free_memory(self):
        return 0

    def hang(self):
        threading.Event().wait()

    def refuse(self):
        if self._rank:
            raise SetupError(f"No room on rank {self._rank}.")
