"""Describes compile and link steps, and has ninja run those that are out of date."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

CSRC = Path(__file__).resolve().parent.parent / "csrc"

_RULES = """\
rule compile
  command = $run -MD -MF $out.d -c $in -o $out
  description = compiling $out
  depfile = $out.d
  deps = gcc
rule link
  command = $run $in $libraries -o $out
  description = linking $out
"""


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _words(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


class Plan:
    """The steps of one build, whose files all go in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._text = _RULES

    def compile(self, source: Path, name: str, command: Sequence[str]) -> Path:
        output = Path(f"{name}.o")
        self._text += f"build {_path(output)}: compile {_path(source)}\n  run = {_words(command)}\n"
        return output

    def link(
        self,
        objects: Sequence[Path],
        name: str,
        command: Sequence[str],
        libraries: Sequence[str] = (),
    ) -> Path:
        self._text += (
            f"build {_path(Path(name))}: link {' '.join(map(_path, objects))}\n"
            f"  run = {_words(command)}\n  libraries = {_words(libraries)}\n"
        )
        return self.folder / name

    def run(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text(self._text)
        search = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        ninja = shutil.which("ninja", path=search)
        if ninja is None:
            raise RuntimeError("building rjm_fast's kernels needs ninja: pip install ninja")
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([ninja, "-C", str(self.folder), *jobs], check=True)
