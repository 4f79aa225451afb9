"""Gets a checkpoint that is a folder or a GGUF file on the driver to workers that have no copy of it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import ray
from loguru import logger

from ...models.adapters.adapter import Adapter
from ...models.checkpoints.checkpoint import Checkpoint, open_source
from ...models.checkpoints.fingerprint import fingerprint_of
from ...models.checkpoints.other_tokenizer import OtherTokenizer
from ...models.checkpoints.stamps import Stamps
from ...models.draft_heads.eagle import HEAD_FILES, HeadFolder
from ...ops import SetupError
from ..speculation.settings import WITH_MODELS
from .launch import Launch

_PIECE_BYTES = 32 << 20

_Opened: TypeAlias = Checkpoint | Adapter | OtherTokenizer | HeadFolder


@dataclass
class FolderTransfer:
    """A folder on the driver, and the hash of its content. It holds the files only once a worker has asked for them."""

    path: str
    fingerprint: str
    pieces: dict[str, list[Any]] = field(default_factory=dict)  # each file's, in Ray's object store
    kind: Literal["model", "adapter", "tokenizer"] = "model"
    extras: list[str] = field(default_factory=list)  # files that the model itself may not need
    sees_images: bool = False  # the vision tower's files count too
    file: str = ""  # the one in the folder that `path` names, as for GGUF
    stamps: Stamps | None = None  # on a worker that has the folder: of its files, from before they were hashed

    @classmethod
    def of(cls, path: str, extras: list[str], sees_images: bool = False) -> "FolderTransfer":
        file = Path(path).name if Path(path).expanduser().is_file() else ""
        return cls(path, _model_at(path, sees_images).fingerprint, extras=extras, sees_images=sees_images, file=file)

    def is_here(self) -> bool:
        """Whether this machine has the same content at the same path."""
        with suppress(SetupError):
            opened = self._open() if is_local(self.path) else None
            whole = opened and all((opened.folder / name).is_file() for name in self.extras)
            if opened and whole and _fingerprint(opened) == self.fingerprint:
                self.stamps = opened.stamps
                return True
        return False

    def check_unchanged(self) -> None:
        """For a worker that has loaded: refuse if the files that `is_here` found have been written since."""
        if self.stamps:
            self.stamps.check()

    def pack(self) -> None:
        """Put the files in Ray's object store. A restarted worker may ask late, so the folder is hashed again first."""
        if self.pieces:
            return
        logger.info("Sending {} to the workers that have no copy at that path", self.path)
        if not is_local(self.path) or _fingerprint(opened := self._open()) != self.fingerprint:
            raise SetupError(
                f"{self.path} changed while the job ran, so a worker cannot load what the job began with. "
                "Finished rows are kept. Put the files back to go on, or start again with output.overwrite=true."
            )
        for name in dict.fromkeys([*_files_of(opened), *self.extras]):
            with (opened.folder / name).open("rb") as stream:
                self.pieces[name] = [ray.put(piece) for piece in iter(partial(stream.read, _PIECE_BYTES), b"")]
        if opened.stamps:
            opened.stamps.check()

    def unpack(self, folder: Path) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        for name, pieces in self.pieces.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with (folder / name).open("wb") as stream:
                stream.writelines(map(ray.get, pieces))
        return str(folder / self.file)

    def _open(self) -> _Opened:
        if self.kind == "model":
            return _model_at(self.path, self.sees_images)
        return Adapter.open(self.path) if self.kind == "adapter" else OtherTokenizer(self.path)


def pin_checkpoints(launch: Launch) -> tuple[Launch, list[FolderTransfer]]:
    """Make every worker load the very checkpoints that the driver sees: a hub model's commit, or a folder's bytes."""
    model, speculation, checkpoint = launch.model, launch.speculation, launch.model.open()
    transfers = []
    if is_local(model.path):
        transfers.append(FolderTransfer.of(model.path, speculation.mtp_files(checkpoint), model.sees_images))
    else:
        model = replace(model, revision=checkpoint.source.commit)
    drafts = dict.fromkeys(speculation.models or ()) if speculation.method in WITH_MODELS else ()
    transfers += [FolderTransfer.of(path, []) for path in drafts if path != model.path and is_local(path)]
    adapters = model.open_adapters(checkpoint).by_number.values()  # those from the hub travel as folders too
    transfers += [FolderTransfer(str(adapter.folder), _fingerprint(adapter), kind="adapter") for adapter in adapters]
    model = model.with_adapters_at({adapter.name: str(adapter.folder) for adapter in adapters})
    if tokenizer := checkpoint.other_tokenizer:  # likewise. It is first, so a whole model at its path replaces its copy
        transfers.insert(0, FolderTransfer(str(tokenizer.folder), tokenizer.fingerprint, kind="tokenizer"))
        model = replace(model, tokenizer=str(tokenizer.folder))
    return replace(launch, model=model), transfers


def with_copies(launch: Launch, copies: dict[str, str]) -> Launch:
    """The launch, with the path of a worker's copy in place of each of the driver's paths in `copies`."""
    model, drafts = launch.model.with_adapters_at(copies), launch.speculation.models
    speculation = replace(launch.speculation, models=drafts and [copies.get(path, path) for path in drafts])
    tokenizer = model.tokenizer and copies.get(model.tokenizer, model.tokenizer)
    model = replace(model, path=copies.get(model.path, model.path), tokenizer=tokenizer)
    return replace(launch, model=model, speculation=speculation)


def _model_at(path: str, sees_images: bool) -> Checkpoint | HeadFolder:
    if head := HeadFolder.at(path):
        return head
    checkpoint = Checkpoint(open_source(path), needs_tokenizer=False)  # model.tokenizer may stand in for its own
    return checkpoint.with_vision() if sees_images else checkpoint


def _files_of(checkpoint: _Opened) -> list[str]:
    if not isinstance(checkpoint, Checkpoint):
        return list(HEAD_FILES) if isinstance(checkpoint, HeadFolder) else checkpoint.files
    weights = [str(file.relative_to(checkpoint.folder)) for file in checkpoint.weight_files()]
    return checkpoint.source.small_files() + weights


def _fingerprint(opened: _Opened) -> str:
    """A hash of all that a worker reads. An adapter's own fingerprint leaves out its tokenizer, so that is added."""
    if isinstance(opened, Adapter) and len(opened.files) > 2:
        return fingerprint_of(opened.name, [opened.folder / name for name in opened.files])
    return opened.fingerprint


def is_local(path: str) -> bool:
    """Whether the path is a folder or a file, and not a name on the hub, from which each node downloads for itself."""
    return Path(path).expanduser().exists()
