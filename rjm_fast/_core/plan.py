"""A loss's two passes on a backend, for all the calls that have one structure."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._backends import host
from .._backends.interface import (
    NO_EXTRAS,
    Backend,
    Extras,
    Launch,
    Launcher,
    Result,
    Stage,
    real_dtype,
)
from . import checks, memory
from .guess import Guess
from .loss import Loss, Shape, Tensors

_FORWARD, _BACKWARD, _STEP = Stage.FORWARD, Stage.BACKWARD, Stage.STEP  # an enum is slow to read
_STATE_FROM_CLASSES = 128

Saved = tuple[Tensor | None, Tensor | None]  # forward's state and pivots


@dataclasses.dataclass(slots=True)
class CallPlan:
    loss: Loss
    backend: Backend
    extras: Extras = NO_EXTRAS
    differentiated: bool = False  # whether there will be a backward pass
    may_guess: bool = False
    with_state: bool = False  # even if forward writes the gradient
    overwrites: bool = False  # whether backward may write the gradient over the input
    tracks_versions: bool = False  # whether some tensor escapes autograd's own check
    # Forward's by stage, and backward's by the structure of what it is given.
    launchers: dict[Hashable, Launcher] = dataclasses.field(default_factory=dict)

    def forward(self, problem: Any, positions: Shape) -> tuple[Result, Guess | None]:
        """Run forward and, if its grad_output can be guessed, backward in the same step."""
        guess = Guess(problem.logits, self.backend) if self.may_guess else None
        if guess is not None and (held := guess.held[:]):
            # If the guess is wrong, backward can repeat the step in place of reading a state.
            result = self.loss.new_result(problem, self.extras, positions, self.with_state)
            launch = Launch(_STEP, problem, *result, None, held[0], guess.grad_output)
        else:
            with_state = self.with_state or (self.differentiated and self._wants_state(problem))
            result = self.loss.new_result(problem, self.extras, positions, with_state)
            launch = Launch(_FORWARD, problem, *result)
        launcher = self.launchers.get(launch.stage)
        if launcher is None:
            launcher = self.launchers[launch.stage] = self.backend.launcher(launch)
        launcher(launch)
        return result, guess

    def _wants_state(self, problem: Any) -> bool:
        """With few classes the state rivals the logits in size, and saves backward little."""
        if not self.loss.keeps_state:
            return False
        return self.loss.differentiable_entropy or problem.logits.shape[1] >= _STATE_FROM_CLASSES

    def backward(
        self,
        tensors: Tensors,
        options: Any,
        saved: Saved,
        grad_output: Tensor,
        guessed: tuple[Tensor, float] | None,
        overwrite: bool = False,
        entropy_grad_output: Tensor | None = None,
    ) -> Tensor:
        """Return the input's gradient. `guessed` is one that forward wrote, and its guess."""
        loss = self.loss
        key = host.structure(tensors, saved, grad_output, entropy_grad_output, guessed is None)
        launcher = self.launchers.get(key)
        if launcher is None:
            problem, positions = self._check_again(
                tensors, options, saved, grad_output, entropy_grad_output
            )
        else:
            problem, positions = loss.convert(tensors, options)
        logits, assumed = problem.logits, None
        state, pivots = loss.convert_saved(problem, *saved)
        if grad_output.dim():
            grad_output = loss.lay_out(grad_output)
        if entropy_grad_output is not None:
            entropy_grad_output = loss.lay_out(entropy_grad_output)

        if guessed is not None:
            grad, assumed = guessed
            checks.check_saved("input", logits, grad.shape, grad.dtype, grad.device)
        elif overwrite and not memory.overlaps_itself(logits):
            torch.autograd.graph.increment_version(logits)
            grad = logits.detach()
        else:
            grad = self.backend.empty_like(logits)
        if state is None and loss.keeps_state:
            result = loss.new_result(problem, NO_EXTRAS, positions, self.backend.needs_state)
            launch = Launch(_STEP, problem, *result, None, grad, grad_output)
        else:
            results = None, state, None, pivots, None, None, None
            launch = Launch(
                _BACKWARD, problem, *results, grad, grad_output, assumed, entropy_grad_output
            )
        if launcher is None:
            launcher = self.backend.launcher(launch)
            if key is not None:
                self.launchers[key] = launcher
        launcher(launch)
        return loss.as_input(grad, tensors["input"], options)

    def _check_again(
        self,
        tensors: Tensors,
        options: Any,
        saved: Saved,
        grad_output: Tensor,
        entropy_grad_output: Tensor | None,
    ) -> tuple[Any, Shape]:
        """Hooks, a compiled graph and writes to ``.data`` can each have changed any tensor."""
        state, pivots = saved
        memory.require_readable(tensors)
        try:
            problem, positions = self.loss.check(tensors, options)
        except (TypeError, ValueError) as error:
            raise RuntimeError(f"a tensor must still be as forward saw it: {error}") from error
        real, device = real_dtype(problem.logits.dtype), problem.logits.device
        expected = [("grad_output", grad_output, positions if grad_output.dim() else (), real)]
        if entropy_grad_output is not None:
            expected.append(("the entropy's grad_output", entropy_grad_output, positions, real))
        if self.loss.keeps_state and state is not None:
            expected.append(("the saved state", state, (state.numel(),), real))
            if tensors["target"].is_floating_point():
                if pivots is None:
                    raise RuntimeError("target must still hold class indices, got probabilities")
                expected.append(("the saved pivots", pivots, positions, torch.int64))
        for name, tensor, shape, dtype in expected:
            checks.check_saved(name, tensor, shape, dtype, device)
            memory.require_readable({name: tensor})
        return problem, positions
