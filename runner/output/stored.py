"""Finds answers by id and sample among the results of another job, finished or not, and never writes there."""

import json
import zlib
from array import array
from bisect import bisect_left
from typing import IO, Any

import numpy as np

from ..input.result_rows import RESULT_START
from .journal import json_line, unsealed


class StoredResults:
    """It keeps 20 bytes for each line, and parses only the lines that are asked for."""

    def __init__(self, file: IO[bytes], checks: bytes | None) -> None:
        """`checks` has the values of the lines that carry none. With None, such lines are taken on trust."""
        self._file = file
        self._checks = None
        if checks is not None:
            self._checks = array("I", np.sort(np.frombuffer(checks, np.uint32, len(checks) // 4)).tobytes())
        keys, offsets, offset = array("q"), array("q"), 0
        for line in file:
            if (start := RESULT_START.match(line)) and line.endswith(b"\n"):
                keys.append(hash(start[0]))
                offsets.append(offset)
            offset += len(line)
        order = np.argsort(keys)
        self._keys, self._offsets = (array("q", np.asarray(values)[order].tobytes()) for values in (keys, offsets))

    def answer(self, id: str | int, sample: int) -> dict[str, Any] | None:
        """None if it is absent, failed or damaged. A journal may hold a failure, and later the answer."""
        start = b'{"id": %s, "sample": %d,' % (b"%d" % id if isinstance(id, int) else json_line(id)[:-1], sample)
        key, keys = hash(start), self._keys
        place = bisect_left(keys, key)
        while place < len(keys) and keys[place] == key:
            self._file.seek(self._offsets[place])
            line, check = unsealed(self._file.readline())
            if line.startswith(start) and (result := self._undamaged(line, check)) and "error" not in result:
                return result
            place += 1
        return None

    def _undamaged(self, line: bytes, stated: bytes | None) -> dict[str, Any] | None:
        check, known = zlib.crc32(line), self._checks
        if stated is None and known is not None:
            place = bisect_left(known, check)
            if place == len(known) or known[place] != check:
                return None
        elif stated not in (None, b"%08x" % check):
            return None
        try:
            return _decode(line.decode())
        except (ValueError, RecursionError):
            return None


_decode = json.JSONDecoder().decode
