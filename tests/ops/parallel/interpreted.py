"""A CUDA rank with no GPU: its kernels run in Triton's interpreter, and its all-gathers through Gloo."""

from paddlewheel.ops.collective import Collective
from paddlewheel.ops.cuda import quantized
from paddlewheel.ops.cuda.rank import AllGather, CudaRank
from paddlewheel.ops.paddle_import import import_paddle
from tests.ops.cuda.interpreter import InterpretedMemory


class GlooMemory(InterpretedMemory):
    def __init__(self, member):
        super().__init__()
        self._peers = Collective(member, "cpu")

    def run(self, launches):
        paddle = import_paddle()
        for launch in launches:
            if not isinstance(launch, AllGather):
                super().run([launch])
                continue
            sent, received = (buffer.bytes for buffer in launch.buffers)
            assert launch.size <= sent.size
            gathered = paddle.empty([self._peers.size * launch.size], "uint8")
            self._peers.all_gather(gathered, paddle.to_tensor(sent[: launch.size]))
            received[: gathered.size] = gathered.numpy()


def open_rank(member):
    return CudaRank(member, GlooMemory(member))


def launches_outside_graphs(backend):
    return backend._memory.calls["launch"]


def with_programs(backend, count):
    """As if so few filled a card."""
    quantized._PROGRAMS = count
