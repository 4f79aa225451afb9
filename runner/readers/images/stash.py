"""Takes the images that come within rows out of them, and leaves a short name in each one's place."""

import base64
import hashlib
import json
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import filetype

from ....ops import SetupError
from ..records import Record, RowError
from .decoding import encoded, is_pdf

STASHED = "sha256:"  # and then a digest: the name of such an image

_DIGEST_LENGTH = 32
_HASH_BYTES = 32  # a column's hashes or UUIDs may begin like a BMP file by chance, and no image is so short
# A text that is all base64: a data URL's, or that of a JPEG, PNG, GIF, WebP, PDF or TIFF file.
_BASE64 = re.compile(
    r"\s*(?:data:(?P<type>[^,]{0,99});base64,\s*|(?=/9j/|iVBORw0KGg|R0lGOD|UklGR|JVBERi0|SUkqA|TU0AK))"
    r"(?P<digits>[\w+/\r\n-]{40,})[=\s]{0,99}",
    re.ASCII,
)


def digest_of(content: bytes) -> str:
    """The first half of what `sha256sum` prints."""
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


class Stash:
    """Files' bytes by their digests, for one thread at a time. They lie in a nameless temporary file of SQLite's."""

    def add(self, content: bytes) -> str:
        self._run("INSERT OR IGNORE INTO files VALUES (?, ?)", digest := digest_of(content), content)
        return digest

    def get(self, digest: str) -> bytes | None:
        found = self._is_open and self._run("SELECT content FROM files WHERE digest = ?", digest)
        return found[0] if found else None

    def __contains__(self, digest: str) -> bool:
        return self._is_open and bool(self._run("SELECT 1 FROM files WHERE digest = ?", digest))

    def clear(self) -> None:
        if self._is_open:
            self._run("DELETE FROM files")

    @property
    def _is_open(self) -> bool:
        return "_database" in vars(self)

    @cached_property
    def _database(self) -> Any:
        import sqlite3

        database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, database.close)
        database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE files (digest TEXT PRIMARY KEY, content BLOB)")
        return database

    def _run(self, statement: str, *values: Any) -> Any:
        try:
            return self._database.execute(statement, values).fetchone()
        except self._database.OperationalError as error:
            raise SetupError(f"The rows' images cannot be kept in a temporary file: {error}. Set TMPDIR.") from None


def is_pil_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")  # one can exist only where the caller has imported it
    return module is not None and isinstance(value, module.Image)


def is_image_file(value: object) -> bool:
    """Whether a value is the bytes of an image or a PDF."""
    if not isinstance(value, bytes | bytearray) or len(value) <= _HASH_BYTES:
        return False
    return filetype.is_image(value) or is_pdf(bytes(value[:1024]))


def stashed_record(record: Record, add: Callable[[bytes], str]) -> Record:
    """The record with a name in the place of each image within it. One that cannot be decoded fails it."""
    try:
        return record._replace(fields=stashed(record.fields, add))
    except RowError as error:
        return record._replace(error=record.error or str(error))


def stashed(value: Any, add: Callable[[bytes], str]) -> Any:
    """A copy in which each image, however deep it lies, is a name. `add` keeps its bytes, and gives their digest."""
    if isinstance(value, dict):
        return {key: stashed(item, add) for key, item in value.items()}
    if isinstance(value, list):
        return [stashed(item, add) for item in value]
    if isinstance(value, str) and value.startswith("[") and ";base64," in value:  # a table's cell holds a list as JSON
        with suppress(json.JSONDecodeError, RecursionError):
            return json.dumps(stashed(json.loads(value), add), ensure_ascii=False)
    content = _content_of(value)
    return value if content is None else STASHED + add(content)


def _content_of(value: Any) -> bytes | None:
    """The bytes of a value that is an image."""
    if is_image_file(value):
        return bytes(value)
    if isinstance(value, str) and (text := _BASE64.fullmatch(value)):
        is_called_image = (text["type"] or "image/").startswith("image/")  # programs often give a wrong type
        try:
            content = base64.b64decode(text["digits"] + "==", b"-_")  # padding is often left off
        except ValueError:
            if is_called_image:
                raise RowError("an image's base64 is damaged or cut short") from None
            return None
        return content if is_called_image or is_image_file(content) else None
    try:
        return encoded(value) if is_pil_image(value) else None
    except RowError as error:
        raise RowError(f"a PIL image {error}") from None
