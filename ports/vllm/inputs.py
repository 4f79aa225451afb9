"""Prompts, in the forms that vLLM takes, and their tokens."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from ..runner.text.tokenizer import Tokenizer
from .refusal import Refusal, refuse_unless_off

_OF_IMAGES = ("multi_modal_data", "multi_modal_uuids")


class _WithImages(TypedDict, total=False):
    multi_modal_data: dict[str, Any]


class TextPrompt(_WithImages):
    prompt: str


class TokensPrompt(_WithImages):
    prompt_token_ids: list[int]


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]
    images: Mapping[str, Any] | None = None  # its `multi_modal_data`


def tokenized(
    given: Any, tokenizer: Tokenizer, add_special_tokens: bool, expanded: Callable[[Any, Any], Any] | None = None
) -> Prompt:
    """`given` is text, token ids, or a mapping that holds either. `expanded` gives either its images' placeholders."""
    if not isinstance(given, Mapping):
        given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    known = {"prompt", "prompt_token_ids", "cache_salt", *(_OF_IMAGES if expanded else ())}
    refuse_unless_off({key: given[key] for key in given.keys() - known}, {})
    text, tokens, images = given.get("prompt"), given.get("prompt_token_ids"), given.get("multi_modal_data")
    if tokens is None and not isinstance(text, str):
        raise Refusal.of("A prompt", given, "Give text, or prompt_token_ids.")
    whole: Any = text if tokens is None else [int(token) for token in tokens]
    if images and expanded:
        whole = expanded(whole, images := dict(images))
    return Prompt(text, tokenizer.encode(whole, add_special_tokens) if tokens is None else whole, images or None)
