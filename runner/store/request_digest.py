"""Eight bytes that stand for a row's request as the model sees it, so that a result is kept only while it answers that.

Stored jobs hold these digests. So each part has a fixed name here, and is left out at its default: a new part, or a
renamed field, leaves the digests of all other requests as they were.
"""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...models.special_tokens import Thinking
from ..engine.request import Request
from ..prompts.task import Task
from ..readers.records import as_whole
from ..settings.keys import keys_of
from ..settings.sampling import SamplingParams
from ..text.grammar_objects import enforced_schema

NO_REQUEST = 0  # the digest of a row that fails before it has one

_DEFAULTS = SamplingParams()
# These go into a digest under their names in the config. A reusable key may differ between a result and its reuse.
_PLAIN_KEYS = [
    (name, getattr(_DEFAULTS, name))
    for name, key in keys_of(SamplingParams).items()
    if not key.reusable and name not in ("json_schema", "logit_bias", "choice_floor")
]
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def request_digest(task: Task) -> int:
    """The row's id is left out, as it matters only to a request that samples: see `has_same_noise`."""
    if isinstance(request := task.request, str):
        return NO_REQUEST
    parts = {
        "prompt": request.prompt,
        "tiles": [tile.digest.hex() for tile in request.tiles] or None,
        "continuation": request.continuation,
        "choice_tokens": request.choices,
        "own_seed": request.noise_key is None or None,
        "first_part": request.first_part or None,
        "dimensions": request.dimensions,
        "adapter": request.adapter,
        "thinking": request.thinking and _marks(request.thinking),
        "truncated": task.truncated or None,
        "sampling": _sampling(request.sampling) or None,
    }
    text = _encode({name: part for name, part in parts.items() if part is not None})
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


@cache
def prompt_code() -> str:
    """A hash of the code that makes requests. While it stays the same, resuming need not tokenize finished rows."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(" ".join(map(version, ("tokenizers", "jinja2", "pillow", "pypdfium2"))).encode())
    for file in sorted(file for folder in ("runner", "models") for file in (package / folder).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def has_same_noise(request: Request, id: object) -> bool:
    """Whether the request would get the same answer under that id."""
    draws = request.sampling.temperature > 0 and request.continuation is None
    return request.noise_key in (id, None) or not draws


def _sampling(sampling: SamplingParams) -> dict[str, Any]:
    parts = {key: as_whole(value) for key, default in _PLAIN_KEYS if (value := getattr(sampling, key)) != default}
    if sampling.choices and sampling.choice_floor:  # requests from before this key had no floor
        parts["choice_floor"] = as_whole(sampling.choice_floor)
    if sampling.logit_bias:
        parts["logit_bias"] = sorted(sampling.biases.items())
    if (schema := sampling.schema_text) is not None:
        with suppress(ValueError):  # the row fails
            schema = enforced_schema(schema)
        parts["json_schema"] = schema
    return parts


def _marks(thinking: Thinking) -> dict[str, Any]:
    parts = {
        "opening": thinking.opening,
        "closing": thinking.closing,
        "gap": thinking.gap,
        "pause": thinking.pause,
        "channels_after": thinking.channels_after,
        "wraps_answer": thinking.wraps_answer,
        "opened": thinking.opened,
    }
    return {name: part for name, part in parts.items() if part}
