"""What races leave on disk: their winners on this machine, those that the project has recorded, and crashes."""

import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from .memory import Gpu

_PACKAGE = Path(__file__).parent
PROVED = _PACKAGE / "proved.json"  # for each kind of card, each race's winner


def proved(gpu: Gpu) -> dict[str, str]:
    """The winners that are recorded for this card and compiler. A change to any kernel voids them."""
    return json.loads(PROVED.read_bytes()).get(_card(gpu), {})


def with_proved(gpu: Gpu, winners: Mapping[str, str]) -> str:
    """The text of `PROVED` with these winners added, and without those that other kernels earned."""
    cards = {card: won for card, won in json.loads(PROVED.read_bytes()).items() if card.endswith(_kernels())}
    cards[_card(gpu)] = proved(gpu) | dict(winners)
    return json.dumps(cards, ensure_ascii=False, indent=1, sort_keys=True) + "\n"


def _card(gpu: Gpu) -> str:
    return f"{gpu.kind}, {gpu.processors} multiprocessors, {_kernels()}"


def _kernels() -> str:
    return f"kernels {_source_digest(_PACKAGE / 'kernels')[:12]}"


class Verdict:
    """A race's winner, in a file beside Triton's binaries. One that cannot be read or written only costs a race."""

    def __init__(self, gpu: Gpu, *race: object) -> None:
        self._path = _stem(gpu, race).with_suffix(".json")

    def read(self) -> str | None:
        with suppress(OSError, ValueError):
            return json.loads(self._path.read_bytes())
        return None

    def write(self, winner: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(winner))


class CrashNotes:
    """A process leaves a note while it runs a candidate, and keeps it locked. So an unlocked one tells of a crash."""

    def __init__(self, gpu: Gpu, operation: str, candidate: str) -> None:
        self._stem = _stem(gpu, (operation, candidate))

    def crashed(self) -> bool:
        for path in self._stem.parent.glob(f"{self._stem.name}.*.running"):
            with suppress(OSError), path.open() as note:
                fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if path.exists():  # or its process has just finished
                    return True
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        """The note stays if the block raises, or never ends."""
        path = self._stem.with_suffix(f".{uuid4().hex}.running")
        with ExitStack() as files:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                unlocked = path.with_suffix(".new")
                fcntl.flock(files.enter_context(unlocked.open("w")), fcntl.LOCK_EX)
                unlocked.rename(path)
            yield
            with suppress(OSError):
                path.unlink()


def _stem(gpu: Gpu, subject: tuple) -> Path:
    from triton import knobs

    key = repr((gpu, gpu.kind, _source_digest(_PACKAGE), subject))
    return Path(knobs.cache.dir, "paddlewheel", sha256(key.encode()).hexdigest()[:32])


@cache
def _source_digest(folder: Path) -> str:
    return sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))).hexdigest()
