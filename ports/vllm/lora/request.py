"""vLLM's `LoRARequest`."""

from dataclasses import dataclass

from ..refusal import Refusal


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM, the number tells adapters apart. With `load_inplace`, its files are read again."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise Refusal.of("lora_int_id", self.lora_int_id, "Use 1 or more.")
        if not self.lora_path:
            raise Refusal.of("lora_path", self.lora_path, "Give a PEFT folder or a hub name.")
