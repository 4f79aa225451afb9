"""Structured output: which tokens a JSON schema or a regular expression allows next, through llguidance."""

import json
from collections import OrderedDict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from loguru import logger

from .tokenizer import Tokenizer

Kind: TypeAlias = Literal["json_schema", "regex"]

MAX_WHITESPACE = 32  # characters between two JSON tokens: left unbounded, a model may emit nothing else
_KEPT_GRAMMARS = 64
_CONSTRAINING_KEYWORDS = {
    *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"),
    *("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "pattern", "format"),
    *("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, start: LLMatcher, mask_words: int, end_tokens: Collection[int]) -> None:
        self._start = start
        self._matcher = start.deep_copy()
        self._mask_words = mask_words
        self._end_tokens = end_tokens
        self._end_bits = np.zeros(mask_words, np.uint32)
        for token in end_tokens:
            if token // 32 < mask_words:
                self._end_bits[token // 32] |= np.uint32(1 << token % 32)
        self._tokens: list[int] = []

    def masks(self, draft: Sequence[int], held: int) -> np.ndarray:
        """A bitmask for the next token, and one after each draft token for as long as the draft is legal.

        The first `held` masks allow an end token only where nothing else may follow.
        """
        masks = np.empty((len(draft) + 1, self._mask_words), np.uint32)
        self._fill(masks[0], held > 0)
        legal = 0
        for token in draft:
            if token in self._end_tokens or not self._matcher.try_consume_tokens([token]):
                break
            legal += 1
            self._fill(masks[legal], held > legal)
        if legal:
            self._matcher.rollback(legal)
        if draft and self._matcher.is_error():  # errors are sticky, and a mere draft must not fail the row
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._tokens)
            return self.masks((), held)
        return masks[: legal + 1].view(np.int32)

    def push(self, token: int) -> bool:
        """Move past a picked token, and say whether it ended a complete text. Raises ValueError on a dead end."""
        if token in self._end_tokens and not self._matcher.is_error() and self._matcher.is_accepting():
            return True
        self._matcher.consume_token(token)
        if self._matcher.is_error():
            raise ValueError(f"the grammar cannot go on ({_reason(self._matcher)}): simplify the schema or regex.")
        self._tokens.append(token)
        return False

    def _fill(self, mask: np.ndarray, held: bool) -> None:
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_accepting():
            mask &= ~self._end_bits
            if not (held and mask.any()):
                mask |= self._end_bits


class Grammars:
    """Compiles each distinct schema or pattern once, and remembers the refused ones too."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = [token for token in end_tokens if token < vocabulary]
        self._compiled: OrderedDict[tuple[Kind, str], LLMatcher | str] = OrderedDict()  # least recently used first

    def start(self, kind: Kind, text: str, stop_tokens: Collection[int] = ()) -> Grammar:
        """A new place at the grammar's start. Raises ValueError, with the reason, if it cannot be used."""
        compiled = self._compiled.pop((kind, text), None) or self._compile(kind, text)
        self._compiled[kind, text] = compiled
        if len(self._compiled) > _KEPT_GRAMMARS:
            self._compiled.popitem(last=False)
        if isinstance(compiled, str):
            raise ValueError(f"sampling.{kind} cannot be used: {compiled}")
        return Grammar(compiled, -(-self._vocabulary // 32), {*self._end_tokens, *stop_tokens})

    def _compile(self, kind: Kind, text: str) -> LLMatcher | str:
        """A matcher, or the reason why there is none."""
        if isinstance(self._trie, str):
            return self._trie
        try:
            grammar = _json_grammar(text) if kind == "json_schema" else LLMatcher.grammar_from_regex(text)
        except (ValueError, RecursionError) as error:
            return str(error)
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return _reason(matcher) if matcher.is_error() else matcher

    @cached_property
    def _trie(self) -> LLTokenizer | str:
        """The vocabulary as llguidance wants it, or the reason why it cannot be. Only structured rows pay for it."""
        if not self._end_tokens:
            return "the model names no end token. Set eos_token_id in its generation_config.json."
        try:
            return LLTokenizer(self._tokenizer.to_str(), n_vocab=self._vocabulary, eos_token=self._end_tokens)
        except ValueError as error:
            logger.debug("llguidance refused the tokenizer: {}", error)
            return "it needs a byte-level or byte-fallback tokenizer. Use sampling.choices, or another model."


def _json_grammar(schema: str) -> str:
    """JSON Schema ignores the keys that it does not know, so a sample answer would pass for a schema of anything."""
    keys = json.loads(schema)
    if isinstance(keys, dict) and keys and _CONSTRAINING_KEYWORDS.isdisjoint(keys):
        raise ValueError(
            'it has no keyword such as "type" or "properties", so it would allow any JSON. Give the schema itself, '
            "not a sample answer or an object that wraps it. For any JSON, use {}."
        )
    whitespace = rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}"
    return LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_pattern": whitespace})


def _reason(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().replace("<non-verbose/>", "").split())[:500]
