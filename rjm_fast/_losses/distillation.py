"""Divergences between a student's and a teacher's distributions, from their logits.

``csrc/cpu/losses/distillation_math.h`` derives the mathematics and names its quantities. Below, the
classes are dimension 1, and a value for each row keeps that dimension.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Self

from .._base import checks
from .._base.checks import Tensors
from .._base.layout import Layout, Part, in_dtype, real_dtype, widest_dtype
from .elementary import tanh, tanh_slope
from .loss import Extras, Loss, Options, Result
from .weighting import product

# A class's gradient is found as minus the sum of the others' from this probability up.
_CONFIDENT = 0.75
# A log-ratio at which the smaller probability is 0 in any dtype.
_BEYOND_REACH = 1e4
# For a class masked with the lowest finite logit, log(p / y) may overflow where its product with a
# probability does not. So it is kept this many times smaller until then.
_RATIO_HEADROOM = 256.0


def check_shapes(student: tuple[int, ...], teacher: tuple[int, ...], class_dim: int) -> None:
    if student == teacher:
        return
    if len(student) == len(teacher) and student[class_dim] != teacher[class_dim]:
        raise ValueError(
            f"teacher_logits must have input's classes, but it has {teacher[class_dim]} and input "
            f"{student[class_dim]}; if the vocabularies differ only in padding, slice the larger"
        )
    raise ValueError(
        f"teacher_logits must have input's shape, {tuple(student)}, got {tuple(teacher)}"
    )


@dataclasses.dataclass
class Distillation(Loss):
    """Its kernels keep no state. Its entropy is that of the tempered student."""

    name = kernel = "distillation"
    tensors = "Tensor teacher_logits, Tensor? mask, Tensor? sample_weight"
    options = (
        *("q", "jsd_beta", "temperature", "logit_scale", "softcap"),
        *("teacher_logit_scale", "teacher_softcap"),
    )
    class_dim = 1
    other_logits: ClassVar[Mapping[str, tuple[str, str, str]]] = {
        "teacher_logits": ("teacher_input", "teacher_weight", "teacher_bias")
    }
    # The gradient is a difference of two distributions, and often no larger than 16 bits' error.
    needs_float32_logits = True

    teacher_logits: Tensor  # shaped like the student's, with its own strides and floating dtype
    q: float | Tensor = 0.0  # a tensor is float64, so that 1 - q keeps its digits
    jsd_beta: float | None = None
    temperature: float = 1.0
    logit_scale: float = 1.0
    softcap: float | None = None
    teacher_logit_scale: float = 1.0
    teacher_softcap: float | None = None

    @classmethod
    def of(cls, layout: Layout, tensors: Tensors, options: Options) -> Self:
        teacher_logits = tensors["teacher_logits"]
        checks.check_device("teacher_logits", teacher_logits, layout.device)
        checks.check_float("teacher_logits", teacher_logits)
        check_shapes(layout.shape, teacher_logits.shape, layout.class_dim)
        own = {name: options[name] for name in cls.options}
        own["q"] = in_dtype(own["q"], widest_dtype(layout.device))
        return cls(layout.by_class(teacher_logits), **own)

    @classmethod
    def example(cls, logits: Tensor) -> Self:
        return cls(logits.cos(), q=0.5)

    def take(self, part: Part) -> Self:
        return dataclasses.replace(self, teacher_logits=part.by_class(self.teacher_logits))

    def formula(self, logits: Tensor, silent: Tensor | None) -> Tensor:
        if logits.shape[1] == 0:  # an empty batch may have no classes, which argmax refuses
            return logits.sum(1)
        return self._divergence(logits).loss.squeeze(1)

    def formula_and_gradient(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        found = self._divergence(logits)
        own = torch.where(found.hardly_overlaps, -found.overlap, found.pull)
        confident = found.p > _CONFIDENT
        others = (own - found.p * _total(own)).masked_fill_(confident, 0.0)
        grad = torch.where(confident, -_total(others), others)
        if self.softcap is not None:
            grad *= tanh_slope(logits.to(grad.dtype) * (self.logit_scale / self.softcap))
        return found.loss.squeeze(1), grad.mul_(self.logit_scale / self.temperature)

    def statistics(self, logits: Tensor, extras: Extras) -> Result:
        log_p = self._student(logits.detach()).log()
        return Result(entropy=-product(log_p.exp(), log_p).sum(1))

    def _student(self, logits: Tensor) -> _Softmax:
        logits = logits.to(real_dtype(logits.dtype))
        return _softmax(logits, self.logit_scale, self.softcap, self.temperature)

    def _divergence(self, logits: Tensor) -> _Divergence:
        student = self._student(logits)
        teacher = _softmax(
            self.teacher_logits.detach().to(student.gap.dtype),
            self.teacher_logit_scale,
            self.teacher_softcap,
            self.temperature,
        )
        pair, beta = _pair(student, teacher), self.jsd_beta
        found = _amari(pair, self.q) if beta is None else _jensen_shannon(pair, beta)
        # Rounding may leave a loss just below 0. Lifting it must not flatten its derivatives.
        return found._replace(loss=found.loss - found.loss.detach().clamp_max(0))


def _total(terms: Tensor) -> Tensor:
    return terms.sum(1, keepdim=True)


class _Softmax(NamedTuple):
    """The log-probabilities are ``gap * unit - log_sum``."""

    gap: Tensor  # from the highest level
    unit: float
    log_sum: Tensor

    def log(self) -> Tensor:
        return self.gap * self.unit - self.log_sum


def _softmax(logits: Tensor, scale: float, softcap: float | None, temperature: float) -> _Softmax:
    level, unit = logits, (scale if softcap is None else softcap) / temperature
    if softcap is not None:
        level = tanh(logits * (scale / softcap)).masked_fill(logits == -torch.inf, -torch.inf)
    best = level.argmax(1, keepdim=True)
    top = level.gather(1, best)
    # The best class's gap is a constant, so that its gradient is the sum of the others' and not the
    # difference of two numbers near 1. It is NaN if the row has no distribution.
    gap = (level - top).scatter(1, best, (top - top).detach())
    others = (gap * unit).exp().scatter(1, best, (top - top).detach())
    return _Softmax(gap, unit, _total(others).log1p())


class _Pair(NamedTuple):
    log_p: Tensor
    log_y: Tensor
    small_ratio: Tensor  # log(p / y) / _RATIO_HEADROOM, and 0 where both mask the class


def _pair(student: _Softmax, teacher: _Softmax) -> _Pair:
    # The gaps are subtracted first, which is exact where the models nearly agree. In this
    # unit neither grows, so neither overflows.
    unit = student.unit + teacher.unit
    difference = student.gap * (student.unit / unit) - teacher.gap * (teacher.unit / unit)
    of_sums = (student.log_sum - teacher.log_sum) / _RATIO_HEADROOM
    small_ratio = difference * (unit / _RATIO_HEADROOM) - of_sums
    both_masked = (student.gap == -torch.inf) & (teacher.gap == -torch.inf)
    return _Pair(student.log(), teacher.log(), small_ratio.masked_fill(both_masked, 0.0))


class _Divergence(NamedTuple):
    """The gradient is ``pull - p * sum(pull)``, and also ``p * sum(overlap) - overlap``."""

    loss: Tensor
    p: Tensor
    pull: Tensor
    overlap: Tensor
    hardly_overlaps: Tensor  # the rows for which the second form has more digits


def _excess(share: Tensor, overlap: Tensor, power: Tensor, small_ratio: Tensor) -> Tensor:
    """Return ``(share - overlap) / power``, where ``overlap = share * ratio ** power``."""
    at_limit = power < (1e-290 if power.dtype is torch.float64 else 1e-30)
    power = power.masked_fill(at_limit, 1.0)
    exponent = power * _RATIO_HEADROOM * small_ratio
    near = exponent.abs() < 1
    excess = torch.where(near, -share * torch.where(near, exponent, 0.0).expm1(), share - overlap)
    limit = -share * torch.where(at_limit & (share != 0), small_ratio, 0.0) * _RATIO_HEADROOM
    return torch.where(at_limit, limit, excess / power)


def _amari(pair: _Pair, given_q: float | Tensor) -> _Divergence:
    log_p, log_y, small_ratio = pair
    # 1 - q comes before any narrowing, which would round a q near 1 to 1.
    q, rest = (log_p.new_zeros(()) + in_dtype(x, log_p.dtype) for x in (given_q, 1 - given_q))
    p, y = log_p.exp(), log_y.exp()
    overlap = (product(q, log_p) + product(rest, log_y)).exp()
    pull = _excess(p, overlap, rest, -small_ratio)
    by_terms = _total(_excess(y, overlap, q, small_ratio) + pull)
    at_end = (q == 0) | (rest == 0)
    hardly = (_total(overlap) < 0.5) & ~at_end
    by_overlap = (1 - _total(overlap)) / (q * rest).masked_fill(~hardly, 1.0)
    loss = torch.where(hardly, by_overlap, by_terms)
    return _Divergence(loss, p, pull, overlap / rest.masked_fill(at_end, 1.0), hardly)


def _against_mixture(log_ratio: Tensor, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``log(m / share)`` and ``log(m / (own * share))``, from log(other's / this share)."""
    over_weighted = F.softplus(log_ratio + (other.log() - own.log()), threshold=40)
    near = log_ratio.abs() < 1
    by_excess = (other * torch.where(near, log_ratio, 0.0).expm1()).log1p()
    log_own = torch.where(own < 0.5, own.log(), (-other).log1p())
    return torch.where(near, by_excess, over_weighted + log_own), over_weighted


def _jensen_shannon(pair: _Pair, given_beta: float | Tensor) -> _Divergence:
    beta = pair.log_p.new_zeros((), dtype=widest_dtype(pair.log_p.device)) + given_beta
    log_ratio = (pair.small_ratio * _RATIO_HEADROOM).clamp(-_BEYOND_REACH, _BEYOND_REACH)
    p, y = pair.log_p.exp(), pair.log_y.exp()
    over_p, over_weighted_p = _against_mixture(-log_ratio, 1 - beta, beta)
    over_y, over_weighted_y = _against_mixture(log_ratio, beta, 1 - beta)
    pull, overlap = (beta - 1) * p * over_p, (1 - beta) * p * over_weighted_p
    most_overlap = (beta - 1) * (-beta).log1p()
    most_loss = most_overlap - beta * beta.log()
    shortfall = _total(overlap + beta * y * over_weighted_y)
    by_terms = _total(pull - beta * y * over_y)
    loss = torch.where(shortfall < most_loss / 2, most_loss - shortfall, by_terms)
    return _Divergence(loss, p, pull, overlap, _total(overlap) < most_overlap / 2)
