"""The `Backend` protocol, and the `Batch` that describes a step. Importing this package does not import Paddle."""

from .backend import (
    ARITHMETIC,
    Attention,
    Backend,
    Gating,
    Heads,
    Loading,
    Operations,
    Pending,
    Precision,
    Routes,
    Routing,
    Step,
)
from .batch import NULL_BLOCK, NULL_SLOT, Batch, Capacity, Recurrence, Seat, Span
from .device_info import Appetite, DeviceInfo
from .errors import SetupError
from .sampling import MAX_BIASES, MAX_HELD_TOKENS, MAX_TOP_LOGPROBS, NO_TOKEN, Entropy, Picks, Sampler
from .scan import ScanShape, ScanWeights

__all__ = [
    "ARITHMETIC",
    "MAX_BIASES",
    "MAX_HELD_TOKENS",
    "MAX_TOP_LOGPROBS",
    "NO_TOKEN",
    "NULL_BLOCK",
    "NULL_SLOT",
    "Appetite",
    "Attention",
    "Backend",
    "Batch",
    "Capacity",
    "DeviceInfo",
    "Entropy",
    "Gating",
    "Heads",
    "Loading",
    "Operations",
    "Pending",
    "Picks",
    "Precision",
    "Recurrence",
    "Routes",
    "Routing",
    "Sampler",
    "ScanShape",
    "ScanWeights",
    "Seat",
    "SetupError",
    "Span",
    "Step",
]
