"""Gets a checkpoint that is a folder on the driver to workers that have no copy of it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray
from loguru import logger

from ...models.adapters.files import FILES, Adapter
from ...models.checkpoint import Checkpoint
from ...models.heads.eagle import HEAD_FILES, HeadFolder
from ...ops import SetupError

_PIECE_BYTES = 32 << 20
_SMALL_FILES = ("*.json", "*.jinja")


@dataclass
class Parcel:
    """Names a folder and its content. It holds the files only once some worker has asked for them."""

    path: str
    fingerprint: str
    pieces: dict[str, list[Any]] = field(default_factory=dict)  # each file's, in Ray's object store
    is_adapter: bool = False
    extras: list[str] = field(default_factory=list)  # files that the model itself may not need

    @classmethod
    def of(cls, path: str, extras: list[str]) -> "Parcel":
        return cls(path, _model_at(path).fingerprint, extras=extras)

    def is_here(self) -> bool:
        with suppress(SetupError):
            whole = all(Path(self.path, name).expanduser().is_file() for name in self.extras)
            return whole and is_folder(self.path) and self._open().fingerprint == self.fingerprint
        return False

    def pack(self) -> None:
        if self.pieces:
            return
        logger.info("Sending {} to the workers that have no copy at that path", self.path)
        source = self._open()
        for name in dict.fromkeys([*_files_of(source), *self.extras]):
            with (source.folder / name).open("rb") as stream:
                self.pieces[name] = [ray.put(piece) for piece in iter(partial(stream.read, _PIECE_BYTES), b"")]

    def unpack(self, folder: Path) -> str:
        folder.mkdir()
        for name, pieces in self.pieces.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("wb") as stream:
                stream.writelines(map(ray.get, pieces))
        return str(folder)

    def _open(self) -> Checkpoint | Adapter | HeadFolder:
        return Adapter.open(self.path) if self.is_adapter else _model_at(self.path)


def _model_at(path: str) -> Checkpoint | HeadFolder:
    return HeadFolder.at(path) or Checkpoint.open(path)


def _files_of(checkpoint: Checkpoint | Adapter | HeadFolder) -> list[str]:
    if not isinstance(checkpoint, Checkpoint):
        return list(FILES if isinstance(checkpoint, Adapter) else HEAD_FILES)
    small = [file for pattern in _SMALL_FILES for file in checkpoint.folder.glob(pattern)]
    return [file.name for file in small + checkpoint.weight_files()] + checkpoint.module_files


def is_folder(path: str) -> bool:
    """Otherwise it is a name on the hub, from which each node downloads for itself."""
    return Path(path).expanduser().is_dir()
