"""What a job asks of a runner, which a pool of runners can offer too."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from .request import Request, Result
from .statistics import Statistics


class Profile(Protocol):
    def phase(self, name: str) -> AbstractContextManager[None]: ...

    def table(self) -> str: ...

    def write(self, path: Path) -> None: ...


class Stepper(Protocol):
    """As much as a loop needs."""

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Result]: ...

    @property
    def wants_more(self) -> bool: ...

    @property
    def busy(self) -> bool: ...


class Worker(Stepper, Protocol):
    @property
    def statistics(self) -> Statistics: ...

    @property
    def profiler(self) -> Profile: ...

    @property
    def backend_name(self) -> str: ...

    @property
    def exact(self) -> bool: ...
