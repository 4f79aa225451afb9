"""The `steps` of a config. Each is a query, or an ordinary job: the root config, with the step's keys on top."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from operator import attrgetter
from typing import Any

from ...ops import SetupError
from ..cluster.launch import Launch
from ..quoting import shown
from ..settings.choices import CHOSEN_KEYS, choices_of, keys_of_choice
from ..settings.config import KEYS, JobConfig, arguments, unknown_key
from ..settings.input import InputSettings
from ..settings.questions import question_configs
from ..settings.sampling import CONSTRAINTS
from ..settings.validators import Validators, is_pydantic_class, schema_of

# The command line puts `steps.NAME.model.dtype` under this key of the step. Set in its own place, it would take that of
# `model: qwen3-8b`.
OVERRIDES = "overrides"
INPUT = "input"  # the file's name in a query

_NAME = re.compile(r"[A-Za-z_]\w{0,59}", re.ASCII)  # it names a folder and a table
_OF_THE_ENGINE = ("model", "scheduler", "cache", "prefill", "logging", "cluster")
_IN_LAUNCH = ("device", "speculation")
_SECTIONS = ("input", "sampling", "output", *_OF_THE_ENGINE, *_IN_LAUNCH)
_OF_THE_WHOLE = ("output.dir", "output.overwrite", "output.reuse", "logging.level", "dry_run", "runner", "steps")
_OF_A_QUERY = ("input.gold", "output.format")
_OF_ANSWERS = re.compile(r"model|(model|sampling)\.\w+|input\.(column|template|system)")
_TABLES = ("csv", "parquet")

# Keys of `input`: which rows the root's file gives, and how they are cut.
OF_THE_FILE = (
    *("path", "prompt", "sql", "format", "sheet", "header_line", "encoding", "id_column"),
    *("limit", "sample", "shard"),
)
OF_CHUNKS = ("chunk_tokens", "chunk_overlap")
_OF_IMAGES = ("image", "image_folder", "fetch_images", "stash")
# A step that sets one of the first keys inherits none of the second.
_DISPLACING: dict[str, list[tuple[tuple[str, ...], ...]]] = {
    "input": [(("column", "template", "template_file"),) * 2, (("path", "prompt"),) * 2],
    "sampling": [(CONSTRAINTS, CONSTRAINTS)],
    "model": [(("path",), ("revision", "max_length", "adapter", "adapters")), (("adapter", "adapters"),) * 2],
}


class Source(Enum):
    """Where a step's rows come from."""

    FILE = auto()
    QUERY = auto()
    JOB_BEFORE = auto()


@dataclass(frozen=True)
class Step:
    name: str
    config: JobConfig  # of a query, only `input` and `output` count
    launch: Launch | None  # None for a query, which loads no model
    source: Source
    file: InputSettings  # reads the rows that a query knows as `input`
    inherits_gold: bool  # then it is judged only if its rows have that field


def check_parts(config: JobConfig, launch: Launch, typed: Collection[str]) -> None:
    """Refuse a mistake in the config's steps or questions. This reads no input, and no model's files.

    `typed` are the keys on the command line. One that reaches no step would label results that were made without it.
    """
    if not (steps := steps_of(config, launch)):
        question_configs(config)
    jobs = [step for step in steps if step.launch]
    for key in sorted(filter(_OF_ANSWERS.fullmatch, typed)) if jobs else ():
        value_in = attrgetter("model.path" if key == "model" else key)
        if all(value_in(step.config) != value_in(config) for step in jobs):
            raise SetupError(
                f"{key} on the command line would change no step, since a step's own keys come first.\n"
                f"Set {' or '.join(f'steps.{step.name}.{key}' for step in jobs)}."
            )


def steps_of(root: JobConfig, launch: Launch) -> list[Step]:
    steps: list[Step] = []
    for place, (given, keys) in enumerate(root.steps.items(), 1):
        name = _checked_name(given, steps)
        own = _checked_keys(name, keys)
        with naming_step(name):
            steps.append(_step(name, own, root, launch, steps, is_last=place == len(root.steps)))
        if steps[-1].source is Source.JOB_BEFORE and steps[-1].config.input.history == "messages":
            steps[-2] = _keeping_messages(steps[-2])
    return steps


