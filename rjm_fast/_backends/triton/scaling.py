"""What multiplies or divides a row's loss and gradient, in every loss."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ..._losses.weighting import Weighting
from ..gpu import address_of
from .signature import DeviceLimits, number_and_address

MAX_PROGRAMS = 1 << 21  # AMD numbers a grid's threads in 32 bits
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


def scaling_of(weighting: Weighting, rows: int) -> Scaling:
    """Where no divisor is given and no kernel counts one, all `rows` count."""
    given, divisor = weighting.grad_output, weighting.divisor
    divisor, divisor_at = number_and_address(float(rows) if divisor is None else divisor)
    grad_output, grad_output_at = number_and_address(given)
    return Scaling(
        sample_weight=address_of(weighting.sample_weight),
        divisor=divisor,
        divisor_at=divisor_at,
        grad_output=grad_output,
        grad_output_at=grad_output_at,
        grad_output_stride=1 if isinstance(given, Tensor) and given.dim() else 0,
        guess=weighting.guess or 0.0,
    )


def most_programs(limits: DeviceLimits, guessed: bool) -> int:
    """After a guess a backward may have nothing to do, so it starts few programs, which loop."""
    return _IDLE_PROGRAMS_PER_PROCESSOR * limits.processors if guessed else MAX_PROGRAMS
