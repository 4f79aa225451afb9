"""Where a row has its images: in the field `input.image`, in its turns, or in vLLM's `multi_modal_data`."""

import json
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import filetype

from ....ops import SetupError
from ...quoting import listed, shown
from ...settings.input import InputSettings
from ...text.turns import held_by, is_image_part
from ..field_names import is_batch_line
from ..field_paths import ABSENT, field_at, literal_field
from ..records import RowError
from .stash import is_image_file, is_pil_image

VLLM_FIELD = "multi_modal_data"


def images_in(fields: dict[str, Any], settings: InputSettings) -> list[Any]:
    """All of a row's images, each as it is given. `name_of` tells what is wrong with one."""
    parts = (part for turn in _turns_in(fields, settings) for part in image_parts(turn))
    given = [image for part in parts if (image := held_by(part)) is not None]
    return own_images(fields, settings) + given + vllm_images(fields, settings)


def own_images(fields: dict[str, Any], settings: InputSettings) -> list[Any]:
    """Those of `input.image`. An empty cell has none."""
    return [] if settings.image is None else _listed(_from_cell(field_at(fields, settings.image)))


def vllm_images(fields: dict[str, Any], settings: InputSettings) -> list[Any]:
    given = None if settings.prompt_columns else fields.get(VLLM_FIELD)
    return _listed(given.get("image")) if isinstance(given, dict) else []


def image_parts(turn: Any) -> list[dict[str, Any]]:
    """A turn's parts that are images, after any that it has under `images`, as Ollama gives them."""
    if not isinstance(turn, dict):
        return []
    beside = [{"type": "image", "image": image} for image in _listed(turn["images"])] if "images" in turn else []
    return beside + list(filter(is_image_part, content)) if isinstance(content := turn.get("content"), list) else beside


def refuse_images_as_text(fields: dict[str, Any], settings: InputSettings) -> None:
    """Raise SetupError if the prompt would spell out an image's bytes, or the address of a PIL image."""
    for _, name in settings.pieces:
        value = held_by(field_at(fields, name)) if name is not None and name != settings.image else None
        if is_image_file(value) or is_pil_image(value):
            raise SetupError(
                f"{settings.prompt_setting} takes the field {shown(name)} for text, but it holds an image. "
                f"For the model to see it, set input.image={name}."
            )


def name_of(image: Any) -> str:
    """An image's path or URL, or its name in the stash."""
    if isinstance(image, str | PurePath):
        return str(image)
    if isinstance(image, bytes | bytearray):
        raise RowError(f"an image's bytes are {filetype.guess_mime(image) or 'of no known kind'}: give a still image")
    given = f"an object with {listed(image)}" if isinstance(image, dict) else shown(image)
    raise RowError(f"an image is given as {given}: use a path, a URL, bytes, or an object with one of those")


def _turns_in(fields: dict[str, Any], settings: InputSettings) -> list[Any]:
    if settings.prompt_columns:
        history = settings.history and _from_cell(literal_field(fields, settings.history))
        given = [history, settings.column and field_at(fields, settings.column)]
    else:
        request = fields["body"] if is_batch_line(fields, settings) else fields
        given = [request.get("messages") if isinstance(request, dict) else None]
    return [turn for turns in given if isinstance(turns, list) for turn in turns]


def _listed(value: Any) -> list[Any]:
    given = value if isinstance(value, list) else [value]
    held = ((item, held_by(item)) for item in given if item is not ABSENT and item is not None)
    images = (item if image is None and any(item.values()) else image for item, image in held)
    return [image for image in images if image is not None and not (isinstance(image, str) and not image.strip())]


def _from_cell(value: Any) -> Any:
    """A table's cell holds a list as JSON text."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    return value
