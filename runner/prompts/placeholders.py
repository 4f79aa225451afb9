"""Puts each image's placeholders in the place of its marker, as transformers' processors do."""

import re
from collections.abc import Sequence
from itertools import chain, islice

from ...models.vision.cutters import Cut
from ...models.vision.vision import Vision
from ..quoting import shown
from ..readers.records import RowError
from ..text.tokenizer import Tokenizer
from ..text.turns import MARKS
from .overlong import Tokenized
from .prompt_text import PromptText


def with_placeholders(
    prompt: PromptText | list[int], cuts: list[Cut], vision: Vision, tokenizer: Tokenizer
) -> PromptText | list[int]:
    if isinstance(prompt, PromptText):
        return _in_text(prompt, [text for _, text in cuts], vision.marker)
    if prompt.count(vision.placeholder) == count_tokens(cuts):  # a processor has been over them already
        return prompt
    marker = tokenizer.encode(vision.marker, False)
    if (found := sum([token] == marker for token in prompt)) != len(cuts):
        raise _misplaced(vision.marker, found, len(cuts))
    runs = (tokenizer.encode(text, False) for _, text in cuts)
    return list(chain.from_iterable(next(runs) if [token] == marker else [token] for token in prompt))


def check_placeholders(tokens: Tokenized, cuts: list[Cut], vision: Vision, tokenizer: Tokenizer) -> None:
    """Refuse a prompt whose placeholders are not just those of its images."""
    if (found := tokens.prompt.count(vision.placeholder)) > count_tokens(cuts):
        raise _spelled(tokenizer.decode([vision.placeholder], False))
    if found < count_tokens(cuts):
        raise RowError("the prompt fits the context only with an image cut short: lower model.image_tokens")


def _in_text(prompt: PromptText, texts: list[str], marker: str) -> PromptText:
    """The text between two images becomes a part of its own, so that truncation cannot reach an image."""
    found = prompt.render(prompt.parts, False).count(marker)
    if prompt.templated and (found > len(texts) or any(marker in part for part in prompt.parts)):
        raise _spelled(marker)
    if prompt.templated and found < len(texts):
        raise RowError("the model's chat template leaves out an image: put it in a user's turn")
    if found != len(texts):
        raise _misplaced(marker, found, len(texts))
    split = [re.split(f"([{MARKS}]|{re.escape(marker)})", part) for part in prompt.parts]  # every second is fixed

    def render(parts: Sequence[str], at_once: bool) -> str:
        free = iter(parts)
        whole = [_interleaved(list(islice(free, len(pieces[::2]))), pieces[1::2]) for pieces in split]
        return _interleaved(prompt.render(whole, at_once).split(marker), texts)

    return prompt._replace(parts=[text for pieces in split for text in pieces[::2]], render=render)


def _interleaved(outer: list[str], between: list[str]) -> str:
    return "".join(chain.from_iterable(zip(outer, [*between, ""], strict=True)))


def count_tokens(cuts: list[Cut]) -> int:
    return sum(tile.tokens for tiles, _ in cuts for tile in tiles)


def _spelled(token: str) -> RowError:
    return RowError(f"the text spells {shown(token)}, which the model would take for an image: remove it")


def _misplaced(marker: str, found: int, images: int) -> RowError:
    return RowError(
        f"the prompt goes through no chat template, so it must have {shown(marker)} once for each image:"
        f" it has {found} for {images}"
    )
