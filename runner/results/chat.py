"""A result's whole conversation, for `output.messages`, and conversations as JSON Lines for fine-tuning."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from loguru import logger

from ...ops import SetupError
from ..prompts.generation import GenerationPrompter
from ..prompts.prompter import Prompter
from ..prompts.row_images import marked_turns, with_image_parts
from ..prompts.row_spec import RowSpec
from ..quoting import listed
from ..readers.images.naming import image_parts
from ..store.journal import json_line
from ..store.lines import Line
from ..text.tool_turns import with_text_arguments
from ..text.turns import Turn, held_by, plain_turns, reasoning_of

CONVERSATION_FIELDS = ("messages", "tools")

_FLAW = "flaw"  # on an assistant's turn that nothing should be trained on, through all later turns
_TURN_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "weight")  # those that OpenAI takes


def conversation_of(prompter: Prompter, spec: RowSpec, parsed: Line) -> dict[str, Any]:
    """`messages`, which ends with this answer, and the row's `tools`. `parsed` is the line as `output.parse` has it.

    `messages` is null for a failure, for scoring, and for a prompt that is no turns, such as token ids.
    """
    turns = prompter.writer.turns(spec) if isinstance(prompter, GenerationPrompter) and "error" not in parsed else None
    if turns is None:
        return {"messages": None}
    answer: Turn = {"role": "assistant", "content": ""}
    if spec.template_args.get("continue_final_message"):
        *turns, answer = turns
    answer = answer | {"content": answer["content"] + parsed["text"]}
    more = {"reasoning_content": parsed.get("reasoning"), "tool_calls": parsed.get("tool_calls"), _FLAW: _flaw(parsed)}
    answer |= {key: value for key, value in more.items() if value}
    return {"messages": [*turns, answer]} | ({"tools": tools} if (tools := spec.template_args.get("tools")) else {})


def _flaw(parsed: Line) -> str | None:
    if parsed["finish_reason"] != "stop":
        return str(parsed["finish_reason"])
    if not parsed["text"].strip() and not parsed.get("tool_calls"):
        return "empty"
    return next((name for name in ("validation_error", "truncated") if parsed.get(name)), None)


def write_chat(target: IO[bytes], rows: Path) -> None:
    """Export the `messages` and `tools` of a query's rows."""
    with rows.open("rb") as file:
        found: dict[str, None] = {}
        for line in file:
            if "messages" in (row := json.loads(line)):
                break
            found = dict.fromkeys(row)
        else:
            if found:
                raise SetupError(f"output.format is chat, but the query gives no messages. It gives {listed(found)}.")
        file.seek(0)
        write_conversations(target, map(json.loads, file))


def write_conversations(target: IO[bytes], conversations: Iterable[dict[str, Any]]) -> None:
    """A line for each whole conversation, with no key but those that trainers know."""
    written = total = 0
    for total, conversation in enumerate(conversations, 1):
        try:
            turns = _checked(messages) if (messages := conversation.get("messages")) else []
        except ValueError as error:
            raise SetupError(f"output.format is chat, but in row {total:,}, {error}.") from None
        if any(turn["role"] == "assistant" for turn in turns) and not any(turn.get(_FLAW) for turn in turns):
            tools = {"tools": tools} if (tools := conversation.get("tools")) else {}
            target.write(json_line({"messages": list(map(_exported, turns))} | tools))
            written += 1
    if written < total:
        logger.warning(
            "The chat file has {:,} of {:,} conversations. The others failed, or have an answer that is empty, "
            "cut off, rejected, or to a truncated prompt.",
            written,
            total,
        )


def _checked(messages: Any) -> list[Turn]:
    """Plain turns, but for those with images, which keep their parts."""
    is_list = isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)
    if not (names := [held_by(part) for turn in messages for part in image_parts(turn)] if is_list else []):
        return plain_turns(messages)
    return with_image_parts(plain_turns(list(marked_turns(messages))), names)


def _exported(turn: Turn) -> Turn:
    kept = {key: turn[key] for key in _TURN_KEYS if key in turn}
    if reasoning := reasoning_of(turn):
        kept["reasoning_content"] = reasoning
    return with_text_arguments(kept) if "tool_calls" in kept else kept
