"""The columns that a table gets from the answers: those of a plain job, or those of each question under its name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..prompts.row_spec import RowParser
from ..readers.records import Record
from ..settings.sampling import MAX_CHOICES, SamplingParams
from ..store.lines import Line
from .answers import samples_of
from .column_types import ColumnType, Vector, merged, type_of_schema, widened

CHOICE_PROBS = "choice_probs"
_FIELDS: dict[str, ColumnType] = {
    "sample": int,
    "text": str,
    "embedding": [float],  # of a fixed size, once one is seen
    "score": float,
    "parsed": object,
    "reasoning": str,
    "tool_calls": object,
    "doctags": str,
    "answer": str,
    "correct": bool,
    "messages": object,
    "tools": object,
    "finish_reason": str,
    "error": str,
    "validation_error": str,
    "attempts": int,
    "rejected_answers": [str],
    "truncated": bool,
    CHOICE_PROBS: object,
    "confidence": float,
    "expected": float,
    "choice_mass": float,
    "logprob": float,
    "is_greedy": bool,
    "mean_entropy": float,
    "prompt_tokens": int,
    "token_ids": [int],
    "logprobs": [float],
    "top_logprobs": [[{"id": int, "token": str, "logprob": float}]],
    "prompt_logprobs": [float],
    "entropy": [float],
}
_OF_TEXT = {"sample", "text", "token_ids", "finish_reason"}  # beside vectors and scores, these say nothing
_OF_FAULTS = ("error", "validation_error", "rejected_answers")  # whether these occur renames no other column
_MAX_PARSED_COLUMNS = 2_000


class Column(NamedTuple):
    dtype: ColumnType
    of: Callable[[Record, Line], Any]
    is_map: bool = False  # from each choice to its probability


class AnswerColumns:
    """Finds the columns of one job's answers. With a `parser`, each field of a schema and each choice has its own."""

    def __init__(self, parser: RowParser | None = None) -> None:
        self._parser = parser
        self._present: set[str] = set()  # the fields that occur in results
        self._fields: dict[str, ColumnType] = {}  # of the parsed answers that are objects
        self._other_answers: ColumnType = None  # of the parsed answers that are not
        self._choices: dict[str, None] = {}
        self._vector: ColumnType = None

    def note(self, row: Record, samples: Sequence[Line]) -> None:
        """Take in a row, with its results if there are any yet."""
        self._present.update(*samples)
        if samples and "embedding" in samples[0]:
            self._vector = Vector(len(samples[0]["embedding"]))
        if self._parser is not None:
            self._note_sampling(self._parser.parse(row).sampling)

    @property
    def has_schema(self) -> bool:
        return bool(self._fields) or self._other_answers is not None

    def fit(self, line: Line) -> None:
        """Widen the schemas' types to hold this answer."""
        parsed = line.get("parsed")
        if isinstance(parsed, dict) and self._fields:
            self._fields = widened(self._fields, parsed)
        if not isinstance(parsed, dict) or self._other_answers is not None:
            self._other_answers = widened(self._other_answers, parsed)

    def usual(self) -> dict[str, Column]:
        """The columns of the fields that occur in this job."""
        present = self._present if self._present.isdisjoint(("embedding", "score")) else self._present - _OF_TEXT
        choices = self._choice_columns()
        taken = {*present - {"input"}, *_OF_FAULTS, *choices}
        columns: dict[str, Column] = {}
        for name in _FIELDS:
            if name == "parsed":
                for path, dtype in _paths(self._fields):
                    if not isinstance(dtype, dict):
                        heading = unique(".".join(path), "parsed.", taken | columns.keys())
                        columns[heading] = _part("parsed", path, dtype)
            if name == CHOICE_PROBS and choices:
                columns |= choices
            elif name in present and (name != "parsed" or self._other_answers or not self._fields):
                columns[name] = self._result(name)
        return columns

    def fields(self) -> dict[str, Column]:
        """A column for each field that a result can have, whether or not it occurs."""
        return {name: self._result(name) for name in _FIELDS}

    def objects(self) -> dict[str, Column]:
        """A column for each part of the parsed answers, objects whole, and each also under its full name."""
        parts = {".".join(path): _part("parsed", path, dtype) for path, dtype in _paths(self._fields)}
        short = {name: column for name, column in parts.items() if name not in self._present}
        return short | {f"parsed.{name}": column for name, column in parts.items()}

    def _note_sampling(self, sampling: SamplingParams) -> None:
        if len(self._choices) <= MAX_CHOICES:
            self._choices.update(dict.fromkeys(sampling.choices or ()))
        if (schema := sampling.schema_text) is None:
            return
        if not isinstance(dtype := type_of_schema(schema), dict):
            self._other_answers = merged(self._other_answers, dtype)
        elif len(self._fields) < _MAX_PARSED_COLUMNS:
            self._fields = merged(self._fields, dtype)
        else:
            self._other_answers = object

    def _result(self, name: str) -> Column:
        dtype = _FIELDS[name]
        if name == "parsed":
            dtype = merged(self._fields or None, self._other_answers)
        if name == "embedding":
            dtype = self._vector or dtype
        return Column(dtype, lambda row, line: line.get(name), name == CHOICE_PROBS)

    def _choice_columns(self) -> dict[str, Column]:
        """A column for each choice, unless the rows have so many between them that one column of all is more use."""
        choices = self._choices if len(self._choices) <= MAX_CHOICES else {}
        return {f"{CHOICE_PROBS}.{choice}": _part(CHOICE_PROBS, (choice,), float) for choice in choices}


