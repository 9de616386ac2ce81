"""Two simulated GPUs, on which the tests marked `gpu` run the Python that only a GPU reaches.

docs/gpu-checks.md says what this shows, and what it cannot.
"""

import contextlib
import functools
import importlib
from unittest import mock

import torch

from .backends import stand_ins
from .compiler import compile_for
from .runtime import Runtime
from .tensors import SimulatedTensors


@contextlib.contextmanager
def simulated_gpus():
    importlib.import_module("torch._dynamo")  # it keeps for good what it finds in `torch.cuda`
    mode = SimulatedTensors(Runtime())
    with (
        mock.patch.multiple(torch.cuda, **mode.runtime.answers()),
        mock.patch.object(torch, "compile", functools.partial(compile_for, mode)),
        stand_ins(),
        mode,
    ):
        yield
