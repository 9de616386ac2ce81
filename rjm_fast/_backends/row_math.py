"""The per-row half of ``csrc/common/row_math.h``, on tensors with one value a row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .interface import Options, Problem, RowSums, real_dtype


class FinishedRows(NamedTuple):
    loss: Tensor
    nll: Tensor
    state: Tensor  # (planes, ...)


def product(weight: Tensor, value: Tensor) -> Tensor:
    """Multiply so that a term with no weight adds zero, even if its value is infinite."""
    return weight * torch.where(weight == 0, 0.0, value)


def level_unit(options: Options) -> float:
    return options.softcap or options.logit_scale


def shift_of(top: Tensor) -> Tensor:
    return torch.where(top == -torch.inf, 0.0, top)


def finish_rows(sums: RowSums, problem: Problem) -> FinishedRows:
    """Turn the sums of whole rows into their losses and state."""
    options = problem.options
    q, ce_weight, unit = options.q, options.ce_weight, level_unit(options)
    shift = shift_of(sums.top)
    gap = (sums.pivot_level - shift) * unit
    pivot_exp = gap.exp()
    total = sums.others + pivot_exp
    log_sum = torch.where(total > 0, torch.log1p(sums.others + gap.expm1()), torch.nan)
    nll = log_sum - gap
    logsumexp = shift * unit + log_sum

    power_scale = torch.exp(-q * log_sum) / 2
    deficit = sums.deficit - sums.power * torch.expm1(-q * log_sum)
    deficit = deficit - sums.pivot_weight * torch.expm1(-q * nll)
    loss = deficit / (2 * q) + options.z_loss * logsumexp * logsumexp
    cross = product(sums.pivot_weight, nll) + sums.distance * unit + sums.mass * log_sum
    loss = loss + product(torch.zeros_like(cross) + ce_weight, cross)

    pivot_pull = sums.pivot_weight * (torch.exp(-q * nll) / 2 + ce_weight)
    rest = sums.power * power_scale + ce_weight * sums.mass + 2 * options.z_loss * logsumexp
    state = [
        shift,
        (pivot_pull + rest) / total,
        (pivot_exp * rest - pivot_pull * sums.others) / total,
    ]
    if problem.soft:
        state.append(power_scale)
    if problem.target.is_floating_point():
        nll = sums.plain_distance * unit + sums.plain_mass * log_sum
    return FinishedRows(loss, nll, torch.stack(state))


def settle_rows(
    rows: FinishedRows, target: Tensor, classes: int, ignore_index: int
) -> FinishedRows:
    """Zero the ignored rows, and make NaN of those whose index target is out of range."""
    ignored = target == ignore_index
    bad = (target < 0) | (target >= classes)
    return FinishedRows(*(x.masked_fill(bad, torch.nan).masked_fill(ignored, 0.0) for x in rows))


def counted_weight(problem: Problem) -> Tensor:
    """Return the denominator of a mean, or for a slice of the classes its share of that."""
    logits, target, weight, options = problem
    real, classes, first = real_dtype(logits.dtype), logits.shape[1], options.class_start == 0
    if target.is_floating_point():
        rows = logits.shape[0] * (logits.shape[2] if logits.dim() == 3 else 1)
        return logits.new_full((), rows if first else 0, dtype=real)
    counted = target != options.ignore_index
    local = target - options.class_start
    here = counted & (local >= 0) & (local < classes)
    if weight is None or classes == 0:
        share = here.sum().to(real)
    else:
        share = torch.where(here, weight[local.clamp(0, classes - 1)], 0.0).sum()
    if first:
        bad = counted & ((target < 0) | (target >= (options.class_total or classes)))
        share = share + bad.sum()
    return share


def inverse_of(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0.0, 1 / divisor)


def divide(total: Tensor, divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, torch.nan, total / divisor)
