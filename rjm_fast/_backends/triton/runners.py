"""The two ways to run a kernel: compiled on a GPU, or in Triton's interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import triton
import triton.language as tl

from .. import gpu
from .kernels import KERNELS
from .signature import (
    REGISTER_FILE,
    VECTOR_BYTES,
    AlignedPointer,
    DeviceLimits,
    Kernel,
    Runner,
    Spec,
)
from .tuning import Tuning

_MOST_REGISTERS = 255  # of an NVIDIA thread


def _aligned_paths(types: Any, path: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if isinstance(types, AlignedPointer):
        yield path
    elif isinstance(types, tuple):
        for position, each in enumerate(types):
            yield from _aligned_paths(each, (*path, position))


def compile_kernel(name: str, spec: Spec, target: Any, registers: int = 0) -> Any:
    """Compile for a `GPUTarget`, which need not be present. `registers` replaces the spec's cap."""
    types = spec.argument_types()
    source = triton.compiler.ASTSource(
        KERNELS[name],
        {"args": types, "spec": "constexpr"},
        {"spec": spec},
        {path: [["tt.divisibility", VECTOR_BYTES]] for path in _aligned_paths(types, (0,))},
    )
    # Contraction left to the compiler could give the single step and backward different bits.
    options = {"num_warps": spec.warps, "num_stages": 1, "enable_fp_fusion": False}
    if (cap := registers or spec.registers) and target.backend == "cuda":
        options["maxnreg"] = cap
    return triton.compile(source, target=target, options=options)


def compile_unspilled(name: str, spec: Spec, target: Any, spills: Callable[[Any], int]) -> Any:
    """Compile again with all the registers that a program can have, if the kernel spills.

    Whether it does depends on the architecture and on ptxas. The arithmetic is the same.
    """
    kernel = compile_kernel(name, spec, target)
    most = min(REGISTER_FILE // (spec.warps * target.warp_size), _MOST_REGISTERS)
    if target.backend == "cuda" and spec.registers < most and spills(kernel):
        return compile_kernel(name, spec, target, most)
    return kernel


@contextlib.contextmanager
def _building_on(index: int) -> Iterator[None]:
    with torch.cuda.device(index):
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Triton's errors have no common class
            if isinstance(error, RuntimeError):  # as those of the driver and of torch are
                raise gpu.classified(error) from error
            raise gpu.KernelError(f"{type(error).__name__}: {error}") from error


def _load(compiled: Any) -> Any:
    """Load the code now, not in mid-call, and for as long as the process lives.

    Triton unloads a kernel that Python collects. But a captured graph may still hold it, unloading
    waits for the device even during a capture, and at exit it fails with a traceback.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(compiled))
    compiled[1, 1, 1]  # this also builds Triton's C launcher
    return compiled


def _target_of(index: int) -> Any:
    with _building_on(index):
        return triton.runtime.driver.active.get_current_target()


@functools.cache
def gpu_kernel(index: int, name: str, spec: Spec) -> Kernel:
    """Load a kernel on one GPU, which must be current whenever the kernel is launched."""
    target = _target_of(index)
    with _building_on(index):
        compiled = _load(compile_unspilled(name, spec, target, lambda x: _load(x).n_spills))
    current_stream = triton.runtime.driver.active.get_current_stream

    def launch(programs: int, args: tuple[Any, ...]) -> None:
        try:
            compiled[programs, 1, 1](args, spec, stream=current_stream(index))
        except RuntimeError as error:
            raise gpu.classified(error) from error

    return launch


def on_gpu(index: int, tuning: Tuning) -> Runner:
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    limits = DeviceLimits(_target_of(index).warp_size, processors)
    return Runner(functools.partial(gpu_kernel, index), limits, tuning)


def _interpreted_kernel(name: str, spec: Spec) -> Kernel:
    types = spec.argument_types()

    def launch(programs: int, args: tuple[Any, ...]) -> None:
        # Infinities and NaNs are part of the arithmetic here.
        with numpy.errstate(all="ignore"):
            KERNELS[name][(programs,)](_typed(args, types), spec)

    return launch


def interpreted(tuning: Tuning) -> Runner:
    return Runner(_interpreted_kernel, DeviceLimits(warp_size=32, processors=2), tuning)


_NUMPY_TYPES = {"i32": "int32", "i64": "int64", "fp32": "float32", "fp64": "float64"}


def _typed(value: Any, name: Any) -> Any:
    """Left to itself the interpreter would narrow integers, and round floats to float32."""
    from triton.runtime.interpreter import TensorHandle

    if not isinstance(name, str):
        return type(name)(*(_typed(*pair) for pair in zip(value, name, strict=True)))
    kind = tl.str_to_ty(name, None)
    data = numpy.array([value], "uint64" if name.startswith("*") else _NUMPY_TYPES[name])
    return tl.tensor(TensorHandle(data, kind), kind)
