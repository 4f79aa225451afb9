"""The hash of a model's files, by which a stored job knows the model wherever it is moved."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ...ops import SetupError
from ...ops.host import usable_cores

_HASHED_BYTES = 4 << 20  # files are hashed in pieces of this size, on all cores


def fingerprint_of(name: str, files: Sequence[Path]) -> str:
    """A hash of these files' names and contents. `name` is their owner's, for errors."""
    digest = hashlib.sha256()
    try:
        with ThreadPoolExecutor(usable_cores()) as threads:
            for file in files:
                pieces = threads.map(partial(_hash_piece, file), range(0, file.stat().st_size, _HASHED_BYTES))
                digest.update(file.name.encode() + b"".join(pieces))
    except OSError as error:
        raise SetupError(f"{name} cannot be read: {error}. Check the files' permissions.") from error
    return digest.hexdigest()


def _hash_piece(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return hashlib.sha256(stream.read(_HASHED_BYTES)).digest()
