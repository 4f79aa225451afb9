"""The shipped choices of the config's groups, as in `model=qwen3-8b`, read from conf/ without Hydra."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

SHIPPED = Path(__file__).parents[2] / "conf"
# Each group, with the keys in which its choices differ.
CHOSEN_KEYS = {
    "model": ("path", "reranker"),
    "device": ("kind", "place"),
    "speculation": ("method",),
    "prefill": ("chunked",),
    "logging": ("level", "progress", "entropy", "profile"),
    "cluster": ("kind",),
}


def choices_of(group: str) -> list[str]:
    """The shipped choices of a config group, such as `model`. Empty for any other name."""
    return sorted(file.stem for file in (SHIPPED / group).glob("*.yaml"))


def keys_of_choice(group: str, choice: str) -> dict[str, Any]:
    """What sets a choice apart from the group's others: for a model, its path, and whether it reranks."""
    return {name: _section(group, choice)[name] for name in CHOSEN_KEYS[group]}


@cache
def _section(group: str, choice: str) -> dict[str, Any]:
    own = yaml.safe_load((SHIPPED / group / f"{choice}.yaml").read_text("utf-8"))
    return dict(_section(group, own["defaults"][0]) | own if "defaults" in own else own)
