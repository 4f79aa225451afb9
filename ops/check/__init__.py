"""Checks that hold any backend to a reference, and an exact one to the promise."""

from .case import Case, Mismatch
from .command import cases, main, report

__all__ = ["Case", "Mismatch", "cases", "main", "report"]
