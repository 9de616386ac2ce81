"""Which index targets count, and for how much. The kernels follow the same rules."""

from __future__ import annotations

import torch
from torch import Tensor


def counted(target: Tensor, ignore_index: int | Tensor) -> Tensor:
    """Return which targets count. They must be int64: uint8 would wrap -100 to 156."""
    return target != ignore_index


def out_of_range(target: Tensor, classes: int, ignore_index: int | Tensor) -> Tensor:
    return ((target < 0) | (target >= classes)) & counted(target, ignore_index)


def check_target_range(target: Tensor, classes: int, ignore_index: int) -> None:
    target = torch.func.debug_unwrap(target)  # under vmap, every example's targets
    bad = out_of_range(target, classes, ignore_index)
    if bad.any():
        raise target_range_error(int(target[bad][0]), classes, ignore_index)


def target_range_error(value: int, classes: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"target {value} is out of bounds for {classes} classes: expected a value in "
        f"[0, {classes}) or ignore_index ({ignore_index})"
    )


def weights_of(target: Tensor, weight: Tensor, otherwise: float) -> Tensor:
    """Return each target's class weight, or `otherwise` if `weight` has none for it."""
    if len(weight) == 0:
        return torch.full_like(target, otherwise, dtype=weight.dtype)
    inside = target.clamp(0, len(weight) - 1)
    return torch.where(inside == target, weight[inside], otherwise)


def shares(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Return what each target adds to a mean's denominator. One out of range adds 1."""
    if weight is None:
        return counted(target, ignore_index).to(dtype)
    return torch.where(
        counted(target, ignore_index), weights_of(target, weight.to(dtype), 1.0), 0.0
    )
