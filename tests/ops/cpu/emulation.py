"""Builds the kernels with the shapes and rounding of an instruction set that this processor lacks."""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from unittest.mock import patch

import nanobind
from filelock import FileLock

from paddlewheel.ops.cpu import instruction_sets
from paddlewheel.ops.cpu.isa import import_kernels
from tests.runners import crowded_backend

HERE = Path(__file__).parent
NATIVE, BUILT = HERE.parents[2] / "ops/cpu/native", HERE.parents[2] / "build/emulated"


@cache
def emulated_kernels(isa):
    """The module of `isa` under PW_EMULATE. It is barely optimized, since compiling takes longer than the tests do."""
    name, support = f"_emulated_{isa}", Path(nanobind.source_dir()) / "nb_combined.cpp"
    support = compiled("nanobind.o", ["-DNB_BUILD", "-c", support], [])
    defines = ("-DPW_EMULATE", f"-DPW_ISA_{isa}", f"-DPW_ISA=emulated_{isa}", f"-DPW_MODULE={name}", f"-I{HERE}")
    linking = ("-shared", "-pthread", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))
    arguments = ["-Og", "-Wno-psabi", *defines, *linking, NATIVE / "binding.cpp", support]
    library = compiled(f"{name}.so", arguments, [support, *sorted(NATIVE.iterdir()), HERE / "amx_model.h"])
    spec = importlib.util.spec_from_file_location(name, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compiled(name, arguments, sources):
    """Other test files and workers find it built, for as long as its sources stay as they are."""
    headers = Path(nanobind.source_dir()).parent / "ext/robin_map/include"
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing", "-w"),
        *(f"-I{path}" for path in (sysconfig.get_path("include"), nanobind.include_dir(), headers)),
        *arguments,
    ]
    digest = hashlib.sha256(repr([nanobind.__version__, command, *map(Path.read_bytes, sources)]).encode())
    target = BUILT / f"{digest.hexdigest()[:12]}-{name}"
    BUILT.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILT / f"{name}.lock"):
        if not target.exists():
            for stale in BUILT.glob(f"*-{name}"):
                stale.unlink()
            subprocess.run([*command, "-o", BUILT / name], check=True)
            (BUILT / name).rename(target)
    return target


def using(isa, emulated=False):
    """Backends that are opened in this context have `isa`, in emulation if the processor lacks it."""
    build = (isa, emulated_kernels(isa)) if emulated or isa not in instruction_sets() else import_kernels(isa)
    return patch("paddlewheel.ops.cpu.backend.import_kernels", lambda _: build)


def backend_on(isa, threads, emulated=False):
    with using(isa, emulated):
        return crowded_backend(threads)
