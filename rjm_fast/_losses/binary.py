"""The multi-label loss: one sigmoid a logit, in place of a softmax over a row.

``csrc/cpu/losses/binary.cpp`` derives the mathematics.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._base import checks
from .._base.checks import Tensors
from .._base.layout import Layout, Part, real_dtype
from .loss import Loss, Options

_READABLE_DTYPES = (*checks.FLOAT_DTYPES, torch.uint8, torch.bool)


@dataclasses.dataclass
class Binary(Loss):
    """Its tensors may have any strides, and each has its own dtype."""

    name = kernel = "binary"
    tensors = "Tensor target, Tensor? weight, Tensor? pos_weight"
    class_dim = None

    target: Tensor  # shaped like the logits
    # Both broadcast to that shape.
    weight: Tensor | None = None
    pos_weight: Tensor | None = None

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        target = tensors["target"]
        checks.check_device("target", target, layout.device)
        if target.is_complex():
            raise TypeError(f"target must be real, got {target.dtype}")
        if target.shape != layout.shape:
            raise ValueError(
                f"target must have input's shape, {tuple(layout.shape)}, got {tuple(target.shape)}"
            )
        weight, pos_weight = tensors.get("weight"), tensors.get("pos_weight")
        return cls(
            _readable(target, layout),
            None if weight is None else _checked_factor("weight", weight, layout),
            None if pos_weight is None else _checked_factor("pos_weight", pos_weight, layout),
        )

    @classmethod
    def example(cls, logits: Tensor) -> Self:
        return cls(logits.cos().abs())

    def take(self, part: Part) -> Self:
        weight, pos_weight = (
            x if x is None else part.by_row(x.expand_as(self.target))
            for x in (self.weight, self.pos_weight)
        )
        return type(self)(part.by_row(self.target), weight, pos_weight)

    def formula(self, logits: Tensor, silent: Tensor | None) -> Tensor:
        return self._weighted(_sides(logits, self.target, self.pos_weight).losses())

    def formula_and_gradient(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        sides = _sides(logits, self.target, self.pos_weight)
        return self._weighted(sides.losses()), self._weighted(sides.slopes())

    def _weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight.to(values.dtype)


def beside(factor: Tensor, device: torch.device) -> Tensor:
    """Move a weight that is a 0-d CPU tensor. As in torch, that goes with any device."""
    is_scalar = factor.dim() == 0 and factor.is_cpu
    return factor.to(device, non_blocking=device.type == "cuda") if is_scalar else factor


def _checked_factor(name: str, factor: Tensor, layout: Layout) -> Tensor:
    if factor.is_complex():
        raise TypeError(f"{name} must be real, got {factor.dtype}")
    factor = beside(factor, layout.device)
    checks.check_device(name, factor, layout.device)
    sizes = zip(factor.shape[::-1], layout.shape[::-1], strict=False)
    if factor.dim() > len(layout.shape) or any(own != 1 and own != full for own, full in sizes):
        raise ValueError(
            f"{name} must broadcast to input's shape, {tuple(layout.shape)}, with their last "
            f"dimensions aligned, got {tuple(factor.shape)}"
        )
    return _readable(factor, layout)


def _readable(values: Tensor, layout: Layout) -> Tensor:
    """Return them in a dtype that the kernels read, and in no more memory than they came in."""
    if values.dtype in _READABLE_DTYPES:
        return values
    without_repeats = values[tuple(slice(None if step else 1) for step in values.stride())]
    return without_repeats.to(layout.real).expand(values.shape)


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
