"""Chooses among the builds of the kernels."""

from importlib import import_module
from typing import Any

from ..errors import SetupError


def instruction_sets() -> list[str]:
    """The values of `device.isa` that this processor can run, best first."""
    return list(import_module("._processor", __package__).builds())


def import_kernels(isa: str) -> tuple[str, Any]:
    """The instruction set that `isa` stands for here, and its module."""
    supported = instruction_sets()
    if isa != "auto" and isa not in supported:
        raise SetupError(f"device.isa={isa}: this processor cannot run it. Use auto, {', '.join(supported)}.")
    name = supported[0] if isa == "auto" else isa
    return name, import_module(f"._{name}", __package__)