@contextmanager
def naming_step(name: str) -> Iterator[None]:
    """Inside, a SetupError says which step it is about."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"In the step {name}: {error}") from None


def _step(name: str, own: dict[str, Any], root: JobConfig, launch: Launch, earlier: list[Step], is_last: bool) -> Step:
    is_query = "sql" in own
    source, file, settings = _input_of(own, root.input, earlier)
    output = root.output
    if not is_last:  # these describe the final results
        output = replace(output, columns=None, format=output.format if output.format in _TABLES else "jsonl")
    sampling, validators = _schema_and_validators(own["sampling"], root.validators)
    config = replace(
        root,
        **{section: _on_top(getattr(root, section), own[section]) for section in _OF_THE_ENGINE},
        input=settings,
        sampling=_on_top(root.sampling, sampling),
        output=_on_top(output, own["output"]),
        questions={} if is_query else _merged(own.get("questions", root.questions), own[OVERRIDES]),
        steps={},
        validators=validators,
    )
    question_configs(config)
    if is_query and (config.output.format == "npy" or config.output.columns):
        raise SetupError("A query takes neither output.format=npy nor output.columns: its SELECT picks the columns.")
    device, speculation = (_on_top(getattr(launch, section), own[section]) for section in _IN_LAUNCH)
    own_launch = None if is_query else Launch.of(config, device, speculation, launch.load_runner)
    return Step(name, config, own_launch, source, file, inherits_gold="gold" not in own["input"])


def _input_of(
    own: dict[str, Any], root: InputSettings, earlier: list[Step]
) -> tuple[Source, InputSettings, InputSettings]:
    """Where the step's rows come from, the settings of its file, and its `input`."""
    keys = own["input"] | ({"sql": own["sql"]} if "sql" in own else {})
    file = InputSettings(**{key: getattr(root, key) for key in (*OF_THE_FILE, "column", "template", *_OF_IMAGES)})
    if has_file := any(keys.get(key) is not None for key in ("path", "prompt")):
        of_the_file = {key: keys.pop(key) for key in OF_THE_FILE if key in keys and key != "sql"}
        file = _on_top(InputSettings() if earlier and of_the_file.get("path") != root.path else file, of_the_file)
    if keys.get("sql") is not None:
        source = Source.QUERY
    elif has_file or not earlier:
        source = Source.FILE
    elif earlier[-1].launch:
        source = Source.JOB_BEFORE
    else:  # read through a query, its rows get ids that do not depend on their places
        source, keys["sql"] = Source.QUERY, f'SELECT * FROM "{earlier[-1].name}"'

    origin = file if source is Source.FILE else InputSettings()
    inherited = {key: getattr(origin, key) for key in OF_THE_FILE}
    if "sql" in own or any(step.launch for step in earlier):  # only the first model's rows are cut
        inherited |= _defaults(InputSettings, OF_CHUNKS)
    has_own_prompt = any(keys.get(key) is not None for key in ("column", "template", "template_file", "history"))
    follows_a_model = source is not Source.FILE and any(step.launch for step in earlier)
    if (earlier and file.path != root.path) or (has_own_prompt and follows_a_model):
        inherited["image"] = None
    settings = _on_top(replace(root, **inherited), keys)
    return source, replace(file, **{key: getattr(settings, key) or getattr(file, key) for key in _OF_IMAGES}), settings


def _keeping_messages(step: Step) -> Step:
    return replace(step, config=replace(step.config, output=replace(step.config.output, messages=True)))


def _on_top(section: Any, own: Mapping[str, Any]) -> Any:
    """The section with the step's keys in place of the root's."""
    if not own:
        return section
    kind = type(section)
    given = arguments(kind, own, section.NAME)
    for keys, displaced in _DISPLACING.get(section.NAME, ()):
        if any(given.get(key) not in (None, getattr(section, key)) for key in keys):
            given = _defaults(kind, displaced) | given
    if given.get("template_args"):
        given["template_args"] = section.template_args | given["template_args"]
    return replace(section, **given)


def _defaults(kind: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(kind, name, {}) for name in names}  # a mapping's default is no attribute of the class


def _schema_and_validators(sampling: dict[str, Any], inherited: Validators) -> tuple[dict[str, Any], Validators]:
    """Python code may give a step a Pydantic class as its schema."""
    if is_pydantic_class(kind := sampling.get("json_schema")):
        return sampling | {"json_schema": schema_of(kind)}, Validators(kind)
    return sampling, Validators() if sampling.keys() & {*CONSTRAINTS} else inherited


