"""Mistral Small 3.1 and 3.2, Ministral 3 and Devstral Small 2: the text model, without its vision tower."""

from dataclasses import replace

from ..config import Config
from ..decoder import Decoder
from . import describe as describe_family


def describe(config: Config) -> Decoder:
    text = config.section("text_config")
    decoder = describe_family(
        text.with_values(model_type=text.choice("model_type", ["mistral", "ministral3"], "mistral"))
    )
    assert isinstance(decoder, Decoder)
    # A stored head that differs from the embedding is used in any case.
    tied = decoder.tied or config.flag("tie_word_embeddings", True)
    return replace(decoder, tied=tied, skipped=(r"^(model\.)?(vision_tower|multi_modal_projector)\.",))
