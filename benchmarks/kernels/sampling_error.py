"""Holds a sampled head's gradients to float64's, so that no wrong gradient is timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .cases import GRAD_SAMPLES

_ONE_DRAW = 2  # the bound is on the mean over draws, which one draw may exceed
_ROUNDINGS = 4  # of the logits and the products, in units of the dtype's epsilon


def check(
    grads: Sequence[Tensor], hidden: Tensor, weight: Tensor, loss: Callable[[Tensor], Tensor]
) -> None:
    """`grads` are for `hidden` and, unless it is frozen, `weight`. `loss` takes their logits."""
    hidden, weight = hidden.detach().double(), weight.detach().double()
    logits = (hidden @ weight.T).requires_grad_()
    (exact,) = torch.autograd.grad(loss(logits), logits)
    # An entry's variance is at most its size times the sampler's step, so a row's is at most
    # sum(abs(g))**2 / K. A product multiplies each entry's by a squared norm.
    variance = exact.abs() * exact.abs().sum(1, keepdim=True) / GRAD_SAMPLES
    expected = {
        "the hidden states": (exact @ weight, variance.sum(0) @ weight.norm(dim=1).square()),
        "the weight": (exact.T @ hidden, variance.sum(1) @ hidden.norm(dim=1).square()),
    }
    for grad, (name, (reference, squared_bound)) in zip(grads, expected.items(), strict=False):
        error = (grad - reference).norm() / reference.norm()
        allowed = _ONE_DRAW * squared_bound.sqrt() / reference.norm()
        allowed += _ROUNDINGS * torch.finfo(grad.dtype).eps
        if not error <= allowed:
            raise ValueError(f"the gradient of {name} is {error:.1%} off, above {allowed:.1%}")
