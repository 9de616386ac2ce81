"""Gives a `logit_scale` its gradient, though kernels take it as a number.

Whatever makes the logits is multiplied by ``scale / scale.detach()``. That is exactly 1, so no
value changes or is rounded, and yet the loss is the right function of the scale.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import checks, compat, storage
from .._base.layout import real_dtype
from .._linear import offsets
from .._ops.options import moved_to

_CPU_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS = 1 << 18, 1 << 25


def differentiate(options: dict[str, Any], tensors: dict[str, Tensor], group: Any) -> None:
    """Move the gradient of the scale, if it has one, from the options into the tensors."""
    scale = options.get("logit_scale")
    if not (isinstance(scale, Tensor) and compat.may_be_differentiated(scale)):
        return
    scale = scale.full_tensor() if compat.is_dtensor(scale) else scale  # type: ignore[attr-defined]
    options["logit_scale"] = scale.detach()
    if not (torch.is_grad_enabled() or compat.is_transformed([scale])):
        return
    sharded = "linear_bias" if "linear_weight" in tensors else "input"  # if there is a `group`
    for name in ("input", "linear_bias", offsets.VALUES):
        if name in tensors:
            checks.check_tensor(name, tensors[name])
            checks.check_float(name, tensors[name])
            own = moved_to(scale, tensors[name].device).to(real_dtype(tensors[name].dtype))
            if group is not None and name == sharded:
                own = _SumOverRanks.apply(own, group)
            tensors[name] = _times_one(tensors[name], own / own.detach())


def _finite(values: Tensor) -> Tensor:
    """A masked class, or a NaN in an ignored row, must add nothing to the scale's gradient."""
    return values.nan_to_num(0.0, 0.0, 0.0).to(real_dtype(values.dtype))


def _times_one(values: Tensor, one: Tensor) -> Tensor:
    is_eager = not (compat.is_tracing() or compat.is_transformed((values, one)))
    if is_eager and values.dim() > 1 and storage.is_readable("input", values):
        return _TimesOne.apply(values, one)
    if compat.is_dtensor(values):
        from torch.distributed.tensor import DTensor, Replicate

        mesh = values.device_mesh  # type: ignore[attr-defined]
        one = DTensor.from_local(one, mesh, [Replicate()] * mesh.ndim)
    return values + (_finite(values) * (one - 1)).to(values.dtype)


class _TimesOne(torch.autograd.Function):
    """The same with no copy of the values, which may be as large as the logits."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, one: Tensor) -> Tensor:
        ctx.save_for_backward(values, one)
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        values, one = ctx.saved_tensors
        budget = _CPU_BLOCK_ELEMENTS if values.is_cpu else _DEVICE_BLOCK_ELEMENTS
        rows = max(budget * len(values) // max(values.numel(), 1), 1)
        blocks = zip(values.split(rows), grad.split(rows), strict=True)
        of_one = torch.stack([(_finite(block) * part).sum() for block, part in blocks]).sum()
        return grad * one if torch.is_grad_enabled() else grad, of_one


class _SumOverRanks(torch.autograd.Function):
    """Each rank's shard gives only its part of the gradient."""

    @staticmethod
    def forward(ctx: Any, scale: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return scale.clone()

    @staticmethod
    def backward(ctx: Any, part: Tensor) -> tuple[Tensor, None]:
        total = part.clone()
        dist.all_reduce(total, group=ctx.group)
        return total, None
