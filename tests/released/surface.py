"""Spells a callable's parameters as `names.txt` does, and tells whether calls written for them still work."""

import inspect
from inspect import Parameter

_STARS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def spelled(target):
    """As in `path revision= * device= **settings`, where `=` marks a default."""
    words = []
    for one in inspect.signature(target).parameters.values():
        if one.kind == Parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(_STARS.get(one.kind, "") + one.name + "=" * (one.default is not one.empty))
    return words


def breaks(released, target):
    """What a call that fitted the `released` words would now trip on."""
    now = spelled(target)
    stars = [word for word in released if word.startswith("*") and word != "*"]
    faults = [f"{word} is gone" for word in stars if word.count("*") not in {it.count("*") for it in now if it != "*"}]
    for word in released:
        if not word.startswith("*") and word not in now and f"{word}=" not in now:
            faults.append(f"{word} is gone")
    faults += [
        f"{word} is newly required" for word in now if word[0] != "*" and word[-1] != "=" and word not in released
    ]
    by_place = _positional(released)
    if _positional(now)[: len(by_place)] != by_place:
        faults.append("the order has changed")
    return faults


def _positional(words):
    end = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
    return [word.rstrip("=") for word in words[:end]]
