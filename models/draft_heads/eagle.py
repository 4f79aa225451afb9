"""EAGLE-3 heads (arXiv 2503.01840), as their authors and SpecForge save them, and as the speculators library does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...ops import Batch, Precision, SetupError
from ...ops.backend import Cache, Rows
from ..checkpoints import hub
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.fingerprint import fingerprint_of
from ..checkpoints.presets import PINNED_REVISIONS
from ..config import Config
from ..decoder import Decoder, DecoderModel
from ..families import llama, qwen3
from ..layers.attention import AttentionMixer, sliding_windows
from ..layers.linear import RowLayout
from ..layers.loader import Loader
from ..layers.rotary import RotaryTables
from ..load import check_fit, loader_for
from ..tensors.formats import QUANTIZATION_FILES, stored_format
from ..tensors.formats.weights import open_weights
from .head import Head, HeadLayers

HEAD_FILES = _CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.describe,
    "phi3": llama.describe,  # SpecForge's head for Phi-4 has its target's model_type, and Llama's layer
    "qwen3": qwen3.describe,
}
_ADVICE = "Check that it is an EAGLE-3 head, and that it was trained for this model."


class Eagle:
    """An EAGLE-3 head before it is loaded: its files, and its configuration, checked against its target."""

    def __init__(self, name: str, folder: Path, commit: str | None, config: Config, target: Checkpoint) -> None:
        self.name, self.folder, self._commit = name, folder, commit
        self._format = stored_format(config, folder)
        config.require("speculators_model_type", "eagle3")
        nested = "speculators_model_type" in config
        layer = config.section("transformer_layer_config") if nested else config
        layer.require("num_hidden_layers", 1)
        describe = _FAMILIES[layer.choice("model_type", list(_FAMILIES), "llama")]
        layer = layer.with_defaults(num_hidden_layers=1)
        self._decoder = decoder = describe(layer)
        [window] = sliding_windows(layer, lambda _: decoder.windows[0] is not None)
        self._mixer = AttentionMixer(replace(decoder.attention, inputs=2 * decoder.width), decoder.rotary, window)
        if not isinstance(target.architecture, Decoder):
            raise SetupError(f"{name} is a head for a decoder-only model, and {target.name} is not one. {_ADVICE}")
        self._target = target.architecture
        if config.integer("target_hidden_size", decoder.width) != self._target.width:
            raise SetupError(
                f"{name} does not read states {self._target.width} wide, as {target.name}'s are. {_ADVICE}"
            )
        if decoder.vocab_size != target.vocab_size:
            layer.refuse("vocab_size", f"That of {target.name} is {target.vocab_size}. {_ADVICE}")
        self._layers = _tapped_layers(config, len(self._target.mlps))
        self._outputs = config.integer("draft_vocab_size", target.vocab_size)
        options = config.section("eagle_config")
        options.require("use_aux_hidden_state", True)
        self._options = Config({"norm_before_residual": nested} | config | options, config.origin)
        if not commit:
            self.files()

    @classmethod
    def open(cls, path: str, target: Checkpoint) -> "Eagle | None":
        """The head in this folder or hub repository, or None if its config.json is that of a whole model."""
        folder, commit = Path(path).expanduser(), None
        if not folder.exists():
            folder = hub.fetch(path, PINNED_REVISIONS.get(path), [_CONFIG, *QUANTIZATION_FILES])
            commit = folder.name
        config = Config.read(folder / _CONFIG)
        return cls(path, folder, commit, config, target) if _is_head(config) else None

    def files(self) -> list[Path]:
        """The head's weight files, which are downloaded if they are not cached."""
        if self._commit:
            hub.fetch(self.name, self._commit, [_WEIGHTS])
        if not (self.folder / _WEIGHTS).is_file():
            raise SetupError(
                f"{self.name} has no {_WEIGHTS}. Pickled weights (.bin, .pt) can run code, so they are never read: "
                "if you trust them, load them with torch and call safetensors.torch.save_file."
            )
        return [self.folder / _WEIGHTS]

    def load(self, precision: Precision, target: DecoderModel) -> Head:
        loader = loader_for(open_weights(self.name, self.files(), _ADVICE, self._format), target.backend, precision)
        weights, decoder, width = loader.weights, self._decoder, self._decoder.width
        weights.rename(r"^midlayer\.", "layers.0.")
        weights.ignore(f"^t2d$|{decoder.unused}")
        check_fit(self.name, weights, target.backend, precision)
        fits = width == self._target.width  # then the target's matrices stand in for any that the head lacks
        has_embedding = weights.has_matrix("embed_tokens") or not fits
        has_output = weights.has_matrix("lm_head") or not fits or self._outputs != decoder.vocab_size
        parts = HeadLayers(
            self._layers,
            self._load_combine(loader),
            width,
            loader.embedding("embed_tokens", decoder.vocab_size, width) if has_embedding else target.embedding,
            self._mixer.cache,
            self._load_block(loader, target.max_length),
            loader.norm("norm", width, decoder.epsilon),
            self._options.flag("norm_output"),
            loader.linear("lm_head", self._outputs, width) if has_output else target.head,
            self._load_target_ids(loader),
        )
        weights.check_all_read()
        return Head(parts, loader, target)

    def _load_combine(self, loader: Loader) -> Callable[[Sequence[Rows], RowLayout], Rows]:
        """The projection of the tapped layers' inputs, side by side, to one hidden state."""
        ops, width, count, epsilon = loader.backend, self._target.width, len(self._layers), self._decoder.epsilon
        whole = loader.norm("input_norm", count * width, epsilon) if self._options.flag("norm_before_fc") else None
        each = [loader.norm(f"fc_norm.{n}", width, epsilon) for n in range(count) if self._options.flag("fc_norm")]
        if whole is not None and each:
            self._options.refuse("fc_norm", "Use a head without it, or without norm_before_fc.")
        projection = loader.linear("fc", self._decoder.width, count * width)

        def combine(tapped: Sequence[Rows], layout: RowLayout) -> Rows:
            parts = (norm(rows, layout) for norm, rows in zip(each, tapped, strict=True)) if each else tapped
            x = ops.columns([(rows, 0, width) for rows in parts])
            return projection(x if whole is None else whole(x, layout), layout)

        return combine

    def _load_block(self, loader: Loader, positions: int) -> Callable[[Rows, Rows, Cache, Batch], Rows]:
        """A Llama block, except that attention reads the token's embedding and the hidden state side by side."""
        ops, decoder, width = loader.backend, self._decoder, self._decoder.width
        names = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        token_norm, state_norm, mlp_norm = (loader.norm(f"layers.0.{name}", width, decoder.epsilon) for name in names)
        attention = self._mixer.load(loader, "layers.0", width, RotaryTables(ops, positions))
        [described] = filter(None, decoder.mlps)
        mlp = described.load(loader, "layers.0", width)
        adds_to_normed = self._options.flag("norm_before_residual")

        def block(embedded: Rows, states: Rows, cache: Cache, batch: Batch) -> Rows:
            layout = RowLayout(batch)
            normed = state_norm(states, layout)
            both = ops.columns([(token_norm(embedded, layout), 0, width), (normed, 0, width)])
            residual = ops.add(normed) if adds_to_normed else states
            x = attention.output(attention.heads(both, cache, batch), layout, add_to=residual)
            return mlp(mlp_norm(x, layout), x, layout)

        return block

    def _load_target_ids(self, loader: Loader) -> np.ndarray | None:
        """The target's id of each output, if the vocabulary is reduced. `d2t` holds the difference between the ids."""
        weights, vocab_size = loader.weights, self._target.vocab_size
        weights.ignore_tensor("d2t")
        if self._outputs == vocab_size:
            return None
        ids = np.arange(self._outputs) + weights.peek("d2t", ("I64", "I32"), [self._outputs])
        if ids.min() < 0 or ids.max() >= vocab_size:
            weights.refuse(f"has a d2t that leads outside the model's {vocab_size} tokens")
        return ids


