"""The backend made of Paddle's own operators. Importing this package imports Paddle."""

from .backend import PortableBackend
from .buckets import Buckets
from .memory import places

__all__ = ["Buckets", "PortableBackend", "places"]
