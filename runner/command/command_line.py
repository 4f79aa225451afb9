"""The edge between Hydra and the program: plain values go in, and an exit status comes out."""

import functools
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from loguru import logger
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from ...ops import SetupError
from ..job.config import arguments, unknown_key
from ..job.outcome import Invocation, Outcome, Status
from .folders import register_resolvers

SHIPPED = Path(__file__).parents[2] / "conf"
PARSE_ERROR = 1  # Hydra's own status
_QUOTING = (
    "A value with commas, quotes, brackets, ! or letters beyond ASCII needs quotes inside the shell's, and ${ needs a "
    "backslash:\n  'input.prompt=\"Hello, Zoë! What is \\${x}?\"'\nOr put the text in a file, and use input.path."
)
# In these texts, typed on the command line, \n is a line break. In a stop string \t and \r count too.
_ESCAPED_KEYS = ("input.prompt", "input.template", "input.system")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}

register_resolvers()


class Speed(float):
    """What a job gives Hydra: a number for a sweeper to raise, with the outcome attached for a callback."""

    outcome: Outcome

    @classmethod
    def of(cls, outcome: Outcome) -> "Speed":
        speed = cls(outcome.tokens_per_second)
        speed.outcome = outcome
        return speed


def command(config_path: str, config_name: str) -> Callable[[Callable[[DictConfig], Outcome]], Callable[[], NoReturn]]:
    """Like `hydra.main`, but a mistake gets a few plain lines, and no job's failure ends a sweep."""

    def decorate(job: Callable[[DictConfig], Outcome]) -> Callable[[], NoReturn]:
        @functools.wraps(job)
        def run_all() -> NoReturn:
            outcomes: dict[str, Outcome] = {}  # by their overrides, which a search may come to twice

            @hydra.main(config_path=config_path, config_name=config_name, version_base="1.3")
            @functools.wraps(job)
            def run_one(composed: DictConfig) -> float:
                overrides = str(HydraConfig.get().overrides.task)
                outcome = outcomes[overrides] = outcomes.get(overrides) or _outcome_of(job, composed)
                if outcome.status == Status.INTERRUPTED or (outcome.status and not in_sweep()):
                    sys.exit(int(outcome.status))
                return Speed.of(outcome)

            with _own_process():
                run_one()
            sys.exit(int(Status.ROWS_FAILED if any(one.status for one in outcomes.values()) else Status.DONE))

        return run_all

    return decorate