class HeadFolder(NamedTuple):
    """A local EAGLE-3 head's folder and fingerprint, for sending it to a cluster's workers."""

    folder: Path
    fingerprint: str
    stamps: None = None  # its files are not watched for changes, since a draft head decides no answer

    @classmethod
    def at(cls, path: str) -> "HeadFolder | None":
        folder = Path(path).expanduser()
        if not _is_head(Config.read(folder / _CONFIG)):
            return None
        return cls(folder, fingerprint_of(path, [folder / name for name in HEAD_FILES]))


def _is_head(config: Config) -> bool:
    marked = config.keys() & {"speculators_model_type", "draft_vocab_size"}
    return bool(marked) or "eagle" in str(config.get("architectures")).lower()


def _tapped_layers(config: Config, count: int) -> list[int]:
    """The target's layers whose inputs the head reads. SpecForge's keys list those whose outputs it reads."""
    options = config.section("eagle_config")
    outputs = options.integers(_LAYERS) or config.integers("target_layer_ids")
    layers = config.integers(_LAYERS) or [layer + 1 for layer in outputs] or options.integers("layer_ids")
    layers = sorted(layers or (2, count // 2, count - 3))
    if layers[0] < 0 or layers[-1] > count:
        raise SetupError(f"{config.origin} implies layers {layers} of a model that has {count}. {_ADVICE}")
    return layers
