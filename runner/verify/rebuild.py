"""Makes a stored job's model, rows and prompts again from its job.json.

The folder may be a stranger's, so nothing in it chooses code to run, a URL, a cluster, or a file of settings.
It does name the model, which may be fetched from the hub.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.fingerprint import commit_of
from ...ops import SetupError
from ..cluster.launch import Launch
from ..engine.load import load_runner
from ..job.engine import LazyEngine
from ..prompts.cutting import ImageCutter
from ..prompts.embedding import settings_for
from ..prompts.prompter import Prompter, prompter_for
from ..prompts.row_spec import RowParser
from ..readers.formats import read_records
from ..readers.images.pinning import Pinner
from ..readers.images.stash import Stash
from ..readers.rows import Rows
from ..readers.sample import sampled
from ..readers.shards import STANDARD_INPUT
from ..readers.share import dealt
from ..readers.splitting import split_rows
from ..results.derived import Deriver
from ..results.summary import Summary
from ..settings.config import KEYS, SECTIONS, JobConfig, build
from ..settings.device import DeviceSettings
from ..settings.input import InputSettings
from ..settings.keys import Affects
from ..speculation import SpeculationSettings
from ..steps.engines import Engines
from ..store.folder import Folder
from ..store.manifest import Manifest
from ..store.origin import located
from ..text.tokenizer import Tokenizer
from .obstacles import (
    missing_input,
    require_one_arithmetic,
    require_same_backend,
    require_same_model,
    require_same_rows,
)
from .overrides import ADAPTERS, Overrides

_DERIVING = ("input.gold", "output.extract", "output.messages")


@dataclass(frozen=True)
class Rebuilt:
    folder: Folder
    rows: Rows | None  # None if the input is not at hand, and each result's `input` stands in for its row
    first_slots: Sequence[int]  # each row's first line in `results.jsonl`, and last the number of lines
    prompter: Prompter
    deriver: Deriver
    has_validators: bool
    engine: LazyEngine
    doubt: str | None  # why a difference would not prove the results wrong


@contextmanager
def rebuilt(
    folder: Folder, summary: Summary, overrides: Overrides, engines: Engines, is_step: bool
) -> Iterator[Rebuilt]:
    """Raises SetupError if the job's bytes cannot be computed here. No weights are loaded, except on Ray."""
    manifest = Manifest.read(folder)
    require_one_arithmetic(manifest, summary)
    if "samples" not in summary:
        raise SetupError("Its summary.json is damaged. Restore it.")
    if is_step and manifest.origin.get("from_steps"):  # a moved input is the first step's
        overrides = {key: value for key, value in overrides.items() if not key.startswith("input.")}
    try:
        config, launch = _config_of(manifest, summary, folder, overrides)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise SetupError("Its job.json is damaged. Restore it.") from None
    logger.info("The job's model is {}", config.model.path)
    checkpoint, stash = config.model.open(), Stash()
    doubt = require_same_model(manifest, config, checkpoint, is_step)
    engine = engines.of(launch)
    require_same_backend(engine, manifest.backends[0])
    tokenizer = Tokenizer(checkpoint)
    with tempfile.TemporaryDirectory(prefix="paddlewheel-") as scratch, tempfile.TemporaryFile() as spool:
        settings = settings_for(checkpoint, replace(config.input, spill=Path(scratch), stash=stash))
        samples, rows = None if checkpoint.pipeline else config.sampling.n, None
        first_slots: Sequence[int] = range(0, manifest.rows * (samples or 1) + 1, samples or 1)
        if settings.path != STANDARD_INPUT or "input.path" in overrides:
            rows = _read(settings, samples, manifest, checkpoint, tokenizer, spool)
            require_same_rows(manifest, folder, rows)
            first_slots = rows.first_slots[: manifest.rows + 1]
        elif not settings.prompt_columns:
            raise SetupError(missing_input(manifest))
        if first_slots[-1] != summary["samples"]:
            raise SetupError(f"Its rows ask for {first_slots[-1]:,} results, but it has {summary['samples']:,}.")
        prompter = prompter_for(
            RowParser(checkpoint, settings, config.sampling, config.model.adapters),
            tokenizer,
            context=config.model.context_length(checkpoint),
            today=manifest.start.date(),
            parse=config.parses,
            wants_reasoning=config.wants_reasoning,
            cutter=ImageCutter(settings, stash, lambda: checkpoint),
        )
        deriver = Deriver(prompter, config.parses, settings.gold, None, config.output.extract, config.output.messages)
        has_validators = "validators" in (summary.get("derived_with") or {})
        yield Rebuilt(folder, rows, first_slots, prompter, deriver, has_validators, engine, doubt)
    checkpoint.check_unchanged()


