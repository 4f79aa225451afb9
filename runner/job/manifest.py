"""`job.json`: what decides the answers, so that a folder never mixes the results of two jobs."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
from loguru import logger

from ...models.checkpoint import Checkpoint
from ...ops import ARITHMETIC, SetupError
from ..input.digests import DIGEST_BYTES
from ..input.nested import ABSENT, field_at
from ..input.reading import waits_for_thinking
from ..input.records import shown
from ..input.rows import Rows
from ..input.settings import SHAPING_KEYS, InputSettings
from ..output.folder import Folder, replacing, write_json
from ..output.journal import json_line
from ..text.thinking import thinking_of
from ..text.tokenizer import Tokenizer
from .config import JobConfig
from .keys import ADDED_KEYS
from .outcome import Invocation

FORMAT_VERSION = 2  # 1 had no check values, and its digests followed the order of each row's keys
# Where `input.system` has names in braces: whether any row has one. Jobs that leave all braces as text lack the key.
_FILLS_SYSTEM = "input.system_fields"
# Results can be reused across these alone. Any other setting, known or not, is taken to change every answer.
_HARMLESS_TO_REUSE = ("sampling.n", "sampling.max_tokens", _FILLS_SYSTEM)
_CURE = "Put that back to go on, choose another output.dir, or start again with output.overwrite=true."


@dataclass
class Manifest:
    model: str  # its name, for people: a checkpoint that has moved is still the same one
    started: str  # the date that chat templates print
    settings: dict[str, Any]
    rows: int
    rows_sha256: str
    backends: list[str] = field(default_factory=list)
    arithmetic: list[int] = field(default_factory=list)  # each version that has written results, like `backends`
    keys_as_spelled: bool = False  # it began in format 1, with JSON keys that only their case kept from being fields
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, config: JobConfig, checkpoint: Checkpoint, rows: Rows) -> "Manifest":
        precision = config.model.precision(checkpoint)
        biases = dict(sorted(config.sampling.biases.items()))
        sampling = asdict(config.sampling) | {"json_schema": config.sampling.schema_text, "logit_bias": biases}
        settings = {
            "model.revision": checkpoint.fingerprint,
            "model.dtype": precision.dtype,
            "model.quantization": precision.quantization,
            "model.max_length": config.model.context_length(checkpoint),
            **config.model.open_adapters(checkpoint).pinned,
            "cache.dtype": config.cache.dtype,
            **{f"sampling.{key}": value for key, value in sampling.items()},
            "logging.entropy": config.logging.entropy,
            "logging.entropy_of": config.logging.entropy_of if config.logging.entropy else None,
            **{f"input.{key}": getattr(config.input, key) for key in SHAPING_KEYS},
            "output.parse": _parse_changes_answers(config, checkpoint, rows),
        }
        if config.input.system_fields or config.input.system_escapes:
            settings[_FILLS_SYSTEM] = fills_system(rows, config.input)
        settings = json.loads(json_line(settings))  # as they will be read back
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        return cls(checkpoint.name, started, settings, len(rows), hashlib.sha256(rows.digests).hexdigest())

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        cure = "Choose another output.dir, or replace the files with output.overwrite=true."
        try:
            stored = json.loads(folder.manifest.read_bytes())
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise SetupError(
                    f"{folder.manifest} has format version {version}, and this paddlewheel reads {FORMAT_VERSION}.\n"
                    f"Upgrade paddlewheel to go on. Otherwise: {cure}"
                )
            if version == 1:
                stored |= {"arithmetic": [1], "keys_as_spelled": True}
            manifest = cls(**stored | {"settings": dict(stored["settings"]), "rows": int(stored["rows"])})
            datetime.fromisoformat(manifest.started)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            cause = "holds files that a job would replace, and its job.json is missing or damaged"
            raise SetupError(f"{folder.path} {cause}.\n{cure}") from None
        return manifest

    @classmethod
    def reads_keys_as_spelled(cls, folder: Folder) -> bool:
        with suppress(SetupError):  # it is reported once the folder is locked
            return folder.has_results and cls.read(folder).keys_as_spelled
        return False

    @classmethod
    def has_plain_system(cls, folder: Folder, system: str | None) -> bool:
        """Whether the folder's job has this system text, and has taken its braces for text."""
        with suppress(SetupError):
            stored = cls.read(folder).settings
            return stored.get("input.system") == system and _FILLS_SYSTEM not in stored
        return False

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.started)

    def take_over(
        self, earlier: "Manifest", folder: Folder, rows: Rows, reuse_command: str = Invocation.reuse_command
    ) -> None:
        """Go on from an earlier run, or refuse with what differs."""
        if differences := self.differences(earlier, folder, rows):
            listing = "".join(f"  {difference}\n" for difference in differences)
            reuse = f"To keep the results that are still right, and compute only the rest, run:\n  {reuse_command}"
            if self.obstacles_to_reuse(earlier):
                reuse = "With such a change, output.reuse could keep none of them."
            raise SetupError(f"{folder.path} holds the results of another job:\n{listing}{_CURE}\n{reuse}")
        self.started, self.backends, self.arithmetic = earlier.started, earlier.backends, earlier.arithmetic

    def differences(self, earlier: "Manifest", folder: Folder, rows: Rows) -> list[str]:
        """What keeps this job from being that one, with more rows at most."""
        added = {key: value for key, value in ADDED_KEYS.items() if key in self.settings}
        changed = [key for key, then in (added | earlier.settings).items() if self._setting(key, then) != then]
        differences = [self._change(key, earlier) for key in changed if key != _FILLS_SYSTEM]
        digests = rows.digests if earlier.format_version > 1 else rows.literal_digests()
        if hashlib.sha256(digests[: earlier.rows * DIGEST_BYTES]).hexdigest() != earlier.rows_sha256:
            differences.append(_changed_rows(earlier.rows, folder, rows, digests))
        return differences

    def obstacles_to_reuse(self, earlier: "Manifest") -> list[str]:
        """Settings are compared as text, since a template tells true from 1, and shows the order of keys."""
        keys = (key for key in earlier.settings | self.settings if key not in _HARMLESS_TO_REUSE)
        obstacles = [
            self._change(key, earlier)
            for key in keys
            if json_line(self._setting(key, "absent")) != json_line(earlier._setting(key, "absent"))
        ]
        if not obstacles and {self.settings.get(_FILLS_SYSTEM), earlier.settings.get(_FILLS_SYSTEM)} == {True, None}:
            return ["one job fills the braces of input.system, and the other began when they were text"]
        return obstacles

    def _setting(self, key: str, otherwise: Any) -> Any:
        return self.settings.get(key, ADDED_KEYS.get(key, otherwise))

    def _change(self, key: str, earlier: "Manifest") -> str:
        then, now = earlier._setting(key, "absent"), self._setting(key, "absent")
        if key == "model.revision":
            return f"the model was {earlier.model} ({then}), and is now {self.model} ({now})"
        return f"{key} was {shown(then)}, and is now {shown(now)}"

    def note_backend(self, name: str, exact: bool) -> None:
        if self.backends and self.backends[-1] != name:
            logger.warning(
                "This job ran on {} and goes on with {}: new results may differ from an unbroken run's.",
                self.backends[-1],
                name,
            )
        elif self.backends and not exact:
            logger.warning("The {} backend is not exact: new results may differ from an unbroken run's.", name)
        if self.backends[-1:] != [name]:
            self.backends.append(name)
        if self.arithmetic[-1:] != [ARITHMETIC]:
            self.arithmetic.append(ARITHMETIC)
            if len(self.arithmetic) > 1:
                logger.warning(
                    "This job was begun by a paddlewheel whose kernels rounded differently (arithmetic {}, now {}), so"
                    " its results will mix the bits of both. For one arithmetic, use output.overwrite=true.",
                    *self.arithmetic[-2:],
                )

    @property
    def mixed_bits(self) -> bool:
        """Whether the results come from more than one backend, or version of the arithmetic."""
        return len(self.backends) > 1 or len(self.arithmetic) > 1

    def write(self, folder: Folder, rows: Rows) -> None:
        with replacing(folder.digests) as file:
            file.write(rows.digests)
        write_json(folder.manifest, {"format_version": self.format_version} | asdict(self))


