"""Builds the extension modules with ninja. Everything else is in pyproject.toml."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))

from buildsys import cpu, cuda, toolchain

PURE = os.environ.get("RJM_FAST_PURE") or "0"
if PURE not in ("0", "1"):
    raise SystemExit(f"error: RJM_FAST_PURE must be 0, 1 or unset, got {PURE!r}")
if PURE == os.environ.get("RJM_FAST_CUDA") == "1":
    raise SystemExit("error: RJM_FAST_CUDA=1 asks for the kernels that RJM_FAST_PURE=1 leaves out")

COMPILER = toolchain.find_compiler()
BUILDERS = {}
if PURE == "1":
    print("rjm_fast is built as pure Python, without its C++ and CUDA kernels")
elif reason := toolchain.why_unusable(COMPILER):
    print(f"warning: rjm_fast will use its PyTorch fallback, as {reason}", file=sys.stderr)
else:
    BUILDERS["rjm_fast._cpu_kernels"] = cpu.build
if PURE == "0" and cuda.is_wanted(COMPILER):
    BUILDERS["rjm_fast._cuda_kernels"] = cuda.build


class NinjaBuild(build_ext):  # type: ignore[misc, unused-ignore]
    def run(self) -> None:
        # A module from an earlier build with other options would end up in the wheel.
        for module in Path(self.build_lib, "rjm_fast").glob("_*.so"):
            module.unlink()
        super().run()

    def build_extension(self, ext: Extension) -> None:
        module = BUILDERS[ext.name](Path(self.build_temp) / ext.name, COMPILER)
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(module), str(destination))


setup(
    ext_modules=[Extension(name, sources=[]) for name in BUILDERS],
    cmdclass={"build_ext": NinjaBuild},
)
