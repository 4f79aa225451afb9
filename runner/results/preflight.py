"""Refuses, before any weight loads, the output settings that would otherwise go wrong only at the end of a job."""

from collections import Counter
from itertools import islice

from loguru import logger

from ...models.checkpoints.checkpoint import Checkpoint
from ...ops import SetupError
from ..prompts.row_spec import RowParser, asked_field
from ..quoting import listed, shown
from ..readers.field_paths import ABSENT, names_along
from ..readers.rows import Rows
from ..settings.config import JobConfig
from .answer_columns import AnswerColumns, QuestionColumns
from .columns import Columns
from .gold import gold_of, is_among, label

_NAMES_REMEMBERED = 100


def check_outputs(config: JobConfig, checkpoint: Checkpoint, rows: Rows, parser: RowParser) -> None:
    check_copies(config, checkpoint, rows, AnswerColumns(parser))
    if checkpoint.pipeline and rows.has_batch_lines and config.output.format in ("npy", "parquet"):
        _refuse_other_dimensions(config.output.format, checkpoint.pipeline.width, rows, parser)
    settings, extract = config.input, config.output.extract
    if extract is not None and checkpoint.pipeline:
        raise SetupError(f"output.extract is set, but {config.model.path} makes no text. Leave it out.")
    for name in settings.ask_fields:
        if rows and all(asked_field(row.fields, name) is ABSENT for row in rows):
            raise SetupError(
                f"input.ask names {shown(name)}, which the input lacks. Found: {_found(rows, name)}.\n"
                "Double each brace that should stay, as in {{this}}."
            )
    if (path := settings.gold) is not None:
        if not has_gold(rows, path):
            fault = f"input.gold is {shown(path)}, and no row has a value there. Found: {_found(rows, path)}."
            if settings.shard is None and not config.rows_may_lack_gold:
                raise SetupError(fault)
            logger.warning("{} So this {} has no accuracy.", fault, "shard" if settings.shard else "step")
        if extract is None:  # otherwise the right answer may be a part of a choice
            _warn_of_gold_outside_choices(path, rows, parser)
        if path in (*settings.prompt_columns, *settings.system_fields, *settings.ask_fields):
            logger.warning("The prompt holds {}, which input.gold names as the right answer.", shown(path))


def check_copies(
    config: JobConfig, checkpoint: Checkpoint, rows: Rows, answers: AnswerColumns | QuestionColumns
) -> None:
    output = config.output
    if output.format == "npy" and checkpoint.pipeline is None:
        raise SetupError(f"output.format is npy, but {config.model.path} makes text. Use csv or parquet.")
    if checkpoint.pipeline and (output.format == "chat" or output.messages):
        key = "output.format is chat" if output.format == "chat" else "output.messages is set"
        raise SetupError(f"{key}, but {config.model.path} makes no text. Leave it out.")
    if output.format == "chat" and isinstance(answers, QuestionColumns):
        raise SetupError(
            "output.format is chat, but with questions a row has a conversation for each. Set output.messages=true, "
            "and export one in a step with SELECT answers.NAME.messages."
        )
    if output.columns is not None:
        Columns(((row, ()) for row in rows), answers, output.columns).chosen()
        if output.format not in ("csv", "parquet"):
            logger.warning("output.columns is for a copy of the results. Add output.format=csv or parquet.")


def has_gold(rows: Rows, path: str) -> bool:
    return any(gold_of(row.fields, path) is not None for row in rows)


def _refuse_other_dimensions(form: str, width: int, rows: Rows, parser: RowParser) -> None:
    for row in rows:
        if dimensions := parser.parse(row).own.get("dimensions"):
            raise SetupError(
                f"Line {row.line} asks for {dimensions} dimensions, but output.format={form} holds vectors of {width}. "
                f"If all lines ask for as many, set model.dimensions={dimensions}. Otherwise leave output.format out."
            )


def _warn_of_gold_outside_choices(path: str, rows: Rows, parser: RowParser) -> None:
    outside = Counter[str]()
    for row in rows:
        if (gold := gold_of(row.fields, path)) is None:
            continue
        if (choices := parser.parse(row).sampling.choices) and not is_among(gold, choices):
            name = label(gold)
            outside[name if name in outside or len(outside) < _NAMES_REMEMBERED else "..."] += 1
    if outside:
        logger.warning(
            "Rows whose right answer is none of the choices, and which will count as wrong: {:,}. They have {}.",
            outside.total(),
            listed(name for name, _ in outside.most_common(5)),
        )


def _found(rows: Rows, path: str) -> str:
    """For a message: what the first rows have in place of that field."""
    first_rows = islice(rows, _NAMES_REMEMBERED)
    return listed(dict.fromkeys(name for row in first_rows for name in names_along(row.fields, [path])))
