"""Decides whether Triton can run here, and on which devices."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import gpu
from ..interface import Backend, BackendUnavailableError, Launch
from .binary import BinaryLauncher
from .distillation import DistillationLauncher
from .launches import SoftmaxLauncher
from .reduction import ResetSpec
from .signature import Runner
from .tuning import DEFAULT, Tuning

# By the kernel's name. Each takes a runner and the tuning, and has a method `launch`.
_LAUNCHERS: dict[str, Callable[[Runner, Tuning], Any]] = {
    "softmax": SoftmaxLauncher,
    "binary": BinaryLauncher,
    "distillation": DistillationLauncher,
}

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = (8, 0)


def _last_line(error: BaseException | None) -> str:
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
        self.kernels = dict.fromkeys(_LAUNCHERS, self._launch)
        self._gpu_refusals: dict[int, str | None] = {}
        self._launchers: dict[tuple[str, torch.device], Any] = {}

    def describe(self) -> str:
        how = "interpreted on the CPU" if self._interprets else "compiled on first use"
        return f"Triton {self._version} kernels, {how}"

    def refusal(self, device: torch.device) -> str | None:
        if self._interprets:
            return None if device.type == "cpu" else "under TRITON_INTERPRET=1 it takes CPU tensors"
        if device.type != "cuda":
            return "it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1"
        index = gpu.index_of(device)
        if index not in self._gpu_refusals:
            self._gpu_refusals[index] = self._refusal_of_gpu(index)
        return self._gpu_refusals[index]

    def _refusal_of_gpu(self, index: int) -> str | None:
        capability = torch.cuda.get_device_capability(index)
        if torch.version.hip is None and capability < _OLDEST_CAPABILITY:
            needed, found = (".".join(map(str, x)) for x in (_OLDEST_CAPABILITY, capability))
            return f"Triton needs compute capability {needed} or later, and this GPU has {found}"
        # Building one small kernel shows what only first use can: no C compiler or Python headers,
        # a cache that cannot be written, a driver too old for the code.
        try:
            self.runner(torch.device("cuda", index)).kernel("reset", ResetSpec("fp32"))
        except gpu.KernelError as error:
            return f"Triton cannot build a kernel for this GPU ({_last_line(error.__cause__)})"
        return None

    def runner(self, device: torch.device) -> Runner:
        from .runners import InterpreterRunner, of_gpu

        return InterpreterRunner() if self._interprets else of_gpu(device.index)

    def _device_of(self, launch: Launch) -> torch.device:
        return launch.problem.logits.device

    def _launch(self, launch: Launch) -> None:
        device = self._device_of(launch)
        launcher = self._launchers.get((launch.kernel, device))
        if launcher is None:
            # Kernels get bare addresses, so nothing later would notice the wrong kind of memory.
            if refusal := self.refusal(device):
                raise BackendUnavailableError(f"backend 'triton' cannot run on {device}: {refusal}")
            launcher = _LAUNCHERS[launch.kernel](self.runner(device), self.tuning)
            self._launchers[launch.kernel, device] = launcher
        with gpu.made_current(device):
            launcher.launch(launch)
