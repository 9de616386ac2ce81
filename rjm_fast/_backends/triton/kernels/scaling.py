"""Reads what multiplies each row, and applies it to the row's state."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Scaling
from .access import Rows
from .row_math import Constants, RowGradient, RowState, not_null, scale_state


class RowScales(NamedTuple):
    sample_weight: tl.tensor
    grad_output: tl.tensor
    entropy_grad_output: tl.tensor  # read only if there is one


@triton.jit
def read_sample_weight(rows: Rows, scaling: Scaling) -> tl.tensor:
    at = scaling.sample_weight
    return tl.load(at + rows.number, mask=rows.exists & not_null(at), other=1.0)


@triton.jit
def read_scales(rows: Rows, scaling: Scaling, spec: tl.constexpr) -> RowScales:
    grad_output = tl.load(
        scaling.grad_output_at + rows.number * scaling.grad_output_stride,
        mask=rows.exists & not_null(scaling.grad_output_at),
        other=scaling.grad_output,
    )
    of_entropy = grad_output
    if spec.with_entropy_gradient:
        of_entropy = tl.load(scaling.entropy_grad_output_at + rows.number, rows.exists, 0.0)
    return RowScales(read_sample_weight(rows, scaling), grad_output, of_entropy)


@triton.jit
def gradient_of(
    state: RowState,
    inverse_divisor: tl.tensor,
    pivot: tl.tensor,
    counted: tl.tensor,
    scales: RowScales,
    c: Constants,
) -> RowGradient:
    """The single step and backward both come through here, and so give the same bits."""
    factor = scales.grad_output * inverse_divisor * scales.sample_weight
    # Not with `&`, which the interpreter cannot apply to a tensor and a comparison of two floats.
    masked = tl.where(inverse_divisor != 0, tl.where(counted, scales.sample_weight, 0.0), 0.0) == 0
    return scale_state(state, factor, scales.entropy_grad_output, pivot, masked, c)
