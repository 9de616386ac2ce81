"""Builds one module, host or cuda, in place: the check has no use for the CPU's kernels."""

import sys
import sysconfig
from pathlib import Path

from buildsys import cuda, host, toolchain

if __name__ == "__main__":
    name, compiler = sys.argv[1], toolchain.find_compiler()
    if name == "cuda":
        cuda.is_wanted(compiler)  # with RJM_FAST_CUDA=1 it exits with the reason, if nvcc fails
    build = {"host": host.build, "cuda": cuda.build}[name]
    module = build(Path("build", f"gpu-check-{name}").resolve(), compiler)
    module.replace(Path("rjm_fast", f"{module.stem}{sysconfig.get_config_var('EXT_SUFFIX')}"))
