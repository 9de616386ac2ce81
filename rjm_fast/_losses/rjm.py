"""RJM, cross entropy and all between. ``csrc/common/row_math.h`` derives the mathematics."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from .._base import checks
from .._base.checks import Tensors, describe
from .._base.layout import Layout, Part, in_dtype
from . import counting
from .elementary import one_minus_exp
from .loss import Extras, Loss, Options, Result
from .softmax import Softmax
from .weighting import product


class Mixture(NamedTuple):
    """`q` and `ce_weight` as the formulas take them.

    At q = 0 the bounded term is half of cross entropy, and has moved into `ce_weight`.
    """

    q: float | Tensor  # at least the smallest normal number
    half: float | Tensor  # the bounded term's weight: 1/2, or 0 if it has moved
    ce_weight: float | Tensor


def cross_entropy_times(factor: float) -> dict[str, Any]:
    """Return the options that make the loss a multiple of cross entropy."""
    return {"q": 0.0, "ce_weight": factor - 0.5}  # the bounded term gives the other half


def check_target(layout: Layout, target: Tensor, ignore_index: int | Tensor) -> None:
    checks.check_device("target", target, layout.device)
    if target.dtype in checks.INDEX_DTYPES:
        if not layout.has_one_a_row(target):
            raise ValueError(
                f"target must have shape {layout.positions} for class indices (or be floating "
                f"point, of shape {tuple(layout.shape)}, for probabilities), got {describe(target)}"
            )
        return
    if target.dtype not in checks.FLOAT_DTYPES:
        raise TypeError(
            "target must hold class indices (int64, int32 or uint8) or probabilities (floating "
            f"point), got {target.dtype}"
        )
    if target.shape != layout.shape:
        raise ValueError(
            f"target must have shape {tuple(layout.shape)} for probabilities (or be an integer "
            f"tensor, of shape {layout.positions}, for class indices), got {describe(target)}"
        )
    if not isinstance(ignore_index, Tensor) and ignore_index >= 0:
        raise ValueError(
            f"ignore_index must be negative with probability targets, got {ignore_index}"
        )


@dataclasses.dataclass
class Rjm(Loss):
    """In a trace of the formula, any option may be a 0-d tensor. Kernels read only two that way."""

    name = "rjm"
    kernel = "softmax"
    tensors = "Tensor target, Tensor? weight, Tensor? sample_weight"
    options: ClassVar[tuple[str, ...]] = (
        *("ignore_index", "label_smoothing", "q", "ce_weight"),
        *("logit_scale", "softcap", "z_loss"),
    )
    class_dim: ClassVar[int] = 1
    kernel_counts_rows = True

    target: Tensor  # int64 with one value a row, or probabilities that are shaped like the logits
    class_total: int  # the number of classes, those of other ranks included
    class_start: int = 0  # the first of the logits' own
    weight: Tensor | None = None  # contiguous and real, for each of those
    ignore_index: int = -100
    label_smoothing: float = 0.0
    q: float | Tensor = 0.5
    ce_weight: float | Tensor = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    # Whether the state also serves the entropy's gradient. Only for indices without smoothing.
    differentiable_entropy: bool = False

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        target, weight, real = tensors["target"], tensors.get("weight"), layout.real
        check_target(layout, target, options["ignore_index"])
        if target.dtype in checks.INDEX_DTYPES:
            target = layout.by_row(in_dtype(target, torch.int64))
        else:
            target = layout.probabilities(target)
        if weight is not None:
            checks.check_class_weight(weight, layout.classes, layout.device)
            weight = in_dtype(weight, real).contiguous()
        return cls(
            target,
            layout.class_total,
            layout.class_start,
            weight,
            options["ignore_index"],
            options["label_smoothing"],
            in_dtype(options["q"], real),
            in_dtype(options["ce_weight"], real),
            options["logit_scale"],
            options["softcap"],
            options["z_loss"],
        )

    @classmethod
    def example(cls, logits: Tensor) -> Self:
        rows, classes = logits.shape
        return cls(torch.arange(rows, device=logits.device) * (classes // rows), classes)

    def take(self, part: Part) -> Self:
        take = part.by_row if self.has_indices() else part.by_class
        return dataclasses.replace(self, target=take(self.target))

    def has_indices(self) -> bool:
        return self.target.dtype is torch.int64

    def is_soft(self) -> bool:
        """Whether more than one class of a row can have a share of the target."""
        smoothing = self.label_smoothing
        return not self.has_indices() or isinstance(smoothing, Tensor) or smoothing > 0

    def counted(self) -> Tensor | None:
        return counting.counted(self.target, self.ignore_index) if self.has_indices() else None

    def shares(self) -> Tensor | None:
        if self.weight is None or not self.has_indices():
            return None
        # A target beyond these classes is another rank's, or else out of range.
        otherwise = 1.0 if self.weight.shape[0] == self.class_total else 0.0
        weights = counting.weights_of(self.target - self.class_start, self.weight, otherwise)
        return torch.where(counting.counted(self.target, self.ignore_index), weights, 0.0)

    def class_ids(self) -> Tensor | None:
        return self.target if self.has_indices() else None

    def invalid(self) -> Tensor | None:
        if not self.has_indices():
            return None
        return counting.out_of_range(self.target, self.class_total, self.ignore_index)

    def check_values(self) -> None:
        if self.has_indices():
            counting.check_target_range(self.target, self.class_total, self.ignore_index)

    def state_size(self, rows: int) -> int:
        """The state is the planes of `StatePlane` in call.h, and then 1 / divisor."""
        planes = 5 if self.is_soft() or self.differentiable_entropy else 3
        return planes * rows + 1

    def needs_prediction(self) -> bool:
        return not self.has_indices()  # it is the pivot

    def without_entropy_gradient(self) -> Self:
        return dataclasses.replace(self, differentiable_entropy=False)

    # The formula.

    def mixture(self, real: torch.dtype) -> Mixture:
        q, smallest = self.q, torch.finfo(real).tiny
        if not isinstance(q, Tensor):
            if q == 0:
                return Mixture(0.5, 0.0, self.ce_weight + 0.5)
            return Mixture(smallest if q < smallest else q, 0.5, self.ce_weight)
        half = (q != 0).to(real) / 2
        q = torch.where(q == 0, 0.5, q.clamp_min(smallest))
        return Mixture(q, half, self.ce_weight + (0.5 - half))

    def given(self, logits: Tensor) -> Tensor:
        """Return the target as probabilities: 0 where it is ignored, NaN where out of range."""
        if not self.has_indices():
            return self.target.to(logits.dtype)
        index, stop = self.target.unsqueeze(1), self.class_start + logits.shape[1]
        classes = torch.arange(self.class_start, stop, device=logits.device)
        is_target = _along_rows(classes, logits) == index
        one_hot = (is_target & counting.counted(index, self.ignore_index)).to(logits.dtype)
        invalid = counting.out_of_range(index, self.class_total, self.ignore_index)
        return one_hot.masked_fill(invalid, torch.nan)

    def spread(self) -> float:
        """Return the share of the target that smoothing gives to every class."""
        return self.label_smoothing / max(self.class_total, 1)

    def class_shares(self, logits: Tensor, silent: Tensor | None = None) -> Tensor:
        """Return each class's weight times its smoothed share of the target."""
        shares = self.given(logits) * (1 - self.label_smoothing) + self.spread()
        if self.weight is not None:
            shares = shares * _along_rows(self.weight, logits)
        if silent is not None and shares.requires_grad:
            shares = torch.where(silent.unsqueeze(1), shares.detach(), shares)
        return shares

    def softmax(self, logits: Tensor) -> Softmax:
        if (counted := self.counted()) is not None:  # keeps their NaNs out of the graph
            logits = logits.masked_fill(~counted.unsqueeze(1), 0.0)
        return Softmax.of(logits, self.logit_scale, self.softcap)

    def formula(self, logits: Tensor, silent: Tensor | None) -> Tensor:
        softmax, shares = self.softmax(logits), self.class_shares(logits, silent)
        q, half, ce_weight = self.mixture(logits.dtype)
        losses = self.z_loss * softmax.logsumexp * softmax.logsumexp
        if isinstance(half, Tensor) or half:
            scaled = q * softmax.log_p
            # Where the product may have underflowed, the limit is exact.
            at_limit = (scaled.abs() < 1e-18) & ~softmax.masked
            bounded = one_minus_exp(scaled).masked_fill(softmax.masked, 1.0) * (half / q)
            terms = torch.where(at_limit, -half * softmax.log_p, bounded)
            losses = losses + (shares * terms).sum(1)
        if isinstance(ce_weight, Tensor) or ce_weight:
            losses = losses + self._cross_entropy(shares * ce_weight, logits, softmax)
        return losses

    def _cross_entropy(self, shares: Tensor, logits: Tensor, softmax: Softmax) -> Tensor:
        # A masked class costs infinitely much, and still has the gradient that torch gives it.
        level = logits * self.logit_scale if self.softcap is None else -torch.inf
        unreachable = torch.where(softmax.masked, softmax.logsumexp.unsqueeze(1) - level, 0.0)
        # The lowest number overflows once it is scaled.
        overflowed = softmax.log_p.isinf() & (shares == 0)
        finite = shares * -softmax.log_p.masked_fill(softmax.masked | overflowed, 0.0)
        return (finite + product(shares.detach(), unreachable)).sum(1)

    def statistics(self, logits: Tensor, extras: Extras) -> Result:
        softmax = self.softmax(logits)
        entropy = softmax.entropy(self.differentiable_entropy) if extras.entropy else None
        if not extras.stats:
            return Result(entropy=entropy)
        nll = self._cross_entropy(self.given(logits), logits, softmax).detach()
        return Result(nll=nll, prediction=logits.argmax(1), entropy=entropy)


def _along_rows(by_class: Tensor, logits: Tensor) -> Tensor:
    return by_class.view(1, logits.shape[1], *(1,) * (logits.dim() - 2))
