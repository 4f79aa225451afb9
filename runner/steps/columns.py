"""The fields that a step's rows and results will have, known from its config before any row exists.

They are given as an example row, as queries take them. In it, None is a value of any type, with any fields.
"""

from collections.abc import Iterable
from typing import Any

from ...models.checkpoints.checkpoint import Checkpoint
from ..questions.join import expected_value
from ..readers.field_names import folded
from ..readers.field_paths import ABSENT, field_at, outer_names, own_path
from ..readers.images.pinning import DIGESTS
from ..readers.query import RESULT_EXAMPLE
from ..readers.splitting import LIST_INDEX, SOURCE_ID
from ..results.column_types import ColumnType, type_of_schema
from ..settings.config import JobConfig
from ..settings.input import PROMPT_FIELDS
from ..settings.questions import question_configs
from ..settings.row_keys import SETTING_NAMES

Example = dict[str, Any] | None  # None if nothing is known

_ONE_PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAP///wAAACwAAAAAAQABAAACAkQBADs="
_OF_THE_ROW = ("id", "sample", "input")
_OF_ROWS_OWN_SETTINGS = (
    *("parsed", "logprobs", "top_logprobs", "prompt_logprobs", "logprob", "is_greedy"),
    *("choice_probs", "confidence", "choice_mass", "attempts"),
)


def example_result(config: JobConfig, checkpoint: Checkpoint, row: Example) -> dict[str, Any]:
    """A line of the job's `results.jsonl`, with each field that one may have. `row` is one of its input."""
    settings = config.input
    data = row and {name: value for name, value in row.items() if name not in ("id", settings.id_field)}
    has_own_settings = not settings.prompt_columns and not (row and SETTING_NAMES.isdisjoint(row.keys() - {"prompt"}))
    if data and not settings.prompt_columns:
        data = {name: value for name, value in data.items() if name not in PROMPT_FIELDS}
    if data and checkpoint.vision:
        data |= {DIGESTS: ""}
    if data and checkpoint.pipeline:  # a list of documents gives a row for each
        data |= {SOURCE_ID: None, LIST_INDEX: 0}
    if not config.questions:
        return _answer(config, checkpoint, has_own_settings) | {"input": data or None}
    answers = {}
    for name, own in question_configs(config).items():
        answer = {key: it for key, it in _answer(own, checkpoint, has_own_settings).items() if key not in _OF_THE_ROW}
        if own.sampling.choices and expected_value(dict.fromkeys(own.sampling.choices, 1.0)) is not None:
            answer["expected"] = 0.5
        answers[name] = [answer] if own.sampling.n > 1 else answer
    return {"id": None, "sample": 0, "answers": answers, "error": "", "input": data or None}


def may_have(row: Example, path: str) -> bool:
    """Whether such rows may have a field at this path, in any case."""
    if row is None or field_at(row, path) is not ABSENT or folded(path) in map(folded, row):
        return True
    return any(isinstance(field_at(row, outer), list | None) for outer in outer_names(path))


def stand_in(row: Example, wanted: Iterable[str], image: str | None) -> dict[str, Any]:
    """A row whose values are their own names, as in `<body>`. It has those of `wanted` that such rows may have.

    The field `image` holds a real one.
    """
    fixed = {own_path(row or {}, image): _ONE_PIXEL} if image else {}
    named = {name: _named(value, name, fixed) for name, value in (row or {}).items() if name != "error"}
    lacking = (path for path in (*wanted, *fixed) if field_at(named, path) is ABSENT and may_have(row, path))
    return named | {path: fixed.get(path, f"<{path}>") for path in lacking}


def _named(value: Any, path: str, fixed: dict[str, str]) -> Any:
    if path in fixed:
        return fixed[path]
    if isinstance(value, dict):
        return {name: _named(item, f"{path}.{name}", fixed) for name, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return [{"role": role, "content": f"<{path}>"} for role in ("user", "assistant")]
    return [f"<{path}>"] if isinstance(value, list) else f"<{path}>"


def _answer(config: JobConfig, checkpoint: Checkpoint, has_own_settings: bool) -> dict[str, Any]:
    sampling, output, schema = config.sampling, config.output, config.sampling.schema_text
    optional: list[tuple[object, dict[str, Any]]] = [
        (has_own_settings, dict.fromkeys(_OF_ROWS_OWN_SETTINGS)),
        (sampling.choices, {"choice_probs": dict.fromkeys(sampling.choices or (), 0.5)}),
        (sampling.choices, {"confidence": 0.5, "choice_mass": 0.5}),
        (schema and config.parses, {"parsed": _example_of(type_of_schema(schema or "{}"))}),
        (sampling.logprobs or sampling.top_logprobs, {"logprobs": [0.5]}),
        (sampling.top_logprobs, {"top_logprobs": [[{"id": 0, "token": "", "logprob": 0.5}]]}),
        (sampling.prompt_logprobs, {"prompt_logprobs": [0.5]}),
        (sampling.retries, {"attempts": 0}),
        (config.logging.entropy, {"entropy": [0.5], "mean_entropy": 0.5}),
        (config.parses and checkpoint.vision, {"doctags": ""}),
        (output.extract, {"answer": ""}),
        (config.input.gold, {"correct": False}),
        (output.messages, {"messages": [{"role": "", "content": ""}], "tools": None}),
    ]
    if (pipeline := checkpoint.pipeline) and pipeline.labels:
        optional.append((True, {"choice_probs": dict.fromkeys(pipeline.labels, 0.5), "confidence": 0.5}))
    elif pipeline:
        optional.append((True, {pipeline.field: [0.5] if pipeline.field == "embedding" else 0.5}))
    return RESULT_EXAMPLE | {name: value for applies, fields in optional if applies for name, value in fields.items()}


def _example_of(dtype: ColumnType) -> Any:
    if isinstance(dtype, dict):
        return {name: _example_of(inner) for name, inner in dtype.items()}
    if isinstance(dtype, list):
        return [_example_of(dtype[0])]
    return {bool: False, int: 0, float: 0.5, str: ""}.get(dtype)
