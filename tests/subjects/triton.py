"""The Triton kernels: as emulated PTX, and on a GPU or else in the interpreter."""

import importlib.util
import os

import pytest
import torch

from ..triton_backend.emulated import EmulatedTriton
from .subject import EMULATED, Subject

INSTALLED = importlib.util.find_spec("triton") is not None
# Triton reads this once, when it is imported, so a process can only do one or the other.
INTERPRETED = INSTALLED and not torch.cuda.is_available()
if INTERPRETED:
    os.environ["TRITON_INTERPRET"] = "1"
    from ..triton_backend import interpreter

    interpreter.prepare()

needs_triton = pytest.mark.skipif(not INSTALLED, reason="needs Triton")
needs_interpreter = pytest.mark.skipif(not INTERPRETED, reason="needs Triton and no GPU")

SUBJECTS = [
    Subject(
        "triton-interpreted",
        name="triton",
        public=True,
        marks=(needs_interpreter, pytest.mark.slow),
        whole_suite=False,
    ),
    Subject("triton-ptx", make=EmulatedTriton, marks=(*EMULATED, needs_triton)),
    Subject("triton", device="cuda", public=True, marks=(pytest.mark.gpu, needs_triton)),
]
