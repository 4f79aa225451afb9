"""What a backend declares about its device, so that no caller has to probe for it."""

from dataclasses import dataclass
from typing import NamedTuple

from .errors import SetupError


class Appetite(NamedTuple):
    """The size of a batch that keeps a device busy, if its memory allows. The defaults suit a few cores."""

    sequences: int = 32
    prompt_tokens: int = 512


@dataclass(frozen=True)
class DeviceInfo:
    """The capabilities of a backend, as `backend.info`. The defaults describe one CPU."""

    kind: str  # for messages: cpu, cuda or portable
    on_host: bool = True  # caches lie in the host's memory, where a page costs nothing until it is touched
    queues: bool = False  # a step of `capture_queued` returns before it has run, so that Python can prepare the next
    preallocates: bool = False  # capturing a step takes all the memory that it needs, so that can be measured
    batch_defaults: Appetite = Appetite()  # noqa: RUF009 (a tuple cannot change)
    quantizations: tuple[str, ...] = ("int8", "int4")  # that float weights can be given as they load
    rounds_inputs: bool = True  # an int8 product rounds its rows to 8 bits too, and not only its weights
    threads: int | None = None  # that it computes with on the host, if it has threads of its own
    isa: str | None = None  # the instruction set of the CPU kernels, as `device.isa` names it
    ranks: int = 1  # of tensor parallelism
    memories: int = 1  # separate ones, each like the one that `free_memory` describes; ranks on a CPU share one
    offered_share: float = 1.0  # of the memory that is really free, which `free_memory` reports

    def kv_heads_held(self, kv_heads: int) -> int:
        """How many of a KV cache's heads the fullest memory holds. With more ranks than heads, some are repeated."""
        return -(-max(kv_heads, self.ranks) // self.memories)

    def require_quantization(self, section: str, quantization: str | None) -> None:
        """Refuse the `quantization` key of a config section, such as `model`, if this device cannot make it."""
        if quantization and quantization not in self.quantizations:
            raise SetupError(
                f"{section}.quantization={quantization} needs device=cuda, and the device is {self.kind}."
                f" Use {' or '.join(self.quantizations)} there."
                " A checkpoint that is stored in FP8 runs on any device, with no setting."
            )
