"""The target's log-probability and the entropy, both with gradients."""

from __future__ import annotations

from typing import ClassVar

import torch
from typing_extensions import Self

from .._base import checks
from .._base.checks import Tensors, describe
from .._base.layout import Layout, in_dtype
from .loss import Options
from .rjm import Rjm, cross_entropy_times


class LogProb(Rjm):
    """Its "loss" is the log-probability: minus the cross entropy, from the same kernels."""

    name = "log_prob"
    tensors = "Tensor target"
    options = ("ignore_index", "logit_scale", "softcap")
    class_dim: ClassVar[int] = -1
    entropy_has_gradient = True

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        target = tensors["target"]
        checks.check_device("target", target, layout.device)
        if target.dtype not in checks.INDEX_DTYPES:
            raise TypeError(
                f"target must hold class indices (int64, int32 or uint8), got {target.dtype}"
            )
        if target.shape != layout.positions:
            raise ValueError(
                f"target must have input's shape without its last dimension, {layout.positions}, "
                f"got {describe(target)}"
            )
        return cls(
            layout.by_row(in_dtype(target, torch.int64)),
            layout.class_total,
            layout.class_start,
            differentiable_entropy=True,
            **{name: options[name] for name in cls.options},
            **cross_entropy_times(-1),
        )
