"""The C++ kernels of ``csrc/cpu``, on torch's thread pool."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._losses.counting import target_range_error
from .._losses.rjm import Rjm
from . import cpu_memory, records
from .interface import Backend, BackendUnavailableError, Kernel, Launch
from .native import import_extension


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
    checks_targets = True
    needs_state = False

    def __init__(self, instruction_set: str | None = None) -> None:
        self._module = import_extension(
            "_cpu_kernels",
            "the C++ kernel was not built; reinstall rjm_fast with GCC or Clang and the Python "
            "headers present",
        )
        self._parallel_for = _parallel_for_address()
        self.instruction_sets: list[str] = self._module.instruction_sets()
        self.instruction_set = (
            instruction_set or os.environ.get("RJM_FAST_CPU_ISA") or self.instruction_sets[0]
        )
        if self.instruction_set not in self.instruction_sets:
            raise BackendUnavailableError(
                f"RJM_FAST_CPU_ISA is {self.instruction_set!r}, and this processor runs "
                f"{', '.join(self.instruction_sets)}"
            )
        self._variant = self.instruction_sets.index(self.instruction_set)
        self.kernels = native_kernels(self._call)

    def describe(self) -> str:
        return f"C++ kernel, {self.instruction_set}, {torch.get_num_threads()} threads"

    def refusal(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else "it takes CPU tensors"

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if math.prod(shape) * dtype.itemsize < cpu_memory.REUSED_FROM_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        return cpu_memory.allocate(torch.empty(shape, dtype=dtype, device="meta"), self._module)

    def empty_like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        nbytes = tensor.nbytes if dtype is None else tensor.numel() * dtype.itemsize
        if nbytes < cpu_memory.REUSED_FROM_BYTES:
            return torch.empty_like(tensor, dtype=dtype)
        layout = torch.empty_like(tensor, dtype=dtype, device="meta")
        return cpu_memory.allocate(layout, self._module)

    def _call(self, function: str, record: records.Record, work: object) -> int | None:
        fields = record.fields_of(work)  # kept, as a tensor among them may have no other owner
        run = getattr(self._module, function)
        return run(record.pack_fields(fields), self._variant, self._parallel_for)


# Calls a function of the C++ module, and returns the first target that is out of range, if any.
NativeCall = Callable[[str, records.Record, Any], int | None]


def native_kernels(call: NativeCall) -> dict[str, Kernel]:
    def softmax(launch: Launch[Rjm]) -> None:
        if (bad_target := call("launch", records.SOFTMAX, launch)) is not None:
            loss = launch.problem.loss
            raise target_range_error(bad_target, loss.class_total, loss.ignore_index)

    def unless_guessed(function: str, record: records.Record, launch: Launch) -> None:
        weighting = launch.problem.weighting
        if not (weighting.guess and weighting.guess == float(weighting.grad_output)):
            call(function, record, launch)

    def always(function: str, record: records.Record, work: object) -> None:
        call(function, record, work)

    return {
        "softmax": softmax,
        "binary": functools.partial(unless_guessed, "launch_binary", records.BINARY),
        "distillation": functools.partial(
            unless_guessed, "launch_distillation", records.DISTILLATION
        ),
        "sample": functools.partial(always, "launch_sampling", records.SAMPLING),
        "sparse_product": functools.partial(
            always, "launch_sparse_product", records.SPARSE_PRODUCT
        ),
    }
