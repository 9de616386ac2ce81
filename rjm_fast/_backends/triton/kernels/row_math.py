"""The mathematics of ``csrc/common/row_math.h``, whose names and derivation this follows.

The formulas of the loss are all here, and the other files move data and add up. So a new scalar
option needs this file and `arguments.LossScalars`, and no other.

Only `exp2`, `log`, `rsqrt` and arithmetic are used, which the interpreter has too.
On NVIDIA `exp2` and division may flush a subnormal result to zero, and nothing relies on one.
"""

# mypy: disable-error-code="untyped-decorator"

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import LossScalars, Specialization

INFINITY = tl.constexpr(math.inf)
MINUS_INFINITY = tl.constexpr(-math.inf)
MINUS_LOG2_E = tl.constexpr(-math.log2(math.e))
# Coefficients of (2**x - 1) / x, the highest first: from -1/2 to 0 in float64, and -1 in float32.
TAYLOR_TERMS = tl.constexpr(tuple(math.log(2) ** k / math.factorial(k) for k in range(13, 0, -1)))
CHEBYSHEV_TERMS = tl.constexpr(
    (0.000114919952, 0.00129163684, 0.00959703512, 0.0554992296, 0.24022609, 0.693147182)
)
# Those of tanh(x ln(2) / 2) / x in x**2, as in csrc/cuda/scalar_math.h. They take -inf to -inf.
TANH_TERMS = tl.constexpr(
    (1.18123371e-06, -3.16151967e-05, 0.000666027123, -0.0138758618, 0.346573591)
)
TANH_SERIES_END = tl.constexpr(1.6)
SIGN_BIT = tl.constexpr(-(2**31))


class Constants(NamedTuple):
    """What the formulas need of the options. At q = 0 the bounded term is half of cross entropy,
    and has moved into `ce_weight`."""

    q: tl.tensor  # at least the smallest normal number
    half: tl.tensor  # the bounded term's weight: 1/2, or 0 if it has moved
    ce_weight: tl.tensor
    z_loss: tl.tensor
    logit_scale: tl.tensor
    unit: tl.tensor
    decay: tl.tensor  # exp2(below * decay) is exp(gap)
    q_decay: tl.tensor
    cap_decay: tl.tensor
    spread: tl.tensor


class Totals(NamedTuple):
    """Sums over classes, relative to one shift. Those that a kernel does not use stay zero."""

    others: tl.tensor
    moment: tl.tensor
    tail: tl.tensor
    mass: tl.tensor
    top_mass: tl.tensor
    power: tl.tensor
    complement: tl.tensor
    distance: tl.tensor
    plain_mass: tl.tensor
    plain_distance: tl.tensor
    pivot_weight: tl.tensor


@triton.constexpr_function
def has_tail(spec: Specialization) -> bool:
    """With probability targets the pivot is at the top, and nothing needs the tail."""
    return (spec.soft or spec.with_moment) and not spec.probabilities


@triton.constexpr_function
def state_planes(spec: Specialization) -> int:
    return 5 if spec.soft or spec.differentiable_entropy else 3


@triton.constexpr_function
def uses_total(spec: Specialization, field: int) -> bool:
    """Whether the kernel adds up this field of `Totals`."""
    top_mass = spec.soft and not (spec.probabilities or spec.evenly_smoothed)
    soft = (spec.soft, top_mass, *[spec.soft] * 3)
    return (True, spec.with_moment, has_tail(spec), *soft, *[spec.probabilities] * 3)[field]


class FinishedRow(NamedTuple):
    loss: tl.tensor
    nll: tl.tensor
    entropy: tl.tensor  # meaningless without the moment


class RowState(NamedTuple):
    shift: tl.tensor
    coefficient: tl.tensor
    pivot_gradient: tl.tensor
    power_scale: tl.tensor  # these two only with soft targets
    top_share: tl.tensor
    entropy_scale: tl.tensor  # and these only with the moment
    mean_below: tl.tensor


