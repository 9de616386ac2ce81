"""The CUDA kernels: on a GPU, and as emulated PTX with a real GPU's limits and with tiny ones."""

import functools

import pytest

from ..cuda_backend.emulated import TINY_GPU, TINY_TUNING, EmulatedCuda
from .subject import EMULATED, Subject

SUBJECTS = [
    Subject("cuda", name="cuda", device="cuda", public=True, marks=(pytest.mark.gpu,)),
    Subject("cuda-ptx", make=EmulatedCuda, marks=EMULATED),
    Subject(
        "cuda-ptx-tiny",
        make=functools.partial(EmulatedCuda, TINY_GPU, TINY_TUNING, order=1),
        marks=EMULATED,
    ),
]
