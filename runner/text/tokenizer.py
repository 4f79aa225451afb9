"""A checkpoint's tokenizer, the same under versions 0.x and 1.x of the `tokenizers` library."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from ...models.checkpoint import Checkpoint
from ...models.marks import NO_MARKS
from ...ops import SetupError


class Tokenizer:
    """Text to tokens and back, never truncated or padded, whatever tokenizer.json asks for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        file = checkpoint.folder / "tokenizer.json"
        marks = getattr(checkpoint, "marks", NO_MARKS)  # anything with a folder will do
        try:
            self._definition = file.read_text("utf-8-sig")
            self.raw = _ready(tokenizers.Tokenizer.from_str(_showing(self._definition, marks.shown)))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"{file} cannot be read as a tokenizer: {error}. Download it again.") from error
        start = self.encode(marks.start, False) if marks.start else []
        self._start = start if len(start) == 1 else []  # another vocabulary would spell it out

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return max(self.raw.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A rendered chat template has its special tokens already, so it is encoded without."""
        text.encode()  # a lone surrogate is named by this ValueError, and not by the library's TypeError
        ids = self.raw.encode(text, add_special_tokens=add_special_tokens).ids
        return self._start + ids if add_special_tokens and ids[:1] != self._start else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.raw.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def same_tokens(self, other: "Tokenizer") -> bool:
        """Whether every id means the same to both, so that one model can draft for the other."""
        return self._definition == other._definition or self.raw.get_vocab() == other.raw.get_vocab()

    def to_str(self) -> str:
        """tokenizer.json without truncation or padding, for libraries that build their own tokenizer from it."""
        return json.dumps(json.loads(self._definition) | {"truncation": None, "padding": None})


def _showing(definition: str, marks: Sequence[str]) -> str:
    """Make these tokens ordinary, so that decoding keeps them. To grammars they stay special, and so forbidden."""
    if not marks:
        return definition
    parsed = json.loads(definition)
    for token in parsed.get("added_tokens") or ():
        token["special"] = token["special"] and token["content"] not in marks
    return json.dumps(parsed)


def _ready(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "compile"):  # from 1.0 on, what is loaded is only a definition
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
