"""What a backend is given for the distillation loss, and what it must write.

``csrc/cpu/losses/distillation_math.h`` derives the mathematics. The kernels keep no state, so
every stage works from the two models' logits alone, to the same bits. Of a `Launch` they take:

- ``loss``: 0-d if the options reduce, or else one value a row. BACKWARD has none.
- ``row_loss`` and ``entropy``, if given: each row's loss before its sample weight, and the entropy
  of the tempered student. Both are 0 where the mask is false.
- ``grad``, if given, which may be the student's logits; ``grad_output``; and ``guess``.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .interface import Launch, Stage


class DistillationOptions(NamedTuple):
    """Checked options. A tensor here is 0-d, real and on the logits' device."""

    q: float | Tensor
    jsd_beta: float  # 0 is off
    temperature: float
    reduce: bool  # add the rows up and divide, or keep one loss a row
    # It always divides the gradient. If it is 0, a reduced loss is NaN and the gradient is zero.
    divisor: float | Tensor
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 is off
    teacher_logit_scale: float = 1.0
    teacher_softcap: float = 0.0


class DistillationPlan(NamedTuple):
    loss: str
    stage: Stage
    device: torch.device
    dtype: torch.dtype
    teacher_dtype: torch.dtype


class DistillationProblem(NamedTuple):
    """Checked tensors, all on one device. The student's logits decide what "real" is."""

    logits: Tensor  # (outer, C) or (outer, C, inner), any strides
    teacher_logits: Tensor  # the same shape, with its own strides and floating dtype
    options: DistillationOptions
    # Both are contiguous (outer[, inner]). A row whose mask is false, or whose weight is 0, gives a
    # zero loss and gradient, whatever it holds and whatever grad_output is.
    mask: Tensor | None = None  # bool
    sample_weight: Tensor | None = None  # real

    def plan(self, launch: Launch) -> DistillationPlan:
        logits = self.logits
        return DistillationPlan(
            "distillation", launch.stage, logits.device, logits.dtype, self.teacher_logits.dtype
        )
