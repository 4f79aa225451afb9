"""The resolvers that name a job's folder in conf/config.yaml."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ...ops import SetupError
from ..input.templates import read_template
from ..job.keys import ADDED_KEYS, FIRST_DEFAULTS

# Jobs of a sweep that differ only in these share a folder.
_COSMETIC = re.compile(r"output\..*|input\.gold|logging\.(level|progress)|dry_run")


def _job_folder(given: object) -> str:
    """With microseconds, so that two runs that start in one second do not share it."""
    if given is None:
        return f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
    return str(Path(str(given)).expanduser())


def _settings_hash(*, _root_: DictConfig) -> str:
    """Not the job's number, so that a grid can be widened and keep its finished jobs."""
    sections: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key != "hydra"])
    )
    values = {key: value for key, value in _leaves(sections) if not _COSMETIC.fullmatch(key)}
    if values.get("input.template_file") is not None and values.get("input.template") is None:
        with suppress(SetupError):  # it is the job's to report
            values |= {"input.template": read_template(str(_root_.input.template_file)), "input.template_file": None}
    # A null that was typed is another job than a 32 beside it in the same sweep.
    typed: Any = OmegaConf.to_container(_root_.hydra.overrides.task)
    typed = {override.partition("=")[0].lstrip("+") for override in typed}
    values |= {key: first for key, first in FIRST_DEFAULTS.items() if values.get(key, 0) is None and key not in typed}
    settings = sorted(f"{key}={value!r}" for key, value in values.items() if (key, value) not in ADDED_KEYS.items())
    return hashlib.sha256(ascii(settings).encode()).hexdigest()[:8]


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and not prefix:
            yield from _leaves(value, f"{key}.")
        else:
            yield f"{prefix}{key}", value


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("job_folder", _job_folder, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("settings_hash", _settings_hash, replace=True)
