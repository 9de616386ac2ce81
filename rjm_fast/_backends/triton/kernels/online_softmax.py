"""The online softmax: a partial holds the maximum and the sums of the classes seen so far.

For probability targets the pivot is the prediction, which is known only at a row's end. So each
partial keeps its own largest class out of its sums, and adds it once a larger one has come.
"""

# mypy: disable-error-code="untyped-decorator, assignment, call-arg"

from typing import NamedTuple

import triton
import triton.language as tl

from .row_math import (
    INFINITY,
    MINUS_INFINITY,
    SIGN_BIT,
    Constants,
    Totals,
    add_classes,
    level_of,
    raise_shift,
    reduce_like,
    release_pivot,
    shift_of,
    uses_total,
)
from .tiles import Tile, is_class

NO_RANK = tl.constexpr(2**31 - 1)


class RunningMax(NamedTuple):
    logit: tl.tensor  # the largest; what a NaN does to it differs between machines, and is unused
    level: tl.tensor
    rank: tl.tensor  # its lowest class; or that of the first NaN, with the sign bit set


class Partial(NamedTuple):
    top: RunningMax
    totals: Totals


@triton.jit
def empty_partial(width: tl.constexpr, c: Constants) -> Partial:
    zero = tl.full((1, width), 0, c.q.dtype)
    lowest = tl.full((1, width), MINUS_INFINITY, c.q.dtype)
    top = RunningMax(lowest, lowest, tl.full((1, width), NO_RANK, tl.int32))
    return Partial(top, Totals(zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero))


@triton.jit
def _rank_if_best(top: RunningMax, best: tl.tensor) -> tl.tensor:
    return tl.where((top.logit == best) | (top.rank < 0), top.rank, NO_RANK)


@triton.jit
def _rescaled(partial: Partial, top: RunningMax, c: Constants, spec: tl.constexpr) -> Totals:
    t = partial.totals
    if spec.probabilities:
        t = release_pivot(t, partial.top.rank != top.rank)
    return raise_shift(t, shift_of(top.level) - partial.top.level, c, spec)


@triton.jit
def accumulate(
    partial: Partial,
    tile: Tile,
    target: tl.tensor,
    c: Constants,
    first: tl.constexpr,
    spec: tl.constexpr,
) -> Partial:
    """Add a tile's classes. `first` says that the partial is empty, and saves rescaling it."""
    best = reduce_like(tile.logit, tl.max, partial.top.logit)
    if not first:
        best = tl.maximum(best, partial.top.logit)
    rank = partial.top.rank
    if spec.predicts:
        # Both tests wait for the maximum. One that did not would be hoisted, and hold registers.
        bound = tl.where(best != best, INFINITY, best)
        ranks = tl.where(tile.logit == bound, tile.classes.minor, NO_RANK)
        ranks = tl.where(tile.logit <= bound, ranks, tile.classes.minor | SIGN_BIT)
        ranks = tl.min(ranks, 0, keep_dims=True)
        ranks += tl.where(ranks == NO_RANK, 0, tile.classes.major)
        rank = tl.minimum(reduce_like(ranks, tl.min, rank), _rank_if_best(partial.top, best))
    top = RunningMax(best, level_of(best, c, spec), rank)
    t = partial.totals
    if not first:
        t = _rescaled(partial, top, c, spec)
    if spec.probabilities:
        target = tl.maximum(rank, -1)  # which no class matches, so that a NaN stays in the sums
    is_pivot = is_class(tile, target)
    below = shift_of(top.level) - level_of(tile.logit, c, spec)
    return Partial(top, add_classes(t, below, tile.share, tile.probability, is_pivot, c, spec))


@triton.jit
def combine(first: Partial, second: Partial, c: Constants, spec: tl.constexpr) -> Partial:
    """Combine two partials of different classes, element by element."""
    best = tl.maximum(first.top.logit, second.top.logit)
    rank = tl.minimum(_rank_if_best(first.top, best), _rank_if_best(second.top, best))
    top = RunningMax(best, level_of(best, c, spec), rank)
    a, b = _rescaled(first, top, c, spec), _rescaled(second, top, c, spec)
    sums = (a.others + b.others,)
    for k in tl.static_range(1, len(a)):
        sums += (a[k] + b[k] if uses_total(spec, k) else a[k],)
    return Partial(top, Totals(*sums))


@triton.jit
def combine_columns(partial: Partial, c: Constants, spec: tl.constexpr) -> Partial:
    best = tl.max(partial.top.logit, 1, keep_dims=True)
    rank = tl.full(best.shape, NO_RANK, tl.int32)
    if spec.predicts:
        rank = tl.min(_rank_if_best(partial.top, best), 1, keep_dims=True)
    top = RunningMax(best, level_of(best, c, spec), rank)
    t = _rescaled(partial, top, c, spec)
    zero = tl.full(best.shape, 0, best.dtype)
    sums = (tl.sum(t.others, 1, keep_dims=True),)
    for k in tl.static_range(1, len(t)):
        sums += (tl.sum(t[k], 1, keep_dims=True) if uses_total(spec, k) else zero,)
    return Partial(top, Totals(*sums))
