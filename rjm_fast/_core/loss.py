"""What makes one fused loss differ from another, and its two passes on a backend's kernels."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backends.interface import (
    NO_EXTRAS,
    Backend,
    Extras,
    Launch,
    Options,
    Outputs,
    Problem,
    Result,
    Stage,
    new_result,
    real_dtype,
    state_size,
)
from . import checks, formula, guess, memory

Tensors = Mapping[
    str, Tensor
]  # those that the user gave, by their names, in the order of `tensors`
Shape = tuple[int, ...]


class Loss(abc.ABC):
    """A loss on logits. Its problem is a named tuple with `logits`, `options` and `plan()`."""

    tensors: ClassVar[str]  # as an operator's schema lists them, `input` first
    # A named tuple with `reduce` and `divisor`. Those of its fields that have a `kernel_type` in
    # the table of options travel through the operators.
    options_type: ClassVar[Any]
    keeps_state: ClassVar[bool] = False  # whether backward reads what forward wrote

    @abc.abstractmethod
    def check(self, tensors: Tensors, options: Any) -> tuple[Any, Shape]:
        """Return the problem of dense tensors, and the shape of the unreduced loss.

        It raises `TypeError` or `ValueError`, must be traceable, and runs again in backward.
        """

    @abc.abstractmethod
    def formula(self, problem: Any, extras: Extras) -> Outputs:
        """Compute the outputs with differentiable torch operations."""

    def new_result(
        self, problem: Any, extras: Extras, positions: Shape, with_state: bool
    ) -> Result:
        """Allocate the outputs. If no state is kept, a stand-in ties the two operators."""
        shape, real = () if problem.options.reduce else positions, real_dtype(problem.logits.dtype)
        loss = problem.logits.new_empty(shape, dtype=real)
        row_loss = loss.new_empty(positions) if extras.row_loss else None
        return Result(loss, loss.new_zeros(1) if with_state else None, None, None, None, row_loss)

    def as_input(self, grad: Tensor, input: Tensor, options: Any) -> Tensor:
        """Give the gradient of the problem's logits the shape of the user's."""
        return grad if grad.shape == input.shape else grad.reshape(input.shape)

    def check_saved(
        self, problem: Any, positions: Shape, state: Tensor | None, pivots: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return what forward saved, once it is safe for a kernel."""
        return None, None

    def lay_out(self, grad_output: Tensor) -> Tensor:
        """Give an unreduced loss's grad_output the strides that the kernels take."""
        return grad_output.contiguous()

    def run_forward(
        self,
        problem: Any,
        positions: Shape,
        extras: Extras,
        backend: Backend,
        may_guess: bool,
        with_state: bool,
    ) -> tuple[Result, guess.Guess | None]:
        """Run forward and, if its grad_output can be guessed, backward in the same step."""
        guessed = grad = None
        if may_guess and problem.options.reduce:  # one value a row does not repeat
            guessed, grad = guess.make(problem.logits, backend)
        if not with_state and self.keeps_state:
            # A right guess never reads the state, and a wrong one can repeat the step instead.
            with_state = backend.needs_state or (may_guess and grad is None)
        result = self.new_result(problem, extras, positions, with_state)
        if guessed is None or grad is None:
            backend.run(Launch(Stage.FORWARD, problem, *result))
        else:
            backend.run(Launch(Stage.STEP, problem, *result, None, grad, guessed.grad_output))
        return result, guessed

    def run_backward(
        self,
        tensors: Tensors,
        options: Any,
        backend: Backend,
        saved: tuple[Tensor | None, Tensor | None],
        grad_output: Tensor,
        guessed: tuple[Tensor, float] | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        """Return the input's gradient. `guessed` is one that was written for some grad_output.

        Hooks, a compiled graph and writes to ``.data`` can each have changed a tensor's shape,
        dtype or strides since forward, so all are checked again.
        """
        try:
            problem, positions = self.check(tensors, options)
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"a tensor must still be as forward saw it: {error}") from error
        logits = problem.logits
        dtype, device = logits.dtype, logits.device
        state, pivots = self.check_saved(problem, positions, *saved)
        by_row = grad_output.dim() > 0
        shape = positions if by_row else ()
        checks.check_saved("grad_output", grad_output, shape, real_dtype(dtype), device)
        if by_row:
            grad_output = self.lay_out(grad_output)

        assumed = None
        if guessed is not None:
            grad, assumed = guessed
            checks.check_saved("input", logits, grad.shape, grad.dtype, grad.device)
        elif overwrite and not memory.overlaps_itself(logits):
            torch.autograd.graph.increment_version(logits)
            grad = logits.detach()
        else:
            grad = backend.new_gradient(logits)
        if state is None and self.keeps_state:
            result = self.new_result(problem, NO_EXTRAS, positions, backend.needs_state)
            backend.run(Launch(Stage.STEP, problem, *result, None, grad, grad_output))
        else:
            backend.backward(problem, state, pivots, grad, grad_output, assumed)
        return self.as_input(grad, tensors["input"], options)


class SoftmaxLoss(Loss):
    """RJM, cross entropy and all between."""

    tensors = "Tensor input, Tensor target, Tensor? weight, Tensor? sample_weight"
    options_type = Options
    keeps_state = True
    check = staticmethod(checks.check_problem)
    formula = staticmethod(formula.evaluate)
    new_result = staticmethod(new_result)

    def check_saved(
        self, problem: Problem, positions: Shape, state: Tensor | None, pivots: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        if state is None:
            return None, None
        real, device = real_dtype(problem.logits.dtype), problem.logits.device
        checks.check_saved("the saved state", state, (state_size(problem),), real, device)
        memory.require_readable({"the saved state": state})
        if problem.target.dtype is torch.int64:
            return state.contiguous(), None
        if pivots is None:
            raise RuntimeError("target must still hold class indices, got probabilities")
        checks.check_saved("the saved pivots", pivots, positions, torch.int64, device)
        memory.require_readable({"the saved pivots": pivots})
        return state.contiguous(), pivots.contiguous()
