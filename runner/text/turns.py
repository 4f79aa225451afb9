"""A conversation's messages, checked and brought into the one form that chat templates expect."""

import re
from collections.abc import Iterator
from typing import Any

Turn = dict[str, Any]

# In a conversation with images, a turn's content is still one text, in which these stand for an image and for the
# border between two parts of text. They are halves of characters, which no valid text holds.
IMAGE, _BORDER = "\udffe", "\udffd"
MARKS = IMAGE + _BORDER

# Where an object holds its image: `datasets` has the first and the last, and the rest are in the parts of turns.
_HOLDERS = ("bytes", "image_url", "image", "image_pil", "url", "base64", "source", "data", "path")
_REASONING_NAMES = ("reasoning", "reasoning_content", "thinking")  # ours and OpenAI's; Qwen's and GLM's; gpt-oss's


def plain_turns(messages: Any) -> list[Turn]:
    """Checked turns as a text model's template expects them: content is one string, and empty fields are absent.

    `developer` is OpenAI's newer name for `system`. Beside a system turn, such a turn becomes a part of it.
    """
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages must be a list with at least one turn, not {messages!r:.80}")
    turns: list[Turn] = []
    last_role = None
    for number, message in enumerate(messages):
        turn = _plain_turn(message, f"messages[{number}]")
        role = turn["role"]
        if "developer" in (role, last_role) and {role, last_role} <= {"system", "developer"}:
            turns[-1]["content"] = "\n\n".join(filter(None, (turns[-1]["content"], turn["content"])))
        else:
            turns.append(turn | {"role": "system"} if role == "developer" else turn)
        last_role = role
    return turns


def _plain_turn(message: Any, where: str) -> Turn:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{where} must be an object with a "role" and a "content", not {message!r:.80}')
    if message.get("images"):  # as Ollama gives them
        raise _not_text(f"{where}.images", "image")
    turn = {key: value for key, value in message.items() if value is not None and (value or key != "tool_calls")}
    if not isinstance(turn.get("tool_calls", []), list):
        raise ValueError(f"{where}.tool_calls must be a list of calls, not {turn['tool_calls']!r:.80}")
    content = turn.get("content")
    if content is None and not turn.keys().isdisjoint(("tool_calls", *_REASONING_NAMES)):
        content = ""
    if isinstance(content, list):
        content = "\n".join(_text_of(part, where) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where}.content must be text or a list of text parts, not {content!r:.80}")
    return turn | {"role": turn["role"].strip().lower(), "content": content}


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and "image" in str(part.get("type"))


def held_by(value: Any) -> Any:
    """The image in a part or an object. None for a part that only marks a place."""
    while isinstance(value, dict):
        value = next((value[key] for key in _HOLDERS if value.get(key) is not None), None)
    return value


def marked_content(parts: list[Any], where: str) -> str:
    """A turn's parts as one text, with marks."""
    content = _BORDER.join(IMAGE if is_image_part(part) else _text_of(part, where) for part in parts)
    return re.sub(f"{_BORDER}?{IMAGE}{_BORDER}?", IMAGE, content)


def has_marks(content: str) -> bool:
    return IMAGE in content or _BORDER in content


def as_parts(content: str, images: Iterator[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A text with marks as a list of parts again, with the next of `images` for each image. Other text stays."""
    if not has_marks(content):
        return content
    pieces = filter(None, re.split(f"({IMAGE})|{_BORDER}", content))
    return [next(images, {"type": "image"}) if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def _text_of(part: Any, where: str) -> str:
    if is_image_part(part) and held_by(part) is None:
        raise ValueError(f"{where}.content has a part for an image, but no image: name its field in input.image")
    if isinstance(part, dict) and (medium := re.search("image|audio|video", str(part.get("type")))):
        raise _not_text(f"{where}.content", f"{medium[0]} (a part of type {part['type']!r:.40})")
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError(f'{where}.content may hold only parts like {{"type": "text", "text": "…"}}, not {part!r:.80}')
    return text


def _not_text(where: str, medium: str) -> ValueError:
    if medium.startswith("image"):
        return ValueError(f"{where} holds {medium}, which this model cannot read: use one with a vision tower")
    return ValueError(f"{where} holds {medium}, but only text and still images are read: leave it out")


def reasoning_of(turn: Turn) -> Any:
    """An earlier answer's reasoning, under whichever name it has."""
    return next(filter(None, map(turn.get, _REASONING_NAMES)), None)


def with_reasoning_names(turn: Turn, template: str) -> Turn:
    """An earlier answer's reasoning, under each name by which the template may look for it."""
    if reasoning := reasoning_of(turn):
        return turn | {name: turn.get(name) or reasoning for name in _REASONING_NAMES if name in template}
    return turn
