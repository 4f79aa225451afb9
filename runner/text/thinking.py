"""How a model marks its thinking, whether a prompt leaves room for any, and how a text splits into it and an answer."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.special_tokens import Thinking
from ...ops import SetupError
from .template import ChatTemplate
from .tokenizer import Tokenizer

# The tags go with a model's training and not with its architecture, so its template or vocabulary must tell which.
_TAGS = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]", gap=""))
_TAIL = 48  # tokens that hold a prompt's last marks, even if each is a byte
_MESSAGE = re.compile(
    r"(?:<\|start\|>assistant)?(?P<header>.*?)(?:<\|message\|>(?P<body>.*?)(?:<\|end\|>|\Z)|\Z)", re.S
)
_RESPONSE = re.compile(r"<response>\s*(.*?)\s*(?:</response>\s*|\Z)", re.S)


def thinking_of(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Thinking | None:
    """The marks of a model's thinking: its family's, its template's or its vocabulary's. None if it cannot think."""
    if checkpoint.family_tokens.thinking:
        return checkpoint.family_tokens.thinking
    with suppress(SetupError):  # a broken template is reported where a prompt needs it
        if (template := ChatTemplate.of(checkpoint)) and (thinking := thinking_in(template)):
            return thinking
    return next((tags for tags in _TAGS if len(tokenizer.encode(tags.closing, False)) == 1), None)


def thinking_in(template: ChatTemplate) -> Thinking | None:
    """The marks of thinking that a template shows. None if it has neither tags nor a switch for thinking."""
    source = template.source
    named = (tags for tags in _TAGS if tags.opening in source or tags.closing in source)
    tags = next(named, _TAGS[0] if template.thinking_switch else None)
    return tags and replace(_spaced_as_in(template, tags), wraps_answer="<response>" in source)


def _spaced_as_in(template: ChatTemplate, tags: Thinking) -> Thinking:
    """The tags with the white space that the model expects around them, as a prompt with thinking off shows it."""
    switch = template.thinking_switch or "enable_thinking"
    on, off = (template.text_around("user", **{switch: wanted})[1] for wanted in (True, False))
    before, found, gap = off.rpartition(tags.closing)
    if not found or gap.strip():
        return tags
    answered = template.text_around("user", "assistant", add_generation_prompt=False, **{switch: False})[1]
    if answered.startswith(off) and answered.removeprefix(off).isspace():  # GLM-4.5 writes a line break itself
        gap += answered.removeprefix(off)
    before = before.rpartition(tags.opening)[0]
    lead = "\n" * (before.endswith("\n") and on.endswith(before[-5:-1]))
    return replace(tags, opening=lead + tags.opening, gap=gap)


def empty_thought(template: ChatTemplate, thinking: Thinking, header: str, thinks: bool | None) -> str:
    """What follows the `header` of an assistant's turn that skips its thinking. Nothing, if it would never think.

    `thinks` is `Checkpoint.thinks`: what is known of the model beyond its template.
    """
    if switch := template.thinking_switch:
        return template.text_around("user", **{switch: False})[1].partition(header)[2]
    opening = thinking.opening.strip()
    # R1-0528's template cuts thoughts out of earlier turns, and never writes one. Others open or demand one.
    # Qwen3-Instruct's knows both tags but does neither of these, and that model does not think.
    only_cuts = thinking.closing in template.source and opening not in template.source
    thinks = (only_cuts if thinks is None else thinks) or opening in "".join(template.text_around("user"))
    return f"{thinking.opening}\n{thinking.pause}{thinking.closing}{thinking.gap}" if thinks else ""


def is_mid_thought(answer: str, thinking: Thinking) -> bool:
    """Whether the start of an answer has opened a thought, and not closed it."""
    return answer.rfind(thinking.opening.strip()) > answer.rfind(thinking.closing)


def thinking_after(
    prompt: Sequence[int], started: str | None, thinking: Thinking, tokenizer: Tokenizer
) -> Thinking | None:
    """The thinking that may follow a prompt, `opened` if the prompt has begun it. None if only an answer can follow.

    `started` is the last turn's text, if the prompt ends inside it.
    """
    known = [token for token in prompt[-_TAIL:] if 0 <= token < tokenizer.size]  # a row's own ids are checked later
    tail = tokenizer.decode(known, skip_special_tokens=False).rstrip()
    if tail.endswith(thinking.opening.strip()) or (started and is_mid_thought(started, thinking)):
        return replace(thinking, opened=True)
    if started or tail.endswith(thinking.closing) or not tail.endswith(thinking.channels_after):
        return None
    return thinking


def split(text: str, thinking: Thinking, constrained: bool) -> tuple[str | None, str]:
    """The reasoning, if there is any, and the answer. An answer under a constraint keeps its own white space."""
    opening = thinking.opening.strip()
    if thinking.channels_after and not constrained:
        return _split_channels(opening * thinking.opened + text)
    if not thinking.opened and not text.lstrip().startswith(opening):
        return ("", "") if thinking.channels_after else (None, text)  # the header is forced, and so was cut off
    reasoning, _, answer = text.lstrip().removeprefix(opening).partition(thinking.closing)
    if constrained:
        return reasoning.strip(), "" if thinking.gap.startswith(answer) else answer.removeprefix(thinking.gap)
    answer = answer.lstrip()
    if thinking.wraps_answer and (wrapped := _RESPONSE.match(answer)):
        answer = wrapped[1] + answer[wrapped.end() :]
    return reasoning.strip(), answer


def _split_channels(text: str) -> tuple[str | None, str]:
    """The reasoning and the answer in gpt-oss's channels. A message to a tool stays in the answer, with its header."""
    if "<|channel|>" not in text:
        return None, text
    thoughts: list[str] = []
    answers: list[str] = []
    for message in _MESSAGE.finditer(text):
        if "to=" in message["header"]:
            answers.append(message[0])
        elif message["body"]:
            (thoughts if "analysis" in message["header"] else answers).append(message["body"])
    return "\n".join(thoughts).strip(), "\n".join(answers)
