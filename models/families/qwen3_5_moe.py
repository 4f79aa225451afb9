"""Qwen3.5 and 3.6 with experts and images."""

from .qwen3_5 import with_vision

__all__ = ["with_vision"]
