"""The binary loss in plain PyTorch: a formula that autograd differentiates, and the fallback."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .binary import BinaryProblem, operands_of
from .interface import Launch, real_dtype
from .pieces import divide, pieces_of


class _Sides(NamedTuple):
    """Split by the likelier label, each term has one form that keeps its digits in every
    derivative."""

    leans_positive: Tensor
    root_odds: Tensor  # against the likelier label
    norm: Tensor  # one over the root of that label's probability
    likely_share: Tensor
    unlikely_share: Tensor

    def losses(self) -> Tensor:
        _, root_odds, norm, likely_share, unlikely_share = self
        likely, unlikely = root_odds * root_odds / (norm * (1 + norm)), 1 - root_odds / norm
        return likely_share * likely + unlikely_share * unlikely

    def slopes(self) -> Tensor:
        leans_positive, root_odds, norm, likely_share, unlikely_share = self
        outward = (unlikely_share - likely_share * root_odds) * root_odds / (2 * norm**3)
        return torch.where(leans_positive, outward, -outward)


def _sides(logits: Tensor, target: Tensor, pos_weight: Tensor | None) -> _Sides:
    real = real_dtype(logits.dtype)
    logits = logits.to(real)
    # 1 - target comes before any narrowing, which would round a float64 target near 1 to 1.
    target = target.to(torch.promote_types(target.dtype, real))
    positive, negative = target.to(real), (1 - target).to(real)
    if pos_weight is not None:
        positive = positive * pos_weight.to(real)
    # `where` stands for -abs, whose slope autograd takes as 0 at a logit of 0.
    leans_positive = logits >= 0
    root_odds = (0.5 * torch.where(leans_positive, -logits, logits)).exp()
    return _Sides(
        leans_positive,
        root_odds,
        (1 + root_odds * root_odds).sqrt(),
        torch.where(leans_positive, positive, negative),
        torch.where(leans_positive, negative, positive),
    )


def _weigh(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight.to(values.dtype)


def evaluate(problem: BinaryProblem) -> Tensor:
    """Return the loss, differentiably in every tensor."""
    logits, target, options, weight, pos_weight = problem
    losses = _weigh(_sides(logits, target, pos_weight).losses(), weight)
    return losses.sum() / options.divisor if options.reduce else losses


def launch_fallback(launch: Launch) -> None:
    shape, options = launch.problem.logits.shape, launch.problem.options
    operands = [x if x is None else x.expand(shape) for x in operands_of(launch)]
    totals = []
    for piece in pieces_of(launch.problem.logits):
        logits, target, weight, pos_weight, grad_outputs, losses, grad = (
            x if x is None else x[piece] for x in operands
        )
        assert logits is not None and target is not None
        sides = _sides(logits, target, pos_weight)
        if losses is not None:
            losses.copy_(_weigh(sides.losses(), weight))
        elif launch.loss is not None:
            totals.append(_weigh(sides.losses(), weight).sum())
        if grad is not None:
            grad_output = launch.grad_output if grad_outputs is None else grad_outputs
            grad.copy_(_weigh(sides.slopes(), weight) * grad_output / options.divisor)
    if launch.loss is not None and options.reduce:
        launch.loss.copy_(divide(torch.stack(totals).sum(), options.divisor))
