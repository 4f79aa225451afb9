"""A model's files, found by hub name or path, and what they say before any weight is loaded."""

import copy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from ...ops import SetupError
from .. import families
from ..config import Config
from ..decoder import Decoder
from ..embedders.embedder import Embedder
from ..tensors.weights import Weights
from ..vision.vision import PROCESSOR_FILES, Vision, VisionSource
from .folder import FolderSource
from .gguf.files import is_gguf
from .gguf.source import GgufSource
from .other_tokenizer import OtherTokenizer
from .presets import thinks_by_name
from .source import Source
from .stamps import Stamps
from .tokenizer_files import DEFINITION, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TokenizerFiles


class Checkpoint:
    """A `Source`, and the model that it describes. `Architecture` explains the attributes that come from that."""

    def __init__(self, source: Source, tokenizer: OtherTokenizer | None = None, needs_tokenizer: bool = True) -> None:
        """One that is only hashed or copied needs no tokenizer."""
        self.source = source
        self.name, self.folder, self.config, self.stamps = source.name, source.folder, source.config, source.stamps
        self._adapter_stamps: Sequence[Stamps] = ()
        self.embedder = source.embedder
        self.pipeline = self.embedder.pipeline if self.embedder else None
        architecture: families.Architecture = self.embedder or families.describe_generator(self.config)
        self.architecture = architecture
        self.max_length, self.default_length = architecture.max_length, architecture.default_length
        self.vocab_size, self.is_encoder_decoder = architecture.vocab_size, architecture.is_encoder_decoder
        self.family_tokens = architecture.family_tokens
        self.thinks = thinks_by_name(self.name, self.config.get("model_type"))  # see `with_thinking`
        self.vision: Vision | None = None  # see `with_vision`
        self.other_tokenizer = tokenizer
        is_replaced = tokenizer is not None and DEFINITION in tokenizer.files
        self._stored_tokenizer = stored = source.tokenizer_files(replaced=is_replaced or not needs_tokenizer)
        self.own_tokenizer_files = tokenizer.over(stored, self.vocab_size) if tokenizer else stored
        self.tokenizer_files = self.own_tokenizer_files  # under adapters, it may become theirs

    @classmethod
    def open(cls, path: str | Path, revision: str | None = None, tokenizer: str | None = None) -> "Checkpoint":
        """Read the configuration, downloading it and the tokenizer if need be."""
        other = OtherTokenizer(tokenizer) if tokenizer else None
        return cls(open_source(str(path), revision), other)

    @property
    def has_vision_tower(self) -> bool:
        """Whether it has one that is supported."""
        sees = self.config.get("vision_config") and families.sees_images(self.config.get("model_type"))
        return bool(sees) and isinstance(self.architecture, Decoder)

    def with_vision(self, image_tokens: int | None = None) -> "Checkpoint":
        """A copy that takes images. Only its files, fingerprint and loaded model include the vision tower."""
        family, decoder = self.config.get("model_type"), self.architecture
        if not (self.has_vision_tower and isinstance(decoder, Decoder)):
            cause = "is an embedding model, which takes text only" if self.embedder else "has no vision tower"
            if isinstance(self.source, GgufSource):
                cause = "is a GGUF model, whose vision tower (mmproj) is not supported"
            elif self.config.get("vision_config") and not self.embedder:
                cause = f"has model_type {family}, whose vision tower is not supported"
            raise SetupError(
                f"The input has images, but {self.name} {cause}. Use a model such as smolvlm-256m, or another of "
                f"these types in Hugging Face's format: {', '.join(filter(families.sees_images, families.names()))}."
            )
        self.source.fetch(PROCESSOR_FILES)
        source = VisionSource.read(self.folder, self.config, self.tokenizer_files.parsed_definition(), image_tokens)
        other = copy.copy(self)
        other.architecture = seeing = families.with_vision(decoder, source)
        other.vision = seeing.vision
        vars(other).pop("fingerprint", None)
        return other

    def with_thinking(self, thinks: bool) -> "Checkpoint":
        """A copy that is known to think before it answers, or not to. It counts where the template has no switch."""
        other = copy.copy(self)
        other.thinks = thinks
        return other

    def as_qwen3_reranker(self) -> "Checkpoint":
        """A copy that scores pairs, whatever its files say."""
        if isinstance(self.source, GgufSource):
            raise SetupError(
                f"model.reranker is set, but {self.name} is a GGUF model. Use it in Hugging Face's format."
            )
        token_id = partial(_token_id, self.tokenizer_files.parsed_definition())
        return self._with_embedder(Embedder.as_qwen3_reranker(self.config, self.folder, token_id))

    def with_dimensions(self, dimensions: int) -> "Checkpoint":
        """A copy whose embeddings keep their first so many values, and are normalized again."""
        if self.embedder is None or (pipeline := self.embedder.pipeline).field != "embedding":
            raise SetupError(f"model.dimensions is set, but {self.name} makes no embeddings. Leave it out.")
        if dimensions > pipeline.width:
            raise SetupError(
                f"model.dimensions is {dimensions}, but the embeddings of {self.name} have {pipeline.width}. "
                "Use that many or fewer."
            )
        return self._with_embedder(replace(self.embedder, pipeline=replace(pipeline, width=dimensions, shortened=True)))

    def with_pair_template(self, template: str) -> "Checkpoint":
        """A copy of a reranker, whose pairs go through this chat template."""
        assert self.embedder
        pipeline = replace(self.embedder.pipeline, templated=True, template=template)
        return self._with_embedder(replace(self.embedder, pipeline=pipeline))

    def adapted(self, tokenizer_files: TokenizerFiles, stamps: Sequence[Stamps]) -> "Checkpoint":
        """A copy that uses the adapters' tokenizer, and whose `check_unchanged` covers their files too."""
        other = copy.copy(self)
        other.tokenizer_files, other._adapter_stamps = tokenizer_files, stamps
        for derived in ("end_tokens", "handover_token"):
            vars(other).pop(derived, None)
        return other

    def check_unchanged(self) -> None:
        """Refuse if a file of the model or its adapters has been written since it was opened. Call it after loading."""
        other = [self.other_tokenizer.stamps] if self.other_tokenizer else []
        for stamps in (self.stamps, *other, *self._adapter_stamps):
            stamps.check()

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer: the family's, the configs', then the tokenizer's.

        The order matters, as the first one follows a choice that is scored after plain text. An end token that an
        adapter brings is the one that it was trained to write, and so comes before them all.
        """
        own = self.tokenizer_files.special_tokens.get("eos_token")
        tokenizer = self.tokenizer_files.parsed_definition() if own or self.family_tokens.ends else Config({}, "")

        def ids(texts: Sequence[str]) -> list[int]:
            return [id for text in texts if (id := _token_id(tokenizer, text)) is not None and id < self.vocab_size]

        last = ids([own] if own else [])
        first = last if own != self.own_tokenizer_files.special_tokens.get("eos_token") else []
        return tuple(dict.fromkeys(first + ids(self.family_tokens.ends) + self.source.end_tokens + last))

    @cached_property
    def handover_token(self) -> int | None:
        """The id of the end token that follows a tool call, if the family has one."""
        text = self.family_tokens.handover
        return _token_id(self.tokenizer_files.parsed_definition(), text) if text else None

    def takes_more_than(self, context: int) -> bool:
        """Whether `model.max_length` could be raised. An encoder-decoder's relative positions set no limit."""
        return self.is_encoder_decoder or context < self.max_length

    @cached_property
    def fingerprint(self) -> str:
        """The hub's commit or, for local files, a hash of their bytes, wherever they are moved."""
        return self.source.fingerprint(self._is_needed, PROCESSOR_FILES if self.vision else ())

    @property
    def tokenizer_fingerprint(self) -> str | None:
        """A hash of the tokenizer's files that `fingerprint` leaves out, or None if none of them is in use.

        They are those of `model.tokenizer`, an adapter's own, and the chat templates that few checkpoints have.
        """
        own = self._stored_tokenizer
        rare = [*NAMED_TEMPLATES.values(), *([] if own.has_tokenizer_template else [PROCESSOR_TEMPLATE])]
        files = [(name, own.contents[name]) for name in rare if name in own.contents]
        for other in dict.fromkeys((self.own_tokenizer_files, self.tokenizer_files)):
            files += () if other is own else other.contents.items()
        pieces = [name.encode() + hashlib.sha256(content).digest() for name, content in files]
        return hashlib.sha256(b"".join(pieces)).hexdigest() if pieces else None

    def weight_files(self, only: str | None = None) -> list[Path]:
        """The files that hold the model's tensors or, with `only`, the tensors that match that pattern.

        They are downloaded now if they are not cached.
        """
        if only:
            return self.source.weight_files(lambda tensor: bool(re.search(only, tensor)), besides_model=True)
        return self.source.weight_files(self._is_needed)

    def weights(self, also: str | None = None) -> Weights:
        """The model's tensors, and those that match the pattern `also`."""
        files = sorted({*self.weight_files(), *(self.weight_files(also) if also else ())})
        return self.source.weights(files, self.architecture.advice)

    def _with_embedder(self, embedder: Embedder) -> "Checkpoint":
        other = copy.copy(self)
        other.architecture, other.embedder, other.pipeline = embedder, embedder, embedder.pipeline
        other.default_length = embedder.default_length
        return other

    def _is_needed(self, tensor: str) -> bool:
        return not any(re.search(pattern, tensor) for pattern in self.architecture.skipped)


def open_source(name: str, revision: str | None = None) -> Source:
    if revision is not None and (path := Path(name).expanduser()).exists():
        kind = "folder" if path.is_dir() else "file"
        raise SetupError(f"model.revision is {revision!r}, but {name} is a {kind}, which has none. Leave it null.")
    return GgufSource(name, revision) if is_gguf(name) else FolderSource.open(name, revision)


def _token_id(tokenizer: Config, text: str) -> int | None:
    """A token's id in tokenizer.json, whose vocabulary is a mapping or, in a unigram model, a list with scores."""
    ids = tokenizer.section("model").get("vocab") or {}
    if isinstance(ids, list):
        ids = {piece: id for id, (piece, _) in enumerate(ids)}
    added = (token["id"] for token in tokenizer.get("added_tokens") or () if token["content"] == text)
    return next(added, ids.get(text))
