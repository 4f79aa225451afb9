"""paddlewheel from Python: a model that stays loaded, or a whole job."""

from .job import run
from .llm import LLM

__all__ = ["LLM", "run"]
