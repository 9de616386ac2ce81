"""Finds the C++ compiler and the flags that every file is built with."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

# No contraction: the single step and the separate backward pass must round alike.
COMPILE_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off")
MODULE_LINK_FLAGS = (
    ("-bundle", "-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-shared", "-s")
)


def user_flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def warnings_are_errors() -> bool:
    return os.environ.get("RJM_FAST_WERROR") == "1"


def warning_flags() -> list[str]:
    return ["-Wall", "-Wextra", "-Wshadow", *(["-Werror"] if warnings_are_errors() else [])]


def find_compiler() -> list[str]:
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    return user_flags("CXX") or [found]


def python_includes() -> list[str]:
    import pybind11

    paths = sysconfig.get_paths()
    folders = dict.fromkeys([pybind11.get_include(), paths["include"], paths["platinclude"]])
    return [word for folder in folders for word in ("-isystem", folder)]


def why_unusable(compiler: Sequence[str]) -> str | None:
    """Return what stops this compiler from building a Python extension, or None."""
    if sys.platform == "win32":
        return "the kernels are not ported to Windows"
    command = [*compiler, *COMPILE_FLAGS, *python_includes(), "-fsyntax-only", "-x", "c++", "-"]
    source = "#include <Python.h>\n#include <optional>\n"
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        return f"there is no C++ compiler ({error})"
    if done.returncode:
        return f"{compiler[0]} cannot compile C++17 with Python.h:\n{done.stderr}"
    return None


def _defines(compiler: Sequence[str], macro: str) -> bool:
    command = [*compiler, "-dM", "-E", "-x", "c++", "-"]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    return f"#define {macro} " in done.stdout


def target_machine(compiler: Sequence[str]) -> str:
    """Return the processor that the compiler builds for, which need not be this one."""
    return next((name for name in ("x86_64", "aarch64") if _defines(compiler, f"__{name}__")), "")


def kernel_flags(compiler: Sequence[str]) -> list[str]:
    # GCC would otherwise undo the interleaving of csrc/cpu/band.h.
    return ["-O3"] if _defines(compiler, "__clang__") else ["-O3", "-fno-tree-ter"]
