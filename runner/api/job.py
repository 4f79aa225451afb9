"""A whole job from Python: the folder and the resuming of the command, and a table at the end."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...ops import Backend, SetupError
from ..cluster.launch import Launch
from ..engine.load import load_runner
from ..job.outcome import Invocation, Status
from ..quoting import shown
from ..readers.images.naming import images_in
from ..readers.images.stash import Stash, stashed_record
from ..readers.records import Record, RowError, serialized
from ..settings.cluster import ClusterSettings
from ..settings.config import JobConfig
from ..settings.engine import LoggingSettings
from ..settings.input import InputSettings
from ..settings.output import OutputSettings
from ..settings.sampling import MAX_NESTING, SAMPLING_KEYS, SamplingParams
from ..settings.validators import Validators, is_pydantic_class
from ..speculation import SpeculationSettings
from ..steps.config import steps_of
from .keywords import DEFAULT_MODEL, Keywords
from .logs import leave_logging_to_the_job
from .rows import Unreadable, image_field, plain, plain_row, rows_of

if TYPE_CHECKING:
    import pyarrow

# Stands in for a row that nests too deep to be written. The job refuses it as it would the row itself.
_TOO_DEEP_ROW = '{"":' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}\n"


def run(
    rows: Any,
    folder: str | Path,
    *,
    model: str | Path = DEFAULT_MODEL,
    device: str | Backend = "auto",
    threads: int | None = None,
    speculation: str | SpeculationSettings = "suffix",
    cluster: str = "none",
    questions: Mapping[str, Any] | None = None,
    steps: Mapping[str, Any] | None = None,
    **settings: Any,
) -> "pyarrow.Table":
    """Run a job in `folder`, or go on with the one there, and return its results in the order of the rows.

    >>> table = run(frame, "out", template="Is this review kind? {review}", choices=["yes", "no"])

    `rows` is what `input.path` may be, or a table, or any iterable of prompts and mappings.
    `settings` are the keywords of `LLM`, and the keys of the config's input, sampling, output, logging and cluster
    sections, but answers are parsed by default. A bad row gets an `error`. What cannot be used raises SetupError.
    `questions` and `steps` are written as in a config. With steps, the table is the last one's.
    """
    import pyarrow.parquet

    from ..steps.dispatch import run_config

    keywords, home = Keywords(settings), Path(folder).expanduser()
    engine = keywords.launch(model, device, threads, speculation)
    config = JobConfig(
        engine.model,
        keywords.section(InputSettings, path=None, prompt=None),
        keywords.section(SamplingParams),
        keywords.section(OutputSettings, dir=str(home), format="parquet"),
        engine.scheduler,
        engine.cache,
        engine.prefill,
        keywords.section(LoggingSettings),
        keywords.section(ClusterSettings, kind=cluster),
        questions=_declared("questions", questions),
        steps=_declared("steps", steps),
        validators=Validators(settings.get("json_schema")),
        parse_by_default="parse" not in settings,
    )
    keywords.refuse_the_rest()
    launch = Launch.of(config, engine.device, engine.speculation, load_runner)
    if (last := steps_of(config, launch)[-1:]) and (form := last[0].config.output.format) != "parquet":
        raise SetupError(
            f"steps.{last[0].name}.output.format is {form}, but the table that run returns is the last step's Parquet"
            f" copy.\nLeave that out. Or, for both, add a last step with sql: FROM {last[0].name}."
        )
    with ExitStack() as resources:
        if isinstance(rows, str | Path):
            config.input = replace(config.input, path=str(rows))
        else:
            file = Path(resources.enter_context(tempfile.TemporaryDirectory())) / "rows.jsonl"
            image, images_at = config.input.image or image_field(rows), config.input.image_folder or "."
            config.input = replace(config.input, image=image, image_folder=images_at, stash=Stash())
            _write_jsonl(file, rows_of(rows, config.input), config.input, config.validators)
            if not file.stat().st_size:
                raise SetupError("rows is empty. Give at least one.")
            config.input = replace(config.input, path=str(file), format="jsonl", encoding="utf-8")
        resources.enter_context(leave_logging_to_the_job())
        with_reuse = f"the same call with reuse={str(folder)!r}"
        typed = frozenset(f"sampling.{name}" for name in settings.keys() & SAMPLING_KEYS)
        outcome = run_config(config, launch, Invocation(home, "the same call", reuse_command=with_reuse, typed=typed))
    if outcome.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    if outcome.error is not None:
        raise (SetupError if outcome.status is Status.UNUSABLE else RuntimeError)(outcome.error)
    return pyarrow.parquet.ParquetFile(home / "results.parquet").read()


def _declared(keyword: str, given: Any) -> dict[Any, Any]:
    """`questions` or `steps` in plain values. A Pydantic class stays, as its job runs its validators."""

    def declared(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: declared(item) for name, item in value.items()}
        return str(value) if isinstance(value, Path) else value if is_pydantic_class(value) else plain(value, [])

    if not isinstance(given, Mapping | None):
        raise SetupError(f"{keyword} is {shown(given)}: use a mapping from each one's name to its keys.")
    try:
        return dict(declared(given or {}))
    except (RowError, RecursionError):
        raise SetupError(f"{keyword} nests lists and objects deeper than the limit of {MAX_NESTING}.") from None


def _write_jsonl(file: Path, rows: Iterable[Any], settings: InputSettings, validators: Validators) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace") as lines:  # half a surrogate pair, as JSON has it
        for line, given in enumerate(rows, 1):
            if isinstance(given, Unreadable):
                raise SetupError(f"In row {line}, {given.cause}. Correct that value, or leave the row out.")
            try:
                row = plain_row(line, given, settings, validators)
                if isinstance(row, dict) and images_in(row, settings):
                    row = _without_images(Record(line, row), settings.stash)
                lines.write(serialized(row) + "\n")
            except (RowError, RecursionError):
                lines.write(_TOO_DEEP_ROW)


def _without_images(record: Record, stash: Stash) -> dict[str, Any]:
    """The row's fields, with its images in the stash."""
    if (stashed := stashed_record(record, stash.add)).error is not None:
        raise SetupError(f"In row {record.line}, {stashed.error}. Correct that value, or leave the row out.")
    return stashed.fields
