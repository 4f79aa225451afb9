"""A short key for each row, by which rows sort beside those whose prompts begin alike.

It has a hash for each block of the prompt's text, and a last one for all else that decides the answer. Text stands in
for tokens, since tokenizing would take many times as long as the rest of planning. Keys decide only the order of the
rows, so a collision costs a little time at worst.
"""

from array import array
from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import Any
from zlib import crc32

from ..prompts.row_spec import Conversation, RowSpec, Text
from ..readers.field_paths import field_at
from ..readers.images.files import split_page
from ..settings.input import InputSettings

HASH_BYTES = 4
_FIRST_BLOCK_BYTES = 32  # about half a block of the KV cache
# Where each block of text starts. Their size doubles after every 256, so the key of a 16 MiB prompt has 11 KiB.
BLOCK_STARTS = list(accumulate((_FIRST_BLOCK_BYTES << block // 256 for block in range(12 * 256)), initial=0))
_BLOCKS = [slice(start, end) for start, end in pairwise(BLOCK_STARTS)]


def sort_key(spec: RowSpec, settings: InputSettings, job: int) -> bytes:
    """Rows of one `job` that make equal requests get equal keys, unless they spell them differently."""
    text = _heading(spec, settings) + (_prompt_text(spec) + (spec.ask or "")).encode(errors="replace")
    hashes = array("I", [crc32(text[block]) for block in _BLOCKS[: bisect_left(BLOCK_STARTS, len(text))]])
    has_own_noise = spec.sampling.temperature != 0 and spec.continuation is None and "seed" not in spec.own
    rest = ascii((spec.own, has_own_noise and spec.id)) if spec.own or has_own_noise else ""
    hashes.append(crc32(rest.encode(), job))
    return hashes.tobytes()


def shared_hashes(key: bytes, other: bytes) -> int:
    """How many leading hashes two keys have in common."""
    size = min(len(key), len(other))
    difference = int.from_bytes(key[:size], "big") ^ int.from_bytes(other[:size], "big")
    return (8 * size - difference.bit_length()) // (8 * HASH_BYTES)


def _heading(spec: RowSpec, settings: InputSettings) -> bytes:
    """What comes before the prompt and differs among rows. Each part fills whole blocks, to group rows by itself."""
    # Images come first, as encoding one again costs the most. A file's pages stay together, so that it is read once.
    parts = [part for image in spec.images for part in (image.digest, str(split_page(image.name)[1]))]
    parts += [spec.adapter] if spec.adapter else []
    if settings.system_fields:
        fields = spec.own if spec.is_batch_line else spec.fields
        parts += [str(field_at(fields, name)) for name in settings.system_fields]
    if spec.own and spec.template_args != settings.template_args:  # such as tools
        parts.append(str(spec.template_args))
    encoded = (part.encode(errors="replace") for part in parts)
    return b"".join(part + bytes(-len(part) % _FIRST_BLOCK_BYTES) for part in encoded) if parts else b""


def _prompt_text(spec: RowSpec) -> str:
    prompt = spec.prompt
    if isinstance(prompt, Text):
        return "user\0" * prompt.chat + prompt.fill(prompt.parts)
    if isinstance(prompt, Conversation) and isinstance(prompt.messages, list):
        return "\0".join(map(_turn_text, prompt.messages))
    return str(prompt)


def _turn_text(turn: Any) -> str:
    is_plain = isinstance(turn, dict) and turn.keys() == {"role", "content"}
    return f"{turn['role']}\0{turn['content']}" if is_plain else str(turn)
