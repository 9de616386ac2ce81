"""Gives a `logit_scale` its gradient, though kernels take it as a number.

Whatever makes the logits is multiplied by ``scale / scale.detach()``. That is exactly 1, so no
value changes or is rounded, and yet the loss is the right function of the scale.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._base import checks, compat
from .._base.layout import real_dtype
from .._linear import offsets
from .._ops.options import moved_to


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
            own = (
                _SumOverRanks.apply(scale, group)
                if group is not None and name == sharded
                else scale
            )
            tensors[name] = _stretched(tensors[name], own)


def _stretched(values: Tensor, scale: Tensor) -> Tensor:
    real = real_dtype(values.dtype)  # in which the scale's gradient is summed
    scale = moved_to(scale, values.device).to(real)
    excess = scale / scale.detach() - 1
    if compat.is_dtensor(values):
        from torch.distributed.tensor import DTensor, Replicate

        mesh = values.device_mesh  # type: ignore[attr-defined]
        excess = DTensor.from_local(excess, mesh, [Replicate()] * mesh.ndim)
    # A masked class, or a NaN in an ignored row, must add nothing to that gradient.
    finite = values.nan_to_num(0.0, 0.0, 0.0).to(real)
    return values + (finite * excess).to(values.dtype)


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
