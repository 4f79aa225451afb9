"""Input behind a URL: the file system that reads it, and what a fault there says."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...ops import SetupError
from ..redaction import redacted

_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+]+://")
_WEB = re.compile(r"(?:\w+::)*https?://[^/?#]*([^?#]*)")
_SILENCE_SECONDS = 300


def is_remote(path: str) -> bool:
    return bool(_URL.match(path)) and not os.path.exists(path)  # noqa: PTH110  (a long URL would make Path raise)


def masked(path: str) -> str:
    """The path as a message may show it."""
    return redacted(path) if is_remote(path) else path


def file_part(path: str) -> str:
    """What may hold a pattern or a suffix: of an HTTP address, neither the host nor the query."""
    return web[1] if (web := _WEB.match(path)) else path


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system, and the URL's place in it."""
    import fsspec

    if not url.startswith(("http://", "https://")):
        return fsspec.url_to_fs(url)
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS)  # no limit on the whole download
    # A signature covers the escapes as they are, so a URL that has any is not escaped again.
    return fsspec.filesystem("http", encoded="%" in url, client_kwargs={"timeout": timeout}), url


def open_file(files: Any, place: str) -> IO[bytes]:
    """Open a file to read. Over HTTP it is one download, as many servers cannot send a part of it."""
    from .unpacking import OneWayStream  # late, as `--help` imports this module

    if "http" in files.protocol:
        download = files.open(place, "rb", block_size=0)  # it claims that it can seek, and its reads may come short
        return io.BufferedReader(OneWayStream(download.read, download.close))
    return files.open(place, "rb")


@contextmanager
def remote_faults(path: str) -> Iterator[None]:
    """Turn any error in reading a URL into a SetupError, since the file systems' errors have no common base."""
    try:
        yield
    except Exception as error:
        if not is_remote(path):
            raise
        if isinstance(error, SetupError):
            raise SetupError(redacted(str(error))) from None
        raise SetupError(
            f"input.path is {redacted(path)}, which cannot be read: {redacted(cause_of(error))}\n"
            "Check the address, the network and your login, or download the files."
        ) from None


def cause_of(error: BaseException) -> str:
    """Why a request failed. fsspec itself calls every such failure a missing file."""
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(status := getattr(error, "status", None), int):
        return f"the server answers {status} {getattr(error, 'message', '')}".rstrip() + "."
    return f"{type(error).__name__}: {error}"
