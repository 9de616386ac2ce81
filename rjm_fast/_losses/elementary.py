"""Elementary functions, written so that autograd's derivatives of them keep their digits."""

from __future__ import annotations

import torch
from torch import Tensor


def tanh(x: Tensor) -> Tensor:
    # Autograd's 1 - tanh**2 has no digits left in the tails, so those go through sigmoid.
    tail = x.sign() * (1 - 2 * torch.sigmoid(-2 * x.abs()))
    return torch.where(x.abs() < 1, x.tanh(), tail)


def tanh_slope(x: Tensor) -> Tensor:
    decay = (-2 * x.abs()).exp()
    return 4 * decay / (1 + decay) ** 2


def one_minus_exp(x: Tensor) -> Tensor:
    # Autograd differentiates expm1 as its result plus one, which cancels for small exp(x).
    return torch.where(x > -0.5, -x.expm1(), 1 - x.exp())
