"""Splits `reasoning`, `tool_calls` and `doctags` off a result's text, and puts the text together again."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

from ..engine.requests.generation import Stopping
from ..prompts.prompter import Prompter
from ..prompts.row_spec import RowSpec
from ..prompts.task import ParseContext
from ..prompts.tools import ToolUse
from ..store.lines import Line
from ..text import tool_calls
from ..text.decoding import Decoder, decode_after
from ..text.doctags import as_markdown, is_doctags, writes_doctags
from ..text.thinking import split

PARTS = ("reasoning", "tool_calls", "doctags")


class Splitter:
    """Splits the answers of one job. It finds where they start from the end of their prompts."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter, self._tokenizer = prompter, prompter.tokenizer
        self._last: tuple[RowSpec, ParseContext | None] | None = None

    def parts(self, spec: RowSpec, line: Line) -> dict[str, Any]:
        """The line's `text`, with `reasoning` if its model thinks, and `tool_calls` if its row has tools.

        A page in DocTags moves to `doctags`, and the text is that page as Markdown.
        """
        if self._reads_doctags and is_doctags(doctags := str(line.get("doctags", line["text"]))):
            return {"text": as_markdown(doctags), "doctags": doctags}
        thinks = self._prompter.thinking is not None
        text, reasoning, calls = line["text"], line.get("reasoning"), []
        if is_split(line):
            calls = [call["function"] for call in line.get("tool_calls", ())]
        elif (thinks or spec.tools) and "error" not in line and (context := self._context(spec, line)):
            reasoning, found, text = self._split(line, context, spec.tools)
            calls = [call._asdict() for call in found]
        parts = {"text": text, **({"reasoning": reasoning} if thinks else {})}
        if spec.tools:
            parts["tool_calls"] = [
                {"id": _call_id(line, place), "type": "function", "function": call} for place, call in enumerate(calls)
            ]
        return parts

    def whole_text(self, spec: RowSpec, line: Line) -> str:
        """The text as the engine wrote it. A line that has been split is decoded again from its tokens."""
        if not is_split(line) or not (context := self._context(spec, line)):
            return str(line.get("doctags", line["text"]))
        tokens, ends = line["token_ids"], self._prompter.parser.checkpoint.end_tokens
        stopping = Stopping.by_text(context.sampling, len(tokens), self._tokenizer, context.prompt_end, ends)
        for count, token in enumerate(tokens, 1):
            stopping.push(token, count)
        return stopping.text_of(tokens, self._tokenizer, context.prompt_end)

    def _split(
        self, line: Line, context: ParseContext, tools: ToolUse | None
    ) -> tuple[str | None, list[tool_calls.Call], str]:
        """The reasoning, the tool calls, and the rest of the text."""
        thinking, constrained, reasoning = context.thinking, context.sampling.constrained, None
        calls: list[tool_calls.Call] = []
        text = _with_marks(line["text"], line["token_ids"], self._hidden, Decoder(self._tokenizer, context.prompt_end))
        unclosed = thinking is not None and not thinking.channels_after and thinking.closing not in text
        if thinking:
            reasoning, text = split(text, thinking, constrained)
        if tools and (tools.required or not constrained):
            if reasoning and unclosed and not constrained:  # a model may go straight from thinking to its calls
                calls, reasoning = tool_calls.split_last_calls(reasoning, tools.functions)
            else:
                calls, text = tool_calls.split_calls(text, tools.functions)
            calls = calls if tools.parallel else calls[:1]
        if reasoning is None and not calls:
            return None, [], line["text"]
        for mark in {self._hidden[token] for token in line["token_ids"] if token in self._hidden}:
            reasoning, text = reasoning and reasoning.replace(mark, ""), text.replace(mark, "")
        return reasoning, calls, text

    def _context(self, spec: RowSpec, line: Line) -> ParseContext | None:
        if self._last is None or self._last[0] is not spec:  # a row's samples come together
            self._last = spec, self._prompter.parse_context(spec, "truncated" in line)
        return self._last[1]

    @cached_property
    def _reads_doctags(self) -> bool:
        return writes_doctags(self._prompter.parser.checkpoint.tokenizer_files.definition)

    @cached_property
    def _hidden(self) -> dict[int, str]:
        """The marks that this tokenizer leaves out of a text, by id."""
        thinking, tokenizer = self._prompter.thinking, self._tokenizer
        marks = (*tool_calls.MARKS, *((thinking.opening.strip(), thinking.closing) if thinking else ()))
        encoded = ((tokenizer.encode(mark, add_special_tokens=False), mark) for mark in marks)
        return {ids[-1]: mark for ids, mark in encoded if ids and not decode_after(tokenizer, (), ids).strip()}


def is_split(line: Line) -> bool:
    """Whether reasoning or tool calls have been taken out of the line's text."""
    return line.get("reasoning") is not None or bool(line.get("tool_calls"))


def _with_marks(text: str, tokens: Sequence[int], marks: Mapping[int, str], decoder: Decoder) -> str:
    """The text with the marks put back that decoding left out."""
    if marks.keys().isdisjoint(tokens):
        return text
    marked, done, reached = "", 0, 0
    for token in tokens:
        reached += len(decoder.push(token))
        if token in marks and reached <= len(text):
            marked += text[done:reached] + marks[token]
            done = reached
    return marked + text[done:]


def _call_id(line: Line, place: int) -> str:
    """A tool call's id: nine letters and digits, the only form that Mistral's templates take back in a conversation."""
    return blake2b(json.dumps([line["id"], line["sample"], place]).encode()).hexdigest()[:9]
