"""Adds up the loss of every kernel, and divides it.

The sum has a fixed order and is in float64, so that millions of rows neither drift nor change bits
between runs.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from ..reduction import COUNT_SLOTS, Reduction
from ..scaling import Scaling
from .row_math import not_null, number_or_tensor

SLOTS = tl.constexpr(COUNT_SLOTS)


@triton.jit
def read_divisor(scaling: Scaling, reduction: Reduction) -> tl.tensor:
    """Return the one that was given, or that an earlier kernel has counted."""
    if reduction.counters == 0:
        divisor = number_or_tensor(scaling.divisor, scaling.divisor_at)
    else:
        slot = tl.arange(0, SLOTS)
        divisor = tl.sum(tl.load(reduction.counts + slot, slot < reduction.counters, 0.0))
    return divisor


@triton.jit
def _divide(total: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.where(divisor == 0, float("nan"), total / divisor.to(total.dtype))


@triton.jit
def store_part(total: tl.tensor, part: tl.tensor, divisor: tl.tensor, reduction: Reduction) -> None:
    """Store one program's part of the loss; or the loss, if there is no other program."""
    if not_null(reduction.part_losses):
        tl.store(reduction.part_losses + part, total)
    else:
        tl.store(reduction.loss, _divide(total, divisor))


@triton.jit
def add_up_parts(
    has_stored: tl.tensor, scaling: Scaling, reduction: Reduction, warps: tl.constexpr
) -> None:
    """The last of the programs to store a part adds up all, which saves a launch."""
    if not_null(reduction.part_losses) & has_stored:
        # One thread stores a scalar and does an atomic, so this releases the part.
        finished_earlier = tl.atomic_add(reduction.finished, 1, sem="acq_rel")
        if finished_earlier == reduction.parts - 1:
            size: tl.constexpr = 256 * warps
            total = tl.full((size,), 0, tl.float64)
            start = 0
            while start < reduction.parts:
                part = start + tl.arange(0, size)
                losses = tl.load(reduction.part_losses + part, part < reduction.parts, 0.0)
                total += losses.to(tl.float64)
                start += size
            tl.store(reduction.loss, _divide(tl.sum(total), read_divisor(scaling, reduction)))


@triton.jit
def reset(reduction: Reduction) -> None:
    is_first = tl.program_id(0) == 0
    tl.store(reduction.finished, 0, mask=is_first & not_null(reduction.finished))


@triton.jit
def rjm_reset(args: Reduction, spec: tl.constexpr) -> None:
    reset(args)
