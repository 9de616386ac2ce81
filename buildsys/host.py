"""Builds ``rjm_fast._host``, which shortens every call's way to its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from . import toolchain
from .ninja import CSRC, Plan


def build(folder: Path, compiler: Sequence[str]) -> Path:
    """Build the module in `folder` and return its path."""
    compiler, plan = [*compiler, *toolchain.user_flags("ARCHFLAGS")], Plan(folder)
    command = [*compiler, *toolchain.COMPILE_FLAGS, *toolchain.warning_flags(), "-O2"]
    command += [*toolchain.python_includes(), *toolchain.user_flags("CXXFLAGS")]
    objects = [plan.compile(CSRC / "host/module.cpp", "module", command)]
    link = [*compiler, *toolchain.MODULE_LINK_FLAGS, *toolchain.user_flags("LDFLAGS")]
    module = plan.link(objects, "_host.so", link)
    plan.run()
    return module
