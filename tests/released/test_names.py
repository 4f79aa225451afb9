"""A program written against the release finds every module, name and parameter that it could have used."""

import re
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

from paddlewheel.moved import MOVED
from tests.released.surface import breaks

_TEXT = Path(__file__).with_name("names.txt").read_text("utf-8")
RELEASED = dict(re.findall(r"^(paddlewheel\S*)\n((?:  .*\n)*)", _TEXT, re.MULTILINE))


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_has_its_names_and_they_take_the_same_calls(path):
    module, faults = import_module(path), []
    for name, signature in re.findall(r"([\w.]+)(\(.*?\))?,", RELEASED[path]):
        target = reduce(getattr, name.split("."), module)
        faults += [f"{name}: {fault}" for fault in (breaks(signature[1:-1].split(), target) if signature else ())]
    assert not faults


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        (lambda a, b=1, c=2, **rest: 0, None),
        (lambda a=0, b=1, **rest: 0, None),
        (lambda a, **rest: 0, "b= is gone"),
        (lambda a, b, **rest: 0, "b is newly required"),
        (lambda a, b=1, *, c, **rest: 0, "c is newly required"),
        (lambda a, c=2, b=1, **rest: 0, "the order has changed"),
        (lambda a, b=1: 0, "**more is gone"),
    ],
)
def test_the_guard_tells_a_break_from_an_addition(now, fault):
    faults = breaks(["a", "b=", "**more"], now)
    assert fault in faults if fault else not faults


def test_an_old_path_gives_the_very_module_and_has_no_file():
    from paddlewheel.runner.job import journal as old
    from paddlewheel.runner.output import journal as new

    assert old is new
    assert new.__spec__.name == "paddlewheel.runner.output.journal"
    root = Path(__file__).parents[2]
    assert [path for path in MOVED if (root / f"{path.replace('.', '/')}.py").exists()] == []


def test_importing_the_package_loads_nothing_but_its_table_of_paths():
    script = "import sys; before = set(sys.modules); import paddlewheel; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names} == {
        "paddlewheel",
        "paddlewheel.moved",
    }
