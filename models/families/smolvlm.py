"""SmolVLM2, which is Idefics3 under another name."""

from .idefics3 import describe, with_vision

__all__ = ["describe", "with_vision"]
