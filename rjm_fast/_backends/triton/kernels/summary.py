"""What is kept of the classes seen so far, and how such summaries are extended and joined.

For probability targets the pivot is the prediction, which is known only at a row's end. So each
summary keeps its own leader out of its sums, and adds it as an ordinary class once it is beaten.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from .row_math import (
    INFINITY,
    MINUS_INFINITY,
    Constants,
    Totals,
    exp2_pair,
    level_of,
    product,
    raise_shift,
    shift_of,
)
from .tiles import Tile, is_class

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
def empty_summary(width: tl.constexpr, c: Constants) -> Summary:
    zero = tl.full((1, width), 0, c.q.dtype)
    lowest = tl.full((1, width), MINUS_INFINITY, c.q.dtype)
    leader = Leader(lowest, lowest, tl.full((1, width), NO_RANK, tl.int32))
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
def _gather(values: tl.tensor, reduce: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """Reduce each column; and then all of them, if the summary has only one."""
    values = reduce(values, 0, keep_dims=True)
    if values.shape[1] != like.shape[1]:
        values = reduce(values, 1, keep_dims=True)
    return values


@triton.jit
def _add(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    return total + _gather(terms, tl.sum, total)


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
    best = _gather(tile.logit, tl.max, summary.leader.logit)
    if not first:
        best = tl.maximum(best, summary.leader.logit)
    rank = summary.leader.rank
    if form.predicts:
        # Both tests wait for the maximum. One that did not would be hoisted, and hold registers.
        bound = tl.where(best != best, INFINITY, best)
        ranks = tl.where(tile.logit == bound, tile.spot.minor, NO_RANK)
        ranks = tl.where(tile.logit <= bound, ranks, tile.spot.minor | SIGN_BIT)
        ranks = tl.min(ranks, 0, keep_dims=True)
        ranks += tl.where(ranks == NO_RANK, 0, tile.spot.major)
        rank = tl.minimum(_gather(ranks, tl.min, rank), _claim(summary.leader.logit, rank, best))
    leader = Leader(best, level_of(best, c, form), rank)
    t = summary.totals
    if not first:
        t = _rebased(summary, leader, c, form)
    others, mass, power, deficit, distance, plain_mass, plain_distance, pivot_weight = t

    if form.given != "":
        target = tl.maximum(rank, -1)  # which no class matches, so that a NaN stays in the sums
    is_pivot = is_class(tile, target)
    below = shift_of(leader.level) - level_of(tile.logit, c, form)
    others = _add(others, tl.where(is_pivot, 0.0, tl.exp2(below * c.decay)))
    if form.soft:
        share = tl.where(is_pivot, 0.0, tile.share)
        factor, factor_less_one = exp2_pair(below * c.q_decay)
        kept = _gather(share * factor, tl.sum, power)
        lost = -_gather(share * factor_less_one, tl.sum, power)
        # Not a sum of the shares: one that depends on no load, Triton may redo in a single thread.
        mass += kept + lost
        power += kept
        deficit += lost
        distance = _add(distance, product(share, below))
    if form.given != "":
        plain_mass = _add(plain_mass, tile.given)
        plain_distance = _add(plain_distance, product(tile.given, below))
        pivot_weight = _add(pivot_weight, tl.where(is_pivot, tile.share, 0.0))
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
def collapse(summary: Summary, c: Constants, form: tl.constexpr) -> Summary:
    """Join the summaries of all columns."""
    best = tl.max(summary.leader.logit, 1, keep_dims=True)
    rank = tl.full(best.shape, NO_RANK, tl.int32)
    if form.predicts:
        rank = tl.min(_claim(summary.leader.logit, summary.leader.rank, best), 1, keep_dims=True)
    leader = Leader(best, level_of(best, c, form), rank)
    t = _rebased(summary, leader, c, form)
    zero = tl.full(best.shape, 0, best.dtype)
    totals = Totals(
        tl.sum(t.others, 1, keep_dims=True),
        tl.sum(t.mass, 1, keep_dims=True) if form.soft else zero,
        tl.sum(t.power, 1, keep_dims=True) if form.soft else zero,
        tl.sum(t.deficit, 1, keep_dims=True) if form.soft else zero,
        tl.sum(t.distance, 1, keep_dims=True) if form.soft else zero,
        tl.sum(t.plain_mass, 1, keep_dims=True) if form.given != "" else zero,
        tl.sum(t.plain_distance, 1, keep_dims=True) if form.given != "" else zero,
        tl.sum(t.pivot_weight, 1, keep_dims=True) if form.given != "" else zero,
    )
    return Summary(leader, totals)
