"""The output folder: its files, its lock, and the order in which they come and go.

While the journal exists the job is unfinished, whatever else is there. It is removed last.
"""

import hashlib
import json
import os
import shutil
import sys
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from ...ops import SetupError
from ..input.shards import STANDARD_INPUT, find_shards, is_remote

_UNFINISHED = ".unfinished"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.jsonl"
        self.journal = path / "results.partial.jsonl"
        self.summary = path / "summary.json"
        self.manifest = path / "job.json"
        self.digests = path / "rows.digests"
        self.checks = path / "results.checks"
        self.profile = path / "profile.json"
        self.report = path / "report.html"
        self.log = path / "job.log"
        self.batch_output = path / "batch_output.jsonl"
        self.copies = {form: path / f"results.{form}" for form in ("csv", "parquet", "npy")}
        self._derived = [self.summary, self.batch_output, self.profile, self.report, *self.copies.values()]
        self._lock = path / ".lock"
        self._aside = path / ".earlier"

    def refuse_to_hold(self, input_path: str | None) -> None:
        """Refuse an input that is, under any name, a file that the job may write."""
        if input_path is None or is_remote(input_path):
            return
        ours = [
            self.results,
            self.journal,
            self.manifest,
            self.digests,
            self.checks,
            self.log,
            self._lock,
            *self._derived,
        ]
        sources = []
        with suppress(OSError, ValueError, SetupError):  # the readers say what is wrong with it
            if input_path == STANDARD_INPUT:
                sources = [os.fstat(sys.stdin.fileno())]
            else:
                sources = [Path(shard.path).expanduser().stat() for shard in find_shards(input_path)]
        for file in [*ours, *self.path.glob(f"*{_UNFINISHED}"), *self.path.glob(".hydra/*")]:
            with suppress(OSError):
                if any(map(partial(os.path.samestat, file.stat()), sources)):
                    raise SetupError(f"The input is {file}, which this job would overwrite. Choose another output.dir.")
        with suppress(OSError, ValueError):
            if Path(input_path).expanduser().samefile(self.path):
                raise SetupError(f"input.path and output.dir are both {self.path}. Choose another output.dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed job leaves none behind."""
        from filelock import FileLock, Timeout

        lock = FileLock(self._lock)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise SetupError(
                f"Another job is running in {self.path}. Wait for it to end, or choose another output.dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    @property
    def has_results(self) -> bool:
        """Whether starting afresh would destroy anything, be it a job's or only called like it."""
        written = self.journal.exists() and self.journal.stat().st_size > 0
        return written or any(file.exists() for file in (self.results, *self._derived))

    def final_summary(self) -> dict[str, Any] | None:
        """The summary of a job that ran to its end, if its results are still as it wrote them."""
        if self.journal.exists():
            return None
        try:
            summary = json.loads(self.summary.read_bytes())
            digest = hashlib.sha256()
            with self.results.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
            return summary if summary["results_sha256"] == digest.hexdigest() else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def read_checks(self) -> bytes:
        return self.checks.read_bytes() if self.checks.exists() else b""

    def write_checks(self, checks: "array[int]") -> None:
        with replacing(self.checks) as file:
            file.write(checks)

    def reopen(self, keep_results: bool) -> None:
        """Make the job unfinished. Finished results become the journal again."""
        if keep_results and self.results.exists() and not self.journal.exists():
            self.results.replace(self.journal)
        for file in [self.results, *self._derived] + ([] if keep_results else [self.journal, self.checks]):
            file.unlink(missing_ok=True)

    def set_aside(self) -> None:
        """Make room for another job, which can draw on these results until it ends.

        They leave in one rename, to where a copy of their manifest awaits them, and before the new manifest comes.
        So no kill can lose them, or leave them under a manifest that is not theirs.
        """
        self.reopen(keep_results=True)
        if self.has_results:
            aside = self._aside / str(sum(1 for _ in self._aside.glob("*")))
            aside.mkdir(parents=True, exist_ok=True)
            for file in filter(Path.exists, (self.digests, self.checks, self.manifest)):
                with replacing(aside / file.name) as copy:
                    copy.write(file.read_bytes())
            _sync_names(self._aside)
            self.journal.replace(aside / self.journal.name)
            _sync_names(aside)
            _sync_names(self.path)

    def earlier(self) -> list["Folder"]:
        """The jobs that were set aside."""
        return [Folder(journal.parent) for journal in sorted(self._aside.glob(f"*/{self.journal.name}"))]

    def drop_earlier(self) -> None:
        for folder in self.earlier():  # first, so that none is ever seen without its manifest
            folder.journal.unlink()
        if self._aside.exists():
            shutil.rmtree(self._aside)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all, even through a power cut."""
    unfinished = path.with_name(path.name + _UNFINISHED)
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        _sync_names(path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some network file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
