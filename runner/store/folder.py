"""The output folder: its files, its lock, and the order in which they come and go.

While the journal exists the job is unfinished, whatever else is there. It is removed last.
Every other file but the log is written and deleted through `OwnFiles`, which spares the user's bytes.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from ...ops import SetupError
from ..readers.document_files import document_paths
from ..readers.job_folders import PLACES
from ..readers.shards import STANDARD_INPUT, find_shards
from ..readers.urls import is_remote
from ..settings.input import InputSettings
from .own_files import RECORD, UNFINISHED, Hashes, OwnFiles, replacing, sha256_of, sync_names

CHOICE_FLOOR = "sampling.choice_floor"

_DRAFT = ".paddlewheel-next."


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.results = path / "results.jsonl"
        self.journal = path / "results.partial.jsonl"
        self.summary = path / "summary.json"
        self.manifest = path / "job.json"
        self.digests = path / "rows.digests"
        self.places = path / PLACES
        self.checks = path / "results.checks"
        self.requests = path / "requests.digests"
        self.profile = path / "profile.json"
        self.report = path / "report.html"
        self.log = path / "job.log"
        self.batch_output = path / "batch_output.jsonl"
        self.copies = {form: path / f"results.{form}" for form in ("csv", "parquet", "npy")}
        self.copies["chat"] = path / "results.chat.jsonl"
        self.files = OwnFiles(path, unrecorded=self._unrecorded)
        self._made_of_results = [self.batch_output, *self.copies.values(), self.profile, self.report]
        self._bookkeeping = [self.digests, self.places, self.checks, self.requests, self.manifest]
        self._lock = path / ".lock"
        self._aside = path / ".earlier"

    def refuse_to_hold(self, settings: InputSettings) -> None:
        """Refuse an input that is, under any name, a file that the job may write."""
        if (input_path := settings.path) is None or is_remote(input_path):
            return
        ours = [self.results, self.journal, self.summary, self.log, self._lock, self.path / RECORD]
        ours += [*self._bookkeeping, *self._made_of_results, *self.files.listed()]
        sources = []
        with suppress(OSError, ValueError, SetupError):  # the readers say what is wrong with it
            if input_path == STANDARD_INPUT:
                sources = [os.fstat(sys.stdin.fileno())]
            elif documents := document_paths(settings):
                sources = [file.stat() for file in map(Path, documents) if file.exists()]
            else:
                files = (file for shard in find_shards(input_path) for file in shard.parts or [shard.path])
                sources = [Path(file).expanduser().stat() for file in files]
        for file in [*ours, *self.path.glob(f"*{UNFINISHED}"), *self.path.glob(".hydra/*")]:
            with suppress(OSError):
                if any(map(partial(os.path.samestat, file.stat()), sources)):
                    raise SetupError(f"The input is {file}, which this job would overwrite. Choose another output.dir.")
        with suppress(OSError, ValueError):
            if Path(input_path).expanduser().samefile(self.path):
                raise SetupError(f"input.path and output.dir are both {self.path}. Choose another output.dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The system drops the lock when its process dies, so a killed job leaves none behind."""
        from filelock import FileLock, Timeout

        try:
            held = FileLock(self._lock).acquire(timeout=0)
        except Timeout:
            raise SetupError(
                f"Another job is running in {self.path}. Wait for it to end, or choose another output.dir."
            ) from None
        with held:
            self._finish_revision()
            yield

    @property
    def stored_results(self) -> Path | None:
        """The journal or, in a finished job, `results.jsonl`."""
        return next(filter(Path.is_file, (self.journal, self.results)), None)

    @property
    def has_results(self) -> bool:
        """Whether it holds a job's results in any form, or any file called `results.jsonl`."""
        written = self.journal.exists() and self.journal.stat().st_size > 0
        return written or self.results.exists() or bool(self.outputs())

    @property
    def predates_floor(self) -> bool:
        """Whether its job began before `sampling.choice_floor` existed, or took that from such a job."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return CHOICE_FLOOR not in json.loads(self.manifest.read_bytes())["settings"]
        return False

    @property
    def predates_images(self) -> bool:
        """Whether a release that read no images began its job. Once that is resumed, its first arithmetic tells."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self.manifest.read_bytes())
            return bool(stored["format_version"] < 3 or stored["arithmetic"][:1] == [1])
        return False

    def has_choices(self) -> bool:
        """Whether any of its results picks among choices."""
        if (results := self.stored_results) is None:
            return False
        with results.open("rb") as file:  # a row's own data comes last, and may hold an earlier job's result
            return any(b'"choice_probs": {' in line.partition(b', "input": {')[0] for line in file)

    def outputs(self) -> list[Path]:
        """The result files that a job has written here. A file of the user's with such a name is left out."""
        listed = self.files.listed()
        return [file for file in (self.results, *self._made_of_results) if file in listed]

    def final_summary(self) -> dict[str, Any] | None:
        """The summary of a job that ran to its end, if its results are still as it wrote them."""
        if self.journal.exists():
            return None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            summary: dict[str, Any] = json.loads(self.summary.read_bytes())
            if summary["results_sha256"] == sha256_of(self.results.resolve()):
                return summary
        return None

    def read_checks(self) -> bytes:
        """The checksums of `results.jsonl`, even midway through a `revise` that only the lock's holder may finish."""
        has_next = self.draft(self.summary).exists() and not self.draft(self.results).exists()
        for file in (self.draft(self.checks), self.checks) if has_next else (self.checks,):
            with suppress(FileNotFoundError):
                return file.read_bytes()
        return b""

    def write(self, path: Path, content: Any) -> None:
        """Write a whole file at once, from bytes or an array."""
        with self.files.writing(path) as file:
            file.write(content)

    def draft(self, path: Path) -> Path:
        """Where a file is prepared that takes more than one write."""
        return path.with_name(_DRAFT + path.name)

    def revise(self, checks: Any, summary: dict[str, Any]) -> None:
        """Replace a finished job's results by their draft, together with their checksums and the summary.

        The summary's draft comes last and leaves last. While it exists, whoever locks the folder finishes the renames.
        """
        for path, content in ((self.checks, checks), (self.summary, json_file(summary))):
            with replacing(self.draft(path)) as file:
                file.write(content)
        self._finish_revision()

    def _finish_revision(self) -> None:
        is_decided = self.draft(self.summary).exists()
        for path in (self.results, self.checks, self.profile, self.summary):
            if self.draft(path).exists():
                if is_decided:
                    self.files.install(self.draft(path), path)
                else:
                    self.draft(path).unlink()

    @contextmanager
    def reopening(self) -> Iterator[IO[bytes]]:
        """Gives a file that, once written, replaces the journal. That makes the job unfinished."""
        with replacing(self.journal) as file:
            yield file
        self.files.discard(self.results, self.summary, *self._made_of_results)

    def clear(self) -> None:
        """Make room for another job. The journal leaves last, so that older results never show from behind it."""
        is_a_jobs = self.manifest in self.files.listed()
        self.files.discard(self.summary, *self._made_of_results, self.results, self.checks, self.requests, self.places)
        self.files.move_aside(self.results)  # the user's own would pass for this job's
        if is_a_jobs and not self.journal.is_dir():
            self.journal.unlink(missing_ok=True)
        self.files.move_aside(self.journal)
        sync_names(self.path)

    def set_aside(self) -> None:
        """Copy the job into `.earlier/`, for later reuse. Its results come last, so never without a manifest."""
        if (results := self.stored_results) is None or not results.stat().st_size:
            return
        numbers = (int(path.name) for path in self._aside.glob("*") if path.name.isdecimal())
        aside = self._aside / str(max(numbers, default=-1) + 1)
        for file in filter(Path.is_file, (*self._bookkeeping, results)):
            self.files.copy(file, aside / file.name)

    def earlier(self) -> list["Folder"]:
        """The jobs that were set aside, the oldest first."""
        names = (self.journal.name, self.results.name)
        paths = {file.parent for file in self._set_aside_files() if file.name in names}
        return [Folder(path) for path in sorted(paths, key=lambda path: int(path.name))]

    def drop_earlier(self, keep_last: bool = False) -> None:
        """Empty `.earlier/`. With `keep_last`, the last finished job stays, and any unfinished ones after it.

        So does the largest job with more rows than today's, so that two trials in a row cost nobody a night's results.
        """
        jobs = self.earlier() if keep_last else []
        finished = [place for place, folder in enumerate(jobs) if folder.stored_results == folder.results]
        kept = [folder.path for folder in jobs[max(finished, default=0) :]]
        if larger := [folder for folder in jobs if _size(folder.digests) > _size(self.digests)]:
            kept.append(max(larger, key=lambda folder: _size(folder.stored_results)).path)
        dropped = [file for file in self._set_aside_files() if file.parent not in kept]
        if dropped:
            self.files.discard(*sorted(dropped, key=lambda file: file.suffix != ".jsonl"))  # results before manifests
            for folder in (*{file.parent for file in dropped}, self._aside):
                with suppress(OSError):  # it holds more
                    folder.rmdir()

    def _set_aside_files(self) -> list[Path]:
        return [it for it in self.files.listed() if it.parent.parent == self._aside and it.parent.name.isdecimal()]

    def _unrecorded(self) -> Hashes:
        """What a job has written here, for a folder of format 1 or 2, or one that was copied without its record.

        Nothing tells whether the summary and the copies are still as they were written, so they get no hash.
        """
        if not self._has_manifest():
            return {}
        set_aside = [Folder(path) for path in self._aside.glob("*") if path.name.isdecimal()]
        certain = [*self._bookkeeping]
        for folder in (it for it in set_aside if it._has_manifest() and it.journal.exists()):
            certain += [*folder._bookkeeping, folder.journal]
        hashes = {file: [sha256] for file in certain if (sha256 := sha256_of(file))}
        hashes |= {file: [] for file in (self.results, self.summary, *self._made_of_results) if file.exists()}
        with suppress(OSError, ValueError, KeyError, TypeError):
            hashes[self.results].append(json.loads(self.summary.read_bytes())["results_sha256"])
        return {file.relative_to(self.path).as_posix(): known for file, known in hashes.items()}

    def _has_manifest(self) -> bool:
        with suppress(OSError, ValueError, AttributeError):
            return bool(json.loads(self.manifest.read_bytes()).keys() >= {"format_version", "rows_sha256"})
        return False


def sweep_predates_floor(sweep: Path) -> bool:
    return any(Folder(file.parent).predates_floor for file in sweep.glob("*/job.json"))


def _size(file: Path | None) -> int:
    return file.stat().st_size if file and file.is_file() else 0


def json_file(value: Any) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"