class QuestionColumns:
    """The `AnswerColumns` of each question: `topic` for its text, and `topic.confidence` and so on for the rest.

    A row has one line, so the cells of a question with several samples are lists.
    """

    def __init__(self, parsers: Mapping[str, RowParser | None]) -> None:
        self._questions = {name: AnswerColumns(parser) for name, parser in parsers.items()}
        self._several: set[str] = set()  # the questions with several samples
        self._has_errors = False

    def note(self, row: Record, lines: Sequence[Line]) -> None:
        for name, columns in self._questions.items():
            columns.note(row, samples_of(lines[0], name) if lines else ())
            if lines and isinstance(lines[0]["answers"][name], list):
                self._several.add(name)
        self._has_errors |= any("error" in line for line in lines)

    @property
    def has_schema(self) -> bool:
        return any(columns.has_schema for columns in self._questions.values())

    def fit(self, line: Line) -> None:
        for name, columns in self._questions.items():
            for answer in samples_of(line, name):
                columns.fit(answer)

    def usual(self) -> dict[str, Column]:
        return self._named(AnswerColumns.usual) | ({"error": _ROW_ERROR} if self._has_errors else {})

    def fields(self) -> dict[str, Column]:
        columns = self._named(AnswerColumns.fields)
        return columns | {f"{name}.text": columns[name] for name in self._questions} | {"error": _ROW_ERROR}

    def objects(self) -> dict[str, Column]:
        named = self._named(AnswerColumns.objects)
        return {heading: column for heading, column in named.items() if heading not in self._questions}

    def _named(self, columns_of: Callable[[AnswerColumns], dict[str, Column]]) -> dict[str, Column]:
        return {
            name if heading == "text" else f"{name}.{heading}": self._of_question(name, column)
            for name, columns in self._questions.items()
            for heading, column in columns_of(columns).items()
        }

    def _of_question(self, name: str, column: Column) -> Column:
        if name in self._several:
            return Column([column.dtype], lambda row, line: [column.of(row, it) for it in line["answers"][name]])
        return column._replace(of=lambda row, line: column.of(row, line["answers"][name]))


_ROW_ERROR = Column(str, lambda row, line: line.get("error"))


def _paths(fields: dict[str, ColumnType], outer: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], ColumnType]]:
    for name, dtype in fields.items():
        yield (*outer, name), dtype
        if isinstance(dtype, dict):
            yield from _paths(dtype, (*outer, name))


def _part(field: str, path: Sequence[str], dtype: ColumnType) -> Column:
    """The column of the value at `path` within a result's field."""

    def of(row: Record, line: Line) -> Any:
        value = line.get(field)
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    return Column(dtype, of)


def unique(name: str, prefix: str, taken: set[str]) -> str:
    """The name, with the prefix before it as often as it takes to be unique."""
    while name in taken:
        name = prefix + name
    return name
