"""Lets the card choose among an operation's kernels.

A candidate replaces the default only if it gives the default's bits on a probe, and is faster. So the choice cannot
change an answer, and may rest on timing.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from ..errors import SetupError
from .memory import Memory
from .program import Program
from .tensors import Rows
from .trial import Trial

Candidate = TypeVar("Candidate")
Probe = Callable[[Trial, Candidate], Sequence[Rows]]  # makes inputs, adds the launches, and returns what they write
Shape = tuple[int | str, ...]

_PATIENCE = 120.0  # seconds that one process may spend on probes; the next one goes on where it stopped
_MARGIN = 0.98  # of the default's time, which a candidate must beat


class Finding(NamedTuple):
    operation: str
    shape: Shape
    candidate: str
    seconds: float | None
    fault: str = ""  # why it was passed over


class Variants:
    """One memory's choices."""

    def __init__(self, timed: bool) -> None:
        self.timed = timed  # if not, nothing is probed
        self.patience = _PATIENCE
        self.remembers = True  # False probes again what is on disk
        self.offered: dict[tuple[str, str], None] = {}  # every (operation, candidate) so far but the defaults, in order
        self.findings: list[Finding] = []
        self._forced: Mapping[str, str] | None = None
        self._chosen: dict[tuple, str] = {}

    @contextmanager
    def forcing(self, names: Mapping[str, str]) -> Iterator[None]:
        """Nothing is probed: an operation takes the candidate named for it where that is offered, or its default."""
        before, self._forced = self._forced, names
        try:
            yield
        finally:
            self._forced = before

    def choose(
        self,
        memory: Memory,
        operation: str,
        shape: Shape,
        candidates: Mapping[str, Candidate],
        probe: Probe,
        likely: Sequence[str] | None = None,
    ) -> Candidate:
        default, *others = candidates
        self.offered |= dict.fromkeys((operation, name) for name in others)
        if self._forced is not None:
            return candidates.get(self._forced.get(operation, default), candidates[default])
        others = others if likely is None else [name for name in others if name in likely]
        if not others or not self.timed:
            return candidates[default]

        key = (operation, shape, default, *others)
        if key not in self._chosen:
            name = _Note(memory, *key).read() if self.remembers else None
            if name not in others and name != default:
                tried = {name: candidates[name] for name in (default, *others)}
                name = self._decide(memory, operation, shape, tried, probe)
                if name:
                    _Note(memory, *key).write(name)
            self._chosen[key] = name or default
        return candidates[self._chosen[key]]

    def _decide(
        self, memory: Memory, operation: str, shape: Shape, candidates: Mapping[str, Candidate], probe: Probe
    ) -> str | None:
        """The fastest that is right. None leaves it to a later process, which may have more time or memory."""
        if self.patience <= 0:
            return None
        patience, start = self.patience, perf_counter()
        try:
            found = [Finding(operation, shape, *each) for each in _try_all(memory, operation, candidates, probe)]
        except _NoRoom:
            return None
        finally:
            self.patience = patience - (perf_counter() - start)
        self.findings += found
        seconds = {each.candidate: each.seconds for each in found if each.seconds is not None}
        seconds[found[0].candidate] *= _MARGIN
        return min(seconds, key=seconds.__getitem__)


_VARIANTS: WeakKeyDictionary[Memory, Variants] = WeakKeyDictionary()


def variants_of(memory: Memory) -> Variants:
    return _VARIANTS.setdefault(memory, Variants(getattr(memory, "timed", True)))


def choose(
    program: Program,
    operation: str,
    shape: Shape,
    candidates: Mapping[str, Candidate],
    probe: Probe,
    likely: Sequence[str] | None = None,
) -> Candidate:
    """The first candidate is the default. `shape` holds all else on which their bits or their speed depend.

    If `likely` is given, only those are probed. Any candidate can be forced, so a small check can reach them all.
    """
    return variants_of(program.memory).choose(program.memory, operation, shape, candidates, probe, likely)


class _NoRoom(Exception):
    """A probe does not fit beside the model and its cache."""


def _try_all(
    memory: Memory, operation: str, candidates: Mapping[str, Candidate], probe: Probe
) -> Iterator[tuple[str, float | None, str]]:
    """Each candidate's name, and its seconds or its fault."""
    expected: Sequence[Rows] = ()
    for name, candidate in candidates.items():
        running = _Note(memory, operation, name)
        if expected and running.read():
            yield name, None, "it once stopped the GPU"
            continue
        try:
            trial = Trial(memory)
            written = probe(trial, candidate)
            _run_once(trial, running, f"{operation} ({name})")
            expected = expected or written
            yield (name, trial.seconds(), "") if trial.same_bits(expected, written) else (name, None, "other bits")
        except SetupError as error:
            if "out of memory" not in str(error):
                raise
            raise _NoRoom from error
        except Exception as error:  # Triton's compiler, ptxas and the driver each have errors of their own
            if not expected:
                raise
            yield name, None, f"{type(error).__name__}: {error}".strip()


def _run_once(trial: Trial, running: "_Note", kernel: str) -> None:
    """A kernel that faults or hangs takes the process with it. The note then stays, and keeps the next one from it."""
    running.write("running")
    try:
        trial.start()
    finally:
        try:
            trial.memory.synchronize()
        except (OSError, RuntimeError) as error:
            raise SetupError(
                f"device=cuda: the GPU failed on a probe of {kernel}: {error}. Run the job again, which leaves it out."
            ) from error
        running.remove()


class _Note:
    """A word in a file beside Triton's binaries. One that cannot be read or written only costs a probe."""

    def __init__(self, memory: Memory, *subject: object) -> None:
        from triton import knobs

        key = repr((memory.gpu, version("triton"), _source_digest(), subject))
        self._path = Path(knobs.cache.dir, "paddlewheel", f"{sha256(key.encode()).hexdigest()[:32]}.json")

    def read(self) -> str | None:
        with suppress(OSError, ValueError):
            return json.loads(self._path.read_bytes())
        return None

    def write(self, word: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(word))

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


@cache
def _source_digest() -> str:
    """Of the kernels, and of the code that sets their tiles."""
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).hexdigest()
