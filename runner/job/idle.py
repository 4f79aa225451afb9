"""Stands in for a worker in a job whose every answer may turn out to be reused."""

from ...ops import Backend
from ..engine.profiler import Profiler
from ..engine.request import Request, Result
from ..engine.statistics import Statistics


class Idle:
    """A `Worker` with a backend, which names the arithmetic, and no model."""

    busy = wants_more = False

    def __init__(self, backend: Backend) -> None:
        self.backend_name, self.exact = backend.name, backend.exact
        self.statistics = Statistics()
        self.profiler = Profiler(backend)

    def add(self, request: Request) -> None:
        raise RuntimeError(f"Row {request.id!r} needs the model, which was not loaded.")

    def step(self) -> list[Result]:
        return []
