"""What a runner needs to know about a kernel, whichever loss it belongs to.

A kernel is ``kernel(args, spec: tl.constexpr)``, and is listed in `kernels.KERNELS`. `args` is a
NamedTuple, which may nest. A launch gives its values in the same order, in any kind of tuple:
numbers, and addresses as integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

VECTOR_BYTES = 16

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
