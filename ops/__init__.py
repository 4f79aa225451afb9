"""The backend protocol and the batch that it takes. Importing this package does not import Paddle."""

from .backend import ARITHMETIC, Attention, Backend, Precision, Routes, Routing, Step
from .batch import NULL_BLOCK, Batch, Capacity, Span
from .errors import SetupError
from .sampling import MAX_HELD_TOKENS, MAX_TOP_LOGPROBS, NO_TOKEN, Entropy, Picks, Sampler

__all__ = [
    "ARITHMETIC",
    "MAX_HELD_TOKENS",
    "MAX_TOP_LOGPROBS",
    "NO_TOKEN",
    "NULL_BLOCK",
    "Attention",
    "Backend",
    "Batch",
    "Capacity",
    "Entropy",
    "Picks",
    "Precision",
    "Routes",
    "Routing",
    "Sampler",
    "SetupError",
    "Span",
    "Step",
]
