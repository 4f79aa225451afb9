"""`job.json`: what decides the answers, so that a folder never mixes the results of two jobs."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import ARITHMETIC, SetupError
from ..prompts.generation import waits_for_thinking
from ..prompts.row_spec import RowParser
from ..quoting import shown
from ..readers.records import serialized
from ..readers.rows import DIGEST_BYTES, Rows, digest
from ..settings.config import KEYS, JobConfig
from ..settings.keys import UNSET, Affects
from ..text.thinking import thinking_of
from ..text.tokenizer import Tokenizer
from .folder import CHOICE_FLOOR, Folder, json_file
from .journal import json_line
from .request_digest import prompt_code

FORMAT_VERSION = 3  # migrations.py tells how the earlier ones differ

_CURE = "Put that back to go on, choose another output.dir, or start again with output.overwrite=true."


@dataclass
class Manifest:
    """The content of job.json. Two jobs with equal settings, rows and backends give the same results."""

    model: str  # its name, for people: a checkpoint that has moved is still the same one
    started: str  # the date that chat templates print
    settings: dict[str, Any]  # the keys that affect answers, by dotted name
    rows: int
    rows_sha256: str  # of the rows' digests
    backends: list[str] = field(default_factory=list)  # each that has written results, in order
    arithmetic: list[int] = field(default_factory=list)  # likewise, each version of the kernels' arithmetic
    prompt_code: str = field(default_factory=prompt_code)  # a hash of the code that last checked its results
    format_version: int = FORMAT_VERSION
    input_rows: int | None = None  # see `Rows`. Earlier formats lack it
    shard: dict[str, int] | None = None  # `input.shard`, as its `index` and `count`
    origin: dict[str, Any] = field(default_factory=dict)  # see origin.py

    @classmethod
    def of(cls, config: JobConfig, checkpoint: Checkpoint, rows: Rows, predates_floor: bool = False) -> "Manifest":
        settings = json.loads(json_line(_answer_settings(config, checkpoint, rows)))  # as they will be read back
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        if predates_floor and not config.sampling.choice_floor:
            del settings[CHOICE_FLOOR]
        sha256, share = hashlib.sha256(rows.digests).hexdigest(), config.input.share
        shard = {"index": share[0], "count": share[1]} if share else None
        return cls(checkpoint.name, started, settings, len(rows), sha256, input_rows=rows.input_rows, shard=shard)

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        cure = "Choose another output.dir, or start a job there with output.overwrite=true."
        try:
            stored = json.loads(folder.manifest.read_bytes())
            if (given := stored["format_version"]) > FORMAT_VERSION:
                raise SetupError(
                    f"{folder.manifest} has format version {given}, and this paddlewheel reads {FORMAT_VERSION}.\n"
                    f"Upgrade paddlewheel to go on. Otherwise: {cure}"
                )
            stored = _with_todays_fields(stored)
            stored["settings"], stored["rows"] = dict(stored["settings"]), int(stored["rows"])
            manifest = cls(**stored)
            _ = manifest.start, manifest.share  # which raise if they are damaged
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            cause = "holds files that a job would replace, and its job.json is missing or damaged"
            raise SetupError(f"{folder.path} {cause}.\n{cure}") from None
        return manifest

    @property
    def start(self) -> datetime:
        return datetime.fromisoformat(self.started)

    @property
    def share(self) -> tuple[int, int] | None:
        return (int(self.shard["index"]), int(self.shard["count"])) if self.shard else None

    def take_over(self, earlier: "Manifest", folder: Folder, rows: Rows, reuse_command: str) -> None:
        """Resume the folder's job, and inherit its date and backends. If it is another job, refuse and say why."""
        if differences := self.differences(earlier, folder, rows):
            listing = "".join(f"  {difference}\n" for difference in differences)
            reuse = f"To keep the results that are still right, and compute only the rest, run:\n  {reuse_command}"
            if self.obstacles_to_reuse(earlier) and self._could_reuse(folder.earlier()):
                reuse = f"To go back to the results that the job there has replaced, run:\n  {reuse_command}"
            elif self.obstacles_to_reuse(earlier):
                reuse = "With such a change, output.reuse could keep none of them."
            raise SetupError(f"{folder.path} holds the results of another job:\n{listing}{_CURE}\n{reuse}")
        self.started, self.backends, self.arithmetic = earlier.started, earlier.backends, earlier.arithmetic

    def differences(self, earlier: "Manifest", folder: Folder, rows: Rows) -> list[str]:
        """Why this job cannot resume `earlier`: each changed setting, and any change to the rows but appending."""
        added = {key: value for key in self.settings if (value := _when_absent(key, UNSET)) is not UNSET}
        changed = [key for key, then in (added | earlier.settings).items() if self._setting(key, then) != then]
        differences = [self._change(key, earlier) for key in changed if key != CHOICE_FLOOR or folder.has_choices()]
        if self.share != earlier.share:
            then, now = ("{}/{}".format(*it) if it else "null" for it in (earlier.share, self.share))
            differences.append(f"input.shard was {then}, and is now {now} (each shard needs an output.dir of its own)")
        elif not earlier.has_rows(rows):
            differences.append(changed_rows(earlier.rows, folder, rows, row_digests(rows, earlier.format_version)))
        elif self.shard and _has_moved(rows, earlier.rows, folder):
            differences.append("this shard's rows have moved within the input (rows may only be appended)")
        return differences

    def has_rows(self, rows: Rows) -> bool:
        """Whether `rows` start with exactly this job's rows."""
        digests = row_digests(rows, self.format_version)[: self.rows * DIGEST_BYTES]
        return hashlib.sha256(digests).hexdigest() == self.rows_sha256

    def obstacles_to_reuse(self, earlier: "Manifest") -> list[str]:
        """The changed settings that make all the results of `earlier` useless to this job.

        They are compared as JSON text, since a chat template tells true from 1, and shows the order of keys.
        """
        keys = [key for key in earlier.settings | self.settings if not (key in KEYS and KEYS[key].reusable)]
        if not self.settings["sampling.choices"]:  # then it matters only to rows with their own, whose digests show it
            keys = [key for key in keys if key != CHOICE_FLOOR]
        return [
            self._change(key, earlier)
            for key in keys
            if json_line(self._setting(key, "absent")) != json_line(earlier._setting(key, "absent"))
        ]

    def _could_reuse(self, folders: list[Folder]) -> bool:
        for folder in folders:
            with suppress(SetupError):
                if not self.obstacles_to_reuse(Manifest.read(folder)):
                    return True
        return False

    def _setting(self, key: str, otherwise: Any) -> Any:
        return self.settings.get(key, _when_absent(key, otherwise))

    def _change(self, key: str, earlier: "Manifest") -> str:
        then, now = earlier._setting(key, "absent"), self._setting(key, "absent")
        if key == "model.revision":
            return f"the model was {earlier.model} ({then}), and is now {self.model} ({now})"
        return f"{key} was {shown(then)}, and is now {shown(now)}"

    def note_backend(self, name: str, exact: bool) -> None:
        """Record the backend that is about to write results, and warn if its bits may differ from those so far."""
        if self.arithmetic[-1:] not in ([], [ARITHMETIC]):
            logger.warning(
                "This job was begun by a paddlewheel whose kernels rounded differently (arithmetic {}, now {}), so"
                " its results will mix the bits of both. For one arithmetic, use output.overwrite=true.",
                self.arithmetic[-1],
                ARITHMETIC,
            )
        elif self.backends and self.backends[-1] != name:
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

    @property
    def mixed_bits(self) -> bool:
        """Whether the results come from more than one backend, or version of the arithmetic."""
        return len(self.backends) > 1 or len(self.arithmetic) > 1

    def note_input_rows(self, folder: Folder, rows: Rows) -> None:
        """Tell a finished shard's folder the input's size, which may have changed while its own rows have not."""
        if self.shard and (stored := Manifest.read(folder)).input_rows != self.input_rows:
            replace(stored, input_rows=self.input_rows).write(folder, rows)

    def write(self, folder: Folder, rows: Rows) -> None:
        folder.write(folder.digests, rows.digests)
        if self.shard:
            folder.write(folder.places, rows.places)
        folder.write(folder.manifest, json_file({"format_version": self.format_version} | asdict(self)))


