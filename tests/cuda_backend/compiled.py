"""The extension module as nvcc builds it, and what cuobjdump finds in it."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from buildsys import cuda

from ..native import builds, remote
from ..native.sass import loops_over_logits


@functools.cache
def module():
    if cuda.find_nvcc() is None:
        remote.missing("needs nvcc")
    return builds.cuda_module()


def dump(option):
    built, triton = module(), importlib.util.find_spec("triton")
    folders = [os.environ["PATH"], str(Path(cuda.find_nvcc()).parent)]
    if triton is not None:  # it carries the two tools, which a small toolkit lacks
        folders.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    path = os.pathsep.join(folders)
    if not (shutil.which("cuobjdump", path=path) and shutil.which("nvdisasm", path=path)):
        remote.missing("needs cuobjdump and nvdisasm, from the CUDA toolkit or from Triton")
    return subprocess.check_output(["cuobjdump", option, built], env={"PATH": path}, text=True)


def by_kernel(text, opening):
    """Split a dump where `opening` precedes a kernel's name: {(architecture, name): text}."""
    kernels = {}
    for section in re.split(r"Fatbin \w+ code:", text)[1:]:
        architecture = re.search(r"arch = (\w+)", section)[1]
        _, *pieces = re.split(rf"{opening}(\w+)", section)
        for name, body in zip(pieces[::2], pieces[1::2], strict=True):
            kernels[architecture, name] = body
    return kernels


if __name__ == "__main__":
    kernels = by_kernel(dump("-sass"), "Function : ")
    for variant, options in ((0, "none"), (3, "label smoothing"), (1, "softcap")):
        pattern = rf"sm_90.*WideRowsI13__nv_bfloat16L\w+VariantE{variant}"
        (sass,) = (text for key, text in kernels.items() if re.search(pattern, str(key)))
        summing, writing = loops_over_logits(sass, 2)
        plain, with_stats = (loop + min(writing) for loop in sorted(summing))
        print(f"{options}: {plain:.1f} instructions a logit, or {with_stats:.1f} with statistics")
