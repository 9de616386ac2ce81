"""What "auto" means on a GPU: the first backend that proves right there, and keeps working."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator

import torch

from .._core import compat
from .fallback import FallbackBackend
from .interface import Backend, Launch, Launcher, Options, Plan, Problem

_TRIAL_SHAPE = (5, 1003)
_TRIAL_TOLERANCE = 1e-4  # relative; ten times the documented bound, which both sides are held to


class WrongResultError(RuntimeError):
    """A backend has disagreed with the fallback."""


def _try_out(backend: Backend, device: torch.device) -> None:
    """Compare one small step with the fallback's. It draws no random number."""
    rows, classes = _TRIAL_SHAPE
    logits = torch.arange(rows * classes, dtype=torch.float32, device=device).view(rows, classes)
    target = torch.arange(rows, device=device) * (classes // rows)
    options = Options(-100, 0.0, 0.5, 0.0, 1.0, 0.0, 0.0, reduce=True, divisor=None)
    problem = Problem(logits.sin() * 3, target, None, options)
    results = []
    for each in (backend, FallbackBackend()):
        grad = torch.full_like(logits, torch.nan)
        results.append((each.step(problem, grad).loss, grad))
    for what, actual, expected in zip(("loss", "gradient"), *results, strict=True):
        error = float((actual - expected).norm() / expected.norm())
        if not error <= _TRIAL_TOLERANCE:
            raise WrongResultError(f"its {what} is off by a relative {error:.2g} in a small trial")


def _is_being_recorded(device: torch.device) -> bool:
    """Whether the trial's work, and its wait for the device, would end up in a graph."""
    if compat.is_jit_tracing() or torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class GuardedBackend(Backend):
    """Takes its `candidates` in turn, of which the last is the fallback.

    All backends save the same state, so backward may run on a later one than forward did. And a
    GPU backend writes the gradient in its last launch, so after a failure the logits are whole.
    """

    name = "auto"

    def __init__(self, device: torch.device, candidates: Iterator[Backend]) -> None:
        self._device, self._candidates, self._lock = device, candidates, threading.Lock()
        self._proven: Backend | None = None
        self._take_next()

    def _take_next(self) -> None:
        self.current = next(self._candidates)
        self.skips_right_guess = self.current.skips_right_guess

    def describe(self) -> str:
        return self.current.describe()

    def compile(self, plan: Plan) -> Launcher:
        return self.launch

    def launch(self, launch: Launch) -> None:
        while not isinstance(backend := self.current, FallbackBackend):
            try:
                if backend is not self._proven:
                    if _is_being_recorded(self._device):
                        break
                    _try_out(backend, self._device)
                    self._proven = backend
                backend.run(launch)
                return
            except torch.OutOfMemoryError:
                raise  # the next backend would need no less
            except Exception as error:  # Triton has no class for its errors
                self._give_up(backend, error)
        FallbackBackend().run(launch)

    def _give_up(self, backend: Backend, error: Exception) -> None:
        with self._lock:
            if backend is not self.current:  # another thread has met the same failure
                return
            self._take_next()
        warnings.warn(
            f"rjm_fast's backend {backend.name!r} has failed on {self._device}, so "
            f"{self.current.name!r} takes its place. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
