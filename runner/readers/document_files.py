"""Tells whether `input.path` stands for documents or pictures, and not for files of rows, and finds them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import filetype
from loguru import logger

from ...ops import SetupError
from ..quoting import listed
from ..settings.input import InputSettings
from .file_names import WILDCARD, format_of, is_visible, natural, suffix_of
from .partitions import is_partition
from .shards import STANDARD_INPUT, data_files
from .urls import file_part, file_system, is_remote, masked, open_file, remote_faults

IMAGE_FIELD = "image"  # of a picture's row
PAGED = (".pdf", ".tif", ".tiff")
# These hold text that cannot be read as such. Each fails its row, so that the results show what they lack.
UNREADABLE = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".ppt", ".pptx", ".odp", ".pages")

_DOCUMENTS = (".md", ".markdown", ".mdx", ".html", ".htm", ".xhtml", *UNREADABLE)  # these tell the format
_PROSE = (*_DOCUMENTS, ".txt", ".rst")  # and these are then read
# The last two cannot be decoded. They are listed so that each fails its row.
_PICTURES = (*PAGED, ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".avif", ".jp2", ".heic", ".heif")
_PLAYED = {f".{kind.extension}" for kind in filetype.types if re.match("audio/|video/", kind.mime)}
_MEDIA = {".svg", ".jpeg", ".tiff", *_PLAYED} | {
    f".{kind.extension}" for kind in filetype.types if re.match("image/|application/font", kind.mime)
}
_NOTE = re.compile(r"(readme|licen[cs]e)(\..*)?", re.I)
_SYSTEM = re.compile(r"thumbs\.db|desktop\.ini|icon\r|.*~", re.I)  # the last is an editor's backup
_MARKS_OF_OUTPUT = ("job.log", ".paddlewheel-files.json")
_SUMMARIES = {"job.json", "steps.json", "sweep.csv"}  # the page beside one of these is a report

# Why a file is passed over, as the log says it.
_HIDDEN, _OUTPUT, _LOCKED = "hidden, or the system's", "a job's output", "not to be read"
_LINKED = "a link to a folder is followed only if it is input.path itself"


class Listing:
    """The files under a folder that a pattern matches, by their paths in it. A lone file is a pattern too."""

    def __init__(self, path: str) -> None:
        import fsspec

        self.is_local = not is_remote(path)
        local = Path(path).expanduser().absolute() if self.is_local else None
        self._files, place = (fsspec.filesystem("file"), str(local)) if local else file_system(path)
        self.passed_over: dict[str, list[str]] = defaultdict(list)  # by the reason
        self.is_whole = self.is_lone_file = False
        if WILDCARD.search(file_part(path)) and not self._files.exists(place):
            # The folders that exist are no part of the pattern, whatever their names hold.
            fixed = next(filter(Path.is_dir, local.parents)) if local else WILDCARD.split(place)[0].rpartition("/")[0]
            self._root = str(fixed).rstrip("/")
            self._pattern = place[len(self._root) + 1 :]
        elif path.endswith("/") if "http" in self._files.protocol else self._files.isdir(place):
            self._root, self._pattern, self.is_whole = place.rstrip("/"), "**", True
        else:
            self._root, self._pattern, self.is_lone_file = "", place, True
        self._lone_name = PurePosixPath(file_part(path)).name

    def names(self, depth: float = float("inf")) -> list[str]:
        """The files down to that many levels, in the order in which people number them."""
        from fsspec.utils import glob_translate

        if self.is_lone_file:
            return [self._lone_name]
        self.passed_over.clear()
        depth = depth if "**" in self._pattern else self._pattern.count("/") + 1
        return sorted(self._walk("", depth, re.compile(glob_translate(self._pattern))), key=natural)

    @property
    def folder(self) -> str:
        """The one in which the names start, as a path or a URL."""
        root = self._root
        if self.is_lone_file:  # a URL's query may hold slashes
            root = (self._pattern if self.is_local else self._pattern.partition("?")[0]).rpartition("/")[0]
        return (root or "/") if self.is_local else str(self._files.unstrip_protocol(root))

    def path_of(self, name: str) -> str:
        return self._pattern if self.is_lone_file else f"{self._root}/{name}"

    def open(self, name: str, follows_links: bool = False) -> IO[bytes]:
        """Raises OSError, also for a link that leads outside: a folder from elsewhere must not bring in other files."""
        if not self.is_local:
            return open_file(self._files, self.path_of(name))
        file = Path(self.path_of(name))
        if self.is_lone_file:
            return file.open("rb")
        is_checked = file.is_symlink() and not follows_links
        if is_checked and not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(f"{self._root}/")):
            raise OSError("it is a link that leads outside the folder, so put a copy in its place")
        if not file.is_file():
            raise OSError("it is a link to nothing" if file.is_symlink() else "it is no regular file")
        return file.open("rb")

    def _walk(self, prefix: str, depth: float, pattern: re.Pattern[str]) -> Iterator[str]:
        try:
            entries = self._entries(prefix)
        except PermissionError:
            self.passed_over[_LOCKED].append(prefix or ".")
            return
        if prefix and any(mark in entries for mark in _MARKS_OF_OUTPUT):
            self.passed_over[_OUTPUT].append(prefix)
            return
        for entry, is_folder in entries.items():
            name = prefix + entry
            if not (depth > 1 if is_folder else pattern.match(name)):
                continue
            if not is_visible(entry) or _SYSTEM.fullmatch(entry):
                self.passed_over[_HIDDEN].append(name)
            elif not is_folder:
                yield name
            elif self.is_local and Path(f"{self._root}/{name}").is_symlink():
                self.passed_over[_LINKED].append(name)
            else:
                yield from self._walk(f"{name}/", depth - 1, pattern)

    def _entries(self, prefix: str) -> dict[str, bool]:
        """The names in a folder, each with whether it is a folder."""
        if self.is_local:  # fsspec leaves out a link whose target is missing
            with os.scandir(f"{self._root}/{prefix}") as entries:
                return {entry.name: os.path.isdir(entry) for entry in entries}  # noqa: PTH112  (it never raises)
        listing = self._files.ls(f"{self._root}/{prefix}", detail=True)
        return {it["name"].rstrip("/").rpartition("/")[2]: it["type"] == "directory" for it in listing}


class Survey(NamedTuple):
    listing: Listing | None  # None if the input is files of rows
    names: list[str]  # the listing's files, or else those that are named like documents
    are_pictures: bool = False


def with_default_column(settings: InputSettings) -> InputSettings:
    """A picture is its row's image. Where nothing else makes the prompt, a document's text is its prompt."""
    kind = settings.format
    if kind == "auto" and (survey := _survey(settings)).listing is not None:
        kind = "images" if survey.are_pictures else "files"
    if kind == "images":
        return replace(settings, format=kind, image=settings.image or IMAGE_FIELD)
    lacks_prompt = kind == "files" and settings.path is not None and not (settings.prompt_columns or settings.sql)
    return replace(settings, column="text") if lacks_prompt else settings


def folder_of(settings: InputSettings) -> str:
    """Where the paths of the rows' images start. For rows from a stream, that is the working directory."""
    if (path := settings.path) is None or settings.image_folder is not None:
        return settings.image_folder or "."
    if path == STANDARD_INPUT or path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return "."
    with remote_faults(path):
        return Listing(path).folder


