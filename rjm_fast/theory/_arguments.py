"""Checks the arguments that the theory's functions share."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_float, check_tensor, describe
from .._ops.options import check_number, non_negative


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {describe(value)}")
    count = int(value)
    if count < 1:
        raise ValueError(f"{name} must be at least 1, got {count}")
    return count


def check_fraction(name: str, value: Any) -> float:
    value = check_number(name, value)
    if not 0 < value < 1:
        raise ValueError(f"{name} must be in (0, 1), got {value}")
    return value


def check_loss_constant(name: str, value: Any) -> float:
    if check_number(name, value) == math.inf:
        raise ValueError(
            f"{name} must be finite, got inf: the theorems need a bounded, Lipschitz loss, so "
            "give loss_constants a floor p_min above 0"
        )
    return non_negative(name, value)


def as_finite_float64(name: str, tensor: Tensor) -> Tensor:
    """Return the values on the CPU, since not every device has float64."""
    check_tensor(name, tensor)
    check_float(name, tensor)
    if tensor.is_meta:
        raise ValueError(f"{name} must hold values, got a meta tensor")
    values = tensor.detach().cpu().double()
    if not torch.isfinite(values).all():
        raise ValueError(f"{name} must be finite, got NaN or infinity")
    return values


def as_sample_rows(name: str, samples: Tensor) -> Tensor:
    """Return a (m, ...) tensor as m rows of float64."""
    values = as_finite_float64(name, samples)
    if values.dim() == 0 or values.numel() == 0:
        raise ValueError(
            f"{name} must have shape (m, ...) and not be empty, got {describe(samples)}"
        )
    return values.reshape(len(values), -1)
