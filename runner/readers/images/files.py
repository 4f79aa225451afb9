"""Reads the file or URL that a row names. Unless `input.fetch_images` is set, that must be in the input's folder."""

import os
import re
import stat
import unicodedata
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import quote, unquote

from ...quoting import shown
from ...redaction import redacted
from ...settings.input import InputSettings
from ..document_files import folder_of
from ..records import RowError
from ..urls import cause_of, file_system, is_remote, masked, open_file
from .stash import STASHED

MAX_FILE_BYTES = 512 << 20  # each is held whole, so that the bytes that are hashed are the ones that are decoded

_PIECE_BYTES = 1 << 20
_PAGE = re.compile(r"(.*\.(?:pdf|tiff?))#(?:page=)?([0-9]{1,9})\s*", re.I | re.S)
_DATA_URL = re.compile(r"\s*data:([^,;]{0,99})[,;]")
_ESCAPED_BYTE = re.compile(r"\\x([89a-f][0-9a-f])")  # see `file_names.escaped`
_FILE_URL = re.compile(r"file://(localhost)?(?=/)")


def split_page(name: str) -> tuple[str, int | None]:
    """`report.pdf#3` as the file's name and the page."""
    return (found[1], int(found[2])) if (found := _PAGE.fullmatch(name)) else (name, None)


def about(name: str, cause: object) -> str:
    """A row's error, from one that goes on from an image's name."""
    name = masked(name)
    return f"the image {shown(name if len(name) < 58 else f'...{name[-54:]}')} {cause}"


def bounded_content(file: IO[bytes]) -> bytes:
    """A download's size is known only at its end."""
    pieces: list[bytes] = []
    while piece := file.read(_PIECE_BYTES):
        pieces.append(piece)
        _refuse_size(len(pieces) * _PIECE_BYTES)
    return b"".join(pieces)


class ImageFiles:
    """Safe on threads. Each RowError's text goes on from the image's name."""

    def __init__(self, settings: InputSettings) -> None:
        self._settings = settings

    def is_remote(self, name: str) -> bool:
        return is_remote(self._place_of(name))

    def read(self, name: str) -> bytes:
        if name.startswith(STASHED):
            raise RowError("came within the rows of an earlier job, and is not kept: read those rows again")
        if url := _DATA_URL.match(name):  # the stash has taken those that hold an image
            raise RowError(f"is a data URL of {shown(url[1])}, and no still image in base64")
        if not name.strip():
            raise RowError("has no name: give a path, a URL or base64")
        place = self._place_of(name)
        return _downloaded(place) if is_remote(place) else _local_content(place)

    @cached_property
    def _folder(self) -> str:
        folder = folder_of(self._settings)
        return folder.rstrip("/") if is_remote(folder) else os.path.realpath(Path(folder).expanduser())

    def _place_of(self, name: str) -> str:
        """A URL, or a path without links. Whether a file outside exists is never told."""
        folder, is_free = self._folder, self._settings.fetch_images
        if scheme := _FILE_URL.match(name):
            name = unquote(name[scheme.end() :])
        if is_remote(name):
            if not is_free:
                raise RowError("is a URL: to fetch the URLs that rows name, set input.fetch_images=true")
            return name
        if "\0" in name:
            raise RowError("has a zero byte in its name")
        if is_remote(folder) and not name.startswith("/"):
            if folder.startswith("http") and self._settings.format != "images" and not is_free:  # it is no real folder
                raise RowError("lies at a URL: to fetch the URLs that rows name, set input.fetch_images=true")
            is_inside = ".." not in PurePosixPath(name).parts and "::" not in name  # fsspec chains URLs with ::
            place = f"{folder}/{quote(name) if folder.startswith('http') else name}"
        else:
            paths = [Path(folder, spelling) for spelling in _spellings(name)]
            place = os.path.realpath(next(filter(os.path.lexists, paths), paths[-1]))
            is_inside = Path(place).is_relative_to(folder) or place == self._input
        if not (is_inside or is_free):
            raise RowError(
                "is outside the input's folder: name its folder in input.image_folder, or set input.fetch_images=true"
            )
        return place

    @cached_property
    def _input(self) -> str:
        """`input.path` may itself be a link to an image elsewhere."""
        return os.path.realpath(Path(self._settings.path or ".").expanduser())


def _spellings(name: str) -> list[str]:
    """The files that a name may mean. It may have been typed on Windows, and macOS spells `é` as two characters."""
    unescaped = _ESCAPED_BYTE.sub(lambda byte: os.fsdecode(bytes.fromhex(byte[1])), name)
    typed = name.strip().replace("\\", "/")
    return [name, unescaped, typed, unicodedata.normalize("NFD", typed), unicodedata.normalize("NFC", typed)]


def _local_content(path: str) -> bytes:
    try:
        if not stat.S_ISREG((status := Path(path).stat()).st_mode):  # a pipe would never end
            raise RowError("is no regular file")
        _refuse_size(status.st_size)
        return Path(path).read_bytes()
    except FileNotFoundError:
        raise RowError("does not exist: paths start at the input's folder, or at input.image_folder") from None
    except OSError as error:
        raise RowError(f"cannot be read: {error.strerror}") from None


def _downloaded(url: str) -> bytes:
    try:
        with open_file(*file_system(url)) as file:
            return bounded_content(file)
    except RowError:
        raise
    except Exception as error:  # the file systems' errors have no common base
        raise RowError(f"cannot be fetched: {redacted(cause_of(error))}") from None


def _refuse_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RowError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB: split or shrink it")
