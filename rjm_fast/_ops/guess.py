"""Guesses a loss's grad_output, so that forward can write the gradient while the row is in cache.

In a training loop it is nearly always what it was last time: 1, 1 / steps, or a GradScaler's scale.
A guess changes speed alone. Each call keeps the value that it took, and if that was wrong backward
computes the gradient again, to the same bits.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from .._backends.interface import Backend
from .._base import compat

_MOST_MISSES = 3  # in a row. A miss costs one more pass over the logits than not guessing does
_SAMPLING_PERIOD = 8  # backward passes on a GPU, of which one has its grad_output copied
_MOST_HISTORIES = 256


class History:
    """The grad_output values of one kind of call."""

    def __init__(self) -> None:
        self.guess, self.misses = 1.0, 0
        self.always_one: bool | None = None
        self._last: float | None = None
        self._passes = 0
        self._copy: Tensor | None = None

    def record(self, value: float) -> None:
        if value == self.guess:
            self.misses = 0
        # Waiting for a repeat keeps the guess right for one of two losses that take turns.
        elif self._last in (None, value) and value != 0 and math.isfinite(value):
            self.guess, self.misses = value, 0
        else:
            self.misses += 1
        self._last, self.always_one = value, value == 1 and self.always_one is not False

    def sample(self, grad_output: Tensor) -> None:
        """Now and then, send a device's value to the host, which never waits for it."""
        self._passes += 1
        if self._passes > _SAMPLING_PERIOD and self._passes % _SAMPLING_PERIOD:
            return
        if compat.is_capturing(grad_output):
            return
        self.collect()
        if self._copy is None:
            with torch.inference_mode(False):
                like, pinned = grad_output.dtype, grad_output.is_cuda
                self._copy = torch.full((), math.nan, dtype=like, device="cpu", pin_memory=pinned)
        self._copy.copy_(grad_output, non_blocking=True)

    def collect(self) -> None:
        """Record the sample, if one has arrived."""
        if self._copy is not None and not math.isnan(value := self._copy.item()):
            self._copy.fill_(math.nan)
            self.record(value)


class Guess:
    """One call's guess, and the gradient that forward writes for it if that should pay."""

    __slots__ = ("__weakref__", "grad_output", "held", "history", "made_after")

    def __init__(self, logits: Tensor, backend: Backend) -> None:
        classes = logits.shape[1] if logits.ndim > 1 else None
        kind = logits.dtype, classes  # which tells one loss of a training loop from another
        self.history = history = histories.get(kind) or _new_history(kind)
        pays = history.misses < _MOST_MISSES
        if not is_on_host(logits):
            # A CUDA graph keeps its guess for good, and only a grad_output of 1 will last.
            if compat.is_capturing(logits):
                history.collect()
                pays = history.always_one is True
            pays = pays and backend.skips_right_guess
        self.grad_output, self.made_after = history.guess, _backward_passes
        self.held: list[Tensor] = []  # at most one, handed over once: whoever gets it may change it
        if pays:
            device = logits.get_device()
            holder = holders[device]() if device in holders else None
            if holder is None or not holder.held or holder.gives_way_to(logits):
                holders[device] = weakref.ref(self)
                self.held.append(backend.empty_like(logits))

    def gradient(self) -> Tensor | None:
        """Return where forward is to write the gradient, if it is to."""
        return next(iter(self.held), None)

    def gives_way_to(self, logits: Tensor) -> bool:
        """However many losses wait for backward, only one on a device holds a gradient.

        The first keeps it, unless it is smaller or a backward pass has gone by without it.
        """
        is_smaller = any(grad.nbytes < logits.nbytes for grad in self.held)
        if is_smaller or self.made_after != _backward_passes:
            self.held.clear()
        return not self.held

    def take(self, grad_output: Tensor) -> tuple[Tensor | None, bool]:
        """Return the gradient, and whether the host can tell without a sync that it is right."""
        global _backward_passes
        _backward_passes += 1
        try:
            grad = self.held.pop()
        except IndexError:
            grad = None
        if not is_on_host(grad_output):
            self.history.sample(grad_output)
            return grad, False
        value = grad_output.item()
        self.history.record(value)
        return grad, grad is not None and value == self.grad_output


histories: dict[Hashable, History] = {}
holders: dict[int, weakref.ref[Guess]] = {}  # by device: the one guess that may hold a gradient
_backward_passes = 0


is_on_host = operator.attrgetter("is_cpu")


def _new_history(kind: Hashable) -> History:
    if len(histories) >= _MOST_HISTORIES:
        histories.clear()
    return histories.setdefault(kind, History())
