"""Chooses among an operation's kernels: the default, one that is recorded as proved on this card, or by a race.

Only `device.tune` races. A candidate then replaces the default if it gives the default's bits on made-up inputs (a
probe), and is faster. So the choice cannot change an answer, and may rest on timing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from ..errors import OutOfMemory, SetupError
from .memory import Gpu, Memory
from .program import Program
from .tensors import Rows
from .trial import Trial
from .verdicts import CrashNotes, Verdict, proved

Candidate = TypeVar("Candidate")
Probe = Callable[[Trial, Candidate], Sequence[Rows]]  # makes inputs, adds the launches, and returns what they write
Shape = tuple[int | str, ...]

# A sum that is off by its last float32 bit changes one bfloat16 in 65,536. So a proof compares this many.
PROVING_VALUES = 1 << 22
_MARGIN = 0.98  # of the default's time, which a candidate must beat
OTHER_BITS, _CRASHED = "other bits", "it once stopped the GPU"


class Finding(NamedTuple):
    """How one candidate did on a probe."""

    race: str
    candidate: str
    seconds: float = inf
    fault: str = ""  # why it was passed over
    chosen: bool = False

    def __str__(self) -> str:
        return f"{self.candidate} {self.fault[:200] or f'{self.seconds * 1e6:.1f} µs'}{' (chosen)' * self.chosen}"


@dataclass(frozen=True)
class Race(Generic[Candidate]):
    operation: str
    shape: Shape
    candidates: Mapping[str, Candidate]
    probe: Probe
    proof: Probe | None

    def __str__(self) -> str:
        return f"{self.operation} ({', '.join(map(str, self.shape))})"


def _log(line: str) -> None:
    from loguru import logger  # a bare checkout may lack it

    logger.info("{}", line)


class Variants:
    """The choices made for one `Memory`, and so for one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.tune = False
        self.proved = proved(gpu)  # each race's winner
        self.remembers = True  # False races again what this machine has raced before
        self.progress: Callable[[str], None] = _log  # gets a line before each race, and one after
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

    def choose(self, memory: Memory, race: Race[Candidate], likely: Sequence[str] | None) -> Candidate:
        candidates = race.candidates
        default, *others = candidates
        self.offered |= dict.fromkeys((race.operation, name) for name in others)
        if self._forced is not None:
            return candidates.get(self._forced.get(race.operation, default), candidates[default])
        if self.proved and (recorded := self.proved.get(str(race), "")) in candidates:
            return candidates[recorded]
        names = [default, *(name for name in others if likely is None or name in likely)]
        if len(names) == 1 or not self.tune:
            return candidates[default]

        key = (race.operation, race.shape, *names)
        if key not in self._chosen:
            verdict = Verdict(memory.gpu, *key)
            name = verdict.read() if self.remembers else None
            self._chosen[key] = name if name in names else self._race(memory, race, names, verdict)
        return candidates[self._chosen[key]]

    def _race(self, memory: Memory, race: Race, names: list[str], verdict: Verdict) -> str:
        """The fastest correct candidate. It is stored unless one failed to run, which a later process tries again."""
        self.progress(f"Kernel race {len(self._chosen) + 1}: {race}")
        try:
            findings = _findings(memory, race, names)
        except OutOfMemory:
            self.progress("  Its probe does not fit beside the model, so the default stays.")
            return names[0]
        self.findings += findings
        self.progress(f"  {', '.join(map(str, findings))}")
        winner = next(each.candidate for each in findings if each.chosen)
        if all(each.fault in ("", OTHER_BITS, _CRASHED) for each in findings):
            verdict.write(winner)
        return winner


_VARIANTS: WeakKeyDictionary[Memory, Variants] = WeakKeyDictionary()


def variants_of(memory: Memory) -> Variants:
    if memory not in _VARIANTS:
        _VARIANTS[memory] = Variants(memory.gpu)
    return _VARIANTS[memory]


def choose(
    program: Program,
    operation: str,
    shape: Shape,
    candidates: Mapping[str, Candidate],
    probe: Probe,
    likely: Sequence[str] | None = None,
    proof: Probe | None = None,
) -> Candidate:
    """Choose a candidate. The first is the default. `shape` holds all else that bits or speed depend on.

    If `likely` is given, only those are probed. Any candidate can be forced, so a small check can reach them all.
    A `proof` is a second probe, untimed, that the winner must pass. It is for a probe of few, bfloat16 outputs.
    """
    return variants_of(program.memory).choose(program.memory, Race(operation, shape, candidates, probe, proof), likely)


def _findings(memory: Memory, race: Race, names: list[str]) -> list[Finding]:
    found = {each.candidate: each for each in _tried(memory, race, names, race.probe, timed=True)}
    winner, bar = names[0], _MARGIN * found[names[0]].seconds
    for name in sorted((name for name in names if found[name].seconds < bar), key=lambda name: found[name].seconds):
        if race.proof and (second := [*_tried(memory, race, [names[0], name], race.proof)][1]).fault:
            found[name] = second
        else:
            winner = name
            break
    return [each._replace(chosen=name == winner) for name, each in found.items()]


def _tried(memory: Memory, race: Race, names: list[str], probe: Probe, timed: bool = False) -> Iterator[Finding]:
    expected: Sequence[Rows] = ()
    for name in names:
        finding, notes = Finding(str(race), name), CrashNotes(memory.gpu, race.operation, name)
        if expected and notes.crashed():
            yield finding._replace(fault=_CRASHED)
            continue
        try:
            trial = Trial(memory)
            written = probe(trial, race.candidates[name])
            _run_once(trial, notes, f"{race.operation} ({name})")
        except SetupError:
            raise
        except Exception as error:  # Triton's compiler, ptxas and the driver each have errors of their own
            if not expected:
                raise
            yield finding._replace(fault=f"{type(error).__name__}: {error}".strip())
            continue
        expected = expected or written
        if not trial.same_bits(expected, written):
            yield finding._replace(fault=OTHER_BITS)
        else:
            yield finding._replace(seconds=trial.seconds()) if timed else finding


def _run_once(trial: Trial, notes: CrashNotes, kernel: str) -> None:
    """Run a candidate under a note. If it faults or hangs, the note stays, and later processes leave it out."""
    refusal = None
    with notes.running():
        try:
            trial.start()
        except BaseException as error:  # a launch that is refused or interrupted is no crash, if the GPU lives
            refusal = error
        try:
            trial.memory.synchronize()
        except (OSError, RuntimeError, SetupError) as error:
            raise SetupError(
                f"device=cuda: the GPU failed on a probe of {kernel}. Run the job again, which leaves it out. {error}"
            ) from error
    if refusal:
        raise refusal
