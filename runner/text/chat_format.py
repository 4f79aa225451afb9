"""A model's chat format: prompts with or without room for thinking, and text that is in that format already.

The format is learned from the model's own template (`ChatTemplate.text_around`), since models of one family differ:

    <|im_start|>user\\n   Hi   <|im_end|>\\n<|im_start|>assistant\\n   <think>\\n\\n</think>\\n\\n
    opening                   header                                empty thought
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.special_tokens import Thinking
from .template import THINKING_SWITCHES, ChatTemplate
from .thinking import empty_thought, is_mid_thought, split, thinking_in
from .turns import Turn, plain_turns

_MARK = r"<[^<>\s]+>|\[[^\[\]\s]+\]"  # such as <|im_start|> or [INST]


class ChatFormat:
    """A chat template, together with the marks in which its model thinks. `variables` are the template's."""

    def __init__(self, template: ChatTemplate, thinking: Thinking | None, thinks: bool | None = None) -> None:
        self.template = template
        self._thinking = thinking
        self._tags = (thinking.opening.strip(), thinking.closing) if thinking and not thinking.channels_after else ()
        opening, ending = template.text_around("user")
        self._header = ending
        for tag in self._tags:
            self._header = self._header.partition(tag)[0]
        self._empty_thought = empty_thought(template, thinking, self._header, thinks) if thinking else ""
        self._has_line_breaks = "\n" in f"{opening}?{self._header}".strip()

        _, before_answer, after_answer = template.text_around("user", "assistant", add_generation_prompt=False)
        self._answer_end = after_answer.strip()
        self._question_end = template.text_around("user", add_generation_prompt=False)[1].strip()
        # The space that the template writes before an answer and leaves out of a prompt, as Mistral's does.
        self.answer_space = " " if before_answer == ending + " " else ""

        start = template.special_tokens.get("bos_token", "")
        self._start_token = start if opening.startswith(start) else ""
        openings = (opening, template.text_around("system", "user")[0])
        self._openings = tuple(filter(None, (text.removeprefix(self._start_token).strip() for text in openings)))
        marks = (found[0] for text in self._openings if (found := re.match(_MARK, text)))
        self._opening_marks = tuple(filter(None, (self._start_token, *marks)))
        # People type the header with other white space between its marks and words, or with none.
        self._any_header = re.compile(r"\s*".join(map(re.escape, re.findall(rf"{_MARK}|[^\s<\[]+|\S", self._header))))

    @classmethod
    def of(cls, checkpoint: Checkpoint, template: ChatTemplate | None = None) -> "ChatFormat | None":
        """The checkpoint's format, with `template` in place of its own. None if there is neither."""
        template = template or ChatTemplate.of(checkpoint)
        if template is None:
            return None
        return cls(template, checkpoint.family_tokens.thinking or thinking_in(template), checkpoint.thinks)

    def turns(self, messages: Any) -> list[Turn]:
        """Checked turns. An earlier answer that still has gpt-oss's channels is taken apart, for its template."""
        turns, thinking = plain_turns(messages), self._thinking
        if thinking is None or not thinking.channels_after:
            return turns
        for turn in turns:
            if turn["role"] == "assistant" and turn["content"].startswith("<|channel|>"):
                reasoning, turn["content"] = split(turn["content"], thinking, constrained=False)
                if reasoning is not None:
                    turn.setdefault("reasoning", reasoning)
        return turns

    def render(self, turns: list[Turn], variables: Mapping[str, Any], today: date, at_once: bool = False) -> str:
        """The prompt for checked turns. With `at_once`, the next token starts the answer, and not any thinking."""
        skips_thinking = at_once or self._switched_off(variables)
        text = self.template.render(turns, self._for_template(variables, skips_thinking), today)
        if skips_thinking and not variables.get("continue_final_message"):
            return self.past_thinking(text, at_once)
        return text

    def refuse_omissions(self, turns: list[Turn], variables: Mapping[str, Any], today: date) -> None:
        """Raise ValueError if a turn, a tool call or the tools would not reach the prompt."""
        if len(turns) > 1 or turns[0]["role"] != "user" or variables.get("tools"):  # most rows are spared the cost
            self.template.refuse_omissions(turns, self._for_template(variables, self._switched_off(variables)), today)

    def wants_thinking(
        self, turns: Sequence[Turn], variables: Mapping[str, Any], started: str | None = None
    ) -> bool | None:
        """Whether the user has asked for thinking, or for none. None if the matter is left to the template.

        `started` is the part of an answer with which a `formatted` text ends.
        """
        if self._switched_off(variables):
            return False
        if variables.get(self.template.thinking_switch or "enable_thinking"):
            return True
        if variables.get("reasoning_effort") and self.template.reads("reasoning_effort"):
            return True
        system = turns[0]["content"] if turns and turns[0]["role"] == "system" else ""
        if "/think" in system and '"/think"' in self.template.source:  # SmolLM3's other switch
            return True
        if turns and variables.get("continue_final_message"):
            started = turns[-1]["content"]
        return True if started and self._thinking and is_mid_thought(started, self._thinking) else None

    def past_thinking(self, prompt: str, at_once: bool = True) -> str:
        """The prompt, with an empty thought where the model would think next.

        With `at_once`, it also gets the white space that the model writes between a thought and its answer.
        """
        if (thinking := self._thinking) is None:
            return prompt
        if thinking.channels_after:
            final_channel = thinking.gap.removeprefix(thinking.channels_after)
            return prompt + final_channel if prompt.endswith(thinking.channels_after) else prompt
        if prompt.rstrip().endswith(thinking.opening.strip()):
            return prompt + thinking.pause + thinking.closing + thinking.gap
        if prompt.endswith(self._header):
            prompt += self._empty_thought
        return prompt + thinking.gap if at_once and prompt.endswith(thinking.closing) else prompt

    def formatted(self, text: str) -> tuple[str, str] | None:
        """A prompt that is in this format already, as its turns and its ending from the last header on. Else None.

        What saving or tokenizing tends to change is put back: the start token, line ends, and the last white space.
        ValueError says why it cannot be told how the text is meant.
        """
        text = text.lstrip()
        # A CRLF among bare line feeds is the user's own. Where there are none, the format's were converted too.
        if "\r\n" in text and self._has_line_breaks and "\n" not in text.rstrip().replace("\r\n", ""):
            text = text.replace("\r\n", "\n")
        has_marks = text.startswith(self._opening_marks)
        if not self._header.strip() or not (has_marks or text.startswith(self._openings)):
            return None
        header = max(self._any_header.finditer(text), key=re.Match.start, default=None)
        answer = text[header.end() :] if header else ""
        # A format in plain words, like ERNIE's "User:", must end as a prompt does: many a transcript starts so too.
        if not has_marks and (header is None or answer.strip()):
            return None
        if header is None and not (self._question_end and text.rstrip().endswith(self._question_end)):
            return None
        if header is None or (self._answer_end and self._answer_end in answer):
            raise ValueError(
                "the prompt is in the model's chat format, but leaves no turn open for the assistant: give messages,"
                " set input.chat=false to use the text as it is, or ask about it in input.template"
            )
        turns = self._start_token + text[: header.start()].removeprefix(self._start_token)
        return turns, header[0] + self._after_header.get(answer.rstrip(), answer)

    def started_in(self, ending: str) -> str | None:
        """The part of an answer that the ending of a `formatted` text holds, if any."""
        started = self._any_header.sub("", ending, count=1).lstrip()
        return started if started and not started.rstrip().endswith(self._tags) else None

    def _switched_off(self, variables: Mapping[str, Any]) -> bool:
        """Whether the variables ask for no thinking. The template's own switch outranks the other names for it."""
        if variables.get("reasoning_effort") == "none":
            return True
        if (switch := self.template.thinking_switch) and variables.get(switch) is not None:
            return not variables[switch]
        return any(variables.get(name) is False for name in THINKING_SWITCHES)

    def _for_template(self, variables: Mapping[str, Any], skips_thinking: bool) -> Mapping[str, Any]:
        """The variables without a switch that is null, and with the template's own one off if thinking is skipped."""
        own = {name: value for name, value in variables.items() if value is not None or name not in THINKING_SWITCHES}
        if own.get("reasoning_effort") == "none":
            del own["reasoning_effort"]
        return own | {switch: False} if skips_thinking and (switch := self.template.thinking_switch) else own

    @cached_property
    def _after_header(self) -> dict[str, str]:
        """Each text that the template may write after the header's last mark, by its form without trailing space."""
        switch = self.template.thinking_switch
        positions = [{switch: True}, {switch: False}] if switch else [{}]
        endings = [self._header, *(self.template.text_around("user", **position)[1] for position in positions)]
        return {text.rstrip(): text for text in (ending.partition(self._header.strip())[2] for ending in endings)}