def _merged(questions: Mapping[Any, Any] | None, overrides: Mapping[str, Any]) -> dict[Any, Any]:
    """The questions, with the command line's keys on top."""
    merged = dict(questions or {})
    for name, keys in overrides.get("questions", {}).items():
        given = {"ask": merged[name]} if isinstance(merged.get(name), str) else merged.get(name) or {}
        merged[name] = {**given, **keys} if isinstance(keys, Mapping) else keys
    return merged


def _checked_name(given: Any, earlier: list[Step]) -> str:
    if not (isinstance(given, str) and _NAME.fullmatch(given)):
        cure = "Use up to 60 letters from a to z, digits and underscores, and start with a letter."
        if isinstance(given, bool):
            cure = "YAML reads yes, no, on and off so. Put the name in quotes."
        raise SetupError(f"A step is called {shown(given)}, which cannot name its folder and its table. {cure}")
    if given.lower() == INPUT:
        raise SetupError(f"A step is called {given}, which in a query is the input file. Rename the step.")
    if twin := next((step.name for step in earlier if step.name.lower() == given.lower()), None):
        raise SetupError(f"The steps {twin} and {given} would be one table in a query. Rename one.")
    return given


def _checked_keys(name: str, keys: Any) -> dict[str, Any]:
    """The step's keys, with a mapping for each section."""
    if not isinstance(keys, Mapping):
        raise SetupError(
            f"steps.{name} is {shown(keys)}: use its keys, as in {{model: qwen3-8b}} or {{sql: SELECT ...}}.\n"
            f"For the root config as it is, write {{}}. To leave the step out, add '~steps.{name}' to the command."
        )
    overrides = keys.get(OVERRIDES, {})
    own = {**keys, OVERRIDES: overrides}
    for section in _SECTIONS:
        own[section] = _section(f"steps.{name}.{section}", section, keys.get(section)) | overrides.get(section, {})
    dotted = [f"{section}.{key}" for section in _SECTIONS for key in own[section]]
    dotted += [str(key) for key in keys if key not in (*_SECTIONS, OVERRIDES)]
    known = [key for key in (*KEYS, *_SECTIONS, "sql") if key not in _OF_THE_WHOLE]
    for key in dotted:
        if key in _OF_THE_WHOLE and not (key == "logging.level" and isinstance(keys.get("logging"), str)):
            raise SetupError(f"steps.{name}.{key} cannot be set for one step. Set {key} for all.")
        if key not in (*known, "logging.level") or (key in keys and "." in key):
            raise _unknown(f"steps.{name}.", key, known)
        if "sql" in keys and key not in ("sql", *_OF_A_QUERY):
            raise SetupError(
                f"steps.{name} has sql, so it runs no model, and takes no {key}.\n"
                "To give a model the query's rows, make that input.sql."
            )
    for key, kinds, use in (("sql", str, "a query"), ("questions", Mapping | None, "a mapping of questions by name")):
        if key in keys and not isinstance(keys[key], kinds):
            raise SetupError(f"steps.{name}.{key} is {shown(keys[key])}: use {use}.")
    return own


def _section(key: str, section: str, given: Any) -> dict[str, Any]:
    """A section's keys. A group's may be given as the name of a choice, and a model's as a hub name or a folder."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if section not in CHOSEN_KEYS:
        example = next(name for name in KEYS if name.startswith(f"{section}.")).partition(".")[2]
        raise SetupError(f"{key} is {shown(given)}: use a section of keys, as in {{{example}: ...}}.")
    if given in choices_of(section):
        return keys_of_choice(section, given)
    if section == "model" and isinstance(given, str):
        return {"path": given}
    raise SetupError(f"There is no {key}={given}. Choose from {', '.join(choices_of(section))}.")


def _unknown(prefix: str, key: str, known: list[str]) -> SetupError:
    if key in known:
        section, _, name = key.partition(".")
        return SetupError(f"{prefix}{key} is written as one key. Nest it, as in {section}: {{{name}: ...}}.")
    error = unknown_key(key, known, "A step takes sql, questions and the sections that --help lists.")
    return SetupError(re.sub(r"(?<=called )|(?<=mean )|(?<= or )(?=\w+\.\w)", prefix, str(error)))
