"""A row's softmax in ordinary torch operations, with derivatives that keep their digits.

The classes are dimension 1.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .elementary import tanh
from .weighting import product


class Softmax(NamedTuple):
    """The first three are shaped like the logits."""

    log_p: Tensor  # a finite placeholder at masked classes
    gap: Tensor  # log p less that of the likeliest class, with a placeholder too
    masked: Tensor
    logsumexp: Tensor

    @staticmethod
    def of(logits: Tensor, scale: float | Tensor, softcap: float | Tensor | None) -> Softmax:
        masked = logits == -torch.inf
        if logits.shape[1] == 0:  # an empty batch may have no classes, which argmax refuses
            return Softmax(logits, logits, masked, logits.sum(1))
        best = logits.argmax(1, keepdim=True)
        level, unit = logits.masked_fill(masked, 0.0), scale
        if softcap is not None:
            level, unit = tanh(level * (scale / softcap)), softcap
        # The top is the mean of the classes that tie for it, and a single one's gap is a constant.
        # So their gradient is the sum of the others', and not the difference of two numbers near 1.
        top = level.detach().gather(1, best)
        tied = (level == top) & ~masked
        ties = tied.sum(1, keepdim=True)
        top = top + torch.where(tied, level - top, 0.0).sum(1, keepdim=True) / ties.clamp_min(1)
        gap = ((level - top) * unit).masked_fill(masked | (tied & (ties == 1)), 0.0)
        others = gap.exp().masked_fill(masked.scatter(1, best, 1), 0.0).sum(1, keepdim=True)
        log_sum = (others + gap.gather(1, best).expm1()).log1p()
        undefined = masked.all(1, keepdim=True) | ~top.isfinite()
        log_sum = log_sum * torch.ones_like(log_sum).masked_fill(undefined, torch.nan)
        return Softmax(gap - log_sum, gap, masked, (top * unit + log_sum).squeeze(1))

    def entropy(self, differentiable: bool) -> Tensor:
        log_p = self.log_p.detach()
        p = log_p.exp().masked_fill(self.masked, 0.0)
        entropy = product(p, -log_p).sum(1)
        if not differentiable:
            return entropy
        # Autograd's derivative of -p log p cancels on a row that is nearly uniform. So the entropy
        # is written as its value here, plus the change in cross entropy to this p, less the KL
        # divergence from it. That is exact to any order, and the last term has no first derivative.
        gap = self.gap.detach()
        deviation = (product(p, gap).sum(1, keepdim=True) - gap).masked_fill(p == 0, 0.0)
        change = (self.log_p - log_p).masked_fill(p == 0, 0.0)
        own = change.clone()  # or autograd would round the two that cancel into the one that stays
        divergence = own * own.exp() - own.expm1()
        return entropy + (p * (change.expm1() * deviation - divergence)).sum(1)
