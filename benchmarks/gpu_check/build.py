"""Builds the CUDA module in place: the check has no use for the CPU's kernels."""

import sysconfig
from pathlib import Path

from buildsys import cuda, toolchain

if __name__ == "__main__":
    compiler = toolchain.find_compiler()
    cuda.is_wanted(compiler)  # with RJM_FAST_CUDA=1 it exits with the reason, if nvcc fails
    module = cuda.build(Path("build", "gpu-check-cuda").resolve(), compiler)
    module.replace(Path("rjm_fast", f"{module.stem}{sysconfig.get_config_var('EXT_SUFFIX')}"))
