"""What the two emulated backends share: a launch's memory, and a report of what it did."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from rjm_fast._backends.interface import Stage

from .emulator import Memory

_RESULTS = ("loss", "state", "nll", "prediction", "entropy", "row_loss", "sums")


class KernelRun(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    instructions: int  # of PTX, summed over the warps


class Emulated:
    """Goes ahead of a GPU backend in a class's bases, and gives it CPU tensors.

    After a `run`, `kernels` lists its launches and `traffic` counts a tensor's bytes.
    """

    order = 0  # of blocks and warps, as `Kernel.run` takes it
    rewrite = str  # of each kernel's text, for a test to plant a fault
    _memory = None

    def refusal(self, device):
        return None

    def compile(self, plan):
        launcher = super().compile(plan)

        def launch_in_memory(launch):
            with self.memory_of(launch):
                launcher(launch)

        return launch_in_memory

    def traffic(self, name):
        return self._memory.traffic(name)

    def execute(self, name, kernel, blocks, threads, shared_bytes, parameters):
        count = kernel.run(self._memory, blocks, threads, shared_bytes, parameters, self.order)
        self.kernels.append(KernelRun(name, blocks, threads, shared_bytes, count))

    @contextlib.contextmanager
    def memory_of(self, launch):
        """Open the launch's tensors to `execute`, and those that the backend allocates for it."""
        self._memory, self.kernels = Memory(), []
        outputs = {"grad", *(() if launch.stage is Stage.BACKWARD else _RESULTS)}
        given = launch.problem._asdict() | launch.problem.options._asdict() | launch._asdict()
        for name, tensor in given.items():
            if isinstance(tensor, torch.Tensor):
                self._memory.map(name, tensor, name not in outputs, name in outputs)
        new_empty = torch.Tensor.new_empty

        def new_workspace(*arguments, **keywords):
            tensor = new_empty(*arguments, **keywords)
            self._memory.map("workspace", tensor, holds_data=False, writable=True)
            return tensor

        with mock.patch.object(torch.Tensor, "new_empty", new_workspace):
            yield
        excused = {"workspace", *(() if launch.guess is None else ["grad"])}
        unwritten = self._memory.native.partly_unwritten() - excused
        assert not unwritten, f"results are left unwritten: {unwritten}"
