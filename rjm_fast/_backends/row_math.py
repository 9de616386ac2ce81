"""The per-row half of ``csrc/common/row_math.h``, on tensors with one value a row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.layout import real_dtype
from .._losses.loss import Result
from .._losses.problem import Problem
from .._losses.rjm import Rjm
from .._losses.weighting import inverse_of, product
from .interface import Backend, Launch


class RowSums(NamedTuple):
    """A row's sums over its classes, which can be combined with those of its other shards."""

    top: Tensor
    pivot_level: Tensor
    pivot_weight: Tensor
    others: Tensor
    tail: Tensor  # unspecified for probability targets
    mass: Tensor
    top_mass: Tensor
    power: Tensor
    complement: Tensor
    distance: Tensor
    plain_mass: Tensor
    plain_distance: Tensor
    moment: Tensor  # 0 unless the entropy is asked for


class FinishedRows(NamedTuple):
    loss: Tensor
    nll: Tensor
    entropy: Tensor
    state: Tensor  # (planes, rows)


def level_unit(loss: Rjm) -> float:
    return loss.softcap or loss.logit_scale


def shift_of(top: Tensor) -> Tensor:
    return torch.where(top == -torch.inf, 0.0, top)


def combine_shards(shards: RowSums, owner: Tensor, problem: Problem[Rjm]) -> RowSums:
    """Combine partial sums of shape (shards, rows). Only `owner`'s pivot stays out of them."""
    q = problem.loss.mixture(real_dtype(problem.logits.dtype)).q
    top = shards.top.amax(0)
    shift, unit = shift_of(top), level_unit(problem.loss)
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


def finish_rows(sums: RowSums, problem: Problem[Rjm]) -> FinishedRows:
    """Turn the sums of whole rows into their losses and state."""
    rjm, soft = problem.loss, problem.loss.is_soft()
    q, half, ce_weight = rjm.mixture(real_dtype(problem.logits.dtype))
    shift, unit = shift_of(sums.top), level_unit(rjm)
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
    loss = loss + rjm.z_loss * logsumexp * logsumexp
    loss = loss + product(torch.zeros_like(cross) + ce_weight, cross)
    mean_below = (sums.moment + product(pivot_exp, shift - sums.pivot_level)) / total

    power_scale = torch.exp(-q * log_sum) * half
    pivot_term = sums.pivot_weight * (torch.exp(-q * nll) * half + ce_weight)
    rest_below = sums.power * power_scale + ce_weight * sums.mass + 2 * rjm.z_loss * logsumexp
    rest = rest_in_coefficient = rest_below + sums.top_mass * (power_scale + ce_weight)
    more_state = [unit / total, mean_below] if rjm.differentiable_entropy else []
    if soft:
        # The top's term cancels if the tail is small, and all classes at the top have one share.
        if rjm.weight is None:
            cancels, top_share = tail < 0.5, torch.full_like(tail, rjm.spread())
        else:
            cancels, top_share = is_alone, sums.top_mass
        top_term = top_share * (power_scale + ce_weight)
        rest_in_coefficient = torch.where(cancels, rest_below - top_term * tail, rest)
        more_state = [power_scale, torch.where(cancels, top_share, 0.0)]
    coefficient = (pivot_term + rest_in_coefficient) / total
    pivot_gradient = (pivot_exp * rest - pivot_term * sums.others) / total
    if not rjm.has_indices():
        nll = sums.plain_distance * unit + sums.plain_mass * log_sum
    state = torch.stack([shift, coefficient, pivot_gradient, *more_state])
    return FinishedRows(loss, nll, log_sum_by_tail + mean_below * unit, state)


def write_result(rows: FinishedRows, problem: Problem[Rjm], result: Result) -> None:
    """Weigh and reduce whole rows, and fill in a forward pass's result but for the prediction."""
    assert result.loss is not None and result.state is not None
    counted, invalid = problem.counted(), problem.loss.invalid()
    if counted is not None and invalid is not None:
        ignored, invalid = ~counted.view(-1), invalid.view(-1)
        rows = FinishedRows(
            *(x.masked_fill(invalid, torch.nan).masked_fill(ignored, 0.0) for x in rows)
        )
    terms = problem.weigh(rows.loss.view(problem.rows()), problem.silent(problem.active()))
    result.loss.copy_(problem.reduce(terms).view(result.loss.shape))
    result.state[:-1] = rows.state.view(-1)
    result.state[-1] = inverse_of(problem.divisor_tensor())
    extras = (result.nll, rows.nll), (result.entropy, rows.entropy), (result.row_loss, rows.loss)
    for output, values in extras:
        if output is not None:
            output.view(-1).copy_(values)


def write_sums(stacked: Tensor, launch: Launch[Rjm]) -> None:
    assert launch.sums is not None
    launch.sums.copy_(stacked[:-1])
    if launch.result.entropy is not None:
        launch.result.entropy.copy_(stacked[-1])


def sum_rows(backend: Backend, problem: Problem[Rjm], with_moment: bool) -> tuple[Tensor, Tensor]:
    """Return the stacked `RowSums`, which are unspecified for ignored rows, and the prediction."""
    logits = problem.logits
    prediction = logits.new_empty(problem.rows(), dtype=torch.int64)
    shape = len(RowSums._fields), prediction.numel()
    sums = logits.new_empty(shape, dtype=real_dtype(logits.dtype))
    moment = sums[-1] if with_moment else None
    if moment is None:
        sums[-1] = 0.0
    backend.run(Launch(problem, Result(prediction=prediction, entropy=moment), sums=sums[:-1]))
    return sums, prediction
