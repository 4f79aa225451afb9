"""Images in vLLM's prompts and conversations, and the placeholders that stand for them."""

from functools import cache
from typing import Any

from ..models.checkpoints.checkpoint import Checkpoint
from ..ops import SetupError
from ..runner.prompts.cutting import ImageCutter
from ..runner.prompts.placeholders import with_placeholders
from ..runner.prompts.prompt_text import PromptText
from ..runner.prompts.row_images import marked_turns
from ..runner.prompts.row_spec import RowParser
from ..runner.readers.images.naming import VLLM_FIELD, image_parts
from ..runner.readers.images.pinning import Pinner
from ..runner.readers.images.stash import Stash
from ..runner.readers.records import Record, RowError
from ..runner.settings.input import InputSettings
from ..runner.settings.sampling import SamplingParams
from ..runner.text.tokenizer import Tokenizer
from ..runner.text.turns import held_by
from .refusal import Refusal, refuse_unless_off


class Images:
    """Takes its options out of those of `LLM`. `keywords` are for `paddlewheel.LLM.generate`."""

    def __init__(self, options: dict[str, Any]) -> None:
        folder, fetches = options.pop("allowed_local_media_path", None), options.pop("fetch_images", False)
        self.keywords: dict[str, Any] = {"image_folder": str(folder) if folder else None, "fetch_images": fetches}
        self._image_tokens = options.get("image_tokens")
        self._processing = {"mm_processor_kwargs": options.pop("mm_processor_kwargs", None) or None}
        self.seeing = cache(self._seeing)

    def expanded(self, prompt: str | list[int], given: Any, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Any:
        """The text or the tokens, with each image's placeholders. `given` is the prompt's `multi_modal_data`."""
        refuse_unless_off(self._processing, {})
        checkpoint, settings, stash = self.seeing(checkpoint), InputSettings(**self.keywords), Stash()
        row = Pinner(settings, stash, lambda: True, is_stream=True)(Record(1, {"prompt": "", VLLM_FIELD: given}))
        spec = RowParser(checkpoint, settings, SamplingParams()).parse(row)
        cutter = ImageCutter(settings, stash, lambda: checkpoint)
        try:
            if spec.error is not None:
                raise RowError(spec.error)
            text = PromptText([prompt], lambda parts, _: parts[0]) if isinstance(prompt, str) else prompt
            whole = with_placeholders(text, cutter.cuts(spec), cutter.vision, tokenizer)
        except RowError as error:
            raise Refusal(f"A prompt's {VLLM_FIELD} cannot be used: {error}.") from None
        return whole.render(whole.parts, False) if isinstance(whole, PromptText) else whole

    def _seeing(self, checkpoint: Checkpoint) -> Checkpoint:
        try:
            return checkpoint.with_vision(self._image_tokens)
        except SetupError as error:
            raise Refusal(f"A prompt has {VLLM_FIELD} or an image part. {error}") from None


def taken_out(messages: list[Any]) -> tuple[list[Any], list[Any]]:
    """A conversation with marks in the place of its images, and those."""
    images = [held_by(part) for turn in messages for part in image_parts(turn)]
    return (list(marked_turns(messages)) if images else messages), images
