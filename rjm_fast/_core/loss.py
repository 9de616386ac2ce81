"""What makes one fused loss differ from another."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backends.interface import (
    Extras,
    Options,
    Outputs,
    Problem,
    Result,
    new_result,
    real_dtype,
    state_size,
)
from . import checks, formula

# Those that the user gave, by their names, in the order of `Loss.tensors`.
Tensors = Mapping[str, Tensor]
Shape = tuple[int, ...]


class Loss(abc.ABC):
    """A loss on logits. Its problem is a named tuple with `logits`, `options` and `plan()`."""

    tensors: ClassVar[str]  # as an operator's schema lists them, `input` first
    # A named tuple with `reduce` and `divisor`. Those of its fields that have a `kernel_type` in
    # the table of options travel through the operators.
    options_type: ClassVar[Any]
    keeps_state: ClassVar[bool] = False  # whether backward reads what forward wrote
    differentiable_entropy: ClassVar[bool] = False  # or else only the loss has a gradient

    @abc.abstractmethod
    def check(self, tensors: Tensors, options: Any) -> tuple[Any, Shape]:
        """Return the problem of dense tensors, and the shape of the unreduced loss.

        It raises `TypeError` or `ValueError`, and must be traceable. Whether it raises may depend
        only on what `host.structure` sees, since it runs once for each structure.
        """

    def convert(self, tensors: Tensors, options: Any) -> tuple[Any, Shape]:
        """Do as `check`, for a structure that has passed it."""
        return self.check(tensors, options)

    @abc.abstractmethod
    def formula(self, problem: Any, extras: Extras) -> Outputs:
        """Compute the outputs with differentiable torch operations."""

    def new_result(
        self, problem: Any, extras: Extras, positions: Shape, with_state: bool
    ) -> Result:
        """Allocate the outputs. If no state is kept, a stand-in ties the two operators."""
        shape, real = () if problem.options.reduce else positions, real_dtype(problem.logits.dtype)
        loss = problem.logits.new_empty(size=shape, dtype=real)
        row_loss = loss.new_empty(positions) if extras.row_loss else None
        return Result(loss, loss.new_zeros(1) if with_state else None, None, None, None, row_loss)

    def as_input(self, grad: Tensor, input: Tensor, options: Any) -> Tensor:
        """Give the gradient of the problem's logits the shape of the user's."""
        return grad if grad.ndim == input.ndim else grad.reshape_as(input)

    def convert_saved(
        self, problem: Any, state: Tensor | None, pivots: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return what forward saved, as backward's kernel takes it."""
        return None, None

    def lay_out(self, grad_output: Tensor) -> Tensor:
        """Give an unreduced loss's grad_output the strides that the kernels take."""
        return grad_output.contiguous()


class SoftmaxLoss(Loss):
    """RJM, cross entropy and all between."""

    tensors = "Tensor input, Tensor target, Tensor? weight, Tensor? sample_weight"
    options_type: ClassVar[Any] = Options
    keeps_state = True
    check = staticmethod(checks.check_problem)
    convert = staticmethod(checks.as_problem)
    formula = staticmethod(formula.evaluate)
    new_result = staticmethod(new_result)

    def convert_saved(
        self, problem: Problem, state: Tensor | None, pivots: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        if state is None:
            return None, None
        if (size := state_size(problem)) != state.numel():  # no structure shows this
            raise RuntimeError(f"the saved state must still have {size} values, got {len(state)}")
        indexed = pivots is None or problem.target.dtype is torch.int64
        return state.contiguous(), None if indexed else pivots.contiguous()  # type: ignore[union-attr]
