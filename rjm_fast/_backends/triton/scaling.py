"""What multiplies or divides a row's loss and gradient, in every loss."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from .signature import DeviceLimits, address_of, number_and_address

_MAX_PROGRAMS = 1 << 21  # AMD numbers a grid's threads in 32 bits
_IDLE_PROGRAMS_PER_PROCESSOR = 16


class Scaling(NamedTuple):
    sample_weight: Any
    divisor: Any
    divisor_at: Any
    grad_output: Any
    grad_output_at: Any
    grad_output_stride: Any  # between rows: 0 or 1
    guess: Any  # 0 if there is none, as a guess of 0 never counts


def scaling_types(real: str) -> Scaling:
    reals = f"*{real}"
    return Scaling(reals, real, reals, real, reals, "i32", real)


def scaling_of(
    sample_weight: Tensor | None,
    divisor: float | Tensor,
    grad_output: float | Tensor,
    guess: float | None,
) -> Scaling:
    divisor, divisor_at = number_and_address(divisor)
    stride = 1 if isinstance(grad_output, Tensor) and grad_output.dim() else 0
    grad_output, grad_output_at = number_and_address(grad_output)
    weight_at = address_of(sample_weight)
    return Scaling(
        weight_at, divisor, divisor_at, grad_output, grad_output_at, stride, guess or 0.0
    )


def most_programs(limits: DeviceLimits, guessed: bool) -> int:
    """After a guess a backward may have nothing to do, so it starts few programs, which loop."""
    return _IDLE_PROGRAMS_PER_PROCESSOR * limits.processors if guessed else _MAX_PROGRAMS
