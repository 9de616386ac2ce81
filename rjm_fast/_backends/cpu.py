"""The C++ kernels of ``csrc/cpu``, on torch's thread pool."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import cpu_memory, host, loss_records, record
from .counting import target_range_error
from .interface import Backend, Launch, Launcher, Plan
from .native import BackendUnavailableError, import_extension


def _parallel_for_address() -> int:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    bundled = Path(torch.__file__).parent / "lib" / name
    try:
        function = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(
            f"torch {torch.__version__} has no torch_parallel_for (it came in 2.10): {error}"
        ) from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class CpuBackend(Backend):
    name = "cpu"
    takes_unchecked_targets = True
    needs_state = False

    def __init__(self, instruction_set: str | None = None) -> None:
        self._kernels = import_extension(
            "_cpu_kernels",
            "the C++ kernel was not built; reinstall rjm_fast with GCC or Clang and the Python "
            "headers present",
        )
        self._parallel_for = _parallel_for_address()
        self.instruction_sets: list[str] = self._kernels.instruction_sets()
        self.instruction_set = (
            instruction_set or os.environ.get("RJM_FAST_CPU_ISA") or self.instruction_sets[0]
        )
        if self.instruction_set not in self.instruction_sets:
            raise BackendUnavailableError(
                f"RJM_FAST_CPU_ISA is {self.instruction_set!r}, and this processor runs "
                f"{', '.join(self.instruction_sets)}"
            )
        self._variant = self.instruction_sets.index(self.instruction_set)

    def describe(self) -> str:
        return f"C++ kernel, {self.instruction_set}, {torch.get_num_threads()} threads"

    def refusal(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it takes CPU tensors"

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if math.prod(shape) * dtype.itemsize < cpu_memory.REUSED_FROM_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        return cpu_memory.allocate(torch.empty(shape, dtype=dtype, device="meta"), self._kernels)

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        nbytes = tensor.nbytes if dtype is None else tensor.numel() * dtype.itemsize
        if nbytes < cpu_memory.REUSED_FROM_BYTES:
            return torch.empty_like(tensor, dtype=dtype)
        layout = torch.empty_like(tensor, dtype=dtype, device="meta")
        return cpu_memory.allocate(layout, self._kernels)

    def compile(self, plan: Plan) -> Launcher:
        if other := loss_records.RECORDS.get(type(plan)):
            run = getattr(self._kernels, other.function)
            return loss_records.launcher(other, run, self._variant, self._parallel_for)
        return self.launch

    def launch(self, launch: Launch) -> None:
        bad_target = self._kernels.launch(
            host.pack(record.FORMAT, record.fields_of(launch)), self._variant, self._parallel_for
        )
        if bad_target is not None:
            logits, _, _, options, _ = launch.problem
            classes = options.class_total or logits.shape[1]
            raise target_range_error(bad_target, classes, options.ignore_index)