def in_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def plain_values(composed: DictConfig) -> dict[str, Any]:
    """The config with its interpolations resolved, once: from here on, text is only text."""
    values = with_typed_line_breaks(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    with suppress(KeyError, TypeError):  # a section that is gone is named by the checks that follow
        values["sampling"]["stop"] = _unescape(values["sampling"]["stop"], "ntr")
    for section in ("device", "speculation", "runner"):
        if not isinstance(values.get(section), dict) or "_target_" not in values[section]:
            raise SetupError(f"The config's {section} section names no _target_. See --help for the choices.")
    return values


def with_typed_line_breaks(values: Any) -> dict[str, Any]:
    typed = {override.partition("=")[0].lstrip("+") for override in task_overrides(HydraConfig.get())}
    for key in typed.intersection(_ESCAPED_KEYS):
        name = key.removeprefix("input.")
        values["input"][name] = _unescape(values["input"][name], "n")
    return dict(values)


def task_overrides(settings: Any) -> list[str]:
    """As they were typed, from Hydra's own section."""
    words: Any = OmegaConf.to_container(settings.overrides.task)
    return list(words)


def target_of(section: dict[str, Any], name: str) -> Callable[..., Any]:
    """The section's `_target_` with the section's keys bound to it, checked but not yet called."""
    try:
        target = hydra.utils.get_object(section["_target_"])
    except ImportError as error:
        raise SetupError(f"{name}._target_ cannot be imported: {error.__cause__ or error}") from None
    keys = {key: value for key, value in section.items() if key not in ("_target_", "_convert_")}
    return functools.partial(target, **arguments(target, keys, name))


def invocation(composed: DictConfig) -> Invocation:
    """Hydra would write `.hydra/` before the job checks whose folder this is, so the job writes it."""
    settings: Any = HydraConfig.get()
    folder = Path(settings.runtime.output_dir)
    records = {"config": composed, "hydra": HydraConfig.instance().cfg, "overrides": settings.overrides.task}
    files = {f".hydra/{name}.yaml": OmegaConf.to_yaml(record) for name, record in records.items()}
    top = Path(settings.sweep.dir).absolute() if in_sweep() else folder
    return Invocation(near(folder), _resume_command(near(top)), files)


def _outcome_of(job: Callable[[DictConfig], Outcome], composed: DictConfig) -> Outcome:
    try:
        return job(composed)
    except KeyboardInterrupt:  # one that the job did not see, and so has not answered
        print(f"Interrupted. To go on, run:\n  {invocation(composed).resume_command}", file=sys.stderr)
        return Outcome(Status.INTERRUPTED)
    except (SetupError, OmegaConfBaseException) as error:
        message = str(error) if isinstance(error, SetupError) else _config_mistake(error)
        complain(message)
        return Outcome(Status.UNUSABLE, error=message)
    finally:
        with suppress(OSError, OmegaConfBaseException):  # Hydra named this folder: keep it only if it was used
            if in_sweep() or OmegaConf.select(composed, "output.dir") is None:
                Path(HydraConfig.get().runtime.output_dir).rmdir()


@contextmanager
def _own_process() -> Iterator[None]:
    """Take over what is global to a process, and turn what Hydra raises into a message and a status."""
    logger.remove()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print the error its own way, and exit with 1
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(int(Status.INTERRUPTED))
    except OverrideParseException as error:
        complain(f"The override {error.override} cannot be parsed.\n{_QUOTING}", PARSE_ERROR)
    except (HydraException, OmegaConfBaseException) as error:
        complain(_config_mistake(error), Status.UNUSABLE)
    except OSError as error:
        complain(f"{error.filename} cannot be used: {error.strerror}. Choose another output.dir.", Status.UNUSABLE)


def _config_mistake(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file == "hydra/sweeper/optuna":
        return "Tuning needs Hydra's Optuna sweeper: pip install 'paddlewheel[sweep]'"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        other = " For any other checkpoint, set model.path to its hub name or folder." if "model" in text else ""
        return f"There is no {group}={choice}. Choose from {', '.join(error.options)}.{other}"
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return str(unknown_key(unknown[1], _known_keys()))
    if isinstance(error, ConfigCompositionException) and text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}. For a sweep, add -m. For a list, use [a,b].\n{_QUOTING}"
    if isinstance(error, OmegaConfBaseException):
        hint = f"\n{_QUOTING}" if isinstance(error, InterpolationResolutionError | GrammarParseError) else ""
        return f"{error.full_key or 'The config'}: {text.splitlines()[0]}{hint}"
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    hint = f"\n{_QUOTING}" if isinstance(error.__cause__, GrammarParseError) else ""
    return text.partition("\n\n")[0] + cause + hint


def _known_keys() -> list[str]:
    with hydra.initialize_config_dir(str(SHIPPED), version_base="1.3"):
        composed = hydra.compose("config")
    sections = {str(name): section for name, section in composed.items() if isinstance(section, DictConfig)}
    return [*map(str, composed), *(f"{name}.{key!s}" for name, section in sections.items() for key in section)]


def complain(message: str, status: int | None = None) -> None:
    sink = logger.add(sys.stderr, format="Error: {message}", colorize=False)
    logger.error("{}", message)
    logger.remove(sink)
    if status is not None:
        sys.exit(int(status))


def _unescape(value: Any, letters: str) -> Any:
    """Turn \\n and its like into what they stand for. A doubled backslash before the letter keeps it as it is."""
    if isinstance(value, list):
        return [_unescape(item, letters) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(rf"\\(\\(?=[{letters}])|[{letters}])", lambda match: _ESCAPES[match[1]], value)


def _resume_command(folder: Path) -> str:
    words = [word for word in sys.argv[1:] if not re.match(r"\+*output\.(dir|overwrite)=", word)]
    plain = re.fullmatch(r"[\w/.-]*[A-Za-z/][\w/.-]*", str(folder), re.ASCII)
    escaped = str(folder).replace('"', '\\"').replace("${", "\\${")
    # Overrides must stand together, so this one goes after the last of them.
    place = max(
        (at + 1 for at, word in enumerate(words) if "=" in word and not word.startswith("-")), default=len(words)
    )
    words.insert(place, f"output.dir={folder}" if plain else f'output.dir="{escaped}"')
    return shlex.join(program() + words)


def program() -> list[str]:
    """How the user calls this program."""
    return ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]


def near(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
