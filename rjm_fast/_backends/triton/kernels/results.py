"""Turns the summaries of whole rows into their outputs, and into what their gradient needs."""

import triton
import triton.language as tl

from ..arguments import Job, Numbers, Outputs, Work
from .reduction import COUNT_SLOTS, divide, find_divisor
from .row_math import (
    Constants,
    RowGradient,
    RowState,
    Totals,
    finish_row,
    level_of,
    number_or_tensor,
    present,
    scale_state,
)
from .summary import NO_RANK, Summary
from .targets import Targets, counted_weight
from .tiles import Rows, store_rows


@triton.jit
def gradient_of(
    state: RowState,
    inverse: tl.tensor,
    pivot: tl.tensor,
    counted: tl.tensor,
    rows: Rows,
    numbers: Numbers,
    c: Constants,
) -> RowGradient:
    """The single step and backward both come through here, and so give the same bits."""
    per_row = numbers.upstream_per_row != 0
    upstream = tl.load(
        numbers.upstream_at + rows.number,
        mask=rows.exists & per_row,
        other=number_or_tensor(numbers.upstream, numbers.upstream_at),
    )
    factor = upstream * (inverse * numbers.logit_scale)
    return scale_state(state, factor, pivot, tl.where(counted, inverse, 0.0) == 0, c)


@triton.jit
def _settled(value: tl.tensor, targets: Targets) -> tl.tensor:
    return tl.where(targets.counted, value, 0.0)


@triton.jit
def _write_sums(
    top: tl.tensor, pivot_level: tl.tensor, t: Totals, rows: Rows, size: tl.tensor, sums: tl.tensor
) -> None:
    planes = (top, pivot_level, t.pivot_weight, t.others, t.mass, t.power, t.deficit, t.distance)
    planes += (t.plain_mass, t.plain_distance)
    for plane in tl.static_range(len(planes)):
        store_rows(sums, size * plane, rows, planes[plane])


@triton.jit
def _write_loss(
    loss: tl.tensor, divisor: tl.tensor, tile: tl.tensor, outputs: Outputs, work: Work
) -> None:
    total = tl.sum(tl.sum(loss, 1), 0)
    if work.alone != 0:
        tl.store(outputs.loss, divide(total, divisor))
    else:
        tl.store(work.tile_losses + tile, total)
        tl.store(work.counts + COUNT_SLOTS, divisor, mask=tile == 0)


@triton.jit
def conclude(
    summary: Summary,
    pivot_logit: tl.tensor,
    targets: Targets,
    rows: Rows,
    tile: tl.tensor,
    writes: tl.tensor,
    job: Job,
    c: Constants,
    form: tl.constexpr,
) -> RowGradient:
    """Finish the rows. Of the programs that share them, one `writes` their outputs."""
    inputs, numbers, outputs, work = job
    leader, t = summary
    predicted = leader.rank & NO_RANK
    weight = counted_weight(targets, inputs)
    if form.given != "":
        pivot, pivot_level = predicted, leader.level
    else:
        pivot, pivot_level = targets.pivot, level_of(pivot_logit, c, form)
        share = tl.where(pivot >= 0, weight * (numbers.keep + numbers.spread), 0.0)
        t = Totals(t[0], t[1], t[2], t[3], t[4], t[5], t[6], share)
        # This makes NaN of everything that follows.
        pivot_level = tl.where(targets.valid, pivot_level, float("nan"))
    loss, nll, state = finish_row(leader.level, pivot_level, t, c, form)
    divisor = find_divisor(weight, numbers, work)
    inverse = tl.where(divisor == 0, 0.0, 1 / divisor)

    if writes:
        if form.predicts:
            store_rows(outputs.prediction, 0, rows, predicted + inputs.class_start)
            store_rows(outputs.nll, 0, rows, _settled(nll, targets))
            if present(outputs.sums):
                _write_sums(leader.level, pivot_level, t, rows, inputs.rows, outputs.sums)
        planes: tl.constexpr = 4 if form.soft else 3
        for plane in tl.static_range(planes):
            store_rows(outputs.state, inputs.rows * plane, rows, _settled(state[plane], targets))
        first = (tile == 0) & present(outputs.state)
        tl.store(outputs.state + inputs.rows * planes, inverse, mask=first)
        if present(outputs.loss):
            _write_loss(_settled(loss, targets), divisor, tile, outputs, work)
        else:
            store_rows(outputs.row_losses, 0, rows, _settled(loss, targets))
    return gradient_of(state, inverse, pivot, targets.counted, rows, numbers, c)
