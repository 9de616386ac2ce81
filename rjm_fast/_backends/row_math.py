"""The per-row half of ``csrc/common/row_math.h``, on tensors with one value a row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import counting
from .interface import Launch, Options, Problem, RowSums, real_dtype


class FinishedRows(NamedTuple):
    loss: Tensor
    nll: Tensor
    entropy: Tensor
    state: Tensor  # (planes, ...)


def product(weight: Tensor, value: Tensor) -> Tensor:
    """Multiply so that a term with no weight adds zero, even if its value is infinite."""
    return weight * torch.where(weight == 0, 0.0, value)


class Mixture(NamedTuple):
    """`q` and `ce_weight` as the formulas take them. At q = 0 the bounded term is half of cross
    entropy, and has moved into `ce_weight`."""

    q: float | Tensor  # at least the smallest normal number
    half: float | Tensor  # the bounded term's weight: 1/2, or 0 if it has moved
    ce_weight: float | Tensor


def mixture_of(options: Options, real: torch.dtype) -> Mixture:
    q, smallest = options.q, torch.finfo(real).tiny
    if not isinstance(q, Tensor):
        if q == 0:
            return Mixture(0.5, 0.0, options.ce_weight + 0.5)
        return Mixture(smallest if q < smallest else q, 0.5, options.ce_weight)
    half = (q != 0).to(real) / 2
    q = torch.where(q == 0, 0.5, q.to(real).clamp_min(smallest))
    return Mixture(q, half, options.ce_weight + (0.5 - half))


def level_unit(options: Options) -> float:
    return options.softcap or options.logit_scale


def shift_of(top: Tensor) -> Tensor:
    return torch.where(top == -torch.inf, 0.0, top)


def finish_rows(sums: RowSums, problem: Problem) -> FinishedRows:
    """Turn the sums of whole rows into their losses and state."""
    options = problem.options
    (q, half, ce_weight), unit = (
        mixture_of(options, real_dtype(problem.logits.dtype)),
        level_unit(options),
    )
    shift = shift_of(sums.top)
    gap = (sums.pivot_level - shift) * unit
    pivot_exp = gap.exp()
    total = sums.others + pivot_exp
    log_sum = torch.where(total > 0, torch.log1p(sums.others + gap.expm1()), torch.nan)
    nll = log_sum - gap
    logsumexp = shift * unit + log_sum

    power_scale = torch.exp(-q * log_sum) * half
    deficit = sums.deficit - sums.power * torch.expm1(-q * log_sum)
    deficit = deficit - sums.pivot_weight * torch.expm1(-q * nll)
    cross = product(sums.pivot_weight, nll) + sums.distance * unit + sums.mass * log_sum
    # Where q * log p is so small that the deficit may have underflowed, the limit is exact.
    at_limit = ((q * cross).abs() < 1e-24 * (sums.pivot_weight + sums.mass).abs()) & (q < 1e-10)
    loss = torch.where(at_limit, cross * half, deficit * (half / q))
    loss = loss + options.z_loss * logsumexp * logsumexp
    loss = loss + product(torch.zeros_like(cross) + ce_weight, cross)
    moment = sums.moment + product(pivot_exp, shift - sums.pivot_level)

    pivot_pull = sums.pivot_weight * (torch.exp(-q * nll) * half + ce_weight)
    rest = sums.power * power_scale + ce_weight * sums.mass + 2 * options.z_loss * logsumexp
    state = [
        shift,
        (pivot_pull + rest) / total,
        (pivot_exp * rest - pivot_pull * sums.others) / total,
    ]
    if problem.is_soft():
        state.append(power_scale)
    if problem.target.is_floating_point():
        nll = sums.plain_distance * unit + sums.plain_mass * log_sum
    return FinishedRows(loss, nll, log_sum + moment / total * unit, torch.stack(state))


def settle_rows(
    rows: FinishedRows, target: Tensor, classes: int, ignore_index: int
) -> FinishedRows:
    """Zero the ignored rows, and make NaN of those whose index target is out of range."""
    ignored = ~counting.counted(target, ignore_index)
    bad = counting.out_of_range(target, classes, ignore_index)
    return FinishedRows(*(x.masked_fill(bad, torch.nan).masked_fill(ignored, 0.0) for x in rows))


def write_results(rows: FinishedRows, problem: Problem, divisor: Tensor, into: Launch) -> None:
    """Weigh and reduce whole rows, and fill in a forward pass's outputs but for the prediction."""
    logits, target, _, options, sample_weight = problem
    assert into.loss is not None and into.state is not None
    bad = None
    if not target.is_floating_point():
        classes, flat = options.class_total or logits.shape[1], target.view(-1)
        rows = settle_rows(rows, flat, classes, options.ignore_index)
        bad = counting.out_of_range(flat, classes, options.ignore_index)
    losses = rows.loss
    if sample_weight is not None:
        losses = product(sample_weight.view(-1), losses)
        if bad is not None:
            losses = torch.where(counting.counted(flat, options.ignore_index), losses, 0.0)
            losses = losses.masked_fill(bad, torch.nan)
    into.loss.view(-1).copy_(divide(losses.sum(), divisor) if options.reduce else losses)
    into.state[:-1] = rows.state.view(-1)
    into.state[-1] = inverse_of(divisor)
    extras = (into.nll, rows.nll), (into.entropy, rows.entropy), (into.row_loss, rows.loss)
    for output, values in extras:
        if output is not None:
            output.view(-1).copy_(values)


def inverse_of(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0.0, 1 / divisor)


def divide(total: Tensor, divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, torch.nan, total / divisor)
