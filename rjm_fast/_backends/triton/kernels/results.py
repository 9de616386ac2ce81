"""Turns the sums of whole rows into their outputs, and into what their gradient needs."""

# mypy: disable-error-code="untyped-decorator, assignment"

import triton
import triton.language as tl

from ..arguments import KernelArguments
from .access import Rows
from .counting import find_divisor
from .online_softmax import NO_RANK, Partial
from .reduction import store_part
from .row_math import (
    Constants,
    RowGradient,
    RowState,
    Totals,
    completed,
    finish_row,
    level_of,
    not_null,
    scale_state,
    share_of,
    state_planes,
    with_pivot_weight,
)
from .scaling import RowScales, gradient_factor, inverse_of, store_rows, weighted_loss
from .targets import Targets, counted_weight


@triton.jit
def _zero_if_ignored(value: tl.tensor, targets: Targets) -> tl.tensor:
    return tl.where(targets.counted, value, 0.0)


@triton.jit
def _write_sums(
    top: tl.tensor, pivot_level: tl.tensor, t: Totals, rows: Rows, size: tl.tensor, sums: tl.tensor
) -> None:
    planes = (top, pivot_level, t.pivot_weight, t.others, t.tail, t.mass, t.top_mass, t.power)
    planes += (t.complement, t.distance, t.plain_mass, t.plain_distance)
    for plane in tl.static_range(len(planes)):
        store_rows(sums, size * plane, rows, planes[plane])


@triton.jit
def gradient_of(
    state: RowState,
    inverse_divisor: tl.tensor,
    pivot: tl.tensor,
    counted: tl.tensor,
    scales: RowScales,
    rows: Rows,
    args: KernelArguments,
    c: Constants,
    spec: tl.constexpr,
) -> RowGradient:
    """The single step and backward both come through here, and so give the same bits."""
    factor, masked = gradient_factor(counted, scales, inverse_divisor)
    grad_entropy = factor  # unused without one
    if spec.with_entropy_gradient:
        grad_entropy = tl.load(args.grad_entropy + rows.number, rows.exists, 0.0)
    return scale_state(state, factor, grad_entropy, pivot, masked, c)


@triton.jit
def finish_rows(
    partial: Partial,
    pivot_logit: tl.tensor,
    targets: Targets,
    scales: RowScales,
    rows: Rows,
    tile: tl.tensor,
    writes: tl.tensor,
    args: KernelArguments,
    c: Constants,
    spec: tl.constexpr,
) -> RowGradient:
    """Take the partial of all classes. Of the programs that share the rows, one `writes` outputs.

    Stores are masked and not branched round: Triton 3.6 can fail to compile a tensor that is used
    inside a branch and again after it.
    """
    inputs, outputs = args.inputs, args.outputs
    top, t = partial
    if spec.evenly_smoothed:
        t = completed(t, c)
    predicted = top.rank & NO_RANK
    if spec.probabilities:
        pivot, pivot_level = predicted, top.level
    else:
        pivot, pivot_level = targets.pivot, level_of(pivot_logit, c, spec)
        share = counted_weight(targets, inputs) * share_of(1.0, args.scalars)
        t = with_pivot_weight(t, tl.where(pivot >= 0, share, 0.0))
        # This makes NaN of everything that follows.
        pivot_level = tl.where(targets.valid, pivot_level, float("nan"))
    finished, state = finish_row(top.level, pivot_level, t, c, spec)
    divisor = find_divisor(args, spec)
    inverse = inverse_of(divisor)

    mine = Rows(rows.number, rows.exists & writes, rows.outer, rows.inner, rows.head, rows.body)
    if spec.predicts:
        store_rows(outputs.prediction, 0, mine, predicted + inputs.class_start)
        store_rows(outputs.nll, 0, mine, _zero_if_ignored(finished.nll, targets))
    if spec.with_moment:
        entropy = t.moment if spec.sums_only else _zero_if_ignored(finished.entropy, targets)
        store_rows(outputs.entropy, 0, mine, entropy)
    if spec.sums_only:
        _write_sums(top.level, pivot_level, t, mine, inputs.rows, outputs.sums)
    else:
        planes: tl.constexpr = state_planes(spec)
        saved = (state.shift, state.coefficient, state.pivot_gradient)
        if spec.soft:
            saved += (state.power_scale, state.top_share)
        elif spec.differentiable_entropy:
            saved += (state.entropy_scale, state.mean_below)
        for plane in tl.static_range(planes):
            value = _zero_if_ignored(saved[plane], targets)
            store_rows(outputs.state, inputs.rows * plane, mine, value)
        tl.store(outputs.state + inputs.rows * planes, inverse, mask=(tile == 0) & writes)
        store_rows(outputs.row_loss, 0, mine, _zero_if_ignored(finished.loss, targets))
        # A weight of 0 masks any logits, but does not hide a target that is out of range.
        loss = weighted_loss(finished.loss, targets.counted, scales)
        loss = tl.where(targets.valid | ~targets.counted, loss, float("nan"))
        store_rows(outputs.unreduced_loss, 0, mine, loss)
        total = tl.sum(tl.sum(loss, 1), 0)
        if not_null(args.reduction.loss) & writes:
            store_part(total, tile, divisor, args.reduction)
    return gradient_of(state, inverse, pivot, targets.counted, scales, rows, args, c, spec)
