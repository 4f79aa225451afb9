"""Finds the place of each of a row's images in its prompt, and holds that place with a mark (see `text/turns.py`)."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...models.checkpoints.checkpoint import Checkpoint
from ..quoting import listed
from ..readers.images.naming import VLLM_FIELD, image_parts, images_in, name_of, own_images, vllm_images
from ..readers.images.pinning import DIGESTS
from ..readers.records import RowError
from ..settings.input import InputSettings
from ..text.doctags import writes_doctags
from ..text.turns import IMAGE, Turn, as_parts, held_by, marked_content


class RowImage(NamedTuple):
    name: str  # a path or a URL, perhaps with a page, or a name in the stash
    digest: str  # of the file's bytes, when the row was read


class RowImages:
    """The images of one row. They are `placed` in the order in which its prompt shows them."""

    def __init__(self, fields: dict[str, Any], settings: InputSettings) -> None:
        names = list(map(name_of, images_in(fields, settings)))
        digests = str(fields.get(DIGESTS, "")).split() if names else []
        if len(digests) != len(names):
            raise RowError("the row has an image, which this model cannot read: use one with a vision tower")
        self._by_name = {name: RowImage(name, digest) for name, digest in zip(names, digests, strict=True)}
        self.own = [self._by_name[str(name)] for name in own_images(fields, settings)]
        self.placed = [self._by_name[str(name)] for name in vllm_images(fields, settings)]
        self.are_spelled = bool(self.placed)  # as in vLLM, the prompt is used as it is, and spells their markers
        media = None if settings.prompt_columns else fields.get(VLLM_FIELD)
        if isinstance(media, dict) and (others := [key for key, it in media.items() if it and key != "image"]):
            raise RowError(f"{VLLM_FIELD} has {listed(others)}, and only still images are read")
        if self.are_spelled and len(names) > len(self.placed):
            raise RowError(f"the row has images both in {VLLM_FIELD} and elsewhere: keep one")

    def take_own(self) -> str:
        """Place the images of `input.image` next. Gives their marks."""
        own, self.own = self.own, []
        self.placed += own
        return IMAGE * len(own)

    def in_turns(self, messages: Any, new_from: int = 0) -> Any:
        """The messages with marks for their images. The turns before `new_from` are those of `input.history`.

        Those of `input.image` fill the parts that hold no image, as in `{"type": "image"}`. Without such parts they
        open the first new turn of the user's.
        """
        if not (self._by_name and isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)):
            return messages  # a later stage says what is wrong with them
        if self.are_spelled:
            raise RowError(f"{VLLM_FIELD} goes with prompt or prompt_token_ids: in messages, give images as parts")
        given = [[held_by(part) for part in image_parts(turn)] for turn in messages]
        if (places := sum(names.count(None) for names in given)) and places != len(self.own):
            raise RowError(f"the turns have places for {places} images, and input.image gives {len(self.own)}")
        turns = []
        for number, (turn, names) in enumerate(zip(marked_turns(messages), given, strict=True)):
            is_open = number >= new_from and str(turn.get("role")).strip().lower() == "user"
            if is_open and self.own and not places and isinstance(turn.get("content"), str):
                is_placed = IMAGE in turn["content"] and not names  # by the template
                turn["content"] = self.take_own() * (not is_placed) + turn["content"]
            self.placed += [self.own.pop(0) if name is None else self._by_name[str(name)] for name in names]
            turns.append(turn)
        return [*turns, {"role": "user", "content": self.take_own()}] if self.own else turns


def marked_turns(messages: Iterable[Turn]) -> Iterator[Turn]:
    """Copies of the turns, in which a list of parts is one text with marks."""
    for number, message in enumerate(messages):
        turn = {key: value for key, value in message.items() if key != "images"}
        if isinstance(content := turn.get("content"), list):
            turn["content"] = content = marked_content(content, f"messages[{number}]")
        if isinstance(content, str | None) and (beside := image_parts({"images": message.get("images")})):
            turn["content"] = IMAGE * len(beside) + (content or "")
        yield turn


def with_image_parts(turns: list[Turn], names: Iterable[Any]) -> list[Turn]:
    """The turns as OpenAI writes them, with a part for each mark, which names the next image."""
    parts = ({"type": "image_url", "image_url": {"url": name}} for name in names)
    return [turn | {"content": as_parts(turn["content"], parts)} for turn in turns]


def default_instruction(checkpoint: Checkpoint) -> str:
    """What is asked of an image that comes with no text. Models that only read documents know few prompts."""
    if writes_doctags(checkpoint.tokenizer_files.definition):
        return "Convert this page to docling."
    return "OCR:" if checkpoint.config.get("model_type") == "paddleocr_vl" else "Describe this image."
