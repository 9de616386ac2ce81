"""Masks, weights and divides the rows of every loss."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from ..scaling import Scaling
from .row_math import not_null, number_or_tensor, product


class RowScales(NamedTuple):
    sample_weight: tl.tensor
    grad_output: tl.tensor


@triton.jit
def load_rows(pointer: tl.tensor, rows: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    """Read one value a row, if the tensor is there. Any `rows` has a `number` and `exists`."""
    return tl.load(pointer + rows.number, mask=rows.exists & not_null(pointer), other=absent)


@triton.jit
def store_rows(pointer: tl.tensor, plane: tl.tensor, rows: tl.tensor, value: tl.tensor) -> None:
    """Write one value a row, from element `plane` on, if the tensor is there."""
    tl.store(pointer + plane + rows.number, value, mask=rows.exists & not_null(pointer))


@triton.jit
def read_scales(rows: tl.tensor, scaling: Scaling) -> RowScales:
    grad_output = tl.load(
        scaling.grad_output_at + rows.number * scaling.grad_output_stride,
        mask=rows.exists & not_null(scaling.grad_output_at),
        other=scaling.grad_output,
    )
    return RowScales(load_rows(scaling.sample_weight, rows, 1.0), grad_output)


@triton.jit
def guess_was_wrong(scaling: Scaling) -> tl.tensor:
    """Whether the gradient is still to be written. Asking from the host would be a sync."""
    grad_output = number_or_tensor(scaling.grad_output, scaling.grad_output_at)
    # A guess of 0 never counts, as it may have the other sign.
    return (scaling.guess == 0) | (scaling.guess != grad_output)


@triton.jit
def inverse_of(divisor: tl.tensor) -> tl.tensor:
    """A divisor of 0 gives a gradient of 0."""
    return tl.where(divisor == 0, 0.0, 1 / divisor)


@triton.jit
def needs_logits(
    counted: tl.tensor, rows: tl.tensor, scaling: Scaling, has_extras: tl.tensor
) -> tl.tensor:
    """Whether an output depends on a row's logits. Extras come before the sample weight."""
    weight = tl.where(has_extras, 1.0, load_rows(scaling.sample_weight, rows, 1.0))
    return tl.where(counted, weight, 0.0) != 0


@triton.jit
def weighted_loss(loss: tl.tensor, counted: tl.tensor, scales: RowScales) -> tl.tensor:
    return tl.where(counted, product(scales.sample_weight, loss), 0.0)


@triton.jit
def gradient_factor(
    counted: tl.tensor, scales: RowScales, inverse_divisor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return what multiplies a row's gradient, and whether that is 0 whatever the row holds."""
    # Not with `&`, which the interpreter cannot apply to a tensor and a comparison of two floats.
    masked = tl.where(inverse_divisor != 0, tl.where(counted, scales.sample_weight, 0.0), 0.0) == 0
    return scales.grad_output * inverse_divisor * scales.sample_weight, masked
