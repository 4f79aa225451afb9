"""Builds the kernels with the shapes and rounding of an instruction set that this processor lacks."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind

BINDING = Path(__file__).parents[3] / "ops/cpu/native/binding.cpp"


def emulated_kernels(isa, folder):
    """The module of `isa` under PW_EMULATE. It is barely optimized, since compiling takes longer than the tests do."""
    sources = Path(nanobind.source_dir())
    includes = (sysconfig.get_path("include"), nanobind.include_dir(), sources.parent / "ext/robin_map/include")
    compiler = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing", "-w"),
        *(f"-I{path}" for path in includes),
    ]
    support, library = folder / "nanobind.o", folder / "_emulated.so"
    subprocess.run([*compiler, "-DNB_BUILD", "-c", sources / "nb_combined.cpp", "-o", support], check=True)
    defines = ("-DPW_EMULATE", f"-DPW_ISA_{isa}", "-DPW_ISA=emulated", "-DPW_MODULE=_emulated")
    linking = ("-shared", "-pthread", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))
    subprocess.run([*compiler, "-Og", "-Wno-psabi", *defines, *linking, BINDING, support, "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("_emulated", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
