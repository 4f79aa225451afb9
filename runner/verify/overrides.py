"""The `KEY=VALUE` arguments. They may say where things are now and how to run, but never what to compute."""

from collections.abc import Iterable
from typing import Any

import yaml

from ...ops import SetupError
from ..quoting import shown
from ..settings.choices import CHOSEN_KEYS, choices_of, keys_of_choice
from ..settings.config import KEYS, unknown_key
from ..settings.keys import Affects, alternatives

Overrides = dict[str, Any]  # by dotted key

ADAPTERS = "model.adapters."  # and then a name
_PLACES = ("model.path", "model.revision", "model.tokenizer", "model.adapter")
_FREE = (Affects.ROWS, Affects.ROUNDING, Affects.SPEED)


def parse_overrides(words: Iterable[str]) -> Overrides:
    overrides: Overrides = {}
    for word in words:
        key, is_pair, text = word.lstrip("+").partition("=")
        if not is_pair:
            raise SetupError(f"{shown(word)} is not KEY=VALUE. Name one folder, which may hold several jobs' folders.")
        if key in CHOSEN_KEYS and key != "logging":
            if text not in choices_of(key):
                raise SetupError(f"There is no {key}={text}. Choose from {', '.join(choices_of(key))}.")
            overrides |= {f"{key}.{name}": value for name, value in keys_of_choice(key, text).items()}
            overrides.pop("model.reranker", None)  # a preset says only where the model is
        elif key.startswith(ADAPTERS):
            overrides[key] = _value(key, text, str)
        elif key not in (*KEYS, "logging"):
            raise unknown_key(key, KEYS, "paddlewheel --help lists the keys.")
        elif key in _PLACES or (key in KEYS and KEYS[key].affects in _FREE):
            overrides[key] = _value(key, text, KEYS[key].hint)
        else:
            raise SetupError(
                f"{key} cannot be given, as the job's own value counts. Give only speed settings, the device, how to"
                f" read the rows, and what has moved: input.path, {', '.join(_PLACES)} or {ADAPTERS}NAME."
            )
    return overrides


def _value(key: str, text: str, hint: Any) -> Any:
    """As YAML reads it. Text stays as it is typed, unless it is in quotes, as Hydra may have needed."""
    if str in alternatives(hint) and text != "null" and not text.startswith(("'", '"')):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise SetupError(f"{key} is {shown(text)}, whose quotes or brackets do not close.") from None
