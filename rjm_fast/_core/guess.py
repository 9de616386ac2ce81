"""Guesses a loss's grad_output, so that forward can write the gradient while the row is in cache.

In a training loop it is nearly always what it was last time: 1, 1 / steps, or a GradScaler's scale.
A guess changes speed alone. Each call keeps the value that it took, and if that was wrong backward
computes the gradient again, to the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.interface import Backend, Problem
from . import compat


class History:
    """The grad_output values of one kind of call."""

    def __init__(self) -> None:
        self.guess = 1.0
        self._last: float | None = None

    def note(self, value: float) -> None:
        # Waiting for a repeat keeps the guess right for one of two losses that take turns.
        if (self._last is None or value == self._last) and value != 0 and math.isfinite(value):
            self.guess = value
        self._last = value


_MOST_HISTORIES = 256
histories: dict[Hashable, History] = {}


class Guessed(NamedTuple):
    grad: Tensor
    grad_output: float
    history: History


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def prepare(problem: Problem, backend: Backend) -> Guessed | None:
    """Return a guess with a gradient for forward to write, or None where guessing cannot pay."""
    logits, options = problem.logits, problem.options
    # One value a row does not repeat, and a shard of the classes has no single step.
    if not options.reduce or options.class_total:
        return None
    kind: tuple[Hashable, ...] = (logits.dtype, logits.shape[1])
    if not is_on_host(logits):
        if not backend.skips_right_guess:
            return None
        if _is_capturing(logits):  # a graph would go on reading a guess that has been freed
            return Guessed(backend.new_gradient(logits), 1.0, History())
        # Only on the stream that wrote a guess is it sure to be ready.
        index = logits.get_device()
        kind += (index, compat.current_cuda_stream(index) if logits.is_cuda else 0)
    history = histories.get(kind)
    if history is None:
        if len(histories) >= _MOST_HISTORIES:
            histories.clear()
        history = histories[kind] = History()
    return Guessed(backend.new_gradient(logits), history.guess, history)


def was_right(guessed: Guessed, grad_output: Tensor) -> bool:
    """Whether the host can tell, with no sync, that the guessed gradient stands."""
    if not is_on_host(grad_output):
        return False
    value = grad_output.item()
    guessed.history.note(value)
    return value == guessed.grad_output


def correct(
    guessed: Guessed,
    problem: Problem,
    backend: Backend,
    state: Tensor,
    pivots: Tensor | None,
    grad_output: Tensor,
) -> Tensor:
    """Write the gradient again, unless the kernel finds that the guess was right."""
    backend.backward(problem, state, pivots, guessed.grad, grad_output, guessed.grad_output)
    return guessed.grad
