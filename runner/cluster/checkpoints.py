"""Gets a checkpoint that is a folder on the driver to workers that have no copy of it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray
from loguru import logger

from ...models.checkpoint import Checkpoint
from ...ops import SetupError

_PIECE_BYTES = 32 << 20
_SMALL_FILES = ("*.json", "*.jinja")


@dataclass
class Parcel:
    """Names a folder and its content. It holds the files only once some worker has asked for them."""

    path: str
    fingerprint: str
    pieces: dict[str, list[Any]] = field(default_factory=dict)  # each file's, in Ray's object store

    def is_here(self) -> bool:
        with suppress(SetupError):
            return is_folder(self.path) and Checkpoint.open(self.path).fingerprint == self.fingerprint
        return False

    def pack(self) -> None:
        if self.pieces:
            return
        logger.info("Sending {} to the workers that have no copy at that path", self.path)
        checkpoint = Checkpoint.open(self.path)
        small = [file for pattern in _SMALL_FILES for file in checkpoint.folder.glob(pattern)]
        for name in [file.name for file in small + checkpoint.weight_files()] + checkpoint.module_files:
            with (checkpoint.folder / name).open("rb") as stream:
                self.pieces[name] = [ray.put(piece) for piece in iter(partial(stream.read, _PIECE_BYTES), b"")]

    def unpack(self, folder: Path) -> str:
        folder.mkdir()
        for name, pieces in self.pieces.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("wb") as stream:
                stream.writelines(map(ray.get, pieces))
        return str(folder)


def is_folder(path: str) -> bool:
    """Otherwise it is a name on the hub, from which each node downloads for itself."""
    return Path(path).expanduser().is_dir()
