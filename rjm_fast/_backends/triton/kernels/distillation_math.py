"""What one class adds to a divergence: see ``csrc/cpu/losses/distillation_math.h``."""

# mypy: disable-error-code="untyped-decorator"

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ..distillation import DistillationArguments, Mixture
from .row_math import exp2_pair, log1p, not_null, number_or_tensor, product

LN_2 = tl.constexpr(math.log(2))


class Power(NamedTuple):
    """One of Amari's two exponents, q and 1 - q."""

    value: tl.tensor
    inverse: tl.tensor  # 0 where the exponent is so small that the limit is exact


class Divergence(NamedTuple):
    q: Power
    rest: Power
    mixture: Mixture
    pull_weight: tl.tensor
    overlap_weight: tl.tensor
    little_overlap: tl.tensor


class ClassTerms(NamedTuple):
    loss: tl.tensor
    student: tl.tensor
    pull: tl.tensor
    overlap: tl.tensor


@triton.jit
def _power(value: tl.tensor) -> Power:
    least = tl.full((), 1e-290 if value.dtype == tl.float64 else 1e-30, value.dtype)
    return Power(tl.maximum(value, least), tl.where(value < least, 0.0, 1 / value))


@triton.jit
def make_divergence(args: DistillationArguments, spec: tl.constexpr) -> Divergence:
    given, mixture = number_or_tensor(args.q, args.q_at), args.scalars.mixture
    q, rest = _power(given), _power(tl.where(not_null(args.q_at), 1 - given, args.q_rest))
    if spec.divergence == "jensen-shannon":
        weight, little = mixture.student_weight, mixture.log_student_weight * -0.5
        divergence = Divergence(q, rest, mixture, weight, weight, little)
    else:
        one = tl.full((), 1, given.dtype)
        little = tl.where(rest.inverse == 0, -one, one * 0.5)
        divergence = Divergence(q, rest, mixture, one, rest.inverse, little)
    return divergence


@triton.jit
def _decay(distance: tl.tensor, power: Power) -> tuple[tl.tensor, tl.tensor]:
    """Return exp(-power * d), and 1 less that over the power, for d = distance * ln 2."""
    decay, less_one = exp2_pair(distance * -power.value)
    at_limit = power.inverse == 0
    return tl.where(at_limit, 1.0, decay), tl.where(
        at_limit, distance * LN_2, -less_one * power.inverse
    )


@triton.jit
def _amari(log2_ratio: tl.tensor, greater: tl.tensor, divergence: Divergence) -> ClassTerms:
    student_leads = log2_ratio > 0
    u, teacher_factor = _decay(tl.abs(log2_ratio), divergence.q)
    v, student_factor = _decay(tl.abs(log2_ratio), divergence.rest)
    overlap = greater * tl.where(student_leads, v, u)
    pull = product(tl.where(student_leads, greater, -overlap), student_factor)
    loss = pull + product(tl.where(student_leads, -overlap, greater), teacher_factor)
    return ClassTerms(loss, tl.where(student_leads, greater, overlap * v), pull, overlap)


@triton.jit
def _kullback_leibler(log2_ratio: tl.tensor, greater: tl.tensor, spec: tl.constexpr) -> ClassTerms:
    student_leads = log2_ratio > 0
    decay, less_one = exp2_pair(-tl.abs(log2_ratio))
    excess = greater * tl.where(student_leads, -less_one, less_one)  # p - y
    student = tl.where(student_leads, greater, greater * decay)
    if spec.divergence == "forward":
        teacher = tl.where(student_leads, greater * decay, greater)
        terms = ClassTerms(excess - product(teacher, log2_ratio * LN_2), student, excess, teacher)
    else:
        pull = product(student, log2_ratio * LN_2)
        terms = ClassTerms(pull - excess, student, pull, student)
    return terms


@triton.jit
def _jensen_shannon(log2_ratio: tl.tensor, greater: tl.tensor, m: Mixture) -> ClassTerms:
    distance, for_minor = tl.abs(log2_ratio), log2_ratio * m.toward_minor
    student_leads, minor_leads = log2_ratio > 0, for_minor > 0
    decay, less_one = exp2_pair(-distance)
    growth, lesser = 1 / tl.maximum(decay, m.least_decay), greater * decay

    excess = tl.where(minor_leads, -less_one * tl.minimum(growth, m.far_ratio), less_one)
    over_major = log1p(excess * m.minor)
    over_minor = over_major - tl.minimum(tl.maximum(for_minor * LN_2, -m.far), m.far)
    major = tl.where(minor_leads, lesser, greater) * m.major
    minor = tl.where(minor_leads, greater, lesser) * m.minor

    student = tl.where(student_leads, greater, lesser)
    over_weighted = log1p(tl.where(student_leads, decay, growth) * m.odds)
    near = tl.where(m.toward_minor > 0, over_minor, over_major)
    over_student = tl.where(distance < 2, near, over_weighted + m.log_student_weight)
    loss = -tl.fma(major, over_major, minor * over_minor)
    return ClassTerms(loss, student, -student * over_student, student * over_weighted)


@triton.jit
def class_terms(
    log2_ratio: tl.tensor, greater: tl.tensor, divergence: Divergence, spec: tl.constexpr
) -> ClassTerms:
    """`greater` is the larger of the student's probability and the teacher's."""
    if spec.divergence == "amari":
        terms = _amari(log2_ratio, greater, divergence)
    elif spec.divergence == "jensen-shannon":
        terms = _jensen_shannon(log2_ratio, greater, divergence.mixture)
    else:
        terms = _kullback_leibler(log2_ratio, greater, spec)
    return terms
