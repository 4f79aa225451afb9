"""The `model` section of the config."""

from dataclasses import MISSING, dataclass, replace
from os import PathLike
from typing import Any, Literal

from ...models.adapters.adapter_set import Adapters
from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.presets import is_converted_qwen3_reranker
from ...models.layers.loader import MOE_SUBBATCH_ROWS
from ...ops import Precision, SetupError
from .keys import Affects, Section, key, not_a_key

Dtype = Literal["auto", "bfloat16", "float32"]
Quantization = Literal["int8", "int4", "fp8"]


@dataclass
class ModelSettings(Section):
    """Which checkpoint to run, and in which precision."""

    NAME = "model"

    path: str = key(
        MISSING,
        Affects.ANSWERS,
        valid=bool,
        use="a hub name such as owner/model, a folder or a GGUF file",
        stored_as="revision",
    )
    revision: str | None = key(None, Affects.ANSWERS)
    dtype: Dtype = key("auto", Affects.ANSWERS)
    quantization: Quantization | None = key(None, Affects.ANSWERS, null="for the weights as they are stored")
    max_length: int | None = key(None, Affects.ANSWERS, low=2, null="for the model's own")
    moe_subbatch_rows: int = key(MOE_SUBBATCH_ROWS, Affects.SPEED, low=1)
    adapter: str | None = key(
        None, Affects.ANSWERS, valid=bool, use="a PEFT folder or a hub name", null="for none", absent_means=None
    )
    adapters: dict[Any, Any] = key({}, Affects.ANSWERS, absent_means={})  # a name may look like a number
    image_tokens: int | None = key(None, Affects.ANSWERS, low=1, null="for the model's own", absent_means=None)
    dimensions: int | None = key(None, Affects.ANSWERS, low=1, null="for all of them", absent_means=None)
    tokenizer: str | None = key(
        None, Affects.ANSWERS, valid=bool, use="a folder or a hub name", null="for the model's own", absent_means=None
    )
    reranker: Literal["qwen3"] | None = key(None, Affects.ANSWERS, null="to go by its files", absent_means=None)
    thinks: bool | None = key(None, Affects.ANSWERS, null="to go by its template or name", absent_means=None)
    sees_images: bool = not_a_key(default=False)  # set for an input with images: only then is the vision tower read

    def __post_init__(self) -> None:
        self.check_keys()
        if self.adapter and self.adapters:
            raise SetupError(
                "model.adapter and model.adapters are both set. Keep the first for all rows, or the second."
            )
        for name, path in self.adapters.items():
            if not (path and isinstance(path, str | PathLike)):
                raise SetupError(f"model.adapters.{name} is {path!r}. Give a PEFT folder or a hub name.")
        self.adapters = {str(name): str(path) for name, path in self.adapters.items()}

    def open(self) -> Checkpoint:
        """The checkpoint, with the adapters' tokenizer if they bring one. No weights are loaded."""
        checkpoint = Checkpoint.open(self.path, self.revision, self.tokenizer)
        has_own_prompt = checkpoint.pipeline and checkpoint.pipeline.templated
        if self.reranker or (
            checkpoint.source.commit and is_converted_qwen3_reranker(self.path) and not has_own_prompt
        ):
            checkpoint = checkpoint.as_qwen3_reranker()
        if self.thinks is not None:
            checkpoint = checkpoint.with_thinking(self.thinks)
        if self.dimensions:
            checkpoint = checkpoint.with_dimensions(self.dimensions)
        if self.sees_images:
            checkpoint = checkpoint.with_vision(self.image_tokens)
        return self.open_adapters(checkpoint).checkpoint

    def open_adapters(self, checkpoint: Checkpoint) -> Adapters:
        return Adapters(checkpoint, self.adapter, self.adapters)

    def with_adapters_at(self, places: dict[str, str]) -> "ModelSettings":
        """These settings, with each adapter's path replaced by its entry in `places`, if it has one."""
        named = {name: places.get(path, path) for name, path in self.adapters.items()}
        return replace(self, adapter=self.adapter and places.get(self.adapter, self.adapter), adapters=named)

    def precision(self) -> Precision:
        """`auto` is bfloat16 for every family so far: it has float32's range, and the residual stream is float32."""
        return Precision("bfloat16" if self.dtype == "auto" else self.dtype, self.quantization)

    def context_length(self, checkpoint: Checkpoint) -> int:
        """The most tokens in a sequence. An encoder-decoder's positions are relative, so it may be given more."""
        length = self.max_length or checkpoint.default_length
        if length > checkpoint.max_length and not checkpoint.is_encoder_decoder:
            raise SetupError(
                f"model.max_length is {length}, but {checkpoint.name} was made for {checkpoint.max_length} tokens. "
                "Use that many or fewer."
            )
        return length
