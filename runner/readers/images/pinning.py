"""Gives each row that has images the field `image_digests`, with a digest of each one's bytes.

Whatever tells rows apart by their fields, as resuming and reuse do, then tells them apart by their images' content.
The digests are checked again when an image is decoded.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from ....ops import SetupError
from ...settings.input import InputSettings
from ..records import Record, RowError
from .files import ImageFiles, about, split_page
from .naming import images_in, name_of, refuse_images_as_text
from .stash import STASHED, Stash, digest_of, stashed_record

DIGESTS = "image_digests"  # separated by spaces, in the order of `images_in`
UNREAD = "-"  # in place of a digest. The row keeps its data, and fails with the cause when the image is decoded

_FILES_AT_ONCE = 8  # most of the time goes to waiting for a disk or a server


class _Read(NamedTuple):
    digest: str
    content: bytes | None  # if it cannot be read again


class _Started(NamedTuple):
    record: Record
    reads: "list[tuple[str, Future[_Read] | None]]"  # by each image's name. None for one that is in the stash


class Pinner:
    """`can_see` tells whether the model reads images. If not, rows stay as they are, and fail later.

    With `is_stream`, each file's bytes are stashed as its row is drawn, since the caller may then write over it.
    """

    def __init__(
        self, settings: InputSettings, stash: Stash, can_see: Callable[[], bool], is_stream: bool = False
    ) -> None:
        self._settings, self._stash, self._can_see, self._is_stream = settings, stash, can_see, is_stream
        self._has_read_any, self._first_fault = False, ""
        self._files, self._threads = ImageFiles(settings), ThreadPoolExecutor(_FILES_AT_ONCE, "read-images")
        self._start_reading = lru_cache(0 if is_stream else _FILES_AT_ONCE)(self._reading)  # a PDF's pages share one

    def __call__(self, record: Record) -> Record:
        return self._finished(self._started(record))

    def each(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records in their order, with the files of the next few being read meanwhile.

        If no image of `input.image` can be read, the fault is the config's, and the job is refused.
        """
        waiting: deque[_Started] = deque()
        for record in records:
            waiting.append(self._started(record))
            while waiting and (len(waiting) > _FILES_AT_ONCE or not waiting[0].reads):
                yield self._finished(waiting.popleft())
        yield from map(self._finished, waiting)
        if self._first_fault and self._settings.image and not (self._has_read_any or self._settings.shard):
            raise SetupError(f"No row of the input has an image that can be read. {self._first_fault}.")

    def _started(self, record: Record) -> _Started:
        refuse_images_as_text(record.fields, self._settings)
        if not (images_in(record.fields, self._settings) and self._can_see()):
            return _Started(record, [])
        # A row that has failed, or is another shard's, only sheds its bytes.
        record = stashed_record(record, self._stash.add if record.error is None else lambda _: "")
        try:
            names = [] if record.error else list(map(name_of, images_in(record.fields, self._settings)))
        except RowError as error:
            return _Started(record._replace(error=str(error)), [])
        files = ((name, split_page(name)[0]) for name in names)
        return _Started(
            record, [(name, None if self._has(file) else self._start_reading(file)) for name, file in files]
        )

    def _has(self, name: str) -> bool:
        return name.startswith(STASHED) and name.removeprefix(STASHED) in self._stash

    def _reading(self, file: str) -> "Future[_Read]":
        def read() -> _Read:
            content = self._files.read(file)
            return _Read(digest_of(content), content if self._is_stream or self._files.is_remote(file) else None)

        return self._threads.submit(read)

    def _finished(self, started: _Started) -> Record:
        record, digests = started.record, []
        for name, reading in started.reads:
            try:
                digest, content = reading.result() if reading else (name.removeprefix(STASHED), None)
            except RowError as error:
                self._first_fault = self._first_fault or f"Line {record.line}: {about(name, error)}"
                digest, content = UNREAD, None
            self._has_read_any |= digest != UNREAD
            if content is not None and digest not in self._stash:
                self._stash.add(content)
            digests.append(digest)
        return record._replace(fields=record.fields | {DIGESTS: " ".join(digests)}) if digests else record
