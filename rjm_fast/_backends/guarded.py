"""What "auto" means on a GPU: the first backend that proves right there, and keeps working."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._core import compat
from .binary import BinaryOptions, BinaryProblem
from .distillation import DistillationOptions, DistillationProblem
from .fallback import FallbackBackend
from .gpu import KernelError
from .interface import Backend, Launch, Launcher, Options, Problem, Stage, state_size
from .native import BackendUnavailableError

_TRIAL_SHAPE = (5, 1003)
_TRIAL_TOLERANCE = 1e-4  # relative; ten times the documented bound, which both sides are held to


def _read(values: torch.Tensor) -> list[float]:
    """Wait on an event, as `set_sync_debug_mode("error")` would refuse a blocking copy."""
    copy = values.to("cpu", non_blocking=True)
    if values.is_cuda:
        torch.cuda.current_stream(values.device).record_event().synchronize()
    return copy.tolist()


def _trial_problem(loss: str, device: torch.device) -> Any:
    """Make a small problem, without drawing a random number."""
    rows, classes = _TRIAL_SHAPE
    ramp = torch.arange(rows * classes, dtype=torch.float32, device=device).view(rows, classes)
    logits = ramp.sin() * 3
    if loss == "binary":
        return BinaryProblem(logits, ramp.cos().abs(), BinaryOptions(reduce=True, divisor=2.0))
    if loss == "distillation":
        divergence = DistillationOptions(0.5, 0.0, 1.0, reduce=True, divisor=2.0)
        return DistillationProblem(logits, ramp.cos(), divergence)
    target = torch.arange(rows, device=device) * (classes // rows)
    options = Options(-100, 0.0, 0.5, 0.0, 1.0, 0.0, 0.0, reduce=True, divisor=None)
    return Problem(logits, target, None, options)


def _try_out(backend: Backend, loss: str, device: torch.device) -> None:
    """Compare one small step with the fallback's."""
    problem, results = _trial_problem(loss, device), []
    for each in (backend, FallbackBackend()):
        grad = torch.full_like(problem.logits, torch.nan)
        total = grad.new_full((), torch.nan)
        state = grad.new_empty(state_size(problem)) if isinstance(problem, Problem) else None
        each.run(Launch(Stage.STEP, problem, total, state, grad=grad))
        results.append((total, grad))
    errors = [(got - exact).norm() / exact.norm() for got, exact in zip(*results, strict=True)]
    for what, error in zip(("loss", "gradient"), _read(torch.stack(errors)), strict=True):
        if not error <= _TRIAL_TOLERANCE:
            raise KernelError(f"its {what} is off by a relative {error:.2g} in a small trial")


def _is_being_recorded(device: torch.device) -> bool:
    """Whether the trial's work, and its wait for the device, would end up in a graph."""
    if compat.is_jit_tracing() or torch.compiler.is_compiling():
        return True
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class GuardedBackend(Backend):
    """Takes its `candidates` in turn, of which the last is the fallback.

    All backends save the same state, so backward may run on a later one than forward did. And a
    `KernelError` never follows the launch that writes the gradient, so the logits are still whole.
    """

    name = "auto"

    def __init__(self, device: torch.device, candidates: Callable[[], Iterator[Backend]]) -> None:
        self._device, self._candidates, self._lock = device, candidates, threading.Lock()
        self._proven: set[tuple[Backend, str]] = set()  # with the name of a loss
        self._failed: set[Backend] = set()
        self._take_best()

    def _usable(self) -> Iterator[Backend]:
        return (backend for backend in self._candidates() if backend not in self._failed)

    def _take_best(self) -> None:
        self.current = next(self._usable())
        self.skips_right_guess = self.current.skips_right_guess

    def describe(self) -> str:
        return self.current.describe()

    def compile(self, plan: Any) -> Launcher:
        chosen: tuple[Backend, Launcher] | None = None

        def launch_guarded(launch: Launch) -> None:
            nonlocal chosen
            while True:
                choice = chosen
                if choice is None or choice[0] in self._failed:
                    choice = chosen = self._choose(plan)
                    if choice is None:
                        return FallbackBackend().run(launch)
                backend, launcher = choice
                try:
                    return launcher(launch)
                except KernelError as error:
                    self._give_up(backend, error)

        return launch_guarded

    def _choose(self, plan: Any) -> tuple[Backend, Launcher] | None:
        """Return the best backend for a plan, or None if its trial cannot run now."""
        # With no kernels at all, each walk through the candidates would warn of that again.
        only_fallback = isinstance(self.current, FallbackBackend)
        for backend in [self.current] if only_fallback else self._usable():
            if isinstance(backend, FallbackBackend):
                break
            try:
                launcher = backend.compile(plan)
                if (backend, plan.loss) not in self._proven:
                    if _is_being_recorded(self._device):
                        return None
                    _try_out(backend, plan.loss, self._device)
                    self._proven.add((backend, plan.loss))
                return backend, launcher
            except BackendUnavailableError:
                continue  # it has no kernel for this loss, and still serves the others
            except KernelError as error:
                self._give_up(backend, error)
        return backend, backend.compile(plan)

    def _give_up(self, backend: Backend, error: KernelError) -> None:
        with self._lock:
            is_news = backend not in self._failed  # another thread may have met the same failure
            self._failed.add(backend)
        self._take_best()
        if is_news:
            warnings.warn(
                f"rjm_fast's backend {backend.name!r} has failed on {self._device}, so "
                f"'auto' goes on without it, with {self.current.name!r} first: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
