"""Prompts, in the forms that vLLM takes, and their tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from ..runner.text.tokenizer import Tokenizer
from .refusal import Refusal, refuse_unless_off


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]


def tokenized(given: Any, tokenizer: Tokenizer, add_special_tokens: bool) -> Prompt:
    """`given` is text, token ids, or a mapping that holds either."""
    if not isinstance(given, Mapping):
        given = {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    refuse_unless_off({key: given[key] for key in given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}}, {})
    text, tokens = given.get("prompt"), given.get("prompt_token_ids")
    if tokens is not None:
        return Prompt(text, [int(token) for token in tokens])
    if not isinstance(text, str):
        raise Refusal.of("A prompt", given, "Give text, or prompt_token_ids.")
    return Prompt(text, tokenizer.encode(text, add_special_tokens))
