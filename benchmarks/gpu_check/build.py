"""Builds the CUDA module alone, in place: the check has no use for the CPU's."""

import sysconfig
from pathlib import Path

from buildsys import cuda, toolchain

if __name__ == "__main__":
    compiler = toolchain.find_compiler()
    cuda.is_wanted(compiler)  # with RJM_FAST_CUDA=1 it exits with the reason, if nvcc cannot work
    module = cuda.build(Path("build", "gpu-check-module").resolve(), compiler)
    module.replace(Path("rjm_fast", f"{module.stem}{sysconfig.get_config_var('EXT_SUFFIX')}"))
