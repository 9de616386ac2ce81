"""Which targets count, and what a mean divides by. The kernels follow the same rules."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def counted(target: Tensor, ignore_index: int) -> Tensor:
    """Return which index targets count. They must be int64: uint8 would wrap -100 to 156."""
    return target != ignore_index


def out_of_range(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    return ((target < 0) | (target >= classes)) & counted(target, ignore_index)


def check_target_range(target: Tensor, classes: int, ignore_index: int) -> None:
    bad = out_of_range(target, classes, ignore_index)
    if bad.any():
        raise target_range_error(int(target[bad][0]), classes, ignore_index)


def target_range_error(value: int, classes: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"target {value} is out of bounds for {classes} classes: expected a value in "
        f"[0, {classes}) or ignore_index ({ignore_index})"
    )


def _weights_of(target: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each target's class weight, or 1 if it is out of range."""
    if len(weight) == 0:
        return torch.ones_like(target, dtype=dtype)
    inside = target.clamp(0, len(weight) - 1)
    return torch.where(inside == target, weight[inside].to(dtype), 1.0)


def shares(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Return what each index target adds to the denominator."""
    if weight is None:
        return counted(target, ignore_index).to(dtype)
    return torch.where(counted(target, ignore_index), _weights_of(target, weight, dtype), 0.0)


def denominator(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """Return what ``"mean"`` divides by. Probability targets have their classes in dimension 1."""
    if target.is_floating_point():
        return target.new_full((), target.shape[0] * math.prod(target.shape[2:]), dtype=dtype)
    return shares(target, weight, ignore_index, dtype).sum()


def denominator_of_shard(
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    dtype: torch.dtype,
    classes: range,
    class_total: int,
) -> Tensor:
    """Return one shard's part of it. The shard with class 0 takes what belongs to no other."""
    is_first = 0 in classes
    if weight is None or target.is_floating_point():
        return denominator(target, None, ignore_index, dtype) * is_first
    mine = (target >= classes.start) & (target < classes.stop) & counted(target, ignore_index)
    if is_first:
        mine = mine | out_of_range(target, class_total, ignore_index)
    return torch.where(mine, _weights_of(target - classes.start, weight, dtype), 0.0).sum()
