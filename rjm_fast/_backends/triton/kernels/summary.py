"""What is kept of the classes seen so far, and how such summaries are extended and joined.

For probability targets the pivot is the prediction, which is known only at a row's end. So each
summary keeps its own leader out of its sums, and adds it as an ordinary class once it is beaten.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .row_math import (
    MINUS_INFINITY,
    Constants,
    Totals,
    exp2_pair,
    level_of,
    product,
    raise_shift,
    shift_of,
)
from .tiles import Tile

NO_RANK = tl.constexpr(2**31 - 1)
SIGN_BIT = tl.constexpr(-(2**31))


class Leader(NamedTuple):
    logit: tl.tensor  # the largest; what a NaN does to it differs between machines, and is unused
    level: tl.tensor
    rank: tl.tensor  # its lowest class; or that of the first NaN, with the sign bit set


class Summary(NamedTuple):
    leader: Leader
    totals: Totals


@triton.jit
def empty_summary(height: tl.constexpr, width: tl.constexpr, c: Constants) -> Summary:
    zero = tl.full((height, width), 0, c.q.dtype)
    lowest = tl.full((height, width), MINUS_INFINITY, c.q.dtype)
    leader = Leader(lowest, lowest, tl.full((height, width), NO_RANK, tl.int32))
    return Summary(leader, Totals(zero, zero, zero, zero, zero, zero, zero, zero))


@triton.jit
def _claim(logit: tl.tensor, rank: tl.tensor, best: tl.tensor) -> tl.tensor:
    return tl.where((logit == best) | (rank < 0), rank, NO_RANK)


@triton.jit
def _rebased(summary: Summary, leader: Leader, c: Constants, form: tl.constexpr) -> Totals:
    t = summary.totals
    if form.given != "":
        beaten = summary.leader.rank != leader.rank
        weight = tl.where(beaten, t.pivot_weight, 0.0)
        t = Totals(
            tl.where(beaten, t.others + 1, t.others),
            t.mass + weight,
            t.power + weight,
            t.deficit,
            t.distance,
            t.plain_mass,
            t.plain_distance,
            tl.where(beaten, 0.0, t.pivot_weight),
        )
    return raise_shift(t, shift_of(leader.level) - summary.leader.level, c, form)


@triton.jit
def absorb(
    summary: Summary,
    tile: Tile,
    target: tl.tensor,
    c: Constants,
    first: tl.constexpr,
    form: tl.constexpr,
) -> Summary:
    """Add a tile's classes. `first` says that the summary is empty, and saves rescaling it."""
    best = tl.max(tile.logit, 0, keep_dims=True)
    if not first:
        best = tl.maximum(best, summary.leader.logit)
    rank = summary.leader.rank
    if form.predicts:
        ranks = tl.where(tile.logit == best, tile.index, NO_RANK)
        ranks = tl.where(tile.logit != tile.logit, tile.index | SIGN_BIT, ranks)
        before = _claim(summary.leader.logit, rank, best)
        rank = tl.minimum(tl.min(ranks, 0, keep_dims=True), before)
    leader = Leader(best, level_of(best, c, form), rank)
    t = summary.totals
    if not first:
        t = _rebased(summary, leader, c, form)
    others, mass, power, deficit, distance, plain_mass, plain_distance, pivot_weight = t

    # No class matches a negative rank, so a NaN stays in the sums.
    is_pivot = tile.index == (rank if form.given != "" else target)
    below = shift_of(leader.level) - level_of(tile.logit, c, form)
    others += tl.sum(tl.where(is_pivot, 0.0, tl.exp2(below * c.decay)), 0, keep_dims=True)
    if form.soft:
        share = tl.where(is_pivot, 0.0, tile.share)
        factor, factor_less_one = exp2_pair(below * c.q_decay)
        mass += tl.sum(share, 0, keep_dims=True)
        power += tl.sum(share * factor, 0, keep_dims=True)
        deficit -= tl.sum(share * factor_less_one, 0, keep_dims=True)
        distance += tl.sum(product(share, below), 0, keep_dims=True)
    if form.given != "":
        plain_mass += tl.sum(tile.given, 0, keep_dims=True)
        plain_distance += tl.sum(product(tile.given, below), 0, keep_dims=True)
        pivot_weight += tl.sum(tl.where(is_pivot, tile.share, 0.0), 0, keep_dims=True)
    t = Totals(others, mass, power, deficit, distance, plain_mass, plain_distance, pivot_weight)
    return Summary(leader, t)


@triton.jit
def join(first: Summary, second: Summary, c: Constants, form: tl.constexpr) -> Summary:
    """Join two summaries of different classes, element by element."""
    best = tl.maximum(first.leader.logit, second.leader.logit)
    rank = tl.minimum(
        _claim(first.leader.logit, first.leader.rank, best),
        _claim(second.leader.logit, second.leader.rank, best),
    )
    leader = Leader(best, level_of(best, c, form), rank)
    a, b = _rebased(first, leader, c, form), _rebased(second, leader, c, form)
    totals = Totals(
        a.others + b.others,
        a.mass + b.mass,
        a.power + b.power,
        a.deficit + b.deficit,
        a.distance + b.distance,
        a.plain_mass + b.plain_mass,
        a.plain_distance + b.plain_distance,
        a.pivot_weight + b.pivot_weight,
    )
    return Summary(leader, totals)


@triton.jit
def collapse(summary: Summary, axis: tl.constexpr, c: Constants, form: tl.constexpr) -> Summary:
    """Join the summaries that lie along an axis."""
    best = tl.max(summary.leader.logit, axis, keep_dims=True)
    rank = tl.full(best.shape, NO_RANK, tl.int32)
    if form.predicts:
        rank = tl.min(_claim(summary.leader.logit, summary.leader.rank, best), axis, keep_dims=True)
    leader = Leader(best, level_of(best, c, form), rank)
    t = _rebased(summary, leader, c, form)
    zero = tl.full(best.shape, 0, best.dtype)
    totals = Totals(
        tl.sum(t.others, axis, keep_dims=True),
        tl.sum(t.mass, axis, keep_dims=True) if form.soft else zero,
        tl.sum(t.power, axis, keep_dims=True) if form.soft else zero,
        tl.sum(t.deficit, axis, keep_dims=True) if form.soft else zero,
        tl.sum(t.distance, axis, keep_dims=True) if form.soft else zero,
        tl.sum(t.plain_mass, axis, keep_dims=True) if form.given != "" else zero,
        tl.sum(t.plain_distance, axis, keep_dims=True) if form.given != "" else zero,
        tl.sum(t.pivot_weight, axis, keep_dims=True) if form.given != "" else zero,
    )
    return Summary(leader, totals)