def document_paths(settings: InputSettings) -> list[str] | None:
    """Where the documents are, or None if the input is files of rows."""
    listing, names, _ = _survey(settings)
    return None if listing is None else list(map(listing.path_of, names))


def find_documents(settings: InputSettings) -> Survey:
    """The documents or pictures, if the input is such. Either way, the log names what is passed over."""
    listing, names, are_pictures = _survey(settings)
    if listing is None:
        if names and Listing(str(settings.path)).is_lone_file:
            logger.warning("{} is read as rows. To make it one row, set input.format=files.", settings.file_name)
        elif names:
            kind = "images" if all(suffix_of(name) in _PICTURES for name in names) else "files"
            cure = f"To make a row of each file instead, set input.format={kind}."
            logger.warning("{} has files of rows, so {} passed over. {}", settings.file_name, _some(names), cure)
        return Survey(None, [])
    if locked := listing.passed_over.get(_LOCKED):
        raise SetupError(f"input.path takes in {listed(locked)}, which you may not read. Change the permissions.")
    if are_pictures:
        others = set() if listing.is_lone_file else {name for name in names if suffix_of(name) not in _PICTURES}
        reason = "neither images nor PDFs by their names"
    elif settings.format == "files":
        others, reason = {name for name in names if suffix_of(name) in _MEDIA}, "pictures, sounds, films or fonts"
    else:
        others, reason = {it for it in names if suffix_of(it) not in _PROSE}, "not documents by their names"
        reason += ". input.format=files reads any text file, and input.format=images the pictures and PDFs"
    for why, passed in (listing.passed_over | ({reason: list(others)} if others else {})).items():
        level = "INFO" if why in (_HIDDEN, _OUTPUT) else "WARNING"
        logger.log(level, "In {}, {} passed over: {}.", settings.file_name, _some(passed), why)
    if len(others) == len(names):
        wanted = "image or PDF" if are_pictures else "file with text"
        raise SetupError(f"input.path is {masked(str(settings.path))}, where no {wanted} is found.")
    return Survey(listing, [name for name in names if name not in others], are_pictures)


