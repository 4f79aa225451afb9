"""One module for each `model_type`, found by that name. Each has `describe(config) -> Architecture`.

A module `NAME_text` also describes the text model of multimodal checkpoints of the type `NAME`. If we can run their
vision tower, the module `NAME` has `with_vision(decoder, source) -> Decoder`, which only a job with images calls.
"""

import re
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Protocol

from ..config import Config
from ..decoder import Decoder
from ..layers.loader import Loader
from ..model import Model
from ..special_tokens import SpecialTokens
from ..vision.vision import TOWER_TENSORS, VisionSource

# Classes of models that share a family's model_type, but cannot generate text, and what to do with each.
_OTHER_CLASSES = {
    r"(?i)eagle|DraftModel$": "It drafts for another model. An EAGLE-3 head goes in speculation.models.",
    r"For(TokenClassification|QuestionAnswering)$": "Use a checkpoint that generates text.",
    r"(?<!LMHead)Model$": "It has no head to generate text with. To embed, save it with sentence-transformers.",
}
_AUDIO = r"^(model\.)?(audio_tower|embed_audio)\."


class Architecture(Protocol):
    """What a family makes of a config.json: a model's shapes and options, all checked, and no weights yet."""

    @property
    def max_length(self) -> int:
        """The context that the model was made for."""

    @property
    def default_length(self) -> int:
        """The context that is served if `model.max_length` is null."""

    @property
    def vocab_size(self) -> int:
        """The size of the embedding table, which may differ from the tokenizer's."""

    @property
    def is_encoder_decoder(self) -> bool: ...

    @property
    def family_tokens(self) -> SpecialTokens: ...

    @property
    def skipped(self) -> tuple[str, ...]:
        """Patterns of tensors that belong to another model, such as a vision tower, and need not be downloaded."""

    @property
    def unused(self) -> str:
        """A pattern of the model's own tensors that are rightly never read."""

    @property
    def advice(self) -> str:
        """What to tell the user when the tensors do not match config.json."""

    def load(self, loader: Loader, max_length: int) -> Model: ...


def names() -> list[str]:
    """Every supported `model_type`."""
    return sorted({name for module in _modules() for name in (module, module.removesuffix("_text"))})


def describe(config: Config) -> Architecture:
    family = config.choice("model_type", names())
    if f"{family}_text" not in _modules():
        return import_module(f".{family}", __name__).describe(config)
    if not config.get("text_config"):
        config.refuse("text_config", f"A checkpoint of text alone has model_type {family}_text.")
    return describe_text(config, config.section("text_config"), f"{family}_text")


def describe_text(config: Config, text: Config, family: str) -> Decoder:
    """The text model of a multimodal checkpoint, without its towers. `family` describes `text`, a part of `config`."""
    decoder: Decoder = import_module(f".{family}", __name__).describe(text)
    # Either level may say so. A stored head that differs from the embedding is used in any case.
    tied = decoder.tied or config.flag("tie_word_embeddings")
    return replace(decoder, tied=tied, skipped=(*decoder.skipped, TOWER_TENSORS, _AUDIO))


def sees_images(family: object) -> bool:
    """Whether we can run the vision tower of this `model_type`."""
    return family in _modules() and hasattr(import_module(f".{family}", __name__), "with_vision")


def with_vision(decoder: Decoder, source: VisionSource) -> Decoder:
    """A text model with its `vision`, whose tensors are no longer skipped."""
    decoder = replace(decoder, skipped=tuple(pattern for pattern in decoder.skipped if pattern != TOWER_TENSORS))
    return import_module(f".{source.config['model_type']}", __name__).with_vision(decoder, source)


def describe_generator(config: Config) -> Architecture:
    """Like `describe`, but refuses a checkpoint that cannot generate text, before its weights are downloaded."""
    architecture, classes = describe(config), config.get("architectures")
    for pattern, advice in _OTHER_CLASSES.items():
        if classes and isinstance(classes, list) and all(re.search(pattern, str(name)) for name in classes):
            config.refuse("architectures", advice)
    return architecture


def _modules() -> list[str]:
    return [module.name for module in iter_modules(__path__)]
