"""``torch.compile`` as far as it goes without a driver.

Dynamo traces fake CUDA tensors, and its graph runs on the simulated ones. AOTAutograd and Inductor
need a driver, so they are left out.
"""

import dataclasses
from unittest import mock

import torch
from torch._subclasses.meta_utils import MetaTensorDescriber

from .runtime import Runtime
from .tensors import device_of

_COMPILE, _DESCRIBE = torch.compile, MetaTensorDescriber.describe_tensor
_REAL_CUDA = {name: getattr(torch.cuda, name) for name in Runtime().answers()}


def _describe_on_its_device(describer, tensor, **settings):
    return dataclasses.replace(_DESCRIBE(describer, tensor, **settings), device=device_of(tensor))


def compile_for(tensors, function, *, fullgraph, backend=None, mode=None, **settings):
    assert fullgraph, "the code between two graphs would run outside the simulation"

    def run_simulated(graph, example_inputs):
        def run(*inputs):
            with mock.patch.multiple(torch.cuda, **tensors.runtime.answers()), tensors:
                return graph(*inputs)

        return run

    def call(*arguments, **keywords):
        with (
            torch.overrides._pop_mode_temporarily(),  # or Dynamo would trace the simulation
            mock.patch.multiple(torch.cuda, **_REAL_CUDA),
            mock.patch.object(MetaTensorDescriber, "describe_tensor", _describe_on_its_device),
        ):
            return compiled(*arguments, **keywords)

    compiled = _COMPILE(function, backend=run_simulated, fullgraph=True, **settings)
    return call
