"""What the two emulated backends share: a launch's memory, and a report of what it did."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import torch

from rjm_fast._backends.triton import sampling

from ..problems import guess_of, outputs_of, tensors_of
from .emulator import Memory


class KernelRun(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    instructions: int  # of PTX, summed over the warps


class Emulated:
    """Goes ahead of a GPU backend in a class's bases, and gives it CPU tensors.

    After a `run`, `runs` lists its launches and `traffic` counts a tensor's bytes.
    """

    order = 0  # of blocks and warps, as `Kernel.run` takes it
    rewrite = str  # of each kernel's text, for a test to plant a fault
    _memory = None

    def refusal(self, device):
        return None

    def kernel(self, name):
        run = super().kernel(name)
        return run and functools.partial(self.run_emulated, run)

    def run_emulated(self, run, launch):
        with self.memory_of(launch):
            run(launch)

    def traffic(self, name):
        return self._memory.traffic(name)

    def execute(self, name, kernel, blocks, threads, shared_bytes, parameters):
        count = kernel.run(self._memory, blocks, threads, shared_bytes, parameters, self.order)
        self.runs.append(KernelRun(name, blocks, threads, shared_bytes, count))

    @contextlib.contextmanager
    def memory_of(self, launch):
        """Open the launch's tensors to `execute`, and those that the backend allocates for it."""
        self._memory, self.runs = Memory(), []
        outputs = outputs_of(launch)
        accumulates = getattr(launch, "accumulates", False)
        for name, tensor in tensors_of(launch).items():
            self._memory.map(name, tensor, accumulates or name not in outputs, name in outputs)
        new_empty, bags_of = torch.Tensor.new_empty, sampling.bags_of

        def open_bags(product):
            bags = bags_of(product)
            for name, tensor in bags._asdict().items():
                self._memory.map(name, tensor)
            return bags

        def new_workspace(*arguments, **keywords):
            tensor = new_empty(*arguments, **keywords)
            self._memory.map("workspace", tensor, holds_data=False, writable=True)
            return tensor

        with (
            mock.patch.object(torch.Tensor, "new_empty", new_workspace),
            mock.patch.object(sampling, "bags_of", open_bags),
        ):
            yield
        excused = {"workspace", *(() if guess_of(launch) is None else ["grad"])}
        unwritten = self._memory.native.partly_unwritten() - excused
        assert not unwritten, f"results are left unwritten: {unwritten}"
