"""`input.format=files`: a row for each file, with its path as `id` and its content as `text`."""

import unicodedata
from collections.abc import Iterator

from ..quoting import shown
from ..settings.input import InputSettings
from .document_files import UNREADABLE, Listing
from .file_names import escaped, suffix_of
from .records import MAX_ROW_BYTES, Record, RowError
from .unpacking import unpacked
from .urls import remote_faults

MAX_DOCUMENT_BYTES = 256 << 20  # each is held whole while it is cut into chunks


def read_documents(listing: Listing, names: list[str], settings: InputSettings) -> Iterator[Record]:
    """A file that cannot be read fails its row. A row's line is the file's place among them."""
    taken = set(names)
    for place, name in enumerate(names, 1):
        id = id_of(name, taken)
        try:
            yield Record(place, {"id": id, "text": _text_of(listing, name, settings)})
        except RowError as error:
            yield Record(place, {"id": id}, f"{shown(id)} {error}")
        except OSError as error:
            if listing.is_lone_file:
                raise
            yield Record(place, {"id": id}, f"{shown(id)} cannot be read: {error.strerror or error}")


def _text_of(listing: Listing, name: str, settings: InputSettings) -> str:
    if suffix_of(name) == ".pdf":
        raise RowError("is a PDF, whose pages are images: read it with input.format=images, and a model that sees")
    if suffix_of(name) in UNREADABLE:
        raise RowError("is in a format that paddlewheel cannot read: save it as Markdown, HTML or text")
    with remote_faults(str(settings.path)), listing.open(name) as file, unpacked(file, name) as (_, stream, _):
        content = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise RowError(f"is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB: split it")
    text = _decoded(content, settings.encoding)
    if len(text) > MAX_ROW_BYTES and settings.chunk_tokens is None and settings.sql is None:
        raise RowError(f"is larger than a row's limit of {MAX_ROW_BYTES >> 20} MiB: set input.chunk_tokens")
    return text


def id_of(name: str, taken: set[str]) -> str:
    """The name in composed form, as macOS and Linux spell `é` differently, unless another file is called that."""
    composed = unicodedata.normalize("NFC", name)
    return escaped(name if composed in taken else composed)


def _decoded(content: bytes, encoding: str) -> str:
    """The text, with no byte-order mark, and with its lines ended alike whichever system saved it."""
    cure = "save it as UTF-8, or if it is text, set input.encoding"
    try:
        text = content.decode(encoding)
    except UnicodeError as error:
        raise RowError(f"is not {encoding} text ({error}): {cure}") from None
    if "\0" in text:
        raise RowError(f"is not {encoding} text, as it has zero bytes: {cure}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