def fills_system(rows: Rows, settings: InputSettings) -> bool:
    names = settings.system_fields + settings.system_escapes
    return bool(names) and any(field_at(row.fields, name) is not ABSENT for row in rows for name in names)


def _parse_changes_answers(config: JobConfig, checkpoint: Checkpoint, rows: Rows) -> bool:
    """Elsewhere it only says what is made of the answers, and may change at any time. A cap is a setting of its own."""
    if not config.parses or config.sampling.reasoning_tokens is not None:
        return False
    thinks = thinking_of(checkpoint, Tokenizer(checkpoint)) is not None
    return thinks and waits_for_thinking(rows, config.sampling, config.input)


def _changed_rows(count: int, folder: Folder, rows: Rows, digests: bytearray) -> str:
    """`job.json` tells that rows changed. The digests beside it tell which."""
    stored = folder.digests.read_bytes() if folder.digests.exists() else b""
    common = min(count, len(rows), len(stored) // DIGEST_BYTES)
    changed = np.flatnonzero(np.frombuffer(stored, np.uint64, common) != np.frombuffer(digests, np.uint64, common))
    facts = [f"the input had {count:,} rows, and now has {len(rows):,}"] if len(rows) < count else []
    if len(changed):
        first = rows[int(changed[0])]
        others = f", and so have {len(changed) - 1:,} more" if len(changed) > 1 else ""
        facts.append(f"the row on line {first.line} (id {shown(first.id)}) has changed{others}")
    return f"{'; '.join(facts) or 'the rows have changed'} (rows may only be appended)"
