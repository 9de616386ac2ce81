"""What launchers and runners know of each other, whichever loss a kernel belongs to.

A kernel is ``kernel(args, spec: tl.constexpr)``, and is listed in `kernels.KERNELS`. `args` is a
NamedTuple, which may nest. Such a record is filled three ways: with numbers and addresses for a
launch, with type names for the signature, and with Triton's values inside a kernel. The types are
declared and never inferred from the values, so no size, stride or option value can cause a
compilation. An absent tensor is address 0, and a tensor `x_at` takes the place of the number `x`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .tuning import Tuning

VECTOR_BYTES = 16
MOST_SETTINGS = 1024  # that a launcher caches
REGISTER_FILE = 65536  # registers of an NVIDIA multiprocessor
TYPE_NAMES = {
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.uint8: "u8",
    torch.bool: "u8",
}

# Takes the number of programs and the values of `args`.
Kernel = Callable[[int, tuple[Any, ...]], None]


class AlignedPointer(str):
    """A pointer's type, with the promise that each address is a multiple of `VECTOR_BYTES`."""


class Spec(Protocol):
    """A frozen dataclass of all that is compiled into a kernel."""

    @property
    def warps(self) -> int: ...

    @property
    def registers(self) -> int:
        """A thread's cap, unless the kernel then spills; 0 leaves it to ptxas."""

    def argument_types(self) -> tuple[Any, ...]:
        """Return `args` filled with Triton's names: "i32", "i64", "fp32", "fp64", "*bf16"..."""


class DeviceLimits(NamedTuple):
    warp_size: int
    processors: int


@dataclasses.dataclass(frozen=True, eq=False)
class Runner:
    """Runs kernels on one device. Launchers cache their settings by its identity."""

    kernel: Callable[[str, Spec], Kernel]  # loads one of `KERNELS`, and compiles it only once
    limits: DeviceLimits
    tuning: Tuning


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def real_name(logits_type: str) -> str:
    return "fp64" if logits_type == "fp64" else "fp32"


def number_and_address(value: float | Tensor) -> tuple[float, int]:
    return (0.0, value.data_ptr()) if isinstance(value, Tensor) else (value, 0)
