"""The hash of a model's files, by which a stored job knows the model wherever it is moved."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ...ops import SetupError
from ...ops.host import usable_cores

_HASHED_BYTES = 4 << 20  # files are hashed in pieces of this size, on all cores
_COMMIT_LENGTH = 40


def fingerprint_of(name: str, files: Sequence[Path], with_names: bool = True) -> str:
    """A hash of these files' contents, and by default their names. `name` is their owner's, for errors."""
    digest = hashlib.sha256()
    try:
        with ThreadPoolExecutor(usable_cores()) as threads:
            for file in files:
                pieces = threads.map(partial(_hash_piece, file), range(0, file.stat().st_size, _HASHED_BYTES))
                digest.update(file.name.encode() * with_names + b"".join(pieces))
    except OSError as error:
        raise SetupError(f"{name} cannot be read: {error}. Check the files' permissions.") from error
    return digest.hexdigest()


def commit_of(fingerprint: str) -> str | None:
    """The hub's commit that a fingerprint names, or None if it is a hash of files. A GGUF file's name may follow it."""
    commit = fingerprint.partition(":")[0]
    return commit if len(commit) == _COMMIT_LENGTH else None


def _hash_piece(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return hashlib.sha256(stream.read(_HASHED_BYTES)).digest()
