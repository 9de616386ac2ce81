"""What one class adds to a divergence: see ``csrc/cpu/losses/distillation_math.h``.

A class's `ratio` is log(p / y) in `Scalars.ratio_unit`, where it is finite for all finite logits.
Terms that grow with it stay in that unit, and the weights of `Divergence` convert their sums.
"""

# mypy: disable-error-code="untyped-decorator"

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..distillation import DistillationArguments, Mixture, Scalars
from .row_math import exp2_pair, log1p, number_or_tensor, polynomial, product

LN_2 = tl.constexpr(math.log(2))
# Coefficients of (log(1 + x) - x) / x**2 from -1/3 to 1/3, the highest first.
LOG_TERMS = tl.constexpr(
    (
        0.14018239,
        -0.15390584,
        0.13997681,
        -0.16415516,
        0.20011033,
        -0.2500785,
        0.333332,
        -0.49999934,
    )
)
BITS_OF_ONE, BITS_OF_TWO_THIRDS = tl.constexpr(0x3F800000), tl.constexpr(0x3F2AAAAB)


class Power(NamedTuple):
    """One of Amari's two exponents, q and 1 - q."""

    value: tl.tensor
    inverse: tl.tensor  # in the ratio's unit; 0 for an exponent so small that the limit is exact


class Divergence(NamedTuple):
    q: Power
    rest: Power
    loss_weight: tl.tensor
    pull_weight: tl.tensor
    overlap_weight: tl.tensor
    little_overlap: tl.tensor


class ClassTerms(NamedTuple):
    loss: tl.tensor
    student: tl.tensor
    pull: tl.tensor
    overlap: tl.tensor


@triton.jit
def _power(exact: tl.tensor, scalars: Scalars) -> Power:
    value = exact.to(scalars.chain.dtype)
    least = tl.full((), 1e-290 if value.dtype == tl.float64 else 1e-30, value.dtype)
    inverse = tl.where(value < least, 0.0, scalars.inverse_ratio_unit / value)
    return Power(tl.maximum(value, least), inverse)


@triton.jit
def make_divergence(args: DistillationArguments, spec: tl.constexpr) -> Divergence:
    scalars = args.scalars
    given = number_or_tensor(args.q, args.q_at)  # in float64, where 1 - q keeps its digits
    q, rest = _power(given, scalars), _power(1 - given, scalars)
    unit, one = scalars.ratio_unit, tl.full((), 1, scalars.chain.dtype)
    if spec.divergence == "jensen-shannon":
        weight, little = scalars.mixture.student_weight, scalars.mixture.log_student_weight * -0.5
        divergence = Divergence(q, rest, one, weight, weight, little)
    else:
        little = tl.where(rest.inverse == 0, -one, one * 0.5)
        divergence = Divergence(q, rest, unit, unit, rest.inverse * unit, little)
    return divergence


