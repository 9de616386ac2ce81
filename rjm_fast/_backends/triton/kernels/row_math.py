"""The mathematics of ``csrc/common/row_math.h``, whose names and derivation this follows.

Only `exp2`, `log` and arithmetic are used, so the interpreter runs the formulas that a GPU does.
"""

# mypy: disable-error-code="untyped-decorator"

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Numbers

INFINITY = tl.constexpr(math.inf)
MINUS_INFINITY = tl.constexpr(-math.inf)
MINUS_LOG2_E = tl.constexpr(-math.log2(math.e))
# Taylor's coefficients of 2**x.
SERIES = tl.constexpr(tuple(math.log(2) ** k / math.factorial(k) for k in range(14)))


class Constants(NamedTuple):
    q: tl.tensor
    ce_weight: tl.tensor
    z_loss: tl.tensor
    unit: tl.tensor
    decay: tl.tensor  # exp2(below * decay) is exp(gap)
    q_decay: tl.tensor
    cap_decay: tl.tensor


class Totals(NamedTuple):
    """Sums over classes, relative to one shift. Those that a form does not use stay zero."""

    others: tl.tensor
    mass: tl.tensor
    power: tl.tensor
    deficit: tl.tensor
    distance: tl.tensor
    plain_mass: tl.tensor
    plain_distance: tl.tensor
    pivot_weight: tl.tensor


class RowState(NamedTuple):
    shift: tl.tensor
    coefficient: tl.tensor
    pivot_gradient: tl.tensor
    power_scale: tl.tensor


class RowGradient(NamedTuple):
    """A row's state, times everything that scales its gradient."""

    shift: tl.tensor
    coefficient: tl.tensor
    pivot_gradient: tl.tensor
    power_scale: tl.tensor
    ce_weight: tl.tensor
    pivot: tl.tensor
    silent: tl.tensor  # the gradient is zero, whatever the row holds


@triton.jit
def present(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def number_or_tensor(number: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=present(pointer), other=number)


@triton.jit
def make_constants(numbers: Numbers) -> Constants:
    q = number_or_tensor(numbers.q, numbers.q_at)
    ce_weight = number_or_tensor(numbers.ce_weight, numbers.ce_weight_at)
    decay = -numbers.unit_log2
    return Constants(
        q, ce_weight, numbers.z_loss, numbers.unit, decay, q * decay, numbers.cap_decay_log2
    )


@triton.jit
def exp2_pair(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return 2**x and 2**x - 1, for x <= 0 or about."""
    degree: tl.constexpr = 13 if x.dtype == tl.float64 else 7
    # A bare number given to `fma` would be rounded to float32.
    series = tl.full(x.shape, SERIES[degree], x.dtype)
    for k in tl.static_range(degree - 1, 0, -1):
        series = tl.fma(series, x, tl.full(x.shape, SERIES[k], x.dtype))
    power = tl.exp2(x)
    return power, tl.where(x > -0.5, series * x, power - 1)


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
    """Return tanh and its slope, both from exp(-2|x|) to keep their digits at 0 and far out."""
    decay, decay_less_one = exp2_pair(tl.abs(logit) * c.cap_decay)
    inverse = 1 / (decay_less_one + 2)
    tail = 2 * decay * inverse
    size = tl.where(tail < 0.5, 1 - tail, tl.abs(decay_less_one * inverse))
    level = tl.where(logit < 0, -size, size)
    return tl.where(logit == MINUS_INFINITY, logit, level), 2 * tail * inverse


@triton.jit
def level_of(logit: tl.tensor, c: Constants, form: tl.constexpr) -> tl.tensor:
    if form.capped:
        logit, _ = capped_level(logit, c)
    return logit


@triton.jit
def raise_shift(t: Totals, rise: tl.tensor, c: Constants, form: tl.constexpr) -> Totals:
    """Make the sums relative to a shift that is `rise` higher: +inf after masked classes alone."""
    others, mass, power, deficit, distance, plain_mass, plain_distance, pivot_weight = t
    others *= tl.exp2(rise * c.decay)
    if form.soft:
        factor, factor_less_one = exp2_pair(rise * c.q_decay)
        deficit -= power * factor_less_one
        power *= factor
        distance += product(mass, rise)
    if form.given != "":
        plain_distance += product(plain_mass, rise)
    return Totals(others, mass, power, deficit, distance, plain_mass, plain_distance, pivot_weight)


@triton.jit
def finish_row(
    top: tl.tensor, pivot_level: tl.tensor, t: Totals, c: Constants, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, RowState]:
    """Return the loss, nll and state. NaN, +inf or no unmasked class makes them NaN."""
    shift = shift_of(top)
    below = shift - pivot_level
    pivot_exp, pivot_exp_less_one = exp2_pair(below * c.decay)
    total = t.others + pivot_exp
    log_sum = tl.where(total > 0, log1p(t.others + pivot_exp_less_one), float("nan"))
    nll = tl.fma(below, c.unit, log_sum)
    logsumexp = tl.fma(shift, c.unit, log_sum)
    z_pull = c.z_loss * logsumexp

    minus_q_log2 = c.q * MINUS_LOG2_E
    pivot_power, pivot_power_less_one = exp2_pair(nll * minus_q_log2)
    pivot_pull = t.pivot_weight * (pivot_power * 0.5 + c.ce_weight)
    deficit = -t.pivot_weight * pivot_power_less_one
    cross = product(t.pivot_weight, nll)
    rest = z_pull + z_pull
    power_scale = shift  # read by soft forms only
    if form.soft:
        power, power_less_one = exp2_pair(log_sum * minus_q_log2)
        power_scale = power * 0.5
        deficit += t.deficit - t.power * power_less_one
        cross += t.distance * c.unit + t.mass * log_sum
        rest += t.power * power_scale + c.ce_weight * t.mass
    if form.given != "":
        nll = t.plain_distance * c.unit + t.plain_mass * log_sum
    loss = deficit * (0.5 / c.q) + (z_pull * logsumexp + product(c.ce_weight, cross))
    inverse = 1 / total
    pivot_gradient = (pivot_exp * rest - pivot_pull * t.others) * inverse
    return loss, nll, RowState(shift, (pivot_pull + rest) * inverse, pivot_gradient, power_scale)


@triton.jit
def scale_state(
    state: RowState, factor: tl.tensor, pivot: tl.tensor, silent: tl.tensor, c: Constants
) -> RowGradient:
    return RowGradient(
        state.shift,
        state.coefficient * factor,
        tl.where(silent, 0.0, state.pivot_gradient * factor),
        state.power_scale * factor,
        c.ce_weight * factor,
        # Comparing with the same pivot as the sums did, the compiler would store every outcome,
        # which costs more than comparing again.
        tl.where(silent, -1, pivot),
        silent,
    )


@triton.jit
def class_gradient(
    logit: tl.tensor,
    share: tl.tensor,
    is_pivot: tl.tensor,
    row: RowGradient,
    c: Constants,
    form: tl.constexpr,
) -> tl.tensor:
    level = logit
    if form.capped:
        level, slope = capped_level(logit, c)
    below = row.shift - level
    value = tl.exp2(below * c.decay) * row.coefficient
    if form.soft:
        value -= share * (tl.exp2(below * c.q_decay) * row.power_scale + row.ce_weight)
    value = tl.where(is_pivot | row.silent, row.pivot_gradient, value)
    if form.capped:
        value *= tl.where(row.silent, 0.0, slope)
    return value
