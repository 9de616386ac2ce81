"""Stand-ins for the GPU backends: the fallback's arithmetic, behind a kernel's rules."""

import functools
from unittest import mock

import torch

from rjm_fast import _backends
from rjm_fast._backends.fallback import FallbackBackend
from rjm_fast._backends.interface import Backend

from .tensors import device_of, tensors_in


class StandIn(Backend):
    def __init__(self, name):
        self.name = name

    def describe(self):
        return "a stand-in on a simulated GPU"

    def refusal(self, device):
        return None if device.type == "cuda" else "it takes CUDA tensors"

    def compile(self, plan):
        return functools.partial(_launch, FallbackBackend().compile(plan))


def _launch(kernel, launch):
    with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
        # A kernel gets bare addresses, so even a 0-d tensor must be on its device.
        devices = {device_of(tensor) for tensor in tensors_in(launch)}
        assert len(devices) == 1, f"a kernel is given addresses on {devices}"
        if not (launch.guess and launch.guess == launch.grad_output):
            kernel(launch)


def stand_ins():
    loaded = {name: StandIn(name) for name in ("cuda", "triton")}
    return mock.patch.multiple(_backends, _loaded=loaded, _picked={})
