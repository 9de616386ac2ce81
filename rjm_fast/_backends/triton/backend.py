"""Decides whether Triton can run here, and on which devices."""

from __future__ import annotations

import importlib
import re

import torch

from ..interface import Backend, Launch, Launcher, Plan
from ..native import BackendUnavailableError
from .launches import Queue
from .tuning import DEFAULT, Tuning

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = (8, 0)


def _last_line(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1] if lines else 'no message'}"


def _load_triton() -> tuple[str, bool]:
    """Return Triton's version, and whether it interprets kernels."""
    try:
        triton = importlib.import_module("triton")
        version = triton.__version__
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            raise BackendUnavailableError("Triton is not installed") from error
        raise BackendUnavailableError(f"Triton does not load ({_last_line(error)})") from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise BackendUnavailableError(f"it needs Triton {oldest} or later, found {version}")
    interprets = bool(triton.knobs.runtime.interpret)
    if not interprets and not torch.cuda.is_available():
        raise BackendUnavailableError("torch finds no GPU, and TRITON_INTERPRET=1 is not set")
    if interprets == isinstance(triton.language.sum, triton.JITFunction):
        raise BackendUnavailableError("TRITON_INTERPRET changed after Triton was imported")
    try:
        importlib.import_module(".runners", __package__)
    except Exception as error:
        raise BackendUnavailableError(
            f"its kernels do not load under Triton {version} ({_last_line(error)})"
        ) from error
    return version, interprets


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, tuning: Tuning = DEFAULT) -> None:
        self.tuning = tuning
        self._version, self._interprets = _load_triton()
        self._queues: dict[int, Queue | str] = {}  # by GPU, or -1; a string is a refusal

    def describe(self) -> str:
        how = "interpreted on the CPU" if self._interprets else "compiled on first use"
        return f"Triton {self._version} kernels, {how}"

    def refusal(self, device: torch.device) -> str | None:
        if self._interprets:
            return None if device.type == "cpu" else "under TRITON_INTERPRET=1 it takes CPU tensors"
        if device.type != "cuda":
            return "it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1"
        queue = self._queue(torch.cuda.current_device() if device.index is None else device.index)
        return queue if isinstance(queue, str) else None

    def compile(self, plan: Plan) -> Launcher:
        return self.launch

    def launch(self, launch: Launch) -> None:
        logits = launch.problem.logits
        index = logits.get_device()
        # Kernels get bare addresses, so nothing after this would notice the wrong kind of memory.
        taken = logits.is_cpu if self._interprets else logits.is_cuda
        queue = self._queue(index) if taken else self.refusal(logits.device)
        if not isinstance(queue, Queue):
            raise BackendUnavailableError(
                f"backend 'triton' cannot run on {logits.device}: {queue}"
            )
        if index < 0 or index == torch.cuda.current_device():
            queue.submit(launch)
        else:
            with torch.cuda.device(index):
                queue.submit(launch)

    def _queue(self, index: int) -> Queue | str:
        if index not in self._queues:
            self._queues[index] = self._open(index)
        return self._queues[index]

    def _open(self, index: int) -> Queue | str:
        from . import runners

        if self._interprets:
            return Queue(runners.InterpreterRunner(), self.tuning)
        capability = torch.cuda.get_device_capability(index)
        if torch.version.hip is None and capability < _OLDEST_CAPABILITY:
            needed, found = (".".join(map(str, x)) for x in (_OLDEST_CAPABILITY, capability))
            return f"Triton needs compute capability {needed} or later, and this GPU has {found}"
        # Building one small kernel shows what only first use can: no C compiler or Python headers,
        # a cache that cannot be written, a driver too old for the code. Triton has no error class
        # for these.
        try:
            with torch.cuda.device(index):
                queue = Queue(runners.GpuRunner(index), self.tuning)
                queue.counter(False)
        except Exception as error:
            return f"Triton cannot build a kernel for this GPU ({_last_line(error)})"
        return queue
