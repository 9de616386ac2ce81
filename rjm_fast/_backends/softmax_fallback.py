"""The softmax kernels' two passes over the logits, in plain PyTorch.

The formula cannot stand in for them: shards of the classes need the rows' sums, and backward may
run on another backend than forward did. Here a value for each row keeps dimension 1.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.layout import real_dtype
from .._losses.elementary import tanh_slope
from .._losses.problem import Problem
from .._losses.rjm import Rjm
from .._losses.weighting import product, zeroed
from . import row_math
from .interface import Launch, Stage
from .pieces import pieces_of
from .row_math import RowSums


def run(launch: Launch[Rjm]) -> None:
    if launch.stage is not Stage.BACKWARD:
        _forward(launch)
    if launch.grad is not None:
        _backward(launch, launch.grad)


def _levels(problem: Problem[Rjm]) -> Tensor:
    logits, loss = problem.logits.to(real_dtype(problem.logits.dtype)), problem.loss
    if loss.softcap is None:
        return logits
    capped = torch.tanh(logits * (loss.logit_scale / loss.softcap))
    return capped.masked_fill(logits == -torch.inf, -torch.inf)


def _is_pivot(problem: Problem[Rjm], pivots: Tensor) -> Tensor:
    start, classes = problem.loss.class_start, problem.logits.shape[1]
    numbers = torch.arange(start, start + classes, device=pivots.device)
    return numbers.view(-1, *(1,) * (pivots.dim() - 1)) == pivots.unsqueeze(1)


def _total(terms: Tensor) -> Tensor:
    return terms.sum(1, keepdim=True)


def _sum_rows(problem: Problem[Rjm], pivots: Tensor, with_moment: bool) -> RowSums:
    loss, level = problem.loss, _levels(problem)
    top = level.amax(1, keepdim=True)
    below = row_math.shift_of(top) - level
    gap = below * -row_math.level_unit(loss)
    is_pivot, shares = _is_pivot(problem, pivots), loss.class_shares(level)
    others = gap.exp().masked_fill(is_pivot, 0.0)
    sums = dict.fromkeys(RowSums._fields, torch.zeros_like(top))
    sums.update(
        top=top,
        pivot_level=level.masked_fill(~is_pivot, -torch.inf).amax(1, keepdim=True),
        pivot_weight=_total(shares.masked_fill(~is_pivot, 0.0)),
        others=_total(others),
    )
    if not loss.has_indices():
        given = loss.given(level)
        sums.update(plain_mass=_total(given), plain_distance=_total(product(given, below)))
    elif loss.is_soft() or with_moment:
        sums.update(tail=_total(others.masked_fill(below == 0, 0.0)))
    if loss.is_soft():
        soft = shares.masked_fill(is_pivot, 0.0)
        if loss.has_indices():
            sums.update(top_mass=_total(soft.masked_fill(below != 0, 0.0)))
            soft.masked_fill_(below == 0, 0.0)
        scaled = loss.mixture(gap.dtype).q * gap
        sums.update(
            mass=_total(soft),
            power=_total(soft * scaled.exp()),
            complement=_total(-soft * scaled.expm1()),
            distance=_total(product(soft, below)),
        )
    if with_moment:
        sums.update(moment=_total(product(others, below)))
    return RowSums(**sums)


def _forward(launch: Launch[Rjm]) -> None:
    whole, result = launch.problem, launch.result
    rows, real = whole.rows(), real_dtype(whole.logits.dtype)
    sums = whole.logits.new_empty((len(RowSums._fields), *rows), dtype=real)
    for piece in pieces_of(whole):
        problem = whole.take(piece, piece.by_class(whole.logits))
        pivots = problem.loss.target
        if result.prediction is not None:
            prediction = problem.logits.argmax(1) + problem.loss.class_start
            piece.by_row(result.prediction.view(rows)).copy_(prediction)
            pivots = pivots if problem.loss.has_indices() else prediction
        found = _sum_rows(problem, pivots, result.entropy is not None)
        piece.by_row(sums.movedim(0, -1)).copy_(torch.stack(found, -1).squeeze(1))
    sums = sums.flatten(1)
    if launch.sums is None:
        row_math.write_result(row_math.finish_rows(RowSums(*sums), whole), whole, result)
    else:
        row_math.write_sums(sums, launch)


def _backward(launch: Launch[Rjm], grad: Tensor) -> None:
    whole, state = launch.problem, launch.result.state
    loss, weighting, rows = whole.loss, whole.weighting, whole.rows()
    pivots = loss.target if loss.has_indices() else launch.result.prediction
    assert state is not None and pivots is not None
    planes, inverse_divisor = state[:-1].view(-1, *rows).movedim(0, -1), state[-1]
    scales = (inverse_divisor * loss.logit_scale * weighting.grad_output).expand(rows)
    if weighting.sample_weight is not None:
        scales = scales * weighting.sample_weight
    silent = (inverse_divisor == 0).expand(rows)
    if (active := whole.active()) is not None:
        silent = silent | ~active
    q, _, ce_weight = loss.mixture(state.dtype)

    for piece in pieces_of(whole):
        problem = whole.take(piece, piece.by_class(whole.logits))
        shift, coefficient, pivot_gradient, *more = piece.by_row(planes).unsqueeze(1).unbind(-1)
        below = shift - _levels(problem)
        gap = below * -row_math.level_unit(loss)
        exp = gap.exp()
        values = exp * coefficient
        if loss.is_soft():
            power_scale, top_share = more
            term = problem.loss.class_shares(gap) * (torch.exp(q * gap) * power_scale + ce_weight)
            values += exp * (top_share * (power_scale + ce_weight)) - term
        is_pivot = _is_pivot(problem, piece.by_row(pivots.view(rows)))
        values = torch.where(is_pivot, pivot_gradient, values)
        values *= piece.by_row(scales).unsqueeze(1)
        if (grad_entropy := problem.weighting.grad_entropy) is not None:
            entropy_scale, mean_below = more
            factor = grad_entropy.unsqueeze(1) * loss.logit_scale
            values += product(exp, below - mean_below) * (entropy_scale * factor)
        if loss.softcap is not None:
            values *= tanh_slope(problem.logits.to(gap.dtype) * (loss.logit_scale / loss.softcap))
        piece.by_class(grad).copy_(zeroed(values, piece.by_row(silent).unsqueeze(1)))
