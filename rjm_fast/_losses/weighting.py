"""Masks, weighs and divides the rows of any loss. The kernels follow the same rules."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from .._base import checks
from .._base.layout import Layout, Part, in_dtype
from .loss import Options


@dataclasses.dataclass
class Weighting:
    """All that multiplies or divides the rows' losses and gradients.

    Tensors are real and on the logits' device. They are 0-d, or have one value a row. A row that
    does not count, or whose weight is 0, gives a zero loss and gradient, whatever it holds and
    whatever `grad_output` is.
    """

    reduce: bool = True  # add the rows up and divide, or keep one loss a row
    # None is the mean's denominator, for a kernel that counts. It always divides the gradient.
    # If it is 0, a reduced loss is NaN and the gradient is zero.
    divisor: float | Tensor | None = None
    mask: Tensor | None = None  # boolean: the rows that count
    sample_weight: Tensor | None = None
    grad_output: float | Tensor = 1.0
    grad_entropy: Tensor | None = None  # the gradient also gets this times that of the entropy
    # The `grad_output` for which the gradient has been written already. If the two are equal and
    # not 0, a backward pass need do nothing.
    guess: float | None = None

    @classmethod
    def of(cls, layout: Layout, tensors: checks.Tensors, options: Options) -> Weighting:
        """Check the user's `mask` and `sample_weight`, and put them in the kernels' form."""
        mask, weights = tensors.get("mask"), tensors.get("sample_weight")
        if mask is not None:
            if mask.dtype is not torch.bool:
                raise TypeError(f"mask must be boolean, got {mask.dtype}; pass mask.bool()")
            layout.check_by_row("mask", mask)
            mask = layout.by_row(mask)
        if weights is not None:
            checks.check_float("sample_weight", weights)
            layout.check_by_row("sample_weight", weights)
            weights = layout.by_row(in_dtype(weights, layout.real))
        return cls(options["reduce"], in_dtype(options["normalizer"], layout.real), mask, weights)

    def take(self, part: Part) -> Weighting:
        """Return the weighting of some of the rows. The divisor stays that of them all."""
        taken = dataclasses.replace(self)
        for name in ("mask", "sample_weight", "grad_output", "grad_entropy"):
            if isinstance(values := getattr(self, name), Tensor) and values.dim():
                setattr(taken, name, part.by_row(values))
        return taken


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the rows that two masks share, where None is all rows."""
    return second if first is None else first if second is None else first & second


def filled(values: Tensor, rows: Tensor | None, number: float) -> Tensor:
    """Put a number in some rows, whose dimensions are the first of the values'."""
    if rows is None:
        return values
    if 0 < rows.dim() < values.dim():
        rows = rows[(..., *[None] * (values.dim() - rows.dim()))]
    return torch.where(rows, number, values)


def zeroed(values: Tensor, rows: Tensor | None) -> Tensor:
    return filled(values, rows, 0.0)


def product(weight: Tensor, value: Tensor) -> Tensor:
    """Multiply so that a term with no weight adds zero, even if its value is infinite."""
    return weight * torch.where(weight == 0, 0.0, value)


def inverse_of(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0.0, 1 / divisor)


def divide(total: Tensor, divisor: float | Tensor) -> Tensor:
    """Return a reduced loss. For a divisor of 0 it is NaN, and its gradient is zero."""
    divisor = total.new_zeros(()) + divisor
    is_empty = divisor == 0
    return (total / divisor.masked_fill(is_empty, 1.0)).masked_fill(is_empty, torch.nan)
