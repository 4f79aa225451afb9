"""Keeps the module paths of earlier releases importable, with no stub file for each."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# A released path, and the modules that hold its names now.
MOVED = {
    "conf.command_line": ["runner.command.command_line"],
    "conf.sweep": ["runner.command.sweep"],
    "conf.tuned": ["runner.command.tuned"],
    "runner.job.copies": ["runner.output.copies"],
    "runner.job.fitting": ["runner.input.fitting"],
    "runner.job.folder": ["runner.output.folder"],
    "runner.job.interrupts": ["runner.interrupts"],
    "runner.job.journal": ["runner.output.journal"],
    "runner.job.json_rows": ["runner.input.json_rows"],
    "runner.job.openai_batch": ["runner.input.openai_batch", "runner.output.openai_batch"],
    "runner.job.prompts": ["runner.input.prompts"],
    "runner.job.readers": ["runner.input.readers"],
    "runner.job.records": ["runner.input.records"],
    "runner.job.rows": ["runner.input.rows"],
    "runner.job.sample": ["runner.input.sample"],
    "runner.job.settings": ["runner.input.settings", "runner.output.settings"],
    "runner.job.summary": ["runner.output.summary"],
    "runner.job.table_rows": ["runner.input.table_rows"],
    "runner.report.sweep": ["runner.sweep.page"],
}
_PREFIX = f"{__package__}."


class _Forwarder:
    """A finder and a loader, for `sys.meta_path`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]  # importlib.abc is slow to import

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(_PREFIX + home) for home in MOVED[module.__name__.removeprefix(_PREFIX)]]
        if len(homes) == 1:  # the very module, so that what is set under one path shows under the other
            sys.modules[module.__name__] = homes[0]
        else:
            vars(module).update(item for home in homes for item in vars(home).items() if item[0][:2] != "__")


def forward_old_paths() -> None:
    sys.meta_path.append(_Forwarder())