def _survey(settings: InputSettings) -> Survey:
    path, kind = settings.path, settings.format
    if path == STANDARD_INPUT and kind in ("files", "images"):
        raise SetupError(
            f"input.format is {kind}, but standard input has no name to be an id. Give a file or a folder."
        )
    if path is None or path == STANDARD_INPUT or kind not in ("auto", "files", "images"):
        return Survey(None, [])
    if kind == "auto" and format_of(path):
        return Survey(None, [])
    with remote_faults(path):
        listing = Listing(path)
        if kind != "auto":
            return Survey(listing, listing.names(), are_pictures=kind == "images")
        names = listing.names(depth=1) if listing.is_whole else []
        if not any(map(_is_table, names)):  # or its inner folders, which may be vast, do not matter
            names = listing.names()
    if names and all(suffix_of(name) in _PLAYED for name in names):
        raise SetupError(f"input.path is {masked(path)}, which is video or audio. Only text and still images are read.")
    named_so = [name for name in names if suffix_of(name) in _DOCUMENTS]
    if listing.is_lone_file:  # a list of prompts is often kept as Markdown, but nobody cuts one into chunks
        if suffix_of(names[0]) in _PICTURES:
            return Survey(listing, names, are_pictures=True)
        is_document = named_so and (settings.chunk_tokens or suffix_of(names[0]) in UNREADABLE)
        return Survey(listing if is_document else None, named_so)
    documents = [name for name in named_so if not _NOTE.fullmatch(PurePosixPath(name).name)]
    shards = data_files([it for it in names if not listing.is_whole or all(map(is_partition, it.split("/")[:-1]))])
    if any(map(_is_table, shards)):
        return Survey(None, documents if _SUMMARIES.isdisjoint(names) else [])
    if _are_pictures(shards, documents, names):
        return Survey(listing, names, are_pictures=True)
    if (documents and not _may_be_rows(shards, documents, names, settings)) or (named_so and named_so == names):
        return Survey(listing, names)
    return Survey(None, documents)


def _are_pictures(shards: list[str], documents: list[str], names: list[str]) -> bool:
    """Whether the images and PDFs are what the folder is about. Beside other documents or rows, they illustrate."""
    pictures = {name for name in names if suffix_of(name) in _PICTURES}
    if not pictures or not pictures.issuperset(documents) or (shards and pictures.isdisjoint(shards)):
        return False
    captions = {f"{name.rpartition('.')[0]}.txt" for name in pictures.difference(documents)}
    texts = (name for name in {*names} - pictures - captions if not _NOTE.fullmatch(PurePosixPath(name).name))
    return not (documents and any(suffix_of(name) in _PROSE for name in texts))  # beside text, a PDF is a document


def _may_be_rows(shards: list[str], documents: list[str], names: list[str], settings: InputSettings) -> bool:
    """Whether the documents may be mere notes beside files of rows.

    `shards` are the files that would then be read, none of which is a table. `names` are all the files.
    """
    if not set(documents).isdisjoint(shards):  # only `.md` files pass for notes, and a page or a PDF does not
        return False
    if any(map(format_of, shards)):  # text, with a prompt on each line
        return settings.chunk_tokens is None
    unnamed = [name for name in shards if suffix_of(name) not in _MEDIA]  # part-00000, but also Makefile
    return len(unnamed) + sum(map(_is_table, names)) >= len(documents)


def _is_table(name: str) -> bool:
    return format_of(name) not in (None, "text")


def _some(names: list[str]) -> str:
    """For a message: the first few names, and "is" or "are"."""
    first = listed(sorted(names, key=natural)[:5])
    return f"{first} is" if len(names) == 1 else f"{first}{f' and {len(names) - 5:,} more' * (len(names) > 5)} are"
