"""What a backend is given, and what it must write."""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from .._losses.loss import NO_EXTRAS, NO_RESULT, Result
from .._losses.problem import Problem, SomeLoss
from .._losses.weighting import Weighting

_TRIAL_ROWS, _TRIAL_CLASSES = 5, 1003


class BackendUnavailableError(RuntimeError):
    """Says why a backend cannot run on this machine, or cannot run this work."""


class Stage(enum.IntEnum):
    FORWARD = 0  # writes the result
    BACKWARD = 1  # writes the gradient, from the result's state if the loss keeps one
    STEP = 2  # writes both in one visit to each row, to the same bits
    SUMS = 3  # writes a shard's sums and prediction, and the moment in place of the entropy


class Work(Protocol):
    """What a kernel takes."""

    @property
    def kernel(self) -> str:
        """The kernel's name in a backend's table."""

    @property
    def device(self) -> torch.device: ...

    def trial(self, backend: Backend) -> list[Tensor]:
        """Run a small, fixed piece of such work on the same device, and return what it gave."""


@dataclasses.dataclass(slots=True)
class Launch(Generic[SomeLoss]):
    """Work for a loss's kernel. Its outputs are allocated, and they decide its stage."""

    problem: Problem[SomeLoss]
    result: Result = NO_RESULT  # contiguous, unless the loss has no classes
    grad: Tensor | None = None  # like the logits, with its own strides; it may be the logits
    sums: Tensor | None = None  # contiguous: the planes of `row_math.RowSums` before the moment
    owns_logits: bool = False  # whether nobody needs the logits afterwards

    @property
    def kernel(self) -> str:
        return self.problem.loss.kernel

    @property
    def device(self) -> torch.device:
        return self.problem.logits.device

    @property
    def stage(self) -> Stage:
        if self.result.loss is not None:
            return Stage.FORWARD if self.grad is None else Stage.STEP
        return Stage.BACKWARD if self.sums is None else Stage.SUMS

    def trial(self, backend: Backend) -> list[Tensor]:
        """Return a step's loss and gradient. It draws no random number."""
        loss, device = self.problem.loss, self.problem.logits.device
        ramp = torch.arange(_TRIAL_ROWS * _TRIAL_CLASSES, dtype=torch.float32, device=device)
        logits = ramp.view(_TRIAL_ROWS, _TRIAL_CLASSES).sin() * 3
        weighting = Weighting(divisor=None if loss.kernel_counts_rows else 2.0)
        problem = Problem(loss.example(logits), logits, weighting)
        result = problem.new_result(NO_EXTRAS, problem.rows(), with_state=True)
        assert result.loss is not None
        outputs = [result.loss.fill_(torch.nan), torch.full_like(logits, torch.nan)]
        backend.run(Launch(problem, result, outputs[1]))
        return outputs


Kernel = Callable[[Any], None]  # of its own kind of `Work`


class Backend(abc.ABC):
    """A table of kernels, for the tensors of some devices. It knows nothing of autograd.

    A target out of range raises `IndexError` for CPU tensors. Elsewhere it counts with weight 1,
    and its row gets a NaN loss and gradient. No stage reads out of bounds, whatever the targets
    hold by then. All backends keep the same state.
    """

    name: str
    kernels: Mapping[str, Kernel]
    checks_targets = False  # whether its kernels raise that error by themselves
    skips_right_guess = True  # whether backward does next to nothing if the guess was right
    needs_state = True  # whether a step must be given a state, even if nothing will read it

    @abc.abstractmethod
    def describe(self) -> str:
        """Return a line for ``rjm-fast info``."""

    def refusal(self, device: torch.device) -> str | None:
        """Return why tensors on `device` cannot be taken, or None if they can."""
        return None

    def kernel(self, name: str) -> Kernel | None:
        return self.kernels.get(name)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_like(tensor, dtype=dtype)

    def of_all_shards(self, values: Tensor) -> Tensor:
        """Stack the values of every rank that has a shard of the classes."""
        return values.unsqueeze(0)

    def run(self, work: Work) -> None:
        kernel = self.kernel(work.kernel)
        if kernel is None:
            raise BackendUnavailableError(
                f"backend {self.name!r} has no kernel for the {work.kernel} loss; use 'auto'"
            )
        if isinstance(work, Launch):
            problem = work.problem
            if not problem.logits.numel():
                return _run_without_logits(work)
            if not self.checks_targets and problem.logits.is_cpu:
                problem.loss.check_values()
        return kernel(work)


def _run_without_logits(launch: Launch) -> None:
    result, divisor = launch.result, launch.problem.weighting.divisor
    if result.loss is not None:
        result.loss.zero_().div_(0.0 if divisor is None else divisor)
        if result.state is not None:
            result.state.zero_()
