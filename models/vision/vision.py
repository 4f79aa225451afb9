"""What a job knows of a model's images before any weight is read, and the files that say so."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...ops import SetupError
from ..config import Config
from .cutters import Cut, Cutter

if TYPE_CHECKING:
    from PIL.Image import Image

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_POINTS_PER_INCH = 72


@dataclass(frozen=True)
class Vision:
    """How a model's images enter its prompts. It can be pickled, and shared by threads."""

    cutter: Cutter
    marker: str  # what the chat template writes for an image, and `cut`'s text replaces
    placeholder: int  # the token at each of a tile's positions
    # M-RoPE: a tile at coordinate p gives its tokens (p, p + row, p + column), and the text goes on at p + max(grid).
    spatial: bool = False
    both_ways: bool = False  # in some layers a tile's tokens all see each other, so one step must compute them all

    @property
    def most_tokens(self) -> int:
        """Of one tile."""
        return self.cutter.most_tokens

    def cut(self, image: "Image") -> Cut:
        """An RGB image's tiles, and the text that replaces its marker, which has a run of placeholders for each."""
        return self.cutter.cut(image)

    def page_dpi(self, width: float, height: float) -> float:
        """The resolution at which to render a page of this size, in points."""
        return self.cutter.page_dpi(height / _POINTS_PER_INCH, width / _POINTS_PER_INCH)


@dataclass(frozen=True)
class VisionSource:
    """All that a family makes its `Vision` from."""

    config: Config  # config.json
    processor: Config  # the image processor's settings
    added_tokens: Mapping[int, str]
    image_tokens: int | None  # `model.image_tokens`

    @classmethod
    def read(cls, folder: Path, config: Config, tokenizer: Config, image_tokens: int | None) -> "VisionSource":
        """transformers 5 saves the image processor within processor_config.json, and prefers that."""
        alone, whole = (Config.read(folder / name) for name in PROCESSOR_FILES)
        processor = whole.section("image_processor") or alone
        if not processor:
            raise SetupError(
                f"{folder} has no {PROCESSOR_FILES[0]}, which says how images are resized. Copy it from the model "
                "that this one was made from."
            )
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
        return cls(config, processor, added, image_tokens)

    def token(self, key: str, default: int) -> tuple[int, str]:
        """The id that config.json has under this key, and its text."""
        config = self.config.with_defaults(**{key: default})
        if (id := config.integer(key, least=0)) not in self.added_tokens:
            config.refuse(key, "It must be one of the added tokens in tokenizer.json.")
        return id, self.added_tokens[id]

    def resample(self, default: int) -> int:
        """The number of Pillow's filter."""
        self.processor.require("do_resize", True)
        self.processor.require("resample", default, *sorted(set(range(6)) - {default}))
        return self.processor.integer("resample", default, least=0)

    def require_tokens(self, least: int) -> None:
        if self.image_tokens is not None and self.image_tokens < least:
            raise SetupError(
                f"model.image_tokens is {self.image_tokens}, but this model needs {least} for an image. "
                "Use that many or more."
            )
