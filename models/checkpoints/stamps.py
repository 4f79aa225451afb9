"""Tells, without reading them, whether files have been written since a model or an adapter was opened.

Files are hashed at one time and loaded at another, perhaps while a trainer saves over them. If their stamps are the
same before the first and after the second, the hash is that of the bytes that were loaded.
"""

from collections.abc import Hashable, Iterable
from pathlib import Path

from ...ops import SetupError


class Stamps:
    """Files' sizes and times. `folder` is not resolved, so a link that is pointed elsewhere counts as a change."""

    def __init__(self, owner: str, folder: Path) -> None:
        self._owner, self._folder = owner, folder.absolute()
        self._seen: dict[str, tuple[int, ...] | None] = {}

    def watch(self, names: Iterable[str]) -> None:
        """Note these files' stamps, before they are read. A file that is absent must stay absent."""
        self._seen = {name: self._stamp(name) for name in names} | self._seen

    @property
    def seen(self) -> Hashable:
        """The noted stamps, as a key for what was read from those files."""
        return tuple(self._seen.items())

    def check(self) -> None:
        if changed := [name for name, stamp in self._seen.items() if self._stamp(name) != stamp]:
            raise SetupError(
                f"{self._owner} changed while it was in use: {changed[0]} was saved again or removed. "
                "Run again when nothing writes to its folder, or name a copy."
            )

    def _stamp(self, name: str) -> tuple[int, ...] | None:
        """ctime moves even where a copy keeps mtime. The inode's number is no use, as some mounts make it up."""
        try:
            status = (self._folder / name).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
