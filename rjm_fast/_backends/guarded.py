"""What "auto" means on a GPU: the first backend that proves right there, and keeps working."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from .._base import compat
from .fallback import FallbackBackend
from .gpu import KernelError
from .interface import Backend, Kernel, Work

_TRIAL_TOLERANCE = 1e-4  # relative; ten times the documented bound, which both sides are held to


def _read(values: torch.Tensor) -> list[float]:
    """Wait on an event, as `set_sync_debug_mode("error")` would refuse a blocking copy."""
    copy = values.to("cpu", non_blocking=True)
    if values.is_cuda:
        torch.cuda.current_stream(values.device).record_event().synchronize()
    return copy.tolist()


def _try_out(backend: Backend, work: Work) -> None:
    """Compare a small piece of such work with the fallback's."""
    pairs = zip(work.trial(backend), work.trial(FallbackBackend()), strict=True)
    errors = _read(torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs]))
    for error in errors:
        if not error <= _TRIAL_TOLERANCE:
            raise KernelError(
                f"its {work.kernel} kernel is off by a relative {error:.2g} in a small trial"
            )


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
        self._proven: dict[str, Backend] = {}  # by the name of a kernel
        self._failed: set[Backend] = set()
        self._take_best()

    def _usable(self) -> Iterator[Backend]:
        return (backend for backend in self._candidates() if backend not in self._failed)

    def _take_best(self) -> None:
        self.current = next(self._usable())
        self.skips_right_guess = self.current.skips_right_guess

    def describe(self) -> str:
        return self.current.describe()

    def kernel(self, name: str) -> Kernel:
        return self.run

    def run(self, work: Work) -> None:
        while True:
            backend = self._proven.get(work.kernel)
            if backend is None or backend in self._failed:
                backend = self._choose(work)
            try:
                return backend.run(work)
            except KernelError as error:
                self._give_up(backend, error)

    def _choose(self, work: Work) -> Backend:
        """Return the best backend for such work, or for now the fallback if no trial can run."""
        # With no kernels at all, each walk through the candidates would warn of that again.
        only_fallback = isinstance(self.current, FallbackBackend)
        for backend in [self.current] if only_fallback else self._usable():
            if backend.kernel(work.kernel) is None:
                continue  # it still serves the other losses
            if isinstance(backend, FallbackBackend):
                break
            if _is_being_recorded(self._device):
                return FallbackBackend()
            try:
                _try_out(backend, work)
                break
            except KernelError as error:
                self._give_up(backend, error)
        self._proven[work.kernel] = backend
        return backend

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
