"""Speculative decoding: the drafters, their cascade, and the controller that paces them."""

from .settings import SpeculationSettings

__all__ = ["SpeculationSettings"]
