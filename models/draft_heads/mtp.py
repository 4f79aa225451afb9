"""A checkpoint's own multi-token prediction (MTP) layer. Where it has several, the first drafts every position."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ...ops import Batch, Precision, SetupError
from ...ops.backend import Cache, Rows
from ..checkpoints.checkpoint import Checkpoint
from ..decoder import Decoder, DecoderModel
from ..layers.caches import Paged
from ..layers.linear import Projection, RowLayout
from ..layers.loader import Loader
from ..layers.mlp import GatedMlp
from ..layers.rotary import RotaryTables
from ..load import check_fit, loader_for
from .head import Head, HeadLayers

MTP = "mtp"  # what speculation.models calls it


class _Layout(NamedTuple):
    """The names of an MTP layer's modules in one family. {} stands for the number of the target's layers."""

    block: str
    token_norm: str
    state_norm: str
    projection: str
    norm: str | None  # None: it uses the target's final norm
    dense: bool = False  # its MLP is dense, even if the target is MoE


_NEXT = "model.layers.{}"
_DEEPSEEK = _Layout(_NEXT, f"{_NEXT}.enorm", f"{_NEXT}.hnorm", f"{_NEXT}.eh_proj", f"{_NEXT}.shared_head.norm")
_QWEN = _Layout("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_ERNIE = _Layout(
    "model.mtp_block.0", "model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", "model.mtp_linear_proj.0", None, dense=True
)
_LAYOUTS = {
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), _QWEN),
    **dict.fromkeys(("ernie4_5", "ernie4_5_moe"), _ERNIE),
}
_COPIES = r"\.(embed_tokens|shared_head\.head)\."  # tensors that repeat the target's, and are not loaded


@dataclass(frozen=True)
class Mtp:
    """The MTP layer of a checkpoint, before it is loaded."""

    target: Checkpoint
    decoder: Decoder
    layout: _Layout

    name = MTP

    @classmethod
    def of(cls, target: Checkpoint) -> "Mtp":
        """Raises SetupError if there is none. It downloads nothing, so for an uncached file only `load` can tell."""
        layout, decoder = _LAYOUTS.get(target.config["model_type"]), target.architecture
        if layout is None or not isinstance(decoder, Decoder):
            raise _absent(target)
        mtp = cls(target, decoder, layout)
        mtp._require_tensors()
        return mtp

    def files(self) -> list[Path]:
        """The files that hold the layer's tensors, which are downloaded if they are not cached."""
        return self.target.weight_files(self._pattern)

    def load(self, precision: Precision, target: DecoderModel) -> Head:
        """Position 0 reads its token like any other, as in training, though vLLM gives it zeros."""
        ops, decoder, layout, loader = target.backend, self.decoder, self.layout, self._loader(precision, target)
        width, epsilon = decoder.width, decoder.epsilon
        described = next(block for block in reversed(decoder.blocks) if isinstance(block.cache, Paged))
        described = replace(described, mlp=GatedMlp.of(self.target.config)) if layout.dense else described
        layer = described.load(loader, 0, width, epsilon, RotaryTables(ops, target.max_length), self._own(layout.block))
        token_norm = loader.norm(self._own(layout.token_norm), width, epsilon)
        state_norm = loader.norm(self._own(layout.state_norm), width, epsilon)
        projection = loader.linear(self._own(layout.projection), width, 2 * width)
        norm = loader.norm(self._own(layout.norm), width, epsilon) if layout.norm else target.norm
        output = self._output(loader) if precision.quantization and not target.quantized else target.head
        loader.weights.check_all_read()

        def combine(tapped: Sequence[Rows], tokens: RowLayout) -> Rows:
            return target.norm(tapped[0], tokens)

        def block(embedded: Rows, states: Rows, cache: Cache, batch: Batch) -> Rows:
            tokens = RowLayout(batch)
            both = ops.columns([(token_norm(embedded, tokens), 0, width), (state_norm(states, tokens), 0, width)])
            x = projection(both, tokens)
            return layer.finish(x, layer.mix(x, cache, batch), None, tokens)

        shape, last = described.cache, [len(decoder.mlps)]
        assert isinstance(shape, Paged)
        parts = HeadLayers(last, combine, width, target.embedding, shape, block, norm, True, output)
        return Head(parts, loader, target)

    def _loader(self, precision: Precision, target: DecoderModel) -> Loader:
        checkpoint, weights = self.target, self.target.weights(also=self._pattern)
        self._require_tensors()
        loader = loader_for(weights, target.backend, precision)
        loader.weights.ignore(f"^(?!{self._pattern})|{_COPIES}|{Decoder.unused}")
        check_fit(f"The MTP layer of {checkpoint.name}", loader.weights, target.backend, precision)
        return replace(loader, norm_offset=self.decoder.norm_offset)

    def _output(self, loader: Loader) -> Projection:
        """A quantized copy of the target's output matrix, which is most of the weights that a draft token reads."""
        name = loader.weights.find_matrix("lm_head", "model.embed_tokens")
        return loader.head(name, self.decoder.vocab_size, self.decoder.width)

    @property
    def _pattern(self) -> str:
        modules = (re.escape(self._own(module)) for module in self.layout if isinstance(module, str))
        return rf"^({'|'.join(modules)})\."

    def _own(self, module: str) -> str:
        return module.format(len(self.decoder.mlps))

    def _require_tensors(self) -> None:
        names = self.target.source.tensor_names()
        if names is not None and not any(re.search(self._pattern, name) for name in names):
            raise _absent(self.target)


def _absent(target: Checkpoint) -> SetupError:
    return SetupError(
        f"{target.name} has no MTP layer for speculation=heads. Name an EAGLE-3 head that was trained for it in "
        "speculation.models=[...], or use speculation=suffix, which needs none."
    )