@triton.jit
def _decay(
    ratio: tl.tensor, power: Power, scalars: Scalars, spec: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return exp(-power * d), and 1 less that over the power, for d = |log(p / y)|."""
    decay, less_one = exp2_pair(tl.abs(ratio) * (-power.value * scalars.ratio_unit_log2))
    factor = less_one * -power.inverse
    if spec.divergence == "amari":
        at_limit = power.inverse == 0
        decay, factor = tl.where(at_limit, 1.0, decay), tl.where(at_limit, tl.abs(ratio), factor)
    return decay, factor


@triton.jit
def _amari(
    ratio: tl.tensor,
    greater: tl.tensor,
    divergence: Divergence,
    scalars: Scalars,
    spec: tl.constexpr,
) -> ClassTerms:
    student_leads = ratio > 0
    u, teacher_factor = _decay(ratio, divergence.q, scalars, spec)
    if spec.divergence == "jeffries-matusita":
        overlap, student = greater * u, tl.where(student_leads, greater, greater * u * u)
        pull = tl.where(student_leads, greater, -overlap) * teacher_factor
        loss = tl.fma(tl.where(student_leads, -overlap, greater), teacher_factor, pull)
    else:
        v, student_factor = _decay(ratio, divergence.rest, scalars, spec)
        overlap = greater * tl.where(student_leads, v, u)
        student = tl.where(student_leads, greater, overlap * v)
        pull = product(tl.where(student_leads, greater, -overlap), student_factor)
        loss = pull + product(tl.where(student_leads, -overlap, greater), teacher_factor)
    return ClassTerms(loss, student, pull, overlap)


@triton.jit
def _kullback_leibler(
    ratio: tl.tensor, greater: tl.tensor, scalars: Scalars, spec: tl.constexpr
) -> ClassTerms:
    student_leads = ratio > 0
    decay, less_one = exp2_pair(tl.abs(ratio) * -scalars.ratio_unit_log2)
    excess = greater * tl.where(student_leads, -less_one, less_one)  # p - y
    student = tl.where(student_leads, greater, greater * decay)
    if spec.divergence == "forward":
        teacher = tl.where(student_leads, greater * decay, greater)
        loss = tl.fma(excess, scalars.inverse_ratio_unit, -product(teacher, ratio))
        terms = ClassTerms(loss, student, excess, teacher)
    else:
        pull = product(student, ratio)
        terms = ClassTerms(
            tl.fma(excess, -scalars.inverse_ratio_unit, pull), student, pull, student
        )
    return terms


@triton.jit
def _finite_log1p(x: tl.tensor) -> tl.tensor:
    """For x from -1/2 to 2**126, in half the instructions that all numbers would need."""
    if x.dtype == tl.float64:
        value = log1p(x)
    else:
        # 1 + x = 2**exponent * (1 + rest), with the exponent where a float's bits have it.
        exponent = ((1 + x).to(tl.int32, bitcast=True) - BITS_OF_TWO_THIRDS) & -(2**23)
        scale = (-exponent + BITS_OF_ONE).to(tl.float32, bitcast=True)
        rest = tl.fma(x, scale, scale - 1)
        value = tl.fma(polynomial(rest, LOG_TERMS, 8) * rest, rest, rest)
        value = tl.fma(exponent.to(tl.float32), LN_2 * 2.0**-23, value)
    return value


@triton.jit
def _jensen_shannon(log2_ratio: tl.tensor, greater: tl.tensor, m: Mixture) -> ClassTerms:
    distance, for_minor = tl.abs(log2_ratio), log2_ratio * m.toward_minor
    student_leads, minor_leads = log2_ratio > 0, for_minor > 0
    decay, less_one = exp2_pair(-distance)
    growth, lesser = tl.exp2(tl.minimum(distance, m.most_distance)), greater * decay

    excess = tl.where(minor_leads, -less_one * tl.minimum(growth, m.far_ratio), less_one)
    over_major = _finite_log1p(excess * m.minor)
    over_minor = over_major - tl.minimum(tl.maximum(for_minor * LN_2, -m.far), m.far)
    major = tl.where(minor_leads, lesser, greater) * m.major
    minor = tl.where(minor_leads, greater, lesser) * m.minor

    student = tl.where(student_leads, greater, lesser)
    over_weighted = _finite_log1p(tl.where(student_leads, decay, growth) * m.odds)
    near = tl.where(m.toward_minor > 0, over_minor, over_major)
    over_student = tl.where(distance < 2, near, over_weighted + m.log_student_weight)
    loss = -tl.fma(major, over_major, minor * over_minor)
    return ClassTerms(loss, student, -student * over_student, student * over_weighted)


@triton.jit
def class_terms(
    ratio: tl.tensor,
    greater: tl.tensor,
    divergence: Divergence,
    scalars: Scalars,
    spec: tl.constexpr,
) -> ClassTerms:
    """`greater` is the larger of the student's probability and the teacher's."""
    if spec.divergence == "jensen-shannon":
        terms = _jensen_shannon(ratio * scalars.ratio_unit_log2, greater, scalars.mixture)
    elif spec.divergence == "forward" or spec.divergence == "reverse":
        terms = _kullback_leibler(ratio, greater, scalars, spec)
    else:
        terms = _amari(ratio, greater, divergence, scalars, spec)
    return terms
