"""The CUDA backend's `Memory` on torch, for a GPU host that has no Paddle."""

import torch

from paddlewheel.ops import SetupError
from paddlewheel.ops.cuda import Gpu
from paddlewheel.ops.cuda.pipelined import Pipelined


class TorchMemory(Pipelined):
    device = "cuda:0"

    def __init__(self):
        if not torch.cuda.is_available():
            raise SetupError("torch finds no GPU. Check `nvidia-smi`, or pass --interpret to try a tiny shape without.")
        major, minor = torch.cuda.get_device_capability(0)
        self.gpu = Gpu.open(0, torch.cuda.get_device_name(0), 10 * major + minor, self.stream)

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def upload(self, buffer, data):
        buffer[: data.size].copy_(torch.from_numpy(data))

    def download(self, buffer, size):
        return buffer[:size].to("cpu", copy=True).numpy()

    def free_bytes(self):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(0)[0]

    def stream(self):
        return torch.cuda.current_stream(0).cuda_stream

    def synchronize(self):
        torch.cuda.synchronize(0)

    def record(self, launch_all):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            launch_all()
        return graph.replay
