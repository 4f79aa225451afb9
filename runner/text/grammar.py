"""Structured output: which tokens a JSON schema or a regular expression allows next, through llguidance."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from itertools import count
from typing import Literal, TypeAlias, cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from loguru import logger

from ...ops.host import usable_cores
from .grammar_limits import check_pattern, checked_schema
from .grammar_objects import enforced_schema
from .grammar_state import Grammar, MaskThreads, reason
from .grammar_vocabulary import ExactEncoder
from .tokenizer import Tokenizer

Kind: TypeAlias = Literal["json_schema", "regex"]

MAX_WHITESPACE = 32  # characters between two JSON tokens: left unbounded, a model may emit nothing else
_KEPT_GRAMMARS = 64
_SEQUENCES_PER_LEXER = 16  # in a row, before the next lexer takes its turn
_COMPILER_STACK_BYTES = 200 << 20  # llguidance recurses along each chain of `$ref`s, and overflows 8 MiB at about 2,000
# Ten times llguidance's own, which a run of 500 optional properties exceeds at four items each.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
_CONSTRAINING_KEYWORDS = {
    *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"),
    *("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "pattern", "format"),
    *("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class _Starts:
    """A grammar's matchers at its start, each with a lexer of its own, since threads that share one take turns."""

    def __init__(self, first: LLMatcher, compile: Callable[[], LLMatcher], most: int) -> None:
        self._matchers, self._compile, self._most = [first], compile, most
        self._sequences = count()

    def next(self) -> LLMatcher:
        """The one for the next sequence. Another is compiled only when enough sequences have used the grammar."""
        number = next(self._sequences) // _SEQUENCES_PER_LEXER % self._most
        if number == len(self._matchers):
            self._matchers.append(self._compile())
        return self._matchers[number]


class Grammars:
    """Compiles each distinct schema or pattern once for each thread at most, and remembers the refused ones too."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._threads = MaskThreads(usable_cores(), -(-vocab_size // 32))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._starts)

    def start(self, kind: Kind, text: str, stop_tokens: Collection[int] = ()) -> Grammar:
        """A new state at the grammar's start. Raises ValueError, with the reason, if it cannot be used."""
        starts = self._compiled(kind, text)
        if isinstance(starts, str):
            raise ValueError(f"sampling.{kind} cannot be used: {starts}")
        ends = {*self._end_tokens, *stop_tokens}
        return Grammar(starts.next(), self._threads, ends, partial(self._recompile, kind, text))

    def _starts(self, kind: Kind, text: str) -> _Starts | str:
        if isinstance(first := self._compile(kind, text), str):
            return first
        return _Starts(first, lambda: cast(LLMatcher, self._compile(kind, text)), self._threads.count)

    def _recompile(self, kind: Kind, text: str) -> LLMatcher:
        """A matcher that shares nothing, for a grammar that has compiled before. Later rows get a new one too."""
        self._compiled.cache_clear()
        return cast(LLMatcher, self._compile(kind, text))

    def _compile(self, kind: Kind, text: str) -> LLMatcher | str:
        """A matcher, or the reason why there is none."""
        if isinstance(self._trie, str):
            return self._trie
        try:
            grammars = _json_grammars(text) if kind == "json_schema" else [_regex_grammar(text)]
        except ValueError as error:
            return str(error)
        for grammar in grammars:
            matcher = _matcher(self._trie, grammar)
            if matcher.is_error():
                return reason(matcher)
        trial = matcher.deep_copy()  # the forced tokens start every answer, so a dry run can report their failure
        trial.consume_tokens(trial.compute_ff_tokens())
        trial.compute_bitmask()
        if trial.is_error():
            return f"it cannot go on from its start ({reason(trial)})"
        matcher.compute_bitmask()  # llguidance keeps the last mask, so every copy starts with its first
        return matcher

    @cached_property
    def _trie(self) -> LLTokenizer | str:
        """The vocabulary as llguidance wants it, or the reason why it cannot be. Only structured rows pay for it."""
        if not self._end_tokens:
            return "the model names no end token. Set eos_token_id in its generation_config.json."
        try:
            encoder = ExactEncoder(self._tokenizer, self._vocab_size, self._end_tokens)
            return LLTokenizer(TokenizerWrapper(encoder), eos_token=self._end_tokens)
        except ValueError as error:
            logger.debug("llguidance refused the tokenizer: {}", error)
            return "it needs a byte-level or byte-fallback tokenizer. Use sampling.choices, or another model."


def _json_grammars(schema: str) -> list[str]:
    """The grammars that must compile for a schema, of which the last is enforced.

    The schema as given is among them if it has a `oneOf`, since closing its objects could hide an overlap.
    """
    keys = checked_schema(schema)
    # JSON Schema ignores the keys that it does not know, so a sample answer would pass for a schema of anything.
    if isinstance(keys, dict) and keys and _CONSTRAINING_KEYWORDS.isdisjoint(keys):
        raise ValueError(
            'it has no keyword such as "type" or "properties", so it would allow any JSON. Give the schema itself, '
            "not a sample answer or an object that wraps it. For any JSON, use {}."
        )
    whitespace = rf"[\x20\x0A\x0D\x09]{{1,{MAX_WHITESPACE}}}"
    enforced = enforced_schema(schema)
    schemas = [schema, enforced] if enforced != schema and '"oneOf"' in schema else [enforced]
    return [LLMatcher.grammar_from_json_schema(text, overrides={"whitespace_pattern": whitespace}) for text in schemas]


def _regex_grammar(pattern: str) -> str:
    check_pattern(pattern)
    return LLMatcher.grammar_from_regex(pattern)


def _matcher(trie: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar, on a thread that has a large enough stack."""
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            compiled = pool.submit(LLMatcher, trie, grammar, log_level=0, limits=_LIMITS)
        finally:
            threading.stack_size(usual)
    return compiled.result()
