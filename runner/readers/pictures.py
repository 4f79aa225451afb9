"""`input.format=images`: a row for each picture, and for each page of a PDF or a TIFF."""

from collections.abc import Iterator
from pathlib import Path

from ..settings.input import InputSettings
from .document_files import IMAGE_FIELD, PAGED, Listing
from .documents import id_of
from .file_names import escaped, suffix_of
from .images.decoding import count_pages
from .images.files import about, bounded_content
from .records import Record, RowError
from .urls import remote_faults


def read_pictures(listing: Listing, names: list[str], settings: InputSettings) -> Iterator[Record]:
    """Each has its `file` and `page`, and the name of its image. A row's line is the file's place among them."""
    if listing.is_lone_file and listing.is_local:
        Path(listing.path_of(names[0])).stat()  # a mistyped input.path is the job's fault, and no row's
    taken, field = set(names), settings.image or IMAGE_FIELD
    for place, name in enumerate(names, 1):
        id, suffix = id_of(name, taken), suffix_of(name)
        try:
            pages = _count_pages(listing, name, settings) if suffix in PAGED else 1
        except RowError as error:
            yield Record(place, {"id": id}, about(id, error))
            continue
        for page in range(1, pages + 1):
            ending = f"#{page}" if pages > 1 or suffix == ".pdf" else ""
            yield Record(place, {"id": id + ending, field: escaped(name) + ending, "file": id, "page": page})


def _count_pages(listing: Listing, name: str, settings: InputSettings) -> int:
    try:
        with remote_faults(str(settings.path)), listing.open(name, settings.fetch_images) as file:
            content = bounded_content(file)
    except OSError as error:
        if listing.is_lone_file:
            raise
        raise RowError(f"cannot be read: {error.strerror or error}") from None
    return count_pages(content)
