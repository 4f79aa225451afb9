"""`results.partial.jsonl`: the lines of `results.jsonl`, in the order in which they finished."""

import hashlib
import json
import os
import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..input.rows import Rows
from .answers import Answer

SYNC_SECONDS = 0.5
_MISSING = -1

_decode = json.JSONDecoder().decode
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode


def json_line(value: Any) -> bytes:
    """Strict JSON. NaN and the infinities, which a row's own fields may bring, become null."""
    try:
        text = _encode(value)
    except ValueError:
        text = _encode(json.loads(json.dumps(value), parse_constant=lambda _: None))
    return text.encode("utf-8", "backslashreplace") + b"\n"


@dataclass
class Totals:
    """Over all the results so far, those of earlier runs included."""

    results: int = 0
    failed: int = 0  # rows
    retryable: int = 0  # results that failed because of a speed setting
    cut_off: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


class Journal:
    """Appends results, and knows where in the file each slot's line is.

    Opening it keeps every whole line that holds an answer. Failures are not kept, so their rows are tried again.
    """

    def __init__(self, path: Path, rows: Rows) -> None:
        self.totals = Totals()
        self._path = path
        self._rows = rows
        self._offsets = array("q", [_MISSING]) * rows.first_slots[-1]
        self._failed_rows = bytearray(len(rows))
        self._size = self._recover() if path.exists() else 0
        self._file = path.open("ab", buffering=0)
        self._file.truncate(self._size)
        self._sync_error: OSError | None = None
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._keep_synced, name="journal", daemon=True)
        self._syncer.start()

    def close(self) -> None:
        self._closing.set()
        self._syncer.join()
        with self._file:
            os.fsync(self._file.fileno())

    def missing(self) -> Iterator[tuple[int, list[int]]]:
        """Each unfinished row's number, and the samples that it lacks."""
        offsets = self._offsets
        first_gap = offsets.index(_MISSING) if _MISSING in offsets else len(offsets)
        for number in range(bisect_right(self._rows.first_slots, first_gap) - 1, len(self._rows)):
            slots = self._rows.slots(number)
            if samples := [slot - slots.start for slot in slots if offsets[slot] == _MISSING]:
                yield number, samples

    def append(self, answers: Sequence[Answer]) -> None:
        if self._sync_error is not None:
            raise self._sync_error
        lines = [json_line(answer.line) for answer in answers]
        unwritten = memoryview(b"".join(lines))
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        for (number, result), line in zip(answers, lines, strict=True):
            self._keep(number, result, self._size)
            self._size += len(line)

    def copy_in_order(self, target: IO[bytes]) -> str:
        """Write every slot's line, and return the SHA-256 of what was written."""
        if _MISSING in self._offsets:
            raise RuntimeError(f"The runner returned nothing for row {next(self.missing())[0]}.")
        digest = hashlib.sha256()
        with self._path.open("rb") as file:
            for offset in self._offsets:
                file.seek(offset)
                line = file.readline()
                digest.update(line)
                target.write(line)
        return digest.hexdigest()

    def _recover(self) -> int:
        """Index the lines of earlier runs, and return where the last whole one ends."""
        size = 0
        damage = suppress(ValueError, KeyError, TypeError, RecursionError)  # a power cut can damage any line
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                with damage:
                    self._adopt(_decode(line.decode()), size)
                size += len(line)
        return size

    def _adopt(self, result: dict[str, Any], offset: int) -> None:
        number = self._rows.find(result["id"])
        if number is None or result["finish_reason"] == "error":
            return
        first, end = self._rows.first_slots[number : number + 2]
        if first <= (slot := first + result["sample"]) < end and self._offsets[slot] == _MISSING:
            self._keep(number, result, offset)

    def _keep(self, number: int, result: dict[str, Any], offset: int) -> None:
        scored = "logprob" in result or "choice_probs" in result  # its tokens were given, not generated
        totals, generated = self.totals, 0 if scored else len(result["token_ids"])
        if result["finish_reason"] == "error":
            totals.failed += not self._failed_rows[number]
            totals.retryable += "retry" in result
            self._failed_rows[number] = True
        else:
            totals.prompt_tokens += result["prompt_tokens"]
            totals.generated_tokens += generated
            totals.cut_off += result["finish_reason"] == "length"
        totals.results += 1
        self._offsets[self._rows.first_slots[number] + result["sample"]] = offset

    def _keep_synced(self) -> None:
        """On a thread, so that a slow disk holds up no step and a slow step holds up no sync."""
        synced = self._size
        while not self._closing.wait(SYNC_SECONDS):
            if synced != self._size:
                synced = self._size
                try:
                    os.fsync(self._file.fileno())
                except OSError as error:
                    self._sync_error = error
