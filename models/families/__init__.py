"""One module for each `model_type`, found by that name. Each has `describe(config) -> Architecture`."""

from importlib import import_module
from pkgutil import iter_modules

from ..config import Config
from ..loader import Architecture


def names() -> list[str]:
    return [module.name for module in iter_modules(__path__)]


def describe(config: Config) -> Architecture:
    family = config.choice("model_type", names())
    return import_module(f".{family}", __name__).describe(config)
