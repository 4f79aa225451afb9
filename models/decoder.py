"""The decoder-only transformer, of which every family but T5 is a variation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..ops import Batch
from ..ops.backend import Cache, Rows, RowStore
from .layers.attention import AttentionMixer, GroupedAttention
from .layers.block import MIXER_NORMS, MLP_NORMS, Block, Mixer, Norms
from .layers.caches import Caches
from .layers.layer_inputs import LayerInputs
from .layers.linear import RowLayout
from .layers.loader import Loader
from .layers.mlp import Mlp
from .layers.rotary import Rotary, RotaryTables
from .model import Tap
from .special_tokens import NO_SPECIAL_TOKENS, SpecialTokens
from .vision.tower import VisionTower
from .vision.vision import Vision


@dataclass(frozen=True)
class Decoder:
    """Describes a decoder-only model. It is an `Architecture`, whose blocks are Llama's by default."""

    vocab_size: int
    width: int
    epsilon: float
    tied: bool
    attention: GroupedAttention
    rotary: Rotary
    windows: tuple[int | None, ...]  # one for each layer
    mlps: tuple[Mlp | None, ...]  # likewise
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    unused: str = r"\.rotary_emb\.inv_freq$"  # this and `advice` and `skipped` are as in `Architecture`
    advice: str = "Check that config.json and the weights belong to one text-generation checkpoint."
    mixers: tuple[Mixer | None, ...] = ()  # one for each layer, in place of `attention`, `rotary` and `windows`
    mixer_norms: Norms = MIXER_NORMS
    mlp_norms: Norms = MLP_NORMS
    embedding_name: str = "model.embed_tokens"
    norm_name: str = "model.norm"  # of the final norm
    norm_offset: float = 0.0  # added to the norms' stored weights
    layer_inputs: LayerInputs | None = None
    scaled_blocks: bool = False  # see `Block.scaled`
    logit_cap: float | None = None
    skipped: tuple[str, ...] = ()
    family_tokens: SpecialTokens = NO_SPECIAL_TOKENS
    headless: bool = False  # for an embedding model, which has no LM head and calls only `hidden`
    vision: Vision | None = None  # set only for a job with images

    is_encoder_decoder = False

    @property
    def max_length(self) -> int:
        return self.rotary.max_length

    @property
    def default_length(self) -> int:
        """With LongRoPE it is the original context, since a longer one changes the RoPE of short sequences too."""
        return (self.rotary.short or self.rotary).max_length

    @property
    def blocks(self) -> list[Block]:
        mixers = self.mixers or [AttentionMixer(self.attention, self.rotary, window) for window in self.windows]
        alike = (self.mixer_norms, self.mlp_norms, self.residual_scale, self.layer_inputs, self.scaled_blocks)
        return [Block(mixer, mlp, *alike) for mixer, mlp in zip(mixers, self.mlps, strict=True)]

    def load(self, loader: Loader, max_length: int) -> "DecoderModel":
        return DecoderModel(self, loader, min(max_length, self.max_length))


class DecoderModel:
    """A decoder's weights on a backend: a `Model`."""

    encoder = None

    def __init__(self, decoder: Decoder, loader: Loader, max_length: int) -> None:
        width, epsilon, blocks = decoder.width, decoder.epsilon, decoder.blocks
        self._decoder = decoder
        self.backend = loader.backend
        caches = Caches(loader.backend, loader.precision, [block.cache for block in blocks], max_length)
        self.max_length = max_length
        self.vocab_size = decoder.vocab_size
        self.cache_groups = caches.groups
        self.new_caches, self._caches = caches.allocate, caches
        self.quantized = bool(loader.precision.quantization or loader.int4)  # by `model.quantization`, not in its files
        self.tap: Tap | None = None  # to be set before a step is captured

        loader = replace(loader, norm_offset=decoder.norm_offset)
        loader.weights.ignore(decoder.unused)
        self._layer_inputs = decoder.layer_inputs.load(loader, width, epsilon) if decoder.layer_inputs else None
        self.embedding, self.head = loader.embedding_and_head(
            [decoder.embedding_name], decoder.vocab_size, width, decoder.tied or decoder.headless
        )
        tables = RotaryTables(loader.backend, max_length)
        self._blocks = [block.load(loader, number, width, epsilon, tables) for number, block in enumerate(blocks)]
        self.norm = (loader.in_float32() if decoder.headless else loader).norm(decoder.norm_name, width, epsilon)
        self.tower: VisionTower | None = None
        if vision := decoder.vision:
            self.tower = VisionTower(vision.transformer, loader, width, min(vision.most_tokens, max_length))
            self._blocks = vision.fitted(self._blocks, loader.backend)

    def paged(self, caches: Sequence[Cache], windowed: bool) -> list[Cache | RowStore]:
        return self._caches.paged(caches, windowed) + ([self.tap.store] if self.tap and not windowed else [])

    def forward(self, batch: Batch, caches: Sequence[Cache]) -> Rows:
        ops, decoder = self.backend, self._decoder
        x = self.hidden(batch, caches, lambda rows: ops.select(rows, batch))
        logits = self.head(x, RowLayout(batch, picked=True), scale=decoder.logit_scale)
        return ops.cap(logits, decoder.logit_cap) if decoder.logit_cap else logits

    def hidden(self, batch: Batch, caches: Sequence[Cache], keep: Callable[[Rows], Rows] | None) -> Rows:
        """The final norm's output for every token or, with `keep`, for the one row that it keeps of each pick."""
        ops, layout = self.backend, RowLayout(batch)
        x = self.embedding(layout, scale=self._decoder.embedding_scale)
        x = self.tower.splice(x, batch) if self.tower else x
        inputs = self._layer_inputs(x, layout) if self._layer_inputs else None
        taps, tapped = self.tap.layers if self.tap else (), []
        taps_last = len(self._blocks) in taps
        for number, (block, cache) in enumerate(zip(self._blocks, caches, strict=True)):
            x = self.tower.deepstack(x, batch, number) if self.tower else x
            tapped += [ops.add(x) for layer in taps if layer == number]  # copies, since the block may overwrite x
            heads = block.mix(x, cache, batch)
            if keep and block is self._blocks[-1] and not taps_last:  # the caches are filled, so other rows can go
                x, heads, inputs = (rows if rows is None else keep(rows) for rows in (x, heads, inputs))
                layout = RowLayout(batch, picked=True)
            x = block.finish(x, heads, inputs, layout)
        if self.tap:
            self.tap.write(tapped + [x] * taps_last, batch)
        if keep and taps_last:
            return self.norm(keep(x), RowLayout(batch, picked=True))
        return self.norm(x, layout)
