"""A checkpoint's tokenizer, the same under versions 0.x and 1.x of the `tokenizers` library."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.tokenizer_files import TokenizerFiles
from ...ops import SetupError
from .doctags import TAG_TOKENS, writes_doctags

# The tokenizer classes for which transformers 4 goes by add_bos_token. Version 5 goes by tokenizer.json alone.
_TAKE_FLAGS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer", "GPTNeoXTokenizer")


class Frame(NamedTuple):
    """A text among the special tokens that are added to it."""

    ids: list[int]
    type_ids: list[int]
    text_places: list[int]  # where in `ids` the text's own tokens stand


class Tokenizer:
    """Text to tokens and back, never truncated or padded, whatever tokenizer.json asks for.

    `extra_start` and `extra_end` each hold a token that plain text needs and tokenizer.json does not add, or nothing.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        files, marks = checkpoint.tokenizer_files, checkpoint.family_tokens
        shown = (*marks.shown, *TAG_TOKENS) if writes_doctags(files.definition) else marks.shown
        try:
            self._definition = files.definition.decode("utf-8-sig")
            self.raw = _unlimited(tokenizers.Tokenizer.from_str(_with_ordinary_tokens(self._definition, shown)))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(
                f"{files.definition_file} cannot be read as a tokenizer: {error}. Download it again."
            ) from error
        start, end = _tokens_from_config(files, embeds=checkpoint.pipeline is not None)
        self.extra_start, self.extra_end = self._unless_added(marks.start or start, 0), self._unless_added(end, -1)

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return max(self.raw.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A rendered chat template has its special tokens already, so it is encoded without."""
        text.encode()  # a lone surrogate is named by this ValueError, and not by the library's TypeError
        ids = self.raw.encode(text, add_special_tokens=add_special_tokens).ids
        if not add_special_tokens:
            return ids
        start, end = self.extra_start, self.extra_end
        return ([] if ids[:1] == start else start) + ids + ([] if ids[-1:] == end else end)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.raw.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def sample_frame(self, pair: bool = False) -> Frame:
        """What tokenizer.json makes of a short text, or of a pair of them."""
        (framed,) = self.raw.encode_batch([("a", "a") if pair else "a"])
        places: list[int] = []
        for id in self.encode("a", False) * (1 + pair):
            places.append(framed.ids.index(id, places[-1] + 1 if places else 0))
        return Frame(framed.ids, framed.type_ids, places)

    def same_tokens(self, other: "Tokenizer") -> bool:
        """Whether every id means the same to both, so that one model can draft for the other."""
        return self._definition == other._definition or self.raw.get_vocab() == other.raw.get_vocab()

    def to_str(self) -> str:
        """tokenizer.json without truncation or padding, for libraries that build their own tokenizer from it."""
        return json.dumps(json.loads(self._definition) | {"truncation": None, "padding": None})

    def _unless_added(self, token: str | None, side: int) -> list[int]:
        """The token's id, unless the vocabulary lacks it or tokenizer.json already adds one on that side of a text."""
        if not token or (id := self.raw.token_to_id(token)) is None:
            return []
        ids, _, text_places = self.sample_frame()
        return [] if ids and side % len(ids) not in text_places else [id]


def _tokens_from_config(files: TokenizerFiles, embeds: bool) -> tuple[str | None, str | None]:
    """The start and end tokens that tokenizer_config.json asks for.

    An embedding model gets both under any class, as some bring a class of their own for just that. A model that
    generates never gets the end token: fine-tuning leaves that flag behind, and an ended prompt has no continuation.
    """
    settings, tokens = files.settings, files.special_tokens
    takes_start = embeds or str(settings.get("tokenizer_class")).removesuffix("Fast") in _TAKE_FLAGS
    return (
        tokens.get("bos_token") if takes_start and settings.flag("add_bos_token") else None,
        tokens.get("eos_token") if embeds and settings.flag("add_eos_token") else None,
    )


def _with_ordinary_tokens(definition: str, marks: Sequence[str]) -> str:
    """Make these tokens ordinary, so that decoding keeps them. To grammars they stay special, and so forbidden."""
    if not marks:
        return definition
    parsed = json.loads(definition)
    for token in parsed.get("added_tokens") or ():
        token["special"] = token["special"] and token["content"] not in marks
    return json.dumps(parsed)


def _unlimited(tokenizer: Any) -> Any:
    """The library's tokenizer, without truncation or padding."""
    if hasattr(tokenizer, "compile"):  # from 1.0 on, what is loaded is only a definition
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
