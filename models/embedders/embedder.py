"""A model that makes one vector of each text: an encoder or a decoder without its head, and a `Pipeline` around it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from pathlib import Path

import numpy as np

from ...ops import Batch
from ...ops.backend import Cache, Rows
from .. import families
from ..config import Config
from ..decoder import Decoder, DecoderModel
from ..layers.linear import Layer, RowLayout
from ..layers.loader import Loader
from ..special_tokens import NO_SPECIAL_TOKENS
from ..tensors.weights import Weights
from .bert import ENCODERS, Bert, BertModel
from .pipeline import MODULES, Dense, Mode, Pipeline, read_pipeline


@dataclass(frozen=True)
class Embedder:
    """Describes an embedding model or a cross-encoder: an `Architecture`."""

    body: Bert | Decoder
    pipeline: Pipeline

    is_encoder_decoder = False
    family_tokens = NO_SPECIAL_TOKENS
    skipped = ()  # all of its files are downloaded, and count in its fingerprint
    unused = r"^lm_head\."
    advice = "Check that config.json, modules.json and the weights belong to one checkpoint."

    @classmethod
    def of(cls, config: Config, folder: Path) -> "Embedder | None":
        """The embedder that a checkpoint holds, or None if it generates text."""
        has_modules, is_encoder = (folder / MODULES).is_file(), config.get("model_type") in ENCODERS
        if not (has_modules or is_encoder):
            return None
        if "auto_map" in config:  # custom code often makes a decoder bidirectional, and no key says so
            config.refuse("auto_map", "Use a checkpoint that needs no code of its own.")
        if is_encoder:
            encoder = Bert.of(config)
            if not has_modules and not encoder.classifier:
                advice = f"An encoder needs a {MODULES}, to say how it pools: save it with sentence-transformers."
                config.refuse("architectures", advice)
            return cls(encoder, read_pipeline(folder, config, encoder.width, encoder.max_length, encoder.classifier))
        if config.get("model_type") not in families.names() or not isinstance(it := families.describe(config), Decoder):
            config.refuse("model_type", f"To embed, use {', '.join(ENCODERS)}, or a decoder such as qwen3.")
        return cls(replace(it, headless=True), read_pipeline(folder, config, it.width, it.max_length, ()))

    @property
    def max_length(self) -> int:
        return self.body.max_length

    @property
    def default_length(self) -> int:
        length = self.body.default_length if isinstance(self.body, Decoder) else self.max_length
        return min(length, self.pipeline.length)

    @property
    def vocab_size(self) -> int:
        return self.body.vocab_size

    @property
    def splits(self) -> bool:
        """Whether a text may be prefilled in chunks, and use the prefix cache."""
        return isinstance(self.body, Decoder) and self.pipeline.modes == ("last",)

    def load(self, loader: Loader, max_length: int) -> "EmbeddingModel":
        return EmbeddingModel(self, loader, min(max_length, self.max_length))


class EmbeddingModel:
    """A `Model` whose `forward` gives each pick a vector in place of logits. A text's last span has its one pick."""

    encoder = None
    tower = None

    def __init__(self, embedder: Embedder, loader: Loader, max_length: int) -> None:
        body, pipeline = embedder.body, embedder.pipeline
        self._backend, self._pipeline, self._width = loader.backend, pipeline, body.width
        self._body: BertModel | DecoderModel
        if isinstance(body, Bert):
            self._body = BertModel(body, loader, max_length, pairs=pipeline.field == "score")
        else:
            loader.weights.rename(r"^(?!model\.|lm_head\.)", "model.")
            for pattern in (embedder.unused, *body.skipped):
                loader.weights.ignore(pattern)
            self._body = body.load(loader, max_length)
        self.max_length, self.vocab_size = max_length, body.vocab_size
        self.cache_groups, self.new_caches = self._body.cache_groups, self._body.new_caches
        self.paged = self._body.paged

        self._head: list[Layer] = []
        width = body.width * len(pipeline.modes)
        for dense in pipeline.head:  # one row for each text, so float32 costs nothing
            self._head.append(_dense(dense, loader.in_float32()) if dense else _normalize(width, loader.in_float32()))
            width = dense.outputs if dense else width

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        ops, modes = self._backend, self._pipeline.modes

        def pooled(mode: Mode, x: Rows) -> Rows:
            return ops.select(x, batch) if mode == "last" else ops.pool(x, batch, mode, self._pipeline.skips_prompt)

        if modes in (("first",), ("last",)):  # the last layer can drop the other rows
            x = self._body.hidden(batch, caches, partial(pooled, modes[0]))
        else:
            x = self._body.hidden(batch, caches, None)
            x = ops.columns([(pooled(mode, x), 0, self._width) for mode in modes])
        for module in self._head:
            x = module(x, RowLayout(batch, picked=True))
        return ops.columns([(x, 0, self._pipeline.width)])


def _dense(dense: Dense, loader: Loader) -> Layer:
    if dense.file:
        loader = replace(loader, weights=Weights(str(dense.file), [dense.file], Embedder.advice))
    ops, linear = loader.backend, loader.linear(dense.name, dense.outputs, dense.inputs, dense.bias)
    if dense.file:
        loader.weights.check_all_read()
    return (lambda x, layout: ops.cap(linear(x, layout), 1.0)) if dense.tanh else linear  # a cap at 1 is tanh


def _normalize(width: int, loader: Loader) -> Layer:
    """Scale each vector to length 1. That is an RMS norm whose weight is 1 / sqrt(width) throughout."""
    norm = loader.packed_norm(np.full(width, 1 / sqrt(width), np.float32), 1e-24 / width)
    return lambda x, layout: loader.backend.norm(x, norm)
