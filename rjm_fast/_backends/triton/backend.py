"""The table of Triton's kernels, and whether they can run here."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import gpu
from ..interface import Backend, BackendUnavailableError, Work
from .binary import launch_binary
from .distillation import launch_distillation
from .reduction import ResetSpec
from .sampling import launch_sampling, launch_sparse_product
from .signature import Runner
from .softmax import launch_softmax
from .tuning import DEFAULT, Tuning

Launcher = Callable[[Runner, Any], None]  # of its own kind of `Work`

_LAUNCHERS: dict[str, Launcher] = {
    "softmax": launch_softmax,
    "binary": launch_binary,
    "distillation": launch_distillation,
    "sample": launch_sampling,
    "sparse_product": launch_sparse_product,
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
        self.kernels = {name: functools.partial(self._launch, x) for name, x in _LAUNCHERS.items()}
        self._gpu_refusals: dict[int, str | None] = {}
        self._runners: dict[torch.device, Runner] = {}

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
        from .runners import interpreted, on_gpu

        return interpreted(self.tuning) if self._interprets else on_gpu(device.index, self.tuning)

    def _device_of(self, launch: Work) -> torch.device:
        return launch.device

    def _launch(self, launcher: Launcher, launch: Work) -> None:
        device = self._device_of(launch)
        runner = self._runners.get(device)
        if runner is None:
            # Kernels get bare addresses, so nothing later would notice the wrong kind of memory.
            if refusal := self.refusal(device):
                raise BackendUnavailableError(f"backend 'triton' cannot run on {device}: {refusal}")
            runner = self._runners[device] = self.runner(device)
        with gpu.made_current(device):
            launcher(runner, launch)
