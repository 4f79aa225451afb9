"""EmbeddingGemma's body: Gemma 3 in which every token sees both ways, within a window in most layers."""

from dataclasses import dataclass, replace
from typing import cast

from ..config import Config
from ..decoder import Decoder
from ..families import gemma3_text
from ..layers.attention import AttentionMixer, SelfAttention
from ..layers.caches import Paged, SharedKv
from ..layers.loader import Loader
from ..layers.rotary import RotaryTables


def is_two_way(config: Config) -> bool:
    return config.get("model_type") == "gemma3_text" and config.flag("use_bidirectional_attention")


def has_two_way_layers(decoder: Decoder) -> bool:
    return any(isinstance(mixer, TwoWayMixer) for mixer in decoder.mixers)


def describe(config: Config) -> Decoder:
    window = config.integer("sliding_window", 4096) // 2 + 1  # half of it lies on each side of the query
    decoder = gemma3_text.describe(config.with_values(use_bidirectional_attention=False, sliding_window=window))
    mixers = (TwoWayMixer(cast(AttentionMixer, it), is_first=not layer) for layer, it in enumerate(decoder.mixers))
    return replace(decoder, mixers=tuple(mixers))


@dataclass(frozen=True)
class TwoWayMixer:
    """A text is computed whole, and nothing follows it. So all layers take turns in the first one's cache."""

    causal: AttentionMixer
    is_first: bool

    @property
    def cache(self) -> Paged | SharedKv:
        return replace(self.causal.cache, window=None) if self.is_first else SharedKv(0)

    def load(self, loader: Loader, layer: str, width: int, tables: RotaryTables) -> SelfAttention:
        loaded = self.causal.load(loader, layer, width, tables)
        return replace(loaded, attention=replace(loaded.attention, causal=False))
