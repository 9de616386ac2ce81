"""A loss comes in two forms, on logits and on hidden states. This is what autograd asks of each."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._backends import pick
from .._backends.interface import Backend
from .._base import checks
from .._base.checks import Tensors
from .._base.layout import Shape, real_dtype
from .._losses.loss import NO_EXTRAS, Extras, Loss, Result
from .._losses.problem import Problem
from .._vocab_parallel.shard import Shard
from .routes import Caller, Route

# What forward has already done of backward's work, by names that are the form's own.
Kept = dict[str, Any]
Gradients = dict[str, Tensor]  # by the names of the user's tensors


@dataclasses.dataclass
class Call:
    """All of a call but its tensors, which autograd must hold until backward."""

    options: dict[str, Any]  # checked: the loss's, `reduce`, `normalizer`, and the form's settings
    backend: str
    extras: Extras = NO_EXTRAS
    shard: Shard | None = None
    wanted: Sequence[str] = ()  # the tensors that need a gradient


class Backward(NamedTuple):
    """What a backward pass starts from, besides the call and its tensors."""

    wanted: Sequence[str]
    grad_output: Tensor
    grad_entropy: Tensor | None
    state: Tensor | None
    pivots: Tensor | None  # the predictions, if the state needs them
    kept: Kept

    def check(self, problem: Problem, rows: Shape) -> None:
        """Check the grad_outputs, which a compiled graph or a hook may have made."""
        real, device = real_dtype(problem.logits.dtype), problem.logits.device
        shape = rows + problem.loss.values_of_a_row() if self.grad_output.dim() else ()
        checks.check_saved("grad_output", self.grad_output, shape, real, device)
        if self.grad_entropy is not None:
            checks.check_saved("the entropy's grad_output", self.grad_entropy, rows, real, device)


class Form(abc.ABC):
    caller: ClassVar[Caller]  # its column in the table of routes
    # The tensors whose gradients `backward` gives. Every form's `sample_weight` gets one too.
    inputs: ClassVar[tuple[str, ...]]

    # Its registered operators: their names, and their arguments as a schema lists them.
    operator_names: tuple[str, str]  # of forward and backward
    tensors: str
    settings: ClassVar[str]  # the options that `settle` adds
    # The tensors among what it keeps. They are results of one operator and arguments of the other.
    kept_tensors: ClassVar[tuple[str, ...]] = ()

    def __init__(self, loss: type[Loss]) -> None:
        self.loss = loss

    def pick(self, call: Call, device: torch.device) -> Backend:
        if call.shard is not None and call.shard.backend is not None:
            return call.shard.backend
        return pick(call.backend, device, self.loss.kernel)

    @abc.abstractmethod
    def settle(self, call: Call, tensors: dict[str, Tensor], route: Route) -> None:
        """Make the choices that depend on the caller's context, and add them to the options."""

    @abc.abstractmethod
    def problem(self, call: Call, tensors: Tensors) -> Problem:
        """Check the user's tensors, traceably. The logits of the problem may be a stand-in."""

    @abc.abstractmethod
    def formula(self, call: Call, tensors: Tensors) -> Result:
        """Compute the result with ordinary torch operations, which autograd differentiates."""

    @abc.abstractmethod
    def forward(self, call: Call, tensors: Tensors, by_operator: bool) -> tuple[Result, Kept]:
        """Run the kernels. Under hooks and `by_operator`, the result always has a state."""

    @abc.abstractmethod
    def backward(
        self, call: Call, tensors: Tensors, backward: Backward, by_operator: bool
    ) -> Gradients:
        """Run the kernels that are left to run."""

    @abc.abstractmethod
    def fake_forward(self, call: Call, tensors: Tensors) -> tuple[Result, Kept]:
        """Allocate what `forward` returns to an operator."""

    @abc.abstractmethod
    def fake_backward(self, call: Call, tensors: Tensors, wanted: Sequence[str]) -> Gradients:
        """Allocate what `backward` returns to an operator."""

    def pivots(self, call: Call, tensors: Tensors, result: Result) -> Tensor | None:
        """Return the predictions, if backward needs them to read the state."""
        return None

    def finish_in_graph(self, call: Call, tensors: Tensors, backward: Backward) -> Gradients:
        """Return the gradients that traceable operations can make from what was kept."""
        return {}

    def syncs(self, call: Call) -> bool:
        """Whether its passes wait for a GPU, which a CUDA graph cannot."""
        return False

    def in_shape(self, result: Result, call: Call, tensors: Tensors) -> Result:
        """Give what has one value a row the shape of the user's positions."""
        return result


def reshaped(result: Result, row_dims: int, positions: Shape) -> Result:
    """Give the first `row_dims` dimensions of each value the shape of the user's positions."""

    def reshape(values: Tensor | None) -> Tensor | None:
        if values is None or values.dim() == 0:
            return values
        return values.reshape((*positions, *values.shape[row_dims:]))

    return Result(*map(reshape, result._replace(state=None)))
