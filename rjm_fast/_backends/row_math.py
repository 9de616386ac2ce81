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


def spread_of(problem: Problem) -> float:
    """Return the share of the target that smoothing gives to every class."""
    options = problem.options
    return options.label_smoothing / (options.class_total or problem.logits.shape[1])


def combine_shards(shards: RowSums, owner: Tensor, problem: Problem) -> RowSums:
    """Combine partial sums of shape (shards, rows). Only `owner`'s pivot stays out of them."""
    options = problem.options
    q = mixture_of(options, real_dtype(problem.logits.dtype)).q
    top = shards.top.amax(0)
    shift, unit = shift_of(top), level_unit(options)
    rise = shift - shards.top
    scaled = q * unit * -rise
    below = torch.where(owner, torch.inf, shift - shards.pivot_level)
    share = torch.where(owner, 0.0, shards.pivot_weight)
    pivot_scaled = q * unit * -below
    decay, pivot_exp = torch.exp(unit * -rise), torch.exp(unit * -below)
    overtaken = torch.where(rise == 0, 0.0, shards.top_mass)
    mass, power, others = shards.mass + overtaken, shards.power + overtaken, shards.others * decay
    terms = (
        torch.where(owner, shards.pivot_weight, 0.0),
        others + pivot_exp,
        torch.where(rise == 0, shards.tail, others),
        mass + share,
        shards.top_mass - overtaken,
        power * scaled.exp() + share * pivot_scaled.exp(),
        shards.complement - power * scaled.expm1() - share * pivot_scaled.expm1(),
        shards.distance + product(mass, rise) + product(share, below),
        shards.plain_mass,
        shards.plain_distance + product(shards.plain_mass, rise),
        product(decay, shards.moment + product(shards.others, rise)) + product(pivot_exp, below),
    )
    pivot_level = torch.where(owner, shards.pivot_level, -torch.inf).amax(0)
    return RowSums(top, pivot_level, *(term.sum(0) for term in terms))


def _log_total(excess: Tensor, total: Tensor) -> Tensor:
    return torch.where(total > 0, torch.log1p(excess), torch.nan)


def finish_rows(sums: RowSums, problem: Problem) -> FinishedRows:
    """Turn the sums of whole rows into their losses and state."""
    options, soft = problem.options, problem.is_soft()
    q, half, ce_weight = mixture_of(options, real_dtype(problem.logits.dtype))
    shift, unit = shift_of(sums.top), level_unit(options)
    gap = (sums.pivot_level - shift) * unit
    pivot_exp = gap.exp()
    total, tail, excess = sums.others + pivot_exp, sums.tail + pivot_exp, sums.others + gap.expm1()
    # Where one class is alone at the top and is not the pivot, only the tail has the digits.
    is_alone = (tail < 0.5) & (total < 1.5)
    log_sum_by_tail = _log_total(torch.where(is_alone, tail, excess), total)
    log_sum = log_sum_by_tail if soft else _log_total(excess, total)
    nll = log_sum - gap
    logsumexp = shift * unit + log_sum

    mass = sums.mass + sums.top_mass
    complement = sums.complement - (sums.power + sums.top_mass) * torch.expm1(-q * log_sum)
    complement = complement - sums.pivot_weight * torch.expm1(-q * nll)
    cross = product(sums.pivot_weight, nll) + sums.distance * unit + mass * log_sum
    # Where q * log p is so small that the complement may have underflowed, the limit is exact.
    at_limit = ((q * cross).abs() < 1e-24 * (sums.pivot_weight + mass).abs()) & (q < 1e-10)
    loss = torch.where(at_limit, cross * half, complement * (half / q))
    loss = loss + options.z_loss * logsumexp * logsumexp
    loss = loss + product(torch.zeros_like(cross) + ce_weight, cross)
    mean_below = (sums.moment + product(pivot_exp, shift - sums.pivot_level)) / total

    power_scale = torch.exp(-q * log_sum) * half
    pivot_term = sums.pivot_weight * (torch.exp(-q * nll) * half + ce_weight)
    rest_below = sums.power * power_scale + ce_weight * sums.mass + 2 * options.z_loss * logsumexp
    rest = rest_in_coefficient = rest_below + sums.top_mass * (power_scale + ce_weight)
    more_state = [unit / total, mean_below] if options.differentiable_entropy else []
    if soft:
        # The top's term cancels if the tail is small, and all classes at the top have one share.
        if problem.weight is None:
            cancels, top_share = tail < 0.5, torch.full_like(tail, spread_of(problem))
        else:
            cancels, top_share = is_alone, sums.top_mass
        top_term = top_share * (power_scale + ce_weight)
        rest_in_coefficient = torch.where(cancels, rest_below - top_term * tail, rest)
        more_state = [power_scale, torch.where(cancels, top_share, 0.0)]
    coefficient = (pivot_term + rest_in_coefficient) / total
    pivot_gradient = (pivot_exp * rest - pivot_term * sums.others) / total
    if problem.target.is_floating_point():
        nll = sums.plain_distance * unit + sums.plain_mass * log_sum
    state = torch.stack([shift, coefficient, pivot_gradient, *more_state])
    return FinishedRows(loss, nll, log_sum_by_tail + mean_below * unit, state)


def mask_rows(rows: FinishedRows, target: Tensor, classes: int, ignore_index: int) -> FinishedRows:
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
        rows = mask_rows(rows, flat, classes, options.ignore_index)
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
