"""Stand-ins for the GPU backends: the fallback's arithmetic, behind a kernel's rules."""

import functools
from unittest import mock

import torch

from rjm_fast import _backends
from rjm_fast._backends.fallback import FallbackBackend
from rjm_fast._backends.interface import Backend

from ..problems import guess_of, tensors_of
from .tensors import device_of


class StandIn(Backend):
    def __init__(self, name):
        self.name = name

    def describe(self):
        return "a stand-in on a simulated GPU"

    def refusal(self, device):
        return None if device.type == "cuda" else "it takes CUDA tensors"

    def kernel(self, name):
        if self.name == "cuda" and name != "softmax":  # as the real one, it leaves these to Triton
            return None
        return functools.partial(_launch, FallbackBackend().kernel(name))


def _launch(kernel, launch):
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        # A kernel gets bare addresses, so even a 0-d tensor must be on its device.
        devices = {device_of(tensor) for tensor in tensors_of(launch).values()}
        assert len(devices) == 1, f"a kernel is given addresses on {devices}"
        guess = guess_of(launch)
        if not (guess and guess == launch.problem.weighting.grad_output):
            kernel(launch)


def stand_ins():
    loaded = {name: StandIn(name) for name in ("cuda", "triton")}
    return mock.patch.multiple(_backends, _loaded=loaded, _picked={})
