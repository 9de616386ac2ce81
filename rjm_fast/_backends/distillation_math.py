"""Distillation in plain PyTorch: a formula that autograd differentiates, and the fallback.

``csrc/cpu/losses/distillation_math.h`` names the quantities. The classes are dimension 1, and a
value for each row keeps that dimension.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .distillation import DistillationOptions, DistillationProblem
from .interface import Launch, real_dtype
from .pieces import divide, pieces_of
from .row_math import product

# A class's gradient is found as minus the sum of the others' from this probability up.
_CONFIDENT = 0.75
# A log-ratio at which the smaller probability is 0 in any dtype.
_BEYOND_REACH = 1e4


def _total(terms: Tensor) -> Tensor:
    return terms.sum(1, keepdim=True)


def _tanh(x: Tensor) -> Tensor:
    # Autograd's 1 - tanh**2 has no digits left in the tails, so those go through sigmoid.
    tail = x.sign() * (1 - 2 * torch.sigmoid(-2 * x.abs()))
    return torch.where(x.abs() < 1, x.tanh(), tail)


class _Softmax(NamedTuple):
    """The log-probabilities are ``gap * unit - log_sum``."""

    gap: Tensor  # from the highest level
    unit: float
    log_sum: Tensor

    def log(self) -> Tensor:
        return self.gap * self.unit - self.log_sum


def _softmax(logits: Tensor, scale: float, softcap: float, temperature: float) -> _Softmax:
    level, unit = logits, (softcap or scale) / temperature
    if softcap:
        level = _tanh(logits * (scale / softcap)).masked_fill(logits == -torch.inf, -torch.inf)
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
    log_ratio: Tensor  # log(p / y), and 0 where both mask the class


def _pair(logits: Tensor, teacher_logits: Tensor, options: DistillationOptions) -> _Pair:
    real, temperature = real_dtype(logits.dtype), options.temperature
    student = _softmax(logits.to(real), options.logit_scale, options.softcap, temperature)
    teacher = _softmax(
        teacher_logits.to(real), options.teacher_logit_scale, options.teacher_softcap, temperature
    )
    # The gaps are subtracted first, which is exact where the models nearly agree.
    difference = student.gap - teacher.gap * (teacher.unit / student.unit)
    log_ratio = difference * student.unit - (student.log_sum - teacher.log_sum)
    both_masked = (student.gap == -torch.inf) & (teacher.gap == -torch.inf)
    return _Pair(student.log(), teacher.log(), log_ratio.masked_fill(both_masked, 0.0))


class _Divergence(NamedTuple):
    """The gradient is ``pull - p * sum(pull)``, and also ``p * sum(overlap) - overlap``."""

    loss: Tensor
    p: Tensor
    pull: Tensor
    overlap: Tensor
    hardly_overlaps: Tensor  # the rows for which the second form has more digits


def _excess(share: Tensor, overlap: Tensor, power: Tensor, log_ratio: Tensor) -> Tensor:
    """Return ``(share - overlap) / power``, where ``overlap = share * exp(power * log_ratio)``."""
    at_limit = power < (1e-290 if power.dtype is torch.float64 else 1e-30)
    power = power.masked_fill(at_limit, 1.0)
    exponent = power * log_ratio
    near = exponent.abs() < 1
    excess = torch.where(near, -share * torch.where(near, exponent, 0.0).expm1(), share - overlap)
    limit = -share * torch.where(at_limit & (share != 0), log_ratio, 0.0)
    return torch.where(at_limit, limit, excess / power)


def _amari(pair: _Pair, given_q: float | Tensor) -> _Divergence:
    log_p, log_y, log_ratio = pair
    q, rest = log_p.new_zeros(()) + given_q, log_p.new_zeros(()) + (1 - given_q)
    p, y = log_p.exp(), log_y.exp()
    overlap = (product(q, log_p) + product(rest, log_y)).exp()
    pull = _excess(p, overlap, rest, -log_ratio)
    by_terms = _total(_excess(y, overlap, q, log_ratio) + pull)
    at_end = (q == 0) | (rest == 0)
    hardly = (_total(overlap) < 0.5) & ~at_end
    by_overlap = (1 - _total(overlap)) / (q * rest).masked_fill(~hardly, 1.0)
    loss = torch.where(hardly, by_overlap, by_terms)
    return _Divergence(loss, p, pull, overlap / rest.masked_fill(at_end, 1.0), hardly)


def _against_mixture(log_ratio: Tensor, own: float, other: float) -> tuple[Tensor, Tensor]:
    """Return ``log(m / share)`` and ``log(m / (own * share))``, from log(other's / this share)."""
    over_weighted = F.softplus(log_ratio + (math.log(other) - math.log(own)), threshold=40)
    near = log_ratio.abs() < 1
    by_excess = (other * torch.where(near, log_ratio, 0.0).expm1()).log1p()
    log_own = math.log(own) if own < 0.5 else math.log1p(-other)
    return torch.where(near, by_excess, over_weighted + log_own), over_weighted


def _jensen_shannon(pair: _Pair, beta: float) -> _Divergence:
    log_ratio = pair.log_ratio.clamp(-_BEYOND_REACH, _BEYOND_REACH)
    p, y = pair.log_p.exp(), pair.log_y.exp()
    over_p, over_weighted_p = _against_mixture(-log_ratio, 1 - beta, beta)
    over_y, over_weighted_y = _against_mixture(log_ratio, beta, 1 - beta)
    pull, overlap = (beta - 1) * p * over_p, (1 - beta) * p * over_weighted_p
    most_overlap = (beta - 1) * math.log1p(-beta)
    most_loss = most_overlap - beta * math.log(beta)
    shortfall = _total(overlap + beta * y * over_weighted_y)
    by_terms = _total(pull - beta * y * over_y)
    loss = torch.where(shortfall < most_loss / 2, most_loss - shortfall, by_terms)
    return _Divergence(loss, p, pull, overlap, _total(overlap) < most_overlap / 2)


def _divergence(pair: _Pair, options: DistillationOptions) -> _Divergence:
    beta = options.jsd_beta
    found = _jensen_shannon(pair, beta) if beta else _amari(pair, options.q)
    # Rounding may leave a loss just below 0. Lifting it must not flatten its derivatives.
    return found._replace(loss=found.loss - found.loss.detach().clamp_max(0))


def _row_losses(logits: Tensor, teacher_logits: Tensor, options: DistillationOptions) -> Tensor:
    if logits.shape[1] == 0:  # an empty batch may have no classes, which argmax refuses
        return logits.sum(1, dtype=real_dtype(logits.dtype))
    return _divergence(_pair(logits, teacher_logits, options), options).loss.squeeze(1)


def evaluate(problem: DistillationProblem) -> Tensor:
    """Return the loss, differentiably in the student's logits and the sample weights."""
    logits, teacher_logits, options, mask, sample_weight = problem
    teacher_logits = teacher_logits.detach()
    if sample_weight is not None:
        # Other rows of weight 0 stay, for the weight's own derivatives.
        finite = _row_losses(logits.detach(), teacher_logits, options).isfinite()
        usable = finite | (sample_weight != 0)
        mask = usable if mask is None else mask & usable
    if mask is not None:
        logits = torch.where(mask.unsqueeze(1), logits, 0.0)
        teacher_logits = torch.where(mask.unsqueeze(1), teacher_logits, 0.0)
    has_divisor = logits.new_zeros((), dtype=real_dtype(logits.dtype)) + options.divisor != 0
    losses = _row_losses(torch.where(has_divisor, logits, logits.detach()), teacher_logits, options)
    if mask is not None:
        losses = torch.where(mask, losses, 0.0)
        if sample_weight is not None:
            losses = losses * torch.where(mask, sample_weight, 0.0)
    return divide(losses.sum(), options.divisor) if options.reduce else losses


def entropy(problem: DistillationProblem) -> Tensor:
    """Return the entropy of the tempered student, without gradient."""
    logits, _, options, mask, _ = problem
    logits = logits.detach().to(real_dtype(logits.dtype))
    log_p = _softmax(logits, options.logit_scale, options.softcap, options.temperature).log()
    values = -product(log_p.exp(), log_p).sum(1)
    return values if mask is None else torch.where(mask, values, 0.0)


def _gradient(found: _Divergence, logits: Tensor, options: DistillationOptions) -> Tensor:
    """Return the gradient of each row's own loss."""
    own = torch.where(found.hardly_overlaps, -found.overlap, found.pull)
    confident = found.p > _CONFIDENT
    others = (own - found.p * _total(own)).masked_fill_(confident, 0.0)
    grad = torch.where(confident, -_total(others), others)
    if options.softcap:
        decay = (logits.to(grad.dtype).abs() * (-2 * options.logit_scale / options.softcap)).exp()
        grad *= 4 * decay / (1 + decay) ** 2
    return grad.mul_(options.logit_scale / options.temperature)


def launch_fallback(launch: Launch) -> None:
    logits, teacher_logits, options, mask, sample_weight = launch.problem
    by_row = (logits.shape[0], 1, *logits.shape[2:])
    ones = logits.new_ones(by_row, dtype=real_dtype(logits.dtype))
    counted = ones.bool() if mask is None else mask.view(by_row)
    weights = ones if sample_weight is None else sample_weight.view(by_row)
    weighs = counted & (weights != 0)
    grad_output, divisor = launch.grad_output, ones * options.divisor
    if isinstance(grad_output, Tensor) and grad_output.dim():
        grad_output = grad_output.view(by_row)
    factors, silent = weights * grad_output / divisor, ~weighs | (divisor == 0)

    losses = torch.empty_like(ones)
    for piece in pieces_of(logits, whole_dim=1):
        pair = _pair(logits[piece], teacher_logits[piece], options)
        found = _divergence(pair, options)
        losses[piece] = found.loss
        if launch.entropy is not None:
            entropy = -_total(product(found.p, pair.log_p))
            launch.entropy.view(by_row)[piece] = torch.where(counted[piece], entropy, 0.0)
        if launch.grad is not None:
            grad = _gradient(found, logits[piece], options).mul_(factors[piece])
            launch.grad[piece] = grad.masked_fill_(silent[piece], 0.0)

    if launch.row_loss is not None:
        launch.row_loss.view(by_row).copy_(torch.where(counted, losses, 0.0))
    if launch.loss is not None:
        losses = torch.where(weighs, losses * weights, 0.0)
        losses = divide(losses.sum(), options.divisor) if options.reduce else losses
        launch.loss.copy_(losses.view(launch.loss.shape))
