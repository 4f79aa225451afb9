"""What a job knows of a model's images before any weight is read, and the files that say so."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...ops import Backend, SetupError
from ..config import Config
from ..layers.attention import SelfAttention
from ..layers.block import LoadedBlock
from .blocks import Transformer
from .cutters import Cut, Cutter, Native
from .patches import Colour, Patches

if TYPE_CHECKING:
    from PIL.Image import Image

_ALONE, _WHOLE = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (_ALONE, _WHOLE, "chat_template.json")
TOWER_TENSORS = (  # a pattern of the names of any vision tower's tensors, with its projector's
    r"^(model\.)?(visual|vision_(tower|model|embedder)|(multi_modal_)?projector|connector|mlp_AR|embed_vision)\."
)
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters
_FILTERS = 6
_POINTS_PER_INCH = 72
_HALVES = (0.5, 0.5, 0.5)
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Vision:
    """How a model's images enter its prompts and its decoder. It can be pickled, and shared by threads."""

    cutter: Cutter
    transformer: Transformer
    marker: str  # what the chat template writes for an image, and `cut`'s text replaces
    placeholder: int  # the token at each of a tile's positions
    axes: tuple[int, ...] = ()  # M-RoPE: the coordinate with which each of the decoder's pairs turns
    two_way_layers: frozenset[int] = frozenset()  # of the decoder: in these a tile's tokens all see each other

    @property
    def most_tokens(self) -> int:
        """Of one tile."""
        return self.cutter.most_tokens

    @property
    def spatial(self) -> bool:
        """Whether a tile at coordinate p gives its tokens (p, p + row, p + column), and the text p + max(grid) next."""
        return bool(self.axes)

    @property
    def both_ways(self) -> bool:
        """Whether one step must compute all of a tile's tokens, as a group."""
        return bool(self.two_way_layers)

    def cut(self, image: "Image") -> Cut:
        """An RGB image's tiles, and the text that replaces its marker, which has a run of placeholders for each."""
        return self.cutter.cut(image)

    def page_dpi(self, width: float, height: float) -> float:
        """The resolution at which to render a page of this size, in points."""
        return self.cutter.page_dpi(height / _POINTS_PER_INCH, width / _POINTS_PER_INCH)

    def fitted(self, blocks: list[LoadedBlock], backend: Backend) -> list[LoadedBlock]:
        """The decoder's blocks, whose attention now reads the batch's coordinates and groups. Text keeps its bits."""
        axes = backend.load_table(np.array([self.axes], np.float32)) if self.axes else None

        def fit(number: int, block: LoadedBlock) -> LoadedBlock:
            if not isinstance(block.mixer, SelfAttention):
                return block
            attention = replace(block.mixer.attention, groups=number in self.two_way_layers)
            return replace(block, mixer=replace(block.mixer, attention=attention, axes=axes))

        return [fit(number, block) for number, block in enumerate(blocks)]


@dataclass(frozen=True)
class VisionSource:
    """All that a family makes its `Vision` from. The defaults that its methods take are transformers'."""

    config: Config  # config.json
    processor: Config  # the image processor's settings
    added_tokens: Mapping[int, str]
    image_tokens: int | None  # `model.image_tokens`

    @classmethod
    def read(cls, folder: Path, config: Config, tokenizer: Config, image_tokens: int | None) -> "VisionSource":
        """transformers 5 saves the image processor within processor_config.json, and prefers that."""
        processor = Config.read(folder / _WHOLE).section("image_processor") or Config.read(folder / _ALONE)
        if not processor:
            raise SetupError(
                f"{folder} has no {_ALONE}, which says how images are resized. Copy it from the model "
                "that this one was made from."
            )
        processor.require("do_resize", True)
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
        return cls(config, processor, added, image_tokens)

    def token(self, key: str, default: int) -> tuple[int, str]:
        """The id that config.json has under this key, and its text."""
        config = self.config.with_defaults(**{key: default})
        if (id := config.integer(key, least=0)) not in self.added_tokens:
            config.refuse(key, "It must be one of the added tokens in tokenizer.json.")
        return id, self.added_tokens[id]

    def require_tokens(self, least: int) -> None:
        if self.image_tokens is not None and self.image_tokens < least:
            raise SetupError(
                f"model.image_tokens is {self.image_tokens}, but this model needs {least} for an image. "
                "Use that many or more."
            )

    def resample(self, default: int) -> int:
        if (number := self.processor.integer("resample", default, least=0)) >= _FILTERS:
            self.processor.refuse("resample", f"It must be one of Pillow's filters, below {_FILTERS}.")
        return number

    def patches(self, side: int, merge: int, mean: Colour = _HALVES, deviation: Colour = _HALVES) -> Patches:
        processor = self.processor
        scale = processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0
        if not processor.flag("do_normalize", True):
            return Patches(side, merge, (scale,) * 3, (0.0,) * 3)
        mean, deviation = self._colour("image_mean", mean), self._colour("image_std", deviation)
        if not all(deviation):
            processor.refuse("image_std", "It must have no zero.")
        offset = tuple(-middle / spread for middle, spread in zip(mean, deviation, strict=True))
        return Patches(side, merge, tuple(scale / spread for spread in deviation), offset)

    def native(self, config: Config, placeholder: str, least_pixels: int, most_pixels: int) -> tuple[Native, Patches]:
        """For a tower that takes an image at its own size. `config` is the tower's."""
        processor, size = self.processor, self.processor.section("size")
        side, merge = config.integer("patch_size"), config.integer("spatial_merge_size", 2)
        processor.require("patch_size", side)
        processor.require("merge_size", merge)
        least = processor.integer("min_pixels", size.integer("shortest_edge", size.integer("min_pixels", least_pixels)))
        most = processor.integer("max_pixels", size.integer("longest_edge", size.integer("max_pixels", most_pixels)))
        token_pixels = side * merge * side * merge
        most = self.image_tokens * token_pixels if self.image_tokens else max(most, token_pixels)
        text, resample = ("", placeholder, ""), self.resample(BICUBIC)
        cutter = Native(text, resample, side * merge, most // token_pixels, min(least, most), most)
        return cutter, self.patches(side, merge, _CLIP_MEAN, _CLIP_DEVIATION)

    def _colour(self, key: str, default: Colour) -> Colour:
        value = self.processor.get(key)
        values = list(default) if value is None else value if isinstance(value, list) else [value] * 3
        if len(values) != 3 or any(type(item) not in (int, float) for item in values):
            self.processor.refuse(key, "It must be a number, or a list of three.")
        return tuple(values)
