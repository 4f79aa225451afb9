"""A model that makes one vector of each text: an encoder or a decoder without its head, and a `Pipeline` around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...ops import Batch, SetupError
from ...ops.backend import Cache, Rows
from .. import families
from ..config import Config
from ..decoder import Decoder, DecoderModel
from ..layers.linear import Layer, RowLayout
from ..layers.loader import Loader
from ..special_tokens import NO_SPECIAL_TOKENS
from . import qwen3_reranker, two_way
from .bert import SPELLINGS, Bert, BertModel
from .head import ADVICE, Mode
from .modernbert import ModernBert, ModernBertModel
from .pipeline import MODULES, Pipeline, labels_of, length_limit, logit_score, read_pipeline

ENCODERS: dict[str, type[Bert | ModernBert]] = dict.fromkeys(SPELLINGS, Bert) | {"modernbert": ModernBert}


@dataclass(frozen=True)
class Embedder:
    """Describes an embedding model, a cross-encoder or a sequence classifier: an `Architecture`."""

    body: Bert | ModernBert | Decoder
    pipeline: Pipeline

    is_encoder_decoder = False
    family_tokens = NO_SPECIAL_TOKENS
    skipped = ()  # all of its files are downloaded, and count in its fingerprint
    unused = r"^lm_head\."
    advice = ADVICE

    @classmethod
    def of(cls, config: Config, folder: Path) -> "Embedder | None":
        """The embedder that a checkpoint holds, or None if it generates text."""
        has_head = (folder / MODULES).is_file() or labels_of(config)
        if not (has_head or str(config.get("model_type")) in ENCODERS or two_way.is_two_way(config)):
            return None
        if "auto_map" in config:  # custom code often makes a decoder bidirectional, and no key says so
            config.refuse("auto_map", "Use a checkpoint that needs no code of its own.")
        body = _body(config)
        if not has_head:
            advice = f"An encoder needs a {MODULES}, to say how it pools: save it with sentence-transformers."
            config.refuse("architectures", advice)
        return cls(body, read_pipeline(folder, config, body))

    @classmethod
    def as_qwen3_reranker(cls, config: Config, folder: Path, token_id: Callable[[str], int | None]) -> "Embedder":
        """A Qwen3 that scores a pair as that model's card says: with its prompt, and by its answer or its one label."""
        if config.get("model_type") != "qwen3":
            config.refuse("model_type", "model.reranker=qwen3 needs a checkpoint with qwen3 there.")
        body, answers = _body(config), [id for id in map(token_id, qwen3_reranker.ANSWERS) if id is not None]
        if labels := labels_of(config):
            if len(labels) > 1:
                config.refuse("id2label", "model.reranker=qwen3 needs a classifier with one label.")
            pipeline = read_pipeline(folder, config, body)
        elif isinstance(body, Decoder) and len(answers) == 2:
            length = length_limit(folder, Config({}, ""), body.max_length)
            pipeline = Pipeline("score", logit_score(body, answers), 1, length, prompts={})
        else:
            raise SetupError(f"model.reranker is qwen3, but the tokenizer in {folder} has no token for yes or for no.")
        return cls(body, replace(pipeline, sigmoid=True, templated=True, template=qwen3_reranker.TEMPLATE))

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
        is_causal = isinstance(self.body, Decoder) and not two_way.has_two_way_layers(self.body)
        return is_causal and self.pipeline.head.modes == ("last",)

    def load(self, loader: Loader, max_length: int) -> "EmbeddingModel":
        return EmbeddingModel(self, loader, min(max_length, self.max_length))


class EmbeddingModel:
    """A `Model` whose `forward` gives each pick a vector in place of logits. A text's last span has its one pick."""

    encoder = None
    tower = None

    def __init__(self, embedder: Embedder, loader: Loader, max_length: int) -> None:
        body, pipeline = embedder.body, embedder.pipeline
        self._backend, self._pipeline, self._width = loader.backend, pipeline, body.width
        self._body: BertModel | ModernBertModel | DecoderModel

        def load_head() -> list[Layer]:
            return [module.load(loader.in_float32()) for module in pipeline.head.modules]

        if isinstance(body, Decoder):
            weights = loader.weights
            weights.rename(r"^(?!model\.|lm_head\.|score\.)", "model.")
            self._head = load_head()
            for pattern in (embedder.unused, *body.skipped):
                weights.ignore(pattern)
            if weights.has_matrix("model.embed_tokens"):  # hide the LM head, which the decoder would load
                weights.rename(embedder.unused, "unused.")
            self._body = body.load(loader, max_length)
        else:
            if isinstance(body, Bert):
                self._body = BertModel(body, loader, max_length, pairs=pipeline.field != "embedding")
            else:
                self._body = ModernBertModel(body, loader, max_length)
            self._head = load_head()
        self.max_length, self.vocab_size = max_length, body.vocab_size
        self.cache_groups, self.new_caches = self._body.cache_groups, self._body.new_caches
        self.paged = self._body.paged

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        ops, modes = self._backend, self._pipeline.head.modes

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


def _body(config: Config) -> Bert | ModernBert | Decoder:
    if (kind := str(config.get("model_type"))) in ENCODERS:
        return ENCODERS[kind].of(config)
    describe = two_way.describe if two_way.is_two_way(config) else families.describe
    if kind not in families.names() or not isinstance(decoder := describe(config), Decoder):
        config.refuse("model_type", f"To embed or classify, use {', '.join(ENCODERS)}, or a decoder such as qwen3.")
    return replace(decoder, headless=True)