def began_without_amx(manifests: Iterable[Manifest]) -> bool:
    """Whether AMX, whose bfloat16 has an arithmetic of its own, would bring other bits to these jobs."""
    latest = {name for manifest in manifests for name in manifest.backends[-1:]}
    return "cpu" in latest and "cpu/amx" not in latest


def row_digests(rows: Rows, format_version: int) -> bytearray:
    """The rows' digests, as a folder of that format holds them."""
    if format_version > 1:
        return rows.digests
    return bytearray().join(digest(b"" if row.error else serialized(row.fields).encode()) for row in rows)


def _has_moved(rows: Rows, count: int, folder: Folder) -> bool:
    """Whether a shard's first `count` rows have other places, and so other numbers for ids, than the folder has."""
    places = rows.places[:count].tobytes()
    return not (folder.places.is_file() and folder.places.read_bytes().startswith(places))


def _with_todays_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a `job.json` of any format, with the fields of a `Manifest`."""
    if stored["format_version"] == 1:
        stored = stored | {"arithmetic": [1]}
    return {"prompt_code": ""} | {key: value for key, value in stored.items() if key != "keys_as_spelled"}


def _answer_settings(config: JobConfig, checkpoint: Checkpoint, rows: Rows) -> dict[str, Any]:
    """Each key that affects answers. A path or `auto` is stored as what it stands for."""
    given = {key: value for key, value in config.values_affecting(Affects.ANSWERS).items() if not KEYS[key].stored_as}
    resolved = {
        "model.revision": checkpoint.fingerprint,
        "model.tokenizer": checkpoint.tokenizer_fingerprint,  # which also covers one that an adapter brings
        "model.thinks": checkpoint.thinks,  # which its name may have told, and a moved copy has another
        "model.dtype": config.model.precision().dtype,
        "model.max_length": config.model.context_length(checkpoint),
        **config.model.open_adapters(checkpoint).pinned,
        "sampling.json_schema": config.sampling.schema_text,
        "sampling.logit_bias": dict(sorted(config.sampling.biases.items())),
        "logging.entropy_of": config.logging.entropy_of if config.logging.entropy else None,
        "output.parse": _parse_changes_answers(config, checkpoint, rows),
    }
    return given | resolved


def _when_absent(key: str, otherwise: Any) -> Any:
    """The value that a job ran with, if its job.json is from before the key was added."""
    return KEYS[key].absent_means if key in KEYS and KEYS[key].absent_means is not UNSET else otherwise


def _parse_changes_answers(config: JobConfig, checkpoint: Checkpoint, rows: Rows) -> bool:
    """Whether parsing makes a constraint or a stop string wait until the model has thought, in any row.

    In other jobs `output.parse` only affects what is derived, and may change at any time. `sampling.reasoning_tokens`
    makes them wait regardless, and is stored itself. Request digests would notice this change too, but would
    silently compute every row again, where a refusal serves the user better.
    """
    if not config.parses or config.sampling.reasoning_tokens is not None:
        return False
    thinks = thinking_of(checkpoint, Tokenizer(checkpoint)) is not None
    return thinks and waits_for_thinking(
        RowParser(checkpoint, config.input, config.sampling), rows, config.wants_reasoning
    )


def changed_rows(count: int, folder: Folder, rows: Rows, digests: bytearray) -> str:
    """Say which rows differ from the `count` stored ones, by the digests beside job.json."""
    stored = folder.digests.read_bytes() if folder.digests.exists() else b""
    common = min(count, len(rows), len(stored) // DIGEST_BYTES)
    changed = np.flatnonzero(np.frombuffer(stored, np.uint64, common) != np.frombuffer(digests, np.uint64, common))
    facts = [f"the input had {count:,} rows, and now has {len(rows):,}"] if len(rows) < count else []
    if len(changed):
        first = rows[int(changed[0])]
        others = f", and so have {len(changed) - 1:,} more" if len(changed) > 1 else ""
        facts.append(f"the row on line {first.line} (id {shown(first.id)}) has changed{others}")
    return f"{'; '.join(facts) or 'the rows have changed'} (rows may only be appended)"
