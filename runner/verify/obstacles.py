"""What may keep a job's bytes from being computed here. Each SetupError names what differs, and what to give."""

from collections.abc import Mapping
from typing import Any

from ...models.checkpoints.checkpoint import Checkpoint
from ...models.checkpoints.fingerprint import commit_of
from ...ops import ARITHMETIC, SetupError
from ..job.engine import LazyEngine
from ..readers.rows import Rows
from ..readers.shards import STANDARD_INPUT
from ..results.summary import Summary
from ..settings.config import JobConfig
from ..store.folder import Folder
from ..store.manifest import Manifest, changed_rows
from .overrides import ADAPTERS


def require_one_arithmetic(manifest: Manifest, summary: Summary) -> None:
    again = "For results that can be verified, run the job again with output.overwrite=true."
    if manifest.mixed_bits:
        backends, versions = " and ".join(manifest.backends), " and ".join(map(str, manifest.arithmetic))
        raise SetupError(f"Its bits are mixed: it ran on {backends}, with arithmetic {versions}.\n{again}")
    if not summary.get("exact", True):
        raise SetupError(f"It ran on {summary['backend']}, which is not exact, so no run would give its bytes again.")
    if manifest.arithmetic != [ARITHMETIC] or not manifest.origin:
        raise SetupError(
            f"Another release wrote it, with format {manifest.format_version} and arithmetic"
            f" {', '.join(map(str, manifest.arithmetic))}, and this one computes with arithmetic {ARITHMETIC}.\n{again}"
        )


def require_same_model(manifest: Manifest, config: JobConfig, checkpoint: Checkpoint, is_step: bool) -> str | None:
    """A hub's commit cannot be compared with a folder's hash. Then the rows alone can tell, and this gives a doubt."""
    stored, doubt = manifest.settings, None
    if (then := stored["model.revision"]) != (now := checkpoint.fingerprint):
        doubt = f"The model was {manifest.model} ({then}), and is now {checkpoint.name} ({now})."
        if bool(commit_of(then)) == bool(commit_of(now)):
            one_by_one = " For steps with several models, verify each step's folder by itself." * is_step
            raise SetupError(f"{doubt}\nGive model.path= with the files that it had.{one_by_one}")
    pinned: Mapping[str, Any] = config.model.open_adapters(checkpoint).pinned
    adapters = [("model.adapter", stored["model.adapter"], pinned["model.adapter"])]
    adapters += [
        (ADAPTERS + name, it, pinned["model.adapters"].get(name)) for name, it in stored["model.adapters"].items()
    ]
    for key, then, now in adapters:
        if then != now:
            raise SetupError(f"{key} was {then or 'null'}, and is now {now}.\nGive {key}= with the files that it had.")
    if stored["model.tokenizer"] != checkpoint.tokenizer_fingerprint:
        key = "model.tokenizer" if manifest.origin.get("model.tokenizer") else "model.path"
        raise SetupError(f"The tokenizer or a chat template has changed.\nGive {key}= with the files that it had.")
    return doubt


def require_same_backend(engine: LazyEngine, backend: str) -> None:
    try:
        here = engine.arithmetic()[0]
    except SetupError as error:
        raise SetupError(f"It ran on {backend}, and only that gives its bits. But here: {error}") from None
    if here != backend:
        raise SetupError(f"It ran on {backend}, and this is {here}, whose bits differ. Verify it on {backend}.")


def require_same_rows(manifest: Manifest, folder: Folder, rows: Rows) -> None:
    if not manifest.has_rows(rows):
        change = changed_rows(manifest.rows, folder, rows, rows.digests)
        raise SetupError(f"The input is not what the job read: {change}.\nGive input.path= with the rows that it had.")


def missing_input(manifest: Manifest) -> str:
    if (path := manifest.origin["input.path"]) != STANDARD_INPUT:
        source = f"{path}, which is not here"
    else:
        source = "a query over other steps" if manifest.origin["from_steps"] else "a URL or a pipe, which is not kept"
    return (
        f"Its rows came from {source}, and its results do not hold their prompts.\n"
        "Give input.path= with those rows. If Python code passed them, save them as JSON Lines."
    )