def _read(
    settings: InputSettings,
    samples: int | None,
    manifest: Manifest,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    spool: IO[bytes],
) -> Rows:
    """The rows, read as the job read them. A question's were read with the fields of all its siblings in mind."""
    reading = replace(settings, ask=manifest.origin.get("input.ask"), gold=manifest.origin.get("input.gold"))
    with closing(read_records(reading)) as records:
        pinner = Pinner(reading, reading.stash, lambda: checkpoint.vision is not None)
        pinned = pinner.each(dealt(sampled(records, reading), reading))
        chosen = split_rows(pinned, reading, checkpoint, lambda: tokenizer)
        return Rows(chosen, reading, samples, spool).under(settings, samples)


def _only(affects: Affects, values: Mapping[str, Any]) -> dict[str, Any]:
    stored = {key for key, declared in KEYS.items() if declared.affects is affects and not declared.stored_as}
    return {key: value for key, value in values.items() if key in stored and value is not None}


def _config_of(manifest: Manifest, summary: Summary, folder: Folder, overrides: Overrides) -> tuple[JobConfig, Launch]:
    """The job's own settings, with what is at hand here. Its speed settings are not stored, and do not matter."""
    derived, (kind, _, variant) = summary.get("derived_with") or {}, manifest.backends[0].partition("/")
    values = _only(Affects.ANSWERS, manifest.settings) | _only(Affects.ROWS, manifest.origin)
    values.pop("input.fetch_images", None)  # only the one who verifies may allow that
    if schema := values.get("sampling.json_schema"):
        values["sampling.json_schema"] = json.loads(schema)
    if any(isinstance(values.get(key), str) for key in ("sampling.json_schema", "sampling.choices")):
        raise TypeError  # it would be taken for a file's path
    values |= {key: derived[key] for key in _DERIVING if key in derived}
    values["output.parse"] = manifest.origin["wants_reasoning"] and "output.parse" in derived
    values |= {"device.kind": kind, "device.isa": "amx" if variant == "amx" else "no_amx"}
    values |= _places(manifest, folder, overrides)
    values |= {key: value for key, value in overrides.items() if key in KEYS}

    sections: dict[str, Any] = {section.NAME: {} for section in SECTIONS}
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    device = build(DeviceSettings, sections.pop("device"), "device")
    speculation = build(SpeculationSettings, sections.pop("speculation"), "speculation")
    config = replace(build(JobConfig, sections), parse_by_default="output.parse" in derived)
    config.model.sees_images = bool(manifest.origin.get("images"))
    return config, Launch.of(config, device, speculation, load_runner)


def _places(manifest: Manifest, folder: Folder, overrides: Overrides) -> dict[str, Any]:
    """Where the model, the adapters and the rows are now. Rows that are not found count as a spent stream."""
    origin = manifest.origin

    def place(key: str, then: str | None) -> Any:
        if key in overrides or then is None or not Path(then).is_absolute():
            return overrides.get(key, then)
        if (now := located(then, origin, folder.path)) is None:
            raise SetupError(f"{key} was {then}, which is not here. Give {key}=PATH.")
        return now

    model, revision = place("model.path", origin["model.path"]), manifest.settings["model.revision"]
    places = {
        "model.path": model,
        "model.revision": None if Path(model).expanduser().exists() else commit_of(revision),
        "model.tokenizer": place("model.tokenizer", origin.get("model.tokenizer")),
        "model.adapter": place("model.adapter", origin["model.adapter"]),
        "model.adapters": {name: place(ADAPTERS + name, then) for name, then in origin["model.adapters"].items()},
    }
    if (rows := origin.get("input.path")) is not None:
        places["input.path"] = (Path(rows).is_absolute() and located(rows, origin, folder.path)) or STANDARD_INPUT
    if (images := origin.get("input.image_folder")) is not None:
        places["input.image_folder"] = located(images, origin, folder.path) if Path(images).is_absolute() else None
    return places