class RowGradient(NamedTuple):
    """A row's state, times everything that scales its gradient."""

    shift: tl.tensor
    coefficient: tl.tensor
    pivot_gradient: tl.tensor
    power_scale: tl.tensor
    ce_weight: tl.tensor
    top_share: tl.tensor
    entropy_scale: tl.tensor
    mean_below: tl.tensor
    pivot: tl.tensor
    masked: tl.tensor  # the gradient is zero, whatever the row holds


@triton.jit
def not_null(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def number_or_tensor(number: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=not_null(pointer), other=number)


@triton.jit
def _at_least_normal(value: tl.tensor) -> tl.tensor:
    smallest = tl.full((), 2.0**-1022 if value.dtype == tl.float64 else 2.0**-126, value.dtype)
    return tl.where(value < smallest, smallest, value)


@triton.jit
def make_constants(scalars: LossScalars) -> Constants:
    q = number_or_tensor(scalars.q, scalars.q_at)
    bounded = q != 0
    half = bounded.to(q.dtype) * 0.5
    q = tl.where(bounded, _at_least_normal(q), 0.5)
    return Constants(
        q,
        half,
        number_or_tensor(scalars.ce_weight, scalars.ce_weight_at) + (0.5 - half),
        scalars.z_loss,
        scalars.logit_scale,
        scalars.unit,
        -scalars.unit_log2,
        -_at_least_normal(q * scalars.unit_log2),  # were it 0, a masked class would give NaN
        scalars.cap_decay_log2,
        scalars.spread,
    )


@triton.jit
def polynomial(x: tl.tensor, terms: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """It takes the terms' `count`, as Triton 3.6 cannot interpret `len`."""
    # A bare number given to `fma` would be rounded to float32.
    value = tl.full(x.shape, terms[0], x.dtype)
    for k in tl.static_range(1, count):
        value = tl.fma(value, x, tl.full(x.shape, terms[k], x.dtype))
    return value


@triton.jit
def exp2_pair(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return 2**x and 2**x - 1, for x <= 0 or about."""
    terms: tl.constexpr = TAYLOR_TERMS if x.dtype == tl.float64 else CHEBYSHEV_TERMS
    ratio = polynomial(x, terms, 13 if x.dtype == tl.float64 else 6)
    power = tl.exp2(x)
    return power, tl.where(x > (-0.5 if x.dtype == tl.float64 else -1.0), ratio * x, power - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of the sum.
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def product(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A term with no weight adds zero, even if its value is infinite."""
    return weight * tl.where(weight == 0, 0.0, value)


@triton.jit
def shift_of(top: tl.tensor) -> tl.tensor:
    return tl.where(top == MINUS_INFINITY, 0.0, top)


@triton.jit
def capped_level(logit: tl.tensor, c: Constants) -> tuple[tl.tensor, tl.tensor]:
    """Return tanh and its slope, with their digits kept at 0 and far out."""
    x = logit * -c.cap_decay
    if logit.dtype == tl.float64:
        decay, decay_less_one = exp2_pair(-tl.abs(x))
        inverse = 2 / (decay_less_one + 2)
        to_one = decay * inverse
        size = tl.where(to_one < 0.5, 1 - to_one, tl.abs(decay_less_one * inverse * 0.5))
        level = tl.where(logit == MINUS_INFINITY, logit, tl.where(logit < 0, -size, size))
    else:
        decay = tl.exp2(-tl.abs(x))
        # A division would take nearly twice the instructions, for its care of the extremes.
        mean = tl.fma(decay, 0.5, 0.5)
        root = tl.rsqrt(mean)
        rough = root * root
        inverse = tl.fma(tl.fma(-mean, rough, 1.0), rough, rough)  # Newton's method
        to_one = decay * inverse
        sign = x.to(tl.int32, bitcast=True) & SIGN_BIT
        far = ((1 - to_one).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
        near = polynomial(x * x, TANH_TERMS, 5) * x
        level = tl.where((tl.abs(x) < TANH_SERIES_END) | (logit == MINUS_INFINITY), near, far)
    return level, to_one * inverse


@triton.jit
def level_of(logit: tl.tensor, c: Constants, spec: tl.constexpr) -> tl.tensor:
    if spec.capped:
        logit, _ = capped_level(logit, c)
    return logit


@triton.jit
def share_of(probability: tl.tensor, scalars: LossScalars) -> tl.tensor:
    """Return a class's smoothed share of the target, before its weight."""
    return probability * scalars.keep + scalars.spread


@triton.jit
def reduce_like(values: tl.tensor, reduce: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """Reduce each column of a tile; and then all of them, if `like` has only one."""
    values = reduce(values, 0, keep_dims=True)
    if values.shape[1] != like.shape[1]:
        values = reduce(values, 1, keep_dims=True)
    return values


@triton.jit
def _add(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    return total + reduce_like(terms, tl.sum, total)


@triton.jit
def add_classes(
    t: Totals,
    below: tl.tensor,
    share: tl.tensor,
    probability: tl.tensor,
    is_pivot: tl.tensor,
    c: Constants,
    spec: tl.constexpr,
) -> Totals:
    """Add a tile of classes, whose levels lie so far `below` the shift."""
    others, moment, tail, mass, top_mass = t.others, t.moment, t.tail, t.mass, t.top_mass
    power, complement, distance = t.power, t.complement, t.distance
    plain_mass, plain_distance, pivot_weight = t.plain_mass, t.plain_distance, t.pivot_weight
    added = share & ~is_pivot if spec.evenly_smoothed else ~is_pivot
    away = tl.where(added, below, INFINITY)
    exp = tl.exp2(away * c.decay)
    if spec.with_moment:  # first, so that `away` need not stay in registers across a barrier
        moment = _add(moment, product(exp, away))
    others = _add(others, exp)
    if has_tail(spec):
        tail = _add(tail, tl.where(below == 0, 0.0, exp))
    if spec.evenly_smoothed:
        # The test of `below` only makes this count depend on a load: see the next comment.
        mass += reduce_like(tl.where(added & (below >= 0), 1.0, 0.0), tl.sum, mass) * c.spread
        below_top = tl.where(below == 0, 0.0, tl.exp2(away * c.q_decay))
        power += reduce_like(below_top, tl.sum, power) * c.spread
        distance = _add(distance, tl.where(added, below * c.spread, 0.0))
    if spec.soft and not spec.evenly_smoothed:
        soft_share = tl.where(is_pivot, 0.0, share)
        if not spec.probabilities:
            top_mass = _add(top_mass, tl.where(below == 0, soft_share, 0.0))
            soft_share = tl.where(below == 0, 0.0, soft_share)
        factor, factor_less_one = exp2_pair(below * c.q_decay)
        kept = reduce_like(soft_share * factor, tl.sum, power)
        lost = -reduce_like(soft_share * factor_less_one, tl.sum, power)
        # Not a sum of the shares: one that depends on no load, Triton may redo in a single thread.
        mass += kept + lost
        power += kept
        complement += lost
        distance = _add(distance, product(soft_share, below))
    if spec.probabilities:
        plain_mass = _add(plain_mass, probability)
        plain_distance = _add(plain_distance, product(probability, below))
        pivot_weight = _add(pivot_weight, tl.where(is_pivot, share, 0.0))
    soft = (mass, top_mass, power, complement, distance)
    return Totals(others, moment, tail, *soft, plain_mass, plain_distance, pivot_weight)


@triton.jit
def release_pivot(t: Totals, released: tl.tensor) -> Totals:
    """Where `released`, add the pivot as an ordinary class. Its level must be the shift."""
    weight = tl.where(released, t.pivot_weight, 0.0)
    others = tl.where(released, t.others + 1, t.others)
    soft = (t.mass + weight, t.top_mass, t.power + weight, t.complement, t.distance)
    kept = tl.where(released, 0.0, t.pivot_weight)
    return Totals(others, t.moment, t.tail, *soft, t.plain_mass, t.plain_distance, kept)


@triton.jit
def _even_top_mass(t: Totals, c: Constants) -> tl.tensor:
    return (t.others - t.tail) * c.spread


@triton.jit
def completed(t: Totals, c: Constants) -> Totals:
    """Evenly smoothed classes are added with no complement, and with the top's share in `mass`."""
    top_mass = _even_top_mass(t, c)
    mass = t.mass - top_mass
    soft = (mass, top_mass, t.power, mass - t.power, t.distance)
    return Totals(t.others, t.moment, t.tail, *soft, t.plain_mass, t.plain_distance, t.pivot_weight)


@triton.jit
def with_pivot_weight(t: Totals, pivot_weight: tl.tensor) -> Totals:
    return Totals(t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7], t[8], t[9], pivot_weight)


@triton.jit
def raise_shift(t: Totals, rise: tl.tensor, c: Constants, spec: tl.constexpr) -> Totals:
    """Make the sums relative to a shift that is `rise` higher: +inf after masked classes alone."""
    moment, tail, mass, top_mass = t.moment, t.tail, t.mass, t.top_mass
    power, complement = t.power, t.complement
    distance, plain_distance = t.distance, t.plain_distance
    decay = tl.exp2(rise * c.decay)
    if spec.with_moment:
        moment = tl.fma(t.others, product(decay, rise), moment * decay)
    others = t.others * decay
    if has_tail(spec):
        tail = tl.where(rise == 0, tail, others)
    if spec.evenly_smoothed:
        power += tl.where(rise == 0, 0.0, _even_top_mass(t, c))
    elif spec.soft and not spec.probabilities:
        overtaken = tl.where(rise == 0, 0.0, top_mass)
        top_mass -= overtaken
        mass += overtaken
        power += overtaken
    if spec.soft:
        factor, factor_less_one = exp2_pair(rise * c.q_decay)
        if not spec.evenly_smoothed:
            complement -= power * factor_less_one
        power *= factor
        distance += product(mass, rise)
    if spec.probabilities:
        plain_distance += product(t.plain_mass, rise)
    soft = (mass, top_mass, power, complement, distance)
    return Totals(others, moment, tail, *soft, t.plain_mass, plain_distance, t.pivot_weight)


@triton.jit
def _log_total(excess: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.where(total > 0, log1p(excess), float("nan"))


@triton.jit
def finish_row(
    top: tl.tensor, pivot_level: tl.tensor, t: Totals, c: Constants, spec: tl.constexpr
) -> tuple[FinishedRow, RowState]:
    """NaN, +inf or no unmasked class in the row makes every result NaN."""
    shift = shift_of(top)
    below = shift - pivot_level
    pivot_exp, pivot_exp_less_one = exp2_pair(below * c.decay)
    total = t.others + pivot_exp
    inverse = 1 / total
    tail, excess = t.tail + pivot_exp, t.others + pivot_exp_less_one
    # Where one class is alone at the top and is not the pivot, only the tail has the digits.
    is_alone = (tail < 0.5) & (total < 1.5)
    log_sum_by_tail = _log_total(tl.where(is_alone, tail, excess), total)
    log_sum = log_sum_by_tail if spec.soft else _log_total(excess, total)
    nll = tl.fma(below, c.unit, log_sum)
    logsumexp = tl.fma(shift, c.unit, log_sum)
    z_term = c.z_loss * logsumexp
    mean_below = (t.moment + product(pivot_exp, below)) * inverse
    entropy = tl.fma(mean_below, c.unit, log_sum_by_tail)

    minus_q_log2 = c.q * MINUS_LOG2_E
    pivot_power, pivot_power_less_one = exp2_pair(nll * minus_q_log2)
    pivot_term = t.pivot_weight * (pivot_power * c.half + c.ce_weight)
    complement = -t.pivot_weight * pivot_power_less_one
    cross = product(t.pivot_weight, nll)
    mass = t.pivot_weight
    rest = z_term + z_term
    rest_in_coefficient = rest
    power_scale, top_share = shift, shift
    if spec.soft:
        power, power_less_one = exp2_pair(log_sum * minus_q_log2)
        power_scale = power * c.half
        complement += t.complement - (t.power + t.top_mass) * power_less_one
        cross += t.distance * c.unit + (t.mass + t.top_mass) * log_sum
        mass += t.mass + t.top_mass

        per_top_share = power_scale + c.ce_weight
        rest_below = rest + (t.power * power_scale + c.ce_weight * t.mass)
        rest = rest_below + t.top_mass * per_top_share
        # The top's term cancels if the tail is small, and all classes at the top have one share.
        cancels = is_alone if spec.weighted else tail < 0.5
        top_share = tl.where(cancels, t.top_mass if spec.weighted else c.spread, 0.0)
        rest_in_coefficient = tl.where(cancels, rest_below - top_share * per_top_share * tail, rest)
    if spec.probabilities:
        nll = t.plain_distance * c.unit + t.plain_mass * log_sum
    # Where q * log p is so small that the complement may have underflowed, the limit is exact.
    at_limit = tl.abs(cross * c.q) < tl.abs(mass) * tl.where(c.q < 1e-10, 1e-24, 0.0)
    bounded = tl.where(at_limit, cross * c.half, complement * (c.half / c.q))
    loss = bounded + (z_term * logsumexp + product(c.ce_weight, cross))
    pivot_gradient = (pivot_exp * rest - pivot_term * t.others) * inverse
    coefficient = (pivot_term + rest_in_coefficient) * inverse
    state = RowState(
        shift, coefficient, pivot_gradient, power_scale, top_share, c.unit * inverse, mean_below
    )
    return FinishedRow(loss, nll, entropy), state


@triton.jit
def scale_state(
    state: RowState,
    factor: tl.tensor,
    entropy_factor: tl.tensor,
    pivot: tl.tensor,
    masked: tl.tensor,
    c: Constants,
) -> RowGradient:
    """`factor` is what multiplies the row's loss, and `entropy_factor` its entropy."""
    factor *= c.logit_scale
    return RowGradient(
        tl.where(masked, 0.0, state.shift),
        tl.where(masked, 0.0, state.coefficient * factor),
        tl.where(masked, 0.0, state.pivot_gradient * factor),
        tl.where(masked, 0.0, state.power_scale * factor),
        tl.where(masked, 0.0, c.ce_weight * factor),
        tl.where(masked, 0.0, state.top_share),
        tl.where(masked, 0.0, state.entropy_scale * c.logit_scale * entropy_factor),
        tl.where(masked, 0.0, state.mean_below),
        # Comparing with the same pivot as the sums did, the compiler would store every outcome,
        # which costs more than comparing again.
        tl.where(masked, -1, pivot),
        masked,
    )


@triton.jit
def class_gradient(
    logit: tl.tensor,
    share: tl.tensor,
    is_pivot: tl.tensor,
    row: RowGradient,
    c: Constants,
    spec: tl.constexpr,
) -> tl.tensor:
    level = logit
    if spec.capped:
        level, slope = capped_level(logit, c)
    below = row.shift - level
    exp = tl.exp2(below * c.decay)
    if spec.soft:
        # At the top `term` and `top_term` have the same bits.
        power = tl.exp2(below * c.q_decay)
        if spec.evenly_smoothed:
            term = tl.fma(power, row.power_scale * c.spread, row.ce_weight * c.spread)
            top_term = row.power_scale * row.top_share + row.ce_weight * row.top_share
        else:
            term = share * tl.fma(power, row.power_scale, row.ce_weight)
            top_term = row.top_share * (row.power_scale + row.ce_weight)
        value = tl.fma(
            exp, row.coefficient, -term if spec.probabilities else tl.fma(exp, top_term, -term)
        )
    else:
        value = exp * row.coefficient
    value = tl.where(is_pivot, row.pivot_gradient, value)
    if spec.with_entropy_gradient:
        value = tl.fma(product(exp, below - row.mean_below), row.entropy_scale, value)
    if spec.capped:
        value *= slope
    # A long row that is masked is not read, so its factors of 0 meet no NaN.
    if spec.weighted or not spec.column_partials:
        value = tl.where(row.masked, 0.0, value)
    return value
