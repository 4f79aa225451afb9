"""The `origin` in job.json: what `paddlewheel-verify` needs beyond the settings to make the job's requests again.

It says where the model and the rows were, and how the rows were read. No job compares it, as those may move.
"""

import glob
import os
from pathlib import Path
from typing import Any

from ..readers.shards import STANDARD_INPUT
from ..readers.urls import is_remote
from ..settings.config import JobConfig
from ..settings.keys import Affects

Origin = dict[str, Any]


def origin_of(config: JobConfig, folder: Path) -> Origin:
    """`config` is the one that the input was read with.

    Rows that cannot be read again count as standard input's. So do a URL's, as any part of that may be a secret.
    """
    model, settings = config.model, config.input
    rows = config.values_affecting(Affects.ROWS) | {"input.ask": settings.ask, "input.gold": settings.gold}
    if (images := rows.pop("input.image_folder")) and model.sees_images and not is_remote(images):
        rows["input.image_folder"] = absolute(images)
    from_steps = settings.tables is not None
    if from_steps:
        rows |= {"input.path": STANDARD_INPUT, "input.sql": None}
    elif settings.path is not None and not _is_lasting(settings.path):
        rows["input.path"] = STANDARD_INPUT
    elif settings.path is not None:
        rows["input.path"] = path = absolute(settings.path)
        parent = Path(absolute(folder)).parent
        from_steps = Path(path).parent == parent and Path(path).is_dir() and (parent / "steps.json").exists()
    return {
        "model.path": _place(model.path),
        "model.tokenizer": model.tokenizer and _place(model.tokenizer),
        "model.adapter": model.adapter and _place(model.adapter),
        "model.adapters": {name: _place(path) for name, path in model.adapters.items()},
        **{key: value for key, value in rows.items() if value is not None},
        "from_steps": from_steps,
        **({"images": True} if model.sees_images else {}),
    }


def absolute(path: str | Path) -> str:
    """Links are kept, since a file's name tells its format."""
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def located(path: str, origin: Origin, folder: Path) -> str | None:
    """Where a recorded path is now: it has moved along with the job's folder, or stayed. None if it is in neither."""
    along = absolute(Path(folder, os.path.relpath(path, origin["folder"])))
    return next((it for it in (along, path) if Path(it).exists() or any(glob.iglob(it, recursive=True))), None)  # noqa: PTH207


def _place(name: str) -> str:
    """A folder's or a file's absolute path, or a hub name as it is."""
    return absolute(name) if Path(name).expanduser().exists() else name


def _is_lasting(path: str) -> bool:
    is_stream = path == STANDARD_INPUT or path.startswith("/dev/")
    return not (is_stream or is_remote(path) or Path(path).expanduser().is_fifo())
